"""What training writes: checkpoints, the best parameters, metrics.jsonl and TensorBoard scalars."""

import importlib.util
import math
from typing import Any

import jax
import numpy as np

from mpvaa_jax.errors import InputError, TrainingError
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training.state import State, checkpoint_of, to_host

OWES_VALIDATION = "stopped_before_validation"
"""Marks the line of the log at which a signal stopped a run, before the end of an epoch was validated."""
_CHECKPOINTS_KEPT = 2


def not_finite(step: int, what: str = "The loss") -> TrainingError:
    """Words the error for training that has diverged."""
    return TrainingError(
        f"{what} is not finite at step {step}, so training stopped. The last good checkpoint is kept. "
        "Start a new run with a lower train.learning_rate, or with train.clip_norm set."
    )


def _finite_on_host(tree: Any, step: int) -> Any:
    tree = to_host(tree)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise not_finite(step, "A weight or an optimizer's moment")
    return tree


def check_tensorboard() -> None:
    """Checks that TensorBoard's scalars can be written."""
    if importlib.util.find_spec("tensorboardX") is None:
        raise InputError("runtime.tensorboard needs the extra: pip install 'mpvaa-jax[tensorboard]'.")


class Journal:
    """Records a run's progress. Every host keeps one, and only one of them touches the run folder.

    `step` is the step that training resumes from, or -1 for a new run. What was logged after it is dropped, since it is
    about to be done again.
    """

    def __init__(self, run: RunFolder, step: int, *, writes: bool, tensorboard: bool) -> None:
        self._run = run
        self._writes = writes
        self._records: list[dict[str, Any]] = []
        self._best_loss = math.inf
        self._board = None
        if not writes:
            return
        self._records = [record for record in run.log() if record["step"] <= step]
        if stored := run.best.latest():
            _, best = stored
            self._best_loss = float(best["loss"])
        if tensorboard:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, phase: str, **values: float) -> None:
        """Adds a line to the log. It reaches metrics.jsonl at the next `flush` or `checkpoint`."""
        self._records.append({"step": step, "phase": phase} | values)
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"{phase}/{name}", value, step)

    def flush(self) -> None:
        """Writes metrics.jsonl."""
        if self._writes:
            self._run.write_log(self._records)

    def save_if_best(self, step: int, params: Params, loss: float | None) -> None:
        """Saves the parameters in `best/` if their validation loss is the lowest so far, or if nothing is validated."""
        if self._writes and (loss is None or loss < self._best_loss):
            self._best_loss = math.inf if loss is None else loss
            self._run.best.replace(step, {"params": _finite_on_host(params, step), "loss": self._best_loss})

    def checkpoint(self, step: int, state: State) -> None:
        """Saves the log, and the state to resume from."""
        if self._writes:
            checkpoint = checkpoint_of(_finite_on_host(state, step))
            self.flush()
            self._run.checkpoints.append(step, checkpoint, keep=_CHECKPOINTS_KEPT)

    def close(self) -> None:
        """Ends TensorBoard's file."""
        if self._board:
            self._board.close()
