"""Trains the network together with the head, starting from the probe, until the validation loss stops falling.

Starting from a fitted probe keeps a random head from spoiling the network (Kumar et al. 2022, arXiv:2202.10054).
"""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Float, Shaped

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import Interrupted, TrainingError, warn
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import AnyBatch, Keys, Losses, Phase, Round, Work
from mpvaa_jax.runs.items import Series
from mpvaa_jax.tasks.kinds.base import Examples, FileKind
from mpvaa_jax.tasks.predictors.embedded_cases import EmbeddedCases
from mpvaa_jax.tasks.predictors.head import LabelHead
from mpvaa_jax.tasks.predictors.inputs import HeadInputs
from mpvaa_jax.training import hardware
from mpvaa_jax.training.state import State, checkpoint_of, first_state, replicate, resumed_state, to_host
from mpvaa_jax.training.step import Stepper

_LOSS = "label"
_FEWEST_ROWS = 4
"""A step has at least this many rows, since short rows are quicker."""

_HEAD = "label_head"
_HEAD_SIZE = 0.1
"""The head is trained at about the size of the network's weights, so that one learning rate suits both."""
_WARMUP_STEPS = 20
_CLIP_NORM = 1.0


class _LabelledRow(NamedTuple):
    """One of the model's batches, with each slot's `FileKind.loss_targets`, and whether it counts."""

    batch: AnyBatch
    targets: Shaped[np.ndarray, "*slots targets"]
    counts: Shaped[np.ndarray, "*slots"]


def _work(rows: list[_LabelledRow]) -> Work:
    """Deals a step's rows to the devices. A device that is left without one repeats a row, which does not count."""
    devices = jax.local_device_count()
    by_shape: dict[str, list[_LabelledRow]] = {}
    for row in rows:
        by_shape.setdefault(str(jax.tree.map(np.shape, row)), []).append(row)
    rounds = []
    for alike in by_shape.values():
        filler = alike[0]._replace(counts=np.zeros_like(alike[0].counts))
        for first in range(0, len(alike), devices):
            dealt = [*alike[first : first + devices], *[filler] * devices][:devices]
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves)[:, None], *dealt)
            rounds.append(Round(stacked, np.zeros((devices, 1), np.int32)))
    cases = sum(int(row.counts.sum()) for row in rows)
    return Work(rounds, {_LOSS: cases}, cases)


def _epoch_steps(
    model: Model, embedded: EmbeddedCases, targets: Float[np.ndarray, "train targets"], config: Config, epoch: int
) -> Iterator[Work]:
    """Packs every training case once, in an order that follows from the seed and the epoch."""
    cuts = embedded.cuts("train")
    order = np.random.default_rng([config.seed, epoch]).permutation(len(cuts))
    row_size = max(1, config.fit.batch_size // max(_FEWEST_ROWS, jax.local_device_count()))
    batches = model.recipe.batches(
        embedded.histories.encoded, cuts, pd.RangeIndex(len(cuts)), order=order, batch_size=row_size
    )
    step_of_case = np.argsort(order) // config.fit.batch_size
    for _, of_step in itertools.groupby(batches, lambda batch: step_of_case[batch.index[batch.mask][0]]):
        yield _work([_LabelledRow(batch, targets[batch.index].astype(np.float32), batch.mask) for batch in of_step])


class Tuned(NamedTuple):
    """A model and its calibrated head.

    Attributes:
        model: The model.
        head: The head.
        step: How many steps of fine-tuning they have had.
        checks: The `step`, the `validation_loss` and the primary metric at each check.
    """

    model: Model
    head: LabelHead
    step: int
    checks: list[dict[str, float]]


def _row_losses(
    inputs: HeadInputs, kind: FileKind, unit: float, params: Params, row: _LabelledRow, keys: Keys | None
) -> Losses:
    network = {name: weights for name, weights in params.items() if name != _HEAD}
    vectors = inputs.apply(network, row.batch, None if keys is None else keys.mix)
    scores = unit * (vectors @ params[_HEAD]["weights"] + params[_HEAD]["bias"])
    return {_LOSS: jnp.where(row.counts, kind.losses(scores, jnp.asarray(row.targets)), 0).sum()}


class _Tuner:
    """What stays the same throughout one fine-tuning."""

    def __init__(self, start: Tuned, embedded: EmbeddedCases, config: Config) -> None:
        self._start = start
        self._embedded = embedded
        self._config = config
        model, head, _, _ = start
        self._unit = float(np.sqrt(np.square(head.weights).mean())) / _HEAD_SIZE or 1.0
        self._validation = embedded.batches("validation")
        self.epoch_steps = math.ceil(len(embedded.rows("train")) / config.fit.batch_size)
        rate = config.fit.learning_rate
        schedule = optax.linear_schedule(rate / _WARMUP_STEPS, rate, _WARMUP_STEPS)
        pretraining = model.recipe.phases(self.epoch_steps)[-1]
        self.phase = Phase(
            name="finetuning",
            title="Fine-tuning",
            steps=range(config.fit.epochs * self.epoch_steps),
            loss_names=(_LOSS,),
            row_losses=functools.partial(_row_losses, embedded.inputs, head.kind, self._unit),
            optimizer=optax.chain(optax.clip_by_global_norm(_CLIP_NORM), optax.adam(schedule)),
            trains=lambda name: name == _HEAD or pretraining.trains(name),
            average=config.fit.average,
        )

    def first_params(self) -> Params:
        model, head, _, _ = self._start
        scaled = {"weights": head.weights / self._unit, "bias": head.bias / self._unit}
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), model.params | {_HEAD: scaled})

    def steps_from(self, epoch: int, done: int) -> Iterator[tuple[int, int, Work]]:
        """Yields each step after the first `done` of an epoch, with its epoch and how many of that are then done."""
        train = self._embedded.examples("train")
        head = self._start.head
        targets = head.kind.loss_targets(train.truth, head.scores(train.vectors))
        for number in range(epoch, self._config.fit.epochs):
            steps = enumerate(_epoch_steps(self._start.model, self._embedded, targets, self._config, number), 1)
            for count, work in itertools.islice(steps, done if number == epoch else 0, None):
                yield number, count, work

    def calibrated(self, params: Params, step: int) -> tuple[Tuned, dict[str, float]]:
        """Calibrates some weights on the validation cases, and measures them there."""
        network = {name: jax.tree.map(jnp.asarray, weights) for name, weights in params.items() if name != _HEAD}
        model = self._start.model
        vectors = self._embedded.inputs.of(self._validation, network)
        weights, bias = (self._unit * params[_HEAD][name].astype(float) for name in ("weights", "bias"))
        if not all(np.isfinite(array).all() for array in (vectors, weights, bias)):
            raise TrainingError(
                f"Fine-tuning diverged by step {step}. Lower fit.learning_rate, and choose a new --out."
            )
        truth = self._embedded.examples("validation").truth
        head = LabelHead(self._start.head.kind, weights, bias).calibrated(Examples(vectors, truth))
        scores = head.scores(vectors)
        targets = head.kind.loss_targets(truth, scores)
        loss = head.kind.losses(jnp.asarray(scores), jnp.asarray(targets)).mean()
        (quality,) = head.kind.primary(truth, head.kind.expected(scores), np.ones((len(truth), 1), np.float32))
        check = {"step": step, "validation_loss": float(loss), head.kind.primary_metric: float(quality)}
        return Tuned(model.with_params(network), head, step, []), check


class _Progress(NamedTuple):
    """Where fine-tuning stands, besides its state. A checkpoint stores it as the bytes of its JSON."""

    step: int
    epoch: int
    done_in_epoch: int
    checks: list[dict[str, float]]

    @property
    def best_check(self) -> int:
        return int(np.argmin([check["validation_loss"] for check in self.checks]))


def _begin(tuner: _Tuner, checkpoints: Series | None) -> tuple[State, Params, _Progress]:
    """Gives the state, the best weights so far and the progress: from the latest checkpoint, or else anew."""
    latest = checkpoints.latest() if checkpoints else None
    if latest:
        _, item = latest
        progress = _Progress(*json.loads(item["progress"].tobytes()))
        reporter().say(f"Resuming at step {progress.step:,}.")
        return resumed_state(tuner.phase, item), item["best"], progress
    params = tuner.first_params()
    _, check = tuner.calibrated(params, step=0)
    return first_state(tuner.phase, params), params, _Progress(0, 0, 0, [check])


def _check(tuner: _Tuner, state: State, best: Params, progress: _Progress) -> Params:
    """Adds a check of the replicated state to the progress, and gives the weights that are now the best."""
    params = to_host((state.average or state.params) | state.frozen)
    _, check = tuner.calibrated(params, progress.step)
    progress.checks.append(check)
    return params if progress.checks[progress.best_check] is check else best


def _save(checkpoints: Series, state: State, best: Params, progress: _Progress) -> None:
    item = checkpoint_of(to_host(state)) | {"best": best}
    item["progress"] = np.frombuffer(json.dumps(progress).encode(), np.uint8)
    checkpoints.append(progress.step, item, keep=2)


def fine_tune(start: Tuned, embedded: EmbeddedCases, config: Config, checkpoints: Series | None) -> Tuned:
    """Fine-tunes on all of this host's devices, or goes on from a checkpoint."""
    tuner = _Tuner(start, embedded, config)
    state, best, progress = _begin(tuner, checkpoints)
    stepper = Stepper(tuner.phase, config.seed)
    state = replicate(state)
    accumulator = stepper.empty_accumulator(state)
    reporter().say("Compiling the step of fine-tuning, which can take a minute or more.")
    check_every = min(config.fit.check_every, tuner.epoch_steps)
    with hardware.stop_requests() as stop_request, reporter().task("Fine-tuning", len(tuner.phase.steps)) as advance:
        for epoch, done, work in tuner.steps_from(progress.epoch, progress.done_in_epoch):
            if len(progress.checks) - 1 - progress.best_check >= config.fit.patience:
                break
            state, accumulator, _ = stepper.step(state, accumulator, work, progress.step)
            progress = _Progress(progress.step + 1, epoch, done, progress.checks)
            is_due = progress.step % check_every == 0
            if is_due:
                best = _check(tuner, state, best, progress)
            signal = stop_request()
            if checkpoints and (is_due or signal):
                _save(checkpoints, state, best, progress)
            advance(progress.step, f"validation {progress.checks[-1]['validation_loss']:.4f}")
            if signal:
                saved = ", which is saved. The same command resumes" if checkpoints else ""
                raise Interrupted(f"Stopped at step {progress.step}{saved}.", signal)
    if progress.checks[-1]["step"] < progress.step:
        best = _check(tuner, state, best, progress)

    step = int(progress.checks[progress.best_check]["step"])
    if not step:
        warn("Fine-tuning did not lower the validation loss, so the predictor keeps the model as it was.")
        return start._replace(checks=progress.checks)
    tuned, _ = tuner.calibrated(best, step)
    return tuned._replace(checks=progress.checks)
