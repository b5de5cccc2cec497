"""Trains a run folder to its end, from wherever it stands."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Shaped

from mpvaa_jax.config import Config
from mpvaa_jax.embedding.model import Model
from mpvaa_jax.embedding.vector_files import store_embeddings, vector_table
from mpvaa_jax.errors import TrainingError, warn
from mpvaa_jax.locks import locked
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.doubts import holding_doubts, repeat_doubts
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Donor, Feed, Recipe, Topology
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training import hardware
from mpvaa_jax.training.journal import Journal, check_tensorboard
from mpvaa_jax.training.loop import Loop
from mpvaa_jax.training.resume import (
    check_not_shortened,
    check_resumable,
    latest_checkpoint,
    owes_validation,
    repair_best,
)
from mpvaa_jax.training.start import check_run_folder, prepare
from mpvaa_jax.training.state import first_state, resumed_state
from mpvaa_jax.training.vectors import embedded_together
from mpvaa_jax.views.encoded import EncodedCohort, encode


def train_run(
    cohort: Cohort,
    config: Config,
    run: RunFolder,
    on_start: Callable[[], None] = lambda: None,
    *,
    store_vectors: bool = True,
) -> Model:
    """Starts or resumes a run, and trains it to its end. With several hosts, each calls this.

    `on_start` is called once the folder is this process's own, before a new run is written to it.
    """
    topology = hardware.connect(config.runtime)
    if config.runtime.tensorboard:
        check_tensorboard()
    if recipe_class(config).needs_codes and cohort.shard_count > 1:
        reporter().say("The history network trains from memory, so the whole store is loaded.")
        cohort = cohort.whole()
    with contextlib.ExitStack() as held:
        with hardware.failing_together("Host 0 could not open the run folder"):
            encoded = _claim(run, cohort, config, held, on_start) if topology.host == 0 else None
        if topology.host != 0:
            encoded = _reopen(RunFolder.open(run.path), cohort, config)
        if encoded is None:
            return Model.restore(run.path)
        hardware.share_compile_cache(config.runtime, run.path)
        changed = _fit(run, encoded, config, topology)
        hardware.wait_for_every_host()
        model = Model.restore(run.path)
        is_stale = topology.host == 0 and store_vectors and (changed or not _holds_vectors_of(run, model))
        if any(hardware.from_every_host(is_stale)):
            _store_vectors(run, model, cohort)
    return model


def _store_vectors(run: RunFolder, model: Model, cohort: Cohort) -> None:
    # Training has said what the model cannot use of these records.
    with holding_doubts(), embedded_together(model, cohort, run.path / "patients") as written:
        if written is not None:
            vectors = np.zeros((len(written.ids), written.width), np.float32)
            first = 0
            for block in written.blocks():
                vectors[first : first + len(block)] = block
                first += len(block)
            store_embeddings(run, model.step, vector_table(vectors, written.ids))


def _holds_vectors_of(run: RunFolder, model: Model) -> bool:
    stored = run.embeddings.latest()
    return stored is not None and stored[0] == model.step


def _claim(
    run: RunFolder, cohort: Cohort, config: Config, held: contextlib.ExitStack, on_start: Callable[[], None]
) -> EncodedCohort | None:
    """Locks the folder for as long as `held` is open, and starts a run in it or does as `_reopen` does."""
    check_run_folder(run)
    # A run that has saved nothing yet starts anew, so a failed first launch never stands in the next one's way.
    start = None if run.started and run.holds_results else prepare(cohort, config)
    run.path.mkdir(parents=True, exist_ok=True)
    held.enter_context(locked(run.path))
    # Another trainer may have come and gone while this one prepared.
    if start is None or (run.started and run.holds_results):
        return _reopen(run, cohort, config)
    start.store(run, on_start)
    return start.encoded


def _reopen(run: RunFolder, cohort: Cohort, config: Config) -> EncodedCohort | None:
    """Checks that a run may go on, and encodes its records. It gives None for a run that is to be left as it is."""
    if not check_resumable(run, cohort, config):
        return None
    return encode(cohort, run.vocabulary, config.views)


def _record_changes(run: RunFolder, cohort: Cohort, config: Config) -> None:
    """Stores the settings, and the place of the records, that a run resumes with."""
    if config != run.config:
        run.write("config.json", dataclasses.asdict(config))
    if cohort.origin.get("path") not in (None, run.source.get("path")):
        run.write("patients/source.json", run.source | cohort.origin)


def _fit(run: RunFolder, encoded: EncodedCohort, config: Config, topology: Topology) -> bool:
    """Trains whatever is left, and says whether the run's model may have changed."""
    config = config.replace({"model.views": run.config.model.views})
    recipe = recipe_class(config)(config, run.vocabulary, run.profile)
    parts = encoded.cohort.patient_ids.map(run.parts).to_numpy()
    feed = recipe.feed(encoded, parts, topology)
    phases = recipe.phases(feed.epoch_steps)
    last_phase = phases[-1]

    repaired = False
    with hardware.failing_together("A host could not resume the run"):
        check_not_shortened(run, config, feed.epoch_steps)
        step, checkpoint = latest_checkpoint(run)
        owes = owes_validation(run, step)
        if topology.host == 0:
            _record_changes(run, encoded.cohort, config)
            has_ended_an_epoch = step - owes >= last_phase.steps.start + feed.epoch_steps
            repaired = has_ended_an_epoch and repair_best(run)
    if len(set(hardware.from_every_host(step))) > 1:
        raise TrainingError(f"The hosts see different checkpoints in {run.path}. It must be shared by all of them.")
    if step - owes >= last_phase.steps.stop:
        reporter().say(f"{run.path} is finished at step {step:,}. Raise train.epochs to train it further.")
        return repaired
    _describe(recipe, encoded, feed, config, topology, step)

    journal = Journal(
        run, step if checkpoint else -1, writes=topology.host == 0, tensorboard=config.runtime.tensorboard
    )
    with contextlib.closing(journal), hardware.stop_requests() as stop_request:
        params = checkpoint["params"] if checkpoint else _initial_params(recipe, encoded, parts, config, journal)
        loop = Loop(config, feed, journal, stop_request, str(run.path / "profile"))
        for phase in phases:
            if step - owes >= phase.steps.stop:
                continue
            if checkpoint and step > phase.steps.start:
                state = resumed_state(phase, checkpoint)
            else:
                state = first_state(phase, params)
            checkpoint = None
            state = loop.run(phase, state, step, is_last=phase is last_phase, owes_validation=owes)
            params = state.params | state.frozen
            step = phase.steps.stop
    return True


def _initial_params(
    recipe: Recipe, encoded: EncodedCohort, parts: Shaped[np.ndarray, " patients"], config: Config, journal: Journal
) -> Params:
    reporter().say("Compiling the network, and making its initial weights.")
    donor = None
    if config.train.init_from:
        model = Model.restore(config.train.init_from)
        donor = Donor(model.params, model.vocabulary)
    training = parts == "train"
    log_at_step_zero = functools.partial(journal.log, 0)
    return hardware.from_first_host(recipe.initial_params(encoded, training, donor, log_at_step_zero))


def _describe(
    recipe: Recipe, encoded: EncodedCohort, feed: Feed, config: Config, topology: Topology, step: int
) -> None:
    """Says what is about to be trained on, and warns of what cannot be used."""
    cohort = encoded.cohort
    devices = topology.devices * topology.hosts
    action = f"Resuming at step {step:,}" if step else "Training"
    rule = f" with {config.train.min_visits} or more visits" if config.train.min_visits > 1 else ""
    reporter().say(
        f"{action} on {feed.patients:,} patients{rule}, validating on {feed.validation_patients:,}: "
        f"{len(encoded.vocabulary.codes) - 1:,} codes, {feed.epoch_steps:,} steps an epoch, "
        f"{devices} {jax.default_backend()} {'devices' if devices > 1 else 'device'}."
    )
    if recipe.attention_notice():
        reporter().say(recipe.attention_notice())
    if feed.meaning_of_risks():
        reporter().say(feed.meaning_of_risks())
    repeat_doubts(cohort)
    feed.warn_about_left_out()
    records = {"dem": 0, "lab": cohort.sizes["labs"], "notes": cohort.sizes["notes"]}
    for view in recipe.empty_views(encoded):
        why = (
            "no feature has views.min_term_patients patients"
            if records.get(view, 1)
            else "the cohort has no such records"
        )
        warn(f"The {view} view is off: {why}.")
    if feed.unknown_codes():
        reporter().say(
            f"{feed.unknown_codes():,} recorded codes are outside the training patients' vocabulary, "
            "and are read as one unknown code."
        )
