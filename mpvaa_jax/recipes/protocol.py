"""What a recipe must provide. Training, embedding and analysis ask it, and never test which recipe it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from mpvaa_jax.config import Config, View
from mpvaa_jax.errors import InputError
from mpvaa_jax.recipes.axes import Params, VocabularyAxes
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.explaining import Explainer
from mpvaa_jax.recipes.questions import Condition, Questions
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import TokenFilter
from mpvaa_jax.views.vocabulary import Vocabulary

_NO_RISKS = "Only the timeline network gives risks. Train with the `default` config."
AnyBatch = Any
"""A recipe's own batch: a NamedTuple of arrays that has `index`, `mask`, `patient`, `arrays` and `from_arrays`."""
AnyProfile = Any
"""A recipe's own dataclass of the sizes that fix the shape of its batches. A run stores it as shapes.json."""
Losses = dict[str, Any]
"""One number for each loss, by the loss's name."""
Run = Callable[..., Any]
"""Calls a function with some arguments, perhaps in another process, and gives its result."""


def run_here(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function in this process."""
    return function(*args)


class Keys(NamedTuple):
    """The random keys of one row of one training step."""

    mix: PRNGKeyArray
    """For λ. Every row of a step has the same one, and folds each patient's id into it."""
    dropout: PRNGKeyArray


class Encoding(Protocol):
    """What a network makes of one batch."""

    @property
    def vector(self) -> Float[Array, "slots width"]:
        """The patient vectors, which are zero in empty slots."""

    @property
    def parts(self) -> Float[Array, "slots parts width"]:
        """Terms that add up to `vector`, in the order of `Recipe.part_names`."""

    @property
    def pooled(self) -> Float[Array, "views slots pooled"]:
        """Each view's pooled vector."""

    @property
    def forecast(self) -> Float[Array, "slots codes"] | None:
        """Logits whose softmax is each code's share of the codes that come next, or None if there is no forecast."""


@dataclass(frozen=True)
class Topology:
    """The devices that a run trains on."""

    devices: int = 1
    """How many this host has."""
    hosts: int = 1
    host: int = 0
    """This host's number, from 0."""


class Round(NamedTuple):
    """What this host's devices work on at once."""

    batch: AnyBatch
    """Its arrays have the leading axes [devices, rows]."""
    numbers: Int[Any, "*devices rows"]
    """Each row's number within its step, from which its dropout is drawn."""


class Work(NamedTuple):
    """One step. Gradients add up over its rounds."""

    rounds: list[Round]
    totals: Losses
    """What each loss's sum is divided by, counted over all hosts."""
    tokens: int
    """How many real tokens all hosts read, for the log."""
    sizes: tuple[int, ...] = ()
    """In a share, a small number for each round, rising. Rounds with the same number have the same shape."""
    blank_round: Callable[[int], Round] | None = None
    """Makes a round of such a shape that is all padding. If it is set, the work is only a share: its totals and
    tokens are this host's alone, and other hosts may have more rounds."""


class Feed(Protocol):
    """The work of each step. It is a pure function of the seed and the step, which makes resuming exact."""

    patients: int
    """How many patients are trained on."""
    validation_patients: int
    validation_parts: int
    epoch_steps: int
    packs_on_workers: bool = False
    """Whether its work makes use of `run`, and may be packed on several threads at once."""

    def training_work(self, step: int, phase_step: int, run: Run = run_here) -> Work:
        """Packs this host's rows of one step.

        `step` counts from the start of the run, and `phase_step` from that of its phase. `run` calls the function that
        does the packing, perhaps in a worker process.
        """

    def validation_work(self, part: int, run: Run = run_here) -> Work:
        """Packs some of the validation examples. The parts fit in memory, and hold every example once."""

    def refit(self, params: Params) -> Params:
        """Fits, at the end of each epoch, the frozen parameters that must follow the trained ones.

        It gives new values for some top-level entries, of the same shapes.
        """
        return {}

    def warn_about_left_out(self) -> None:
        """Warns of any training records that the batches leave out."""

    def meaning_of_risks(self) -> str:
        """Says in a sentence or two what stands in for follow-up that the records do not give."""
        return ""

    def unknown_codes(self) -> int:
        """Counts how many times the cohort records a code that the vocabulary lacks."""
        return 0

    def row_shape(self) -> dict[str, int]:
        """Describes the usual shape of a training row."""
        return {}

    def filled_share(self, batch: AnyBatch) -> tuple[int, int]:
        """Counts the places of some rows that hold real data, and all of them. The rows may have leading axes."""
        return int(batch.mask.sum()), batch.mask.size

    def attention_operations(self, batch: AnyBatch) -> int:
        """Counts what attention would cost, with its gradient, if it scored only the pairs that attend."""
        return 0


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one objective and one optimizer.

    The last phase of a run is the one that counts epochs, is validated, and yields the model.
    """

    name: str
    """Its name in metrics.jsonl."""
    title: str
    """Its name on the progress bar."""
    steps: range
    """Counted from the start of the run."""
    loss_names: tuple[str, ...]
    row_losses: Callable[[Params, AnyBatch, Keys | None], Losses]
    """Gives each loss's sum over one row. Without keys it draws nothing, which is how validation runs."""
    optimizer: optax.GradientTransformation
    trains: Callable[[str], bool]
    """Says whether a top-level entry of the parameters is trained. The others are frozen."""
    average: float = 0.0
    """The decay of a moving average of the weights, or 0 for none."""


class Donor(NamedTuple):
    """The model that a new run starts from."""

    params: Params
    vocabulary: Vocabulary


class Recipe(Protocol):
    """A network, with its batches, its losses, its training phases and its initial weights.

    It is made from the settings, the vocabulary and what `measure` gave when the run started. In its methods,
    `training` marks the patients who may be learned from, and `mix` is each slot's λ.
    """

    profile_type: ClassVar[type]
    """The dataclass that `measure` returns."""
    vocabulary_axes: ClassVar[VocabularyAxes]
    network: nn.Module
    layout: Any
    """The usual shape of a batch when embedding."""
    part_names: tuple[str, ...]
    """The names of the terms of `Encoding.parts`. The views come first."""
    needs_codes: ClassVar[bool]
    """Whether it reads only visits that have a code. Otherwise it reads the whole stream, and embeds at any time."""
    forecasts: bool
    """Whether an `Encoding` has a forecast."""
    forecasts_next_visit: bool = False
    """Whether its training sees the next visit."""
    gives_risks: bool = False
    """Whether `questions` takes any."""
    can_train: ClassVar[bool] = True
    """It is false for a network that is kept only so that stored runs open."""

    def __init__(self, config: Config, vocabulary: Vocabulary, profile: AnyProfile) -> None: ...

    @staticmethod
    def complete_vocabulary(
        config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]
    ) -> Vocabulary:
        """Adds to a vocabulary whatever else the network needs to have fitted.

        It raises InputError if the cohort has nothing to train on, and so may `measure`.
        """
        return encoded.vocabulary

    @staticmethod
    def measure(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> AnyProfile:
        """Measures the sizes that fix the shape of a run's batches, as a `profile_type`."""

    def empty_views(self, encoded: EncodedCohort) -> list[View]:
        """Finds the views that the config asks for and the training cohort has nothing for."""
        return []

    @staticmethod
    def for_adapting(profile: AnyProfile, vocabulary: Vocabulary, donor: Vocabulary) -> AnyProfile:
        """Marks a run that starts from a trained network of today's kind. By default that changes nothing."""
        return profile

    def warn_about_gaps(self, encoded: EncodedCohort) -> None:
        """Warns about what the trained network cannot use of a cohort. By default there is nothing."""
        return

    def warn_about_keys(self, counts: Mapping[str, int], encoded: EncodedCohort) -> None:
        """Does what `warn_about_gaps` does, for a recipe that reads the stream and so can go a shard at a time."""
        return

    def warn_about_long(self, encoded: EncodedCohort, cuts: Cuts) -> None:
        """Warns of histories that `batches` would cut short. By default it cuts none."""
        return

    def feed(self, encoded: EncodedCohort, parts: Shaped[np.ndarray, " patients"], topology: Topology) -> Feed:
        """Plans the steps of training."""

    def phases(self, epoch_steps: int) -> list[Phase]:
        """Plans what is trained when. Each phase starts at the step where the one before it stops."""

    def param_shapes(self) -> Params:
        """Works out the shapes of what `initial_params` gives, and computes nothing. Only `mpvaa plan` needs it."""
        raise NotImplementedError

    def attention_notice(self) -> str:
        """Says why attention does not use the accelerator's own kernel, if the settings leave that to the program."""
        return ""

    def initial_params(
        self,
        encoded: EncodedCohort,
        training: Bool[np.ndarray, " patients"],
        donor: Donor | None,
        log: Callable[..., None],
    ) -> Params:
        """Makes the weights that a new run starts from.

        They are NumPy arrays. `donor` is the model of `train.init_from`, and `log(phase_name, **values)` adds a line to
        metrics.jsonl.
        """

    def batches(
        self,
        encoded: EncodedCohort,
        cuts: Cuts,
        ids: pd.Index,
        *,
        order: Int[np.ndarray, " cuts"] | None = None,
        batch_size: int | None = None,
        devices: int | None = None,
        keep: TokenFilter | None = None,
    ) -> Batches:
        """Packs histories for `encode`.

        It takes the cuts in `order`, with at most `batch_size` in a batch, and stacks as many batches as `devices`.
        `keep` says which tokens each history keeps. A number that is not kept may stay, as a typical one.
        """

    def blank_batch(self) -> AnyBatch:
        """Makes a batch that is all padding."""

    def encode(self, params: Params, batch: AnyBatch, mix: Float[Array, " slots"]) -> Encoding:
        """Runs the network up to the patient vectors. It is pure."""

    def questions(self, params: Params, events: Sequence[str], hours: Sequence[float]) -> Questions:
        """Turns events and durations into what `risks` takes.

        It raises InputError for an answer that the network cannot know, and by default it knows none.
        """
        raise InputError(_NO_RISKS)

    def conditions(self, params: Params, event: str) -> list[Condition]:
        """Says what an event is in the keys of the stream, as conditions of which any one is enough."""
        raise InputError(_NO_RISKS)

    def common_events(self, params: Params) -> list[str]:
        """Picks a few events on which the risks can be checked."""
        raise InputError(_NO_RISKS)

    def risks(
        self, params: Params, batch: AnyBatch, mix: Float[Array, " slots"], questions: Questions
    ) -> Float[Array, "slots events durations"]:
        """Answers what `questions` gave. It is pure."""
        raise NotImplementedError

    def states(self, params: Params, batch: AnyBatch) -> Float[Array, "views places hidden"]:
        """Runs the encoders alone. It is pure."""

    def reconstruction_losses(self, params: Params, batch: AnyBatch) -> Float[Array, " slots"]:
        """Scores how badly the decoder rebuilds each history. It is pure."""

    def code_vectors(self, params: Params) -> Float[np.ndarray, "codes code_width"]:
        """Gives each code a vector that says which codes it goes with."""

    def attention(self, params: Params, encoded: EncodedCohort, cut: Cuts) -> Float[np.ndarray, "views tokens tokens"]:
        """Gives each view's attention in one history: the last layer's weights, averaged over its heads."""

    def explainer(self, history: Batches) -> Explainer:
        """Opens one history to `explain`."""

    def unforecast_codes(self) -> Int[np.ndarray, " _codes"]:
        """Finds the codes whose entry in `Encoding.forecast` is only a stand-in."""
        return np.zeros(0, int)

    def describe(self) -> dict[str, str]:
        """Says what the network is and what it knows, as sentences by heading, for a model card."""
        return {}
