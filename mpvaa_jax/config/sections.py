"""The sections of a config: each setting's type, bounds, default and meaning.

The defaults are the config named `default`. A stored run that lacks a key gets them too, so when a default changes, or
a new setting's default is not how earlier runs behaved, the old value goes into `stored.py`.

A section checks nothing by itself. Its bounds are checked when it becomes part of a `Config`.
"""

import math
import os
from dataclasses import dataclass
from typing import Literal

from mpvaa_jax.config.bounds import (
    BelowOne,
    BinEdges,
    Days,
    DistinctViews,
    NonNegative,
    Positive,
    PrefixRules,
    Seed,
    ThreeShares,
    Timezone,
)

View = str
VIEWS: tuple[View, ...] = ("dem", "lab", "notes")
"""The paper's views. The timeline network also has any others that its training records do."""
Pooling = Literal["mixed", "mean", "max", "concat", "last", "slots"]
Kernel = Literal["auto", "blocked", "dense", "fused"]
RecipeName = Literal["history", "timeline"]
LabelKind = Literal["auto", "binary", "multiclass", "multilabel", "regression", "survival"]
_MOST_EPOCHS_FOR_MIN_STEPS = 12


@dataclass(frozen=True)
class DataConfig:
    """How records are read. docs/data.md explains these."""

    format: Literal["auto", "plain", "mimic3", "mimic4", "meds", "omop", "eicu", "fhir"] = "auto"
    """The layout of the tables."""
    date_order: Literal["auto", "dmy", "mdy"] = "auto"
    """Whether the day or the month comes first in a date such as 01/02/2020."""
    date_format: str = ""
    """A `strptime` pattern, `excel` or `unix`, for dates that are not recognised without one."""
    timezone: Timezone = ""
    """The zone, such as `Europe/Paris`, that times with an offset are converted to. Empty means UTC."""
    decimal: Literal["auto", ".", ","] = "auto"
    """The decimal mark of numbers."""
    encoding: str = ""
    """The encoding of the text files, such as `cp1252`. Without it, a file that is not in Unicode is refused."""
    columns: tuple[str, ...] = ()
    """Columns to read under another name, as in `visits.end_date=end`, or to ignore, as in `visits.ward=`."""
    missing_dates: Days = ()
    """Dates such as 1900-01-01 that only stand for a missing one."""
    missing_values: tuple[str, ...] = ()
    """Numbers that only stand for a missing result, as in `-999` or `ph=-1`. `ph=` says that the item has none."""
    midnight: Literal["auto", "exact", "unknown"] = "auto"
    """Whether a time of 00:00 is that time or stands for a whole day. With `auto`, it is a day if in doubt."""
    trusted_times: tuple[str, ...] = ()
    """The tables whose rows are known at their own time, even if they come from billing or were entered later."""
    trust_deaths: bool = True
    """Whether a recorded death stands although the patient has a later visit."""
    unknown_visits: Literal["drop", "by_time"] = "drop"
    """Whether a row whose visit is not listed is placed by its patient and time, as if it had no visit id."""
    units: tuple[str, ...] = ()
    """What other units of weight and height stand for, as in `pds=lb`. `none=kg` is for rows without a unit."""
    split_units: bool = False
    """Whether every item is named with its unit, and not only one that comes in several units."""
    drop_malformed_codes: bool = False
    """Whether to leave out ICD codes that do not have the form of one."""
    literal_ids: bool = False
    """Whether to take ids exactly as they are written."""
    join_hours: NonNegative[float] = 24.0
    """How near a visit's start an event without a visit id must be, to join that visit."""
    max_field_bytes: Positive[int] = 2_000_000
    """A file with a longer field is refused."""
    max_codes_per_visit: Positive[int] = 5_000
    """A file with more codes in one visit is refused."""
    chart_weights: bool = True
    """Whether to read MIMIC's chart events, for weight, height and vital signs."""
    chart_vitals: bool = True
    """Whether to take vital signs from them, and not only weight and height."""
    unordered_stays: Literal["by_id", "drop"] = "by_id"
    """What is done with a person's hospital stays whose order eICU does not give. `drop` keeps one of them."""
    visit_types: tuple[str, ...] = ()
    """Which of inpatient, emergency and outpatient visits to keep. Empty keeps all visits."""
    visit_type_rules: tuple[str, ...] = ()
    """What the records' own types of visit stand for, as in `8870=inpatient`."""
    billing_types: tuple[str, ...] = ()
    """More OMOP type concepts that mark a row as coming from billing."""
    type_concepts: tuple[str, ...] = ()
    """The OMOP type concepts to keep. Empty keeps all."""
    exclude_type_concepts: tuple[str, ...] = ()
    """The OMOP type concepts to leave out."""
    meds_prefixes: tuple[str, ...] = ()
    """Extra rules for what the prefixes of MEDS codes mean."""
    meds_static: tuple[str, ...] = ()
    """More prefixes of MEDS codes that have no time, and describe a patient from the first."""
    lexicon: str = ""
    """A file of the concepts to look for in notes."""
    annotations: str = ""
    """A file of concepts that have already been found in the notes."""
    names: str = ""
    """A table of the names of codes, or several joined by `:`. docs/sites.md explains this and the next two."""
    matches: str = ""
    """A table that says which of a model's codes and labs these records' own stand for."""
    name_encoder: str = ""
    """A sentence encoder that compares names, as a folder or a name on the Hugging Face Hub. Empty compares letters."""
    cache: bool = True
    """Whether to keep what was read, so that the next read is quick."""
    cache_dir: str = ""
    """The folder of that cache, in place of the user's cache folder."""

    @property
    def files(self) -> list[str]:
        """The files that these settings name, and that are read with the records."""
        return list(filter(None, [self.lexicon, self.annotations, self.matches, *self.names.split(os.pathsep)]))


@dataclass(frozen=True)
class SplitConfig:
    """How patients are divided into training, validation and test patients."""

    seed: Seed = 0
    """The salt of the hash of patient ids."""
    fractions: ThreeShares = (0.7, 0.1, 0.2)
    """The shares of training, validation and test patients, who are drawn by that hash."""
    by: Literal["patient", "hospital"] = "patient"
    """What is hashed. With `hospital`, the shares are of hospitals, and training sees none of the others."""
    file: str = ""
    """A table of `patient_id` and `split`. It comes before a data set's own split, which comes before the hash."""


@dataclass(frozen=True)
class ViewsConfig:
    """The vocabulary, and the features of the views."""

    grouping: str = ""
    """`icd3`, or a file that maps codes to groups."""
    min_count: Positive[int] = 1
    """How many training patients a code needs, to enter the vocabulary."""
    min_term_patients: Positive[int] = 5
    """How many training patients a note term or a text lab value needs."""
    max_terms: Positive[int] = 20_000
    """How many note terms to keep."""
    age_edges: BinEdges = (1.0, 40.0, 70.0)
    """The limits between age bins, in years."""
    bmi_edges: BinEdges = (18.5, 25.0)
    """The limits between bins of body mass index."""
    weight_edges: BinEdges = (50.0, 80.0)
    """The limits between weight bins, in kilograms. There are as many as `bmi_edges` has."""
    lab_bins: Positive[int] = 3
    """How many quantile bins a lab without a reference range gets."""
    note_window: Positive[int] = 2
    """How many words on each side of a mention are its context."""
    max_tokens: Positive[int] = 2048
    """The most codes in a history. It is also the length of a row when embedding."""
    prefixes: PrefixRules = ()
    """The view of the events whose key or code starts with a prefix, as in `medication/=drugs`."""
    vector_components: Positive[int] = 64
    """How many principal components the network reads of a view's vectors, if they are wider."""


@dataclass(frozen=True)
class GraphConfig:
    """The graph autoencoders, which give each code a vector in each view."""

    scope: Literal["patient", "cohort", "none"] = "cohort"
    """Whether each patient has graphs of their own, the cohort shares them, or there are none."""
    steps: NonNegative[int] = 100
    """How many steps pre-training takes."""
    learning_rate: Positive[float] = 0.001
    """The learning rate of pre-training. Cohort-wide graphs use a rate of their own."""
    frozen: bool = True
    """Whether the graph networks stay as pre-training left them. False trains them on with the rest."""
    output: Literal["softmax", "normalised"] = "softmax"
    """What is done to the output of a graph network's last layer."""
    scale: NonNegative[float] = 0.1
    """A factor on the result."""


@dataclass(frozen=True)
class ModelConfig:
    """The network. docs/model.md explains the settings that go beyond the paper."""

    width: Positive[int] = 512
    """The width of the patient vector, which is a multiple of `heads`."""
    encoder_width: NonNegative[int] = 96
    """The width of the graph networks, the encoders and the decoder, if it is narrower. 0 means `width`."""
    heads: Positive[int] = 4
    """How many attention heads each layer has."""
    layers: Positive[int] = 1
    """How many layers each encoder and the decoder have."""
    feedforward: Positive[int] = 2
    """The width of the feed-forward layers, as a multiple of the encoders' width."""
    dropout: BelowOne = 0.1
    """The share of activations that training drops."""
    views: DistinctViews = ()
    """The views that the network reads. Empty means all that the training records have, and a run then lists them."""
    pooling: Pooling = "mixed"
    """How an encoder's outputs become one vector. `mixed` is the paper's, and the others are for ablations."""
    positions: bool = False
    """Whether to add sinusoidal positions to the tokens."""
    window: NonNegative[int] = 0
    """How many tokens each way a token attends to. 0 means the whole history."""
    code_vectors: bool = False
    """Whether to add a learned vector for each code to its tokens."""
    recency: NonNegative[int] = 0
    """How many visits back in a history the tokens tell apart. 0 turns that off."""
    raw_features: bool = False
    """Whether to add a view's features to the tokens directly, beside what its graph makes of them."""
    count_path: bool = False
    """Whether to add a linear map of the history's counts to eq. 18's sum."""
    pooled_scale: NonNegative[float] = 1.0
    """A factor on eq. 18's sum."""
    scaled_gate: bool = False
    """Whether to multiply eq. 19's softmax by its width."""
    next_visit_weight: NonNegative[float] = 0.0
    """The weight of the next-visit loss. 0 turns it off."""
    learned_width: NonNegative[int] = 0
    """The width of the vector's learned part, at most half of it. The rest is the count sketch. 0 means no sketch."""
    learned_scale: NonNegative[float] = 1.0
    """The spread of the learned part, where that of the sketched codes is about 1."""
    forecast_scale: NonNegative[float] = 0.0
    """The spread of the predicted next visit, on the same scale."""

    @property
    def hidden(self) -> int:
        """The width of the graph networks, the encoders and the decoder."""
        return min(self.encoder_width, self.width) or self.width

    @property
    def learned(self) -> int:
        """The width of eq. 18's sum. The rest of the patient vector is the count sketch."""
        return min(self.learned_width, self.width // 2) or self.width

    @property
    def predicts_next_visit(self) -> bool:
        """Whether training has a next-visit loss."""
        return self.next_visit_weight > 0


@dataclass(frozen=True)
class TimelineConfig:
    """What only the timeline network has. docs/model.md explains these."""

    resolution_hours: NonNegative[float] = 0.0
    """How long a moment is. 0 takes it from the data."""
    horizon_hours: tuple[Positive[float], ...] = ()
    """The durations whose risks go into the vector. Empty takes them from the data."""
    window: Positive[int] = 32
    """How many earlier moments a moment attends to, in each layer."""
    targets: Positive[int] = 384
    """How many targets a row of a training step samples, and more with notes. Every event and threshold is a target."""
    values: bool = True
    """Whether the network sees and predicts numbers, and not only that they were measured."""
    time: bool = True
    """Whether the network sees how much time has passed, and not only the order of moments."""
    ancestors: bool = True
    """Whether an ICD code also counts as its category and its block."""
    past_weight: NonNegative[float] = 0.15
    """The weight of the loss that reconstructs the past."""
    forecast_weight: NonNegative[float] = 1.0
    """The weight of the loss of the hazards. 0 leaves the risks out, of the vector too."""
    state_scale: NonNegative[float] = 0.3
    """The spread of the state in the vector."""
    forecast_scale: NonNegative[float] = 1.0
    """The spread of the risks in the vector."""
    summaries_scale: NonNegative[float] = 0.4
    """The spread of the sketch of summaries in the vector. 0 leaves the whole width to the learned parts."""
    view_dropout: BelowOne = 0.15
    """The chance that a step reads a patient without a view, for each view but `dem` and `lab`."""
    even_steps: bool = False
    """Whether steps have equal numbers of moments, which fills their rows, and not equal numbers of patients."""


@dataclass(frozen=True)
class TrainConfig:
    """What is trained on, for how long, and with which optimizer settings."""

    epochs: Positive[int] = 3
    """How many epochs to train for, at least."""
    min_steps: NonNegative[int] = 900
    """A small cohort gets more epochs, up to 12, to reach this many steps. Setting `epochs` alone turns that off."""
    batch_size: Positive[int] = 64
    """How many histories a step has, over all devices and hosts."""
    learning_rate: Positive[float] = 0.005
    """The learning rate, at its peak."""
    schedule: Literal["constant", "cosine"] = "cosine"
    """How the learning rate changes over the run."""
    warmup_steps: NonNegative[int] = 50
    """How many steps the learning rate rises for. Warm-up takes at most a fifth of the steps."""
    weight_decay: NonNegative[float] = 0.1
    """AdamW's decay of matrices."""
    clip_norm: NonNegative[float] = 5.0
    """A limit on the gradient's norm. 0 means no limit."""
    average: BelowOne = 0.0
    """The decay of a moving average of the weights, which is then what is validated and restored. 0 keeps none."""
    min_visits: Positive[int] = 1
    """Patients with fewer visits are embedded but not trained on."""
    cuts: Literal["whole", "random", "all"] = "whole"
    """Whether an epoch has each patient's whole history, one random prefix of it, or all its prefixes."""
    checkpoint_every: Positive[int] = 500
    """How many steps lie between checkpoints. The end of each epoch is saved too."""
    init_from: str = ""
    """A run or an export whose weights to start from, as when you adapt it to another site."""

    def epochs_for(self, epoch_steps: int) -> int:
        """Counts the epochs to train for. A small cohort gets more, up to a limit, to reach `min_steps`.

        Examples:
            >>> TrainConfig(epochs=2, min_steps=500).epochs_for(100)
            5
        """
        epochs_for_min_steps = math.ceil(self.min_steps / epoch_steps)
        return max(self.epochs, min(epochs_for_min_steps, _MOST_EPOCHS_FOR_MIN_STEPS))


@dataclass(frozen=True)
class RuntimeConfig:
    """How the work is laid on the hardware. These may change when a run resumes."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of training's matrix products."""
    attention: Kernel = "auto"
    """The kernel that computes attention."""
    remat: bool = False
    """Whether to compute each layer again in the backward pass, to save memory."""
    row_tokens: Positive[int] = 400
    """How many moments and queries, or tokens, a row holds in training. Short rows stay in a CPU's cache."""
    rows_per_device: Positive[int] = 1
    """How many rows a device works on at once."""
    prefetch: Positive[int] = 2
    """How many steps are prepared ahead."""
    workers: Positive[int] = 1
    """How many processes pack the timeline network's steps on each host. With 1, a thread of the trainer does."""
    compile_cache: str = ""
    """A folder that keeps compiled programs."""
    profile_steps: NonNegative[int] = 0
    """How many steps to trace into `RUN/profile`."""
    tensorboard: bool = False
    """Whether to write scalars to `RUN/tensorboard`."""
    distributed: bool = False
    """Whether to train on every host of a slice."""
    coordinator: str = ""
    """Host 0's address as `HOST:PORT`, where JAX cannot detect it."""
    hosts: NonNegative[int] = 0
    """With a coordinator, how many hosts there are."""
    host_index: int = -1
    """With a coordinator, this host's number, from 0."""


@dataclass(frozen=True)
class EvalConfig:
    """How vectors are scored. docs/evaluation.md explains these."""

    bootstraps: Positive[int] = 1000
    """How many resamples each confidence interval rests on."""
    shots: tuple[Positive[int], ...] = (8, 32, 128)
    """How many positive cases the few-shot training sets have."""
    draws: Positive[int] = 50
    """How many few-shot training sets of each size are drawn."""
    outcome_codes: str = ""
    """Codes, or a file of them, to predict in place of heart failure's."""
    seeds: Positive[int] = 1
    """How many seeds each method is trained at. Their scores are averaged."""
    baseline_steps: Positive[int] = 1000
    """How many steps each baseline trains for. The view tables of the fusions get a quarter."""
    hierarchy: str = ""
    """Multi-level CCS files for the `gram` baseline, in place of ICD prefixes."""
    history_events: Positive[int] = 30_000_000
    """How many events the histories of a task's cases may hold in all. Beyond that, each patient gives fewer cases."""
    store_rows: Positive[int] = 4_000_000
    """How many rows of a store are loaded. Of a larger one, a random sample of the patients is evaluated."""
    label_kind: LabelKind = "auto"
    """What kind of label a file holds, where its columns and values would be taken for another."""
    horizons: tuple[Positive[float], ...] = ()
    """The durations by which a time-to-event label's risk is given. By default they are the quartiles of the events."""
    hour: Positive[float] = 24.0
    """The hour of a stay at which `in_hospital_death` and `long_stay` are asked."""
    long_stay_days: Positive[float] = 7.0
    """A stay is long if it lasts more days than this."""
    fitted_patients: Literal["refuse", "skip", "score"] = "refuse"
    """What the evaluation of a predictor does with patients that it, or its model, was fitted on."""


@dataclass(frozen=True)
class FitConfig:
    """How a predictor's network is fine-tuned. docs/predictors.md explains these."""

    epochs: Positive[int] = 10
    """The most passes over the labelled training cases."""
    patience: Positive[int] = 4
    """Fine-tuning stops after this many checks in a row without a lower validation loss."""
    check_every: Positive[int] = 50
    """How many steps lie between checks, or fewer if an epoch is shorter. Each check saves a checkpoint."""
    batch_size: Positive[int] = 64
    """How many cases a step has, over all devices."""
    learning_rate: Positive[float] = 0.001
    """The learning rate of the network and the head."""
    average: BelowOne = 0.98
    """The decay of a moving average of the weights, which is what is checked and kept. 0 keeps none."""
