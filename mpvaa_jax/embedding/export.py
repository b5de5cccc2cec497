"""A folder for sharing: the model without what is rare, its card and its serialised function."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mpvaa_jax.config import Config, DataConfig, EvalConfig, RuntimeConfig
from mpvaa_jax.embedding.model import Model
from mpvaa_jax.embedding.saving import check_new_folder, new_folder
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike
from mpvaa_jax.migrations.vocabularies import measured_patients
from mpvaa_jax.model.platforms import tracing_for
from mpvaa_jax.recipes.questions import Questions
from mpvaa_jax.runs.folder import RunFolder, library_versions
from mpvaa_jax.views.events import EventVocabulary, blur_quantiles
from mpvaa_jax.views.projections import vector_key
from mpvaa_jax.views.vocabulary import Vocabulary

PLATFORMS = ("cpu", "cuda", "tpu")
FUNCTION_FILE = "embed.jaxexport"
RISK_FILE = "risk.jaxexport"
_CARD = """# MPVAA model

Vectors of width {width} for patients, from the Mixed Pooling Multi-View Attention Autoencoder
(Chowdhury et al. 2019, arXiv:1910.06456). Made with mpvaa-jax {version}.

- **Trained on:** {origin}, for {step:,} steps, without outcome labels.
{network}- **Rare terms:** each code, lab item, note term or other event that it knows occurs in at least
  {fewest} training patient(s).
- **Use:** research. It is not a medical device, and may not carry over to other hospitals, periods or coding systems.
- **Evaluation:** none is included. Run `mpvaa eval` on patients that it did not train on.

## Privacy

This folder holds no patient id, patient vector, data path or sentence of a note. It does hold weights that
were learned from patients, and the vocabulary: codes and other kinds of event, their names, bins and quantiles of
their numbers, words, terms and pairs of them from notes, with counts of patients, and the mean and the principal
directions of each view of vectors. {quantiles}
There is no formal privacy guarantee. Read `vocabulary.json`, and check your data use agreement, before you share it.

## Use

`mpvaa_jax.restore(folder)` opens it. `{function}` is the embedding function with its weights, lowered
for {platforms}. `jax.export.deserialize(bytearray(data)).call(arrays)` runs it without mpvaa-jax,
where `arrays` is `batch.arrays()` for a batch of this model's `batches(cohort)`. It takes only the usual shape
of batch, and not the larger one that a very long history gets.
{risks}"""
_RISK_USE = f"""
`{RISK_FILE}` gives risks in the same way, with `call(arrays, model.questions(events, within).arrays())`.
"""
_EXACT_QUANTILES = "A quantile is a value that some patient\nhad, and the outermost may be one patient's extreme."
_BLURRED_QUANTILES = (
    "The quantiles of rare items, and the\nouter ones of the others, are estimates and no patient's values."
)


def _without_rare(vocabulary: Vocabulary, fewest: int) -> Vocabulary:
    """Leaves out the codes, features and phrases that fewer than `fewest` training patients have."""
    common_codes = [code for code, patients in enumerate(vocabulary.patients) if code and patients >= fewest]
    if not common_codes and vocabulary.events is None:
        raise InputError(f"No code occurs in {fewest} training patients. Lower min_patients.")
    kept = [0, *common_codes]  # Code 0 is the unknown code.
    new_number = {code: number for number, code in enumerate(kept)}
    features = {}
    for view, counts in vocabulary.features.items():
        # The demographic bins come from the config, and say nothing about anyone.
        features[view] = {name: patients for name, patients in counts.items() if patients >= fewest or view == "dem"}
    # An item's bins stay only if enough patients have a number for it, however common its results in words are.
    lab_items = {name.rpartition("=")[0] for name in features["lab"] if "=text:" not in name}
    dictionary = {}
    for phrase, codes in vocabulary.dictionary.items():
        kept_codes = [new_number[code] for code in codes if code in new_number]
        if kept_codes or fewest == 1 or f"concept:{phrase}" in features["notes"]:
            dictionary[phrase] = kept_codes
    kept_keys = [vocabulary.codes[code] for code in kept]
    events = vocabulary.events
    if events:
        measured = measured_patients(events.patients, vocabulary.features["lab"]) | events.measured
        events = _without_rare_events(events, kept_keys, measured, fewest)
    in_use = {*(f"lab//{item}" for item in lab_items), *(events.patients if events else ())}
    return dataclasses.replace(
        vocabulary,
        codes=kept_keys,
        names=[vocabulary.names[code] for code in kept],
        patients=[vocabulary.patients[code] for code in kept],
        features=features,
        lab_edges={item: edges for item, edges in vocabulary.lab_edges.items() if item in lab_items},
        dictionary=dictionary,
        events=events,
        projections={view: own for view, own in vocabulary.projections.items() if vector_key(view) in in_use},
        units=vocabulary.units and {key: unit for key, unit in vocabulary.units.items() if key in in_use},
    )


def _without_rare_events(
    events: EventVocabulary, codes: list[str], measured: dict[str, int], fewest: int
) -> EventVocabulary:
    patients = {key: count for key, count in events.patients.items() if count >= fewest}
    kept = {*codes, *patients}
    targets = [key for key in events.targets if key in kept]
    if not targets:
        raise InputError(f"No code or other event occurs in {fewest} training patients. Lower min_patients.")
    quantiles = {key: values for key, values in events.quantiles.items() if key in kept and measured[key] >= fewest}
    if fewest > 1:
        quantiles = {key: blur_quantiles(values, measured[key], fewest) for key, values in quantiles.items()}
    counts = {key: count for key, count in events.measured.items() if key in quantiles}
    names = events.names and {key: name for key, name in events.names.items() if key in kept}
    return EventVocabulary(patients, quantiles, targets, events.views, counts, names, events.prefixes)


def _without_paths(config: Config) -> Config:
    grouping = config.views.grouping if config.views.grouping in ("", "icd3") else "stored in the vocabulary"
    config = dataclasses.replace(config, data=DataConfig(), runtime=RuntimeConfig(), eval=EvalConfig())
    return config.replace({"split.file": "", "train.init_from": "", "views.grouping": grouping})


def _card(model: Model, fewest: int, *, synthetic: bool) -> str:
    return _CARD.format(
        width=model.width,
        version=library_versions()["mpvaa-jax"],
        origin="synthetic records" if synthetic else "health records that are not named here",
        step=model.step,
        network="".join(f"- **{heading}:** {text}\n" for heading, text in model.recipe.describe().items()),
        fewest=fewest,
        quantiles=_BLURRED_QUANTILES if fewest > 1 else _EXACT_QUANTILES,
        function=FUNCTION_FILE,
        risks=_RISK_USE if model.recipe.gives_risks else "",
        platforms=", ".join(PLATFORMS),
    )


def export_model(model: Model, out: PathLike, min_patients: int) -> Model:
    """Does the work of `mpvaa.export` for a model."""
    target = check_new_folder(out)
    source = RunFolder(model.path).source if model.path else {}
    with new_folder(target, last="run.json") as folder:
        write_export(model, folder, min_patients, synthetic=bool(source.get("synthetic")))
        restored = Model.restore(folder)
    return dataclasses.replace(restored, path=str(target))


def write_export(model: Model, folder: Path, min_patients: int, *, synthetic: bool) -> None:
    """Writes the files of an export."""
    if min_patients < 1:
        raise InputError(f"min_patients must be at least 1, not {min_patients}.")
    vocabulary = _without_rare(model.vocabulary, min_patients)
    params = model.recipe.vocabulary_axes.carry_over(model.params, model.vocabulary, vocabulary)
    shared = Model(_without_paths(model.config), vocabulary, model.profile, params, model.step)
    shared.write_into(RunFolder(folder))
    (folder / "README.md").write_text(_card(shared, min_patients, synthetic=synthetic))
    _write_functions(shared, folder)


def _write_functions(model: Model, folder: Path) -> None:
    blank = model.recipe.blank_batch()

    def embed(arrays: dict[str, Any]) -> Any:
        return model.apply(model.params, blank.from_arrays(arrays))

    def risk(arrays: dict[str, Any], questions: dict[str, Any]) -> Any:
        return model.apply_risk(model.params, blank.from_arrays(arrays), Questions(**questions))

    (folder / FUNCTION_FILE).write_bytes(_serialised(embed, blank.arrays()))
    if model.recipe.gives_risks:
        (folder / RISK_FILE).write_bytes(_serialised(risk, blank.arrays(), _any_questions().arrays()))


def _any_questions() -> Questions:
    """Describes questions of any size."""
    listed, members, events, most, durations = jax.export.symbolic_shape("listed, members, events, most, durations")
    array = jax.ShapeDtypeStruct
    return Questions(
        target=array((listed,), np.int32),
        group=array((listed,), np.int32),
        second_share=array((members,), np.float32),
        lead=array((members,), np.int32),
        member=array((events, most), np.int32),
        includes_death=array((events,), bool),
        hours=array((durations,), np.float32),
    )


def _serialised(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Lowers a function, with the weights that it uses, for every platform. Each gets its own way to compute."""
    branches = {"cpu": tracing_for("cpu")(function), "default": tracing_for("tpu")(function)}
    on_any = functools.partial(jax.lax.platform_dependent, **branches)
    # By default a program records the files that it was traced from, which are paths of this machine.
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        exported = jax.export.export(jax.jit(on_any), platforms=PLATFORMS)(*arguments)
        return bytes(exported.serialize())
    finally:
        jax.config.update(setting, before)
