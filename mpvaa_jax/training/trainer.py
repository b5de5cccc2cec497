"""Trains a run folder to its end, from wherever it stands."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax

from mpvaa_jax.config import Config
from mpvaa_jax.embedding.model import Model, build_network, check_vocabulary
from mpvaa_jax.embedding.tables import store_embeddings, vector_table
from mpvaa_jax.errors import InputError, TrainingError, warn
from mpvaa_jax.files import check_writable
from mpvaa_jax.progress import reporter
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.runs.lock import locked
from mpvaa_jax.training import hardware
from mpvaa_jax.training.feed import Feeder, Sampler, Topology
from mpvaa_jax.training.initial import first_params
from mpvaa_jax.training.journal import Journal, check_tensorboard, resumed_state
from mpvaa_jax.training.loop import Loop
from mpvaa_jax.training.phases import plan_phases
from mpvaa_jax.training.repair import latest_checkpoint, repair_best
from mpvaa_jax.training.start import check_not_shortened, check_own, check_resumable, prepare
from mpvaa_jax.views.cuts import cuts_at
from mpvaa_jax.views.histories import warn_about_long
from mpvaa_jax.views.timeline import Timeline, encode


def train_run(
    cohort: Cohort,
    config: Config,
    run: RunFolder,
    on_start: Callable[[], None] = lambda: None,
    *,
    store_vectors: bool = True,
) -> Model:
    """`on_start` runs once the folder is this process's own, before a new run is written to it."""
    topology = hardware.connect(config.runtime)
    if config.runtime.tensorboard:
        check_tensorboard()
    with contextlib.ExitStack() as held:
        timeline = None
        with _failing_together("Host 0 could not open the run folder"):
            if topology.host == 0:
                timeline = _claim(run, cohort, config, held, on_start)
        if topology.host:
            check_resumable(RunFolder.open(run.path), cohort, config)
        timeline = timeline or encode(cohort, run.vocabulary, config.views)
        trained = _fit(run, timeline, config, topology)
        hardware.from_every_host(0)
        model = Model.restore(run.path)
        if topology.host == 0 and store_vectors:
            stored = run.embeddings.latest()
            if trained or stored is None or stored[0] != model.step:
                batches = model.batches_at(timeline, *cuts_at(cohort, "patients"))
                store_embeddings(run, model.step, vector_table(model.vectors(batches), batches.ids))
        hardware.from_every_host(0)
    return model


@contextlib.contextmanager
def _failing_together(problem: str) -> Iterator[None]:
    """Makes every host stop if one fails inside the block. The others would wait for it forever."""
    try:
        yield
    except Exception:
        hardware.from_every_host(1)
        raise
    if any(hardware.from_every_host(0)):
        raise InputError(f"{problem}. Its own message says why.")


def _claim(
    run: RunFolder, cohort: Cohort, config: Config, held: contextlib.ExitStack, on_start: Callable[[], None]
) -> Timeline:
    """Locks the folder, and starts a run in it or checks that its run may go on."""
    check_own(run)
    check_writable(run.path)
    # A run that has saved nothing yet starts anew, so a failed first launch never stands in the next one's way.
    start = None if run.started and run.holds_results else prepare(cohort, config)
    run.path.mkdir(parents=True, exist_ok=True)
    held.enter_context(locked(run.path))
    if start and not (run.started and run.holds_results):
        start.store(run, on_start)
        return start.timeline
    check_resumable(run, cohort, config)
    run.log()  # A damaged log is refused now, and not after the cohort is encoded.
    timeline = encode(cohort, run.vocabulary, config.views)
    training = cohort.patient_ids.map(run.parts) == "train"
    check_not_shortened(run, config, Sampler(timeline, training, config).steps)
    return timeline


def _record_changes(run: RunFolder, cohort: Cohort, config: Config) -> None:
    """Stores the settings, and the place of the records, that a run resumes with."""
    if config != run.config:
        run.write("config.json", dataclasses.asdict(config))
    if cohort.origin.get("path") not in (None, run.source.get("path")):
        run.write("patients/source.json", run.source | cohort.origin)


def _fit(run: RunFolder, timeline: Timeline, config: Config, topology: Topology) -> bool:
    """Says whether the run's model may have changed."""
    parts = timeline.cohort.patient_ids.map(run.parts).to_numpy()
    sampler, validation = (Sampler(timeline, parts == part, config) for part in ("train", "validation"))
    feeder = Feeder(timeline, run.profile, config, topology, sampler.size)
    network = build_network(config, run.vocabulary, run.profile)
    phases = plan_phases(network, sampler.steps, pretrain=not config.train.init_from)

    with _failing_together("A host could not read the run's checkpoints"):
        step, item = latest_checkpoint(run)
        repaired = False
        if item:
            check_vocabulary(run, item["params"])
        if topology.host == 0:
            _record_changes(run, timeline.cohort, config)
            repaired = step >= phases[-1].steps.start + sampler.steps and repair_best(run)
    if len(set(hardware.from_every_host(step))) > 1:
        raise TrainingError(f"The hosts see different checkpoints in {run.path}. It must be shared by all of them.")
    if step >= phases[-1].steps.stop:
        reporter().say(f"{run.path} is finished at step {step:,}. Raise train.epochs to train it further.")
        return repaired
    _describe(timeline, sampler, validation, config, topology, step)

    journal = Journal(run, step if item else -1, writes=topology.host == 0, tensorboard=config.runtime.tensorboard)
    with contextlib.closing(journal), hardware.stop_requests() as stop_request:
        if item:
            params = item["params"]
        else:
            params = first_params(network, feeder.layout, timeline, parts == "train", sampler.cuts, journal)
        loop = Loop(config, sampler, feeder, validation.cuts, journal, stop_request, str(run.path / "profile"))
        for phase in phases:
            if step < phase.steps.stop:
                state = resumed_state(phase, item) if item and step > phase.steps.start else phase.start(params)
                state = loop.run(phase, state, step)
                params, step, item = state.params | state.frozen, phase.steps.stop, None
    return True


def _describe(
    timeline: Timeline, sampler: Sampler, validation: Sampler, config: Config, topology: Topology, step: int
) -> None:
    cohort, devices = timeline.cohort, topology.devices * topology.hosts
    rule = f" with {config.train.min_visits} or more visits" if config.train.min_visits > 1 else ""
    reporter().say(
        f"{f'Resuming at step {step:,}' if step else 'Training'} on {sampler.patients:,} patients{rule}, validating on "
        f"{validation.patients:,}: {len(timeline.vocabulary.codes) - 1:,} codes, {sampler.steps:,} steps an epoch, "
        f"{devices} {jax.default_backend()} device{'s' * (devices > 1)}."
    )
    warn_about_long(timeline, sampler.cuts)
    for view in config.model.views:
        if not len(timeline.features[view].value):
            rows = {"dem": 0, "lab": len(cohort.labs), "notes": len(cohort.notes)}[view]
            why = "no feature has views.min_term_patients patients" if rows else "the cohort has no such records"
            warn(f"The {view} view is off: {why}.")
    if len(timeline.unknown):
        reporter().say(
            f"{len(timeline.unknown):,} of {len(cohort.codes):,} (visit, code) pairs are outside the training "
            "patients' vocabulary, and are read as one unknown code."
        )
