"""What training writes: checkpoints, the best parameters, metrics.jsonl and TensorBoard scalars."""

import math
from typing import Any

import jax
import numpy as np

from mpvaa_jax.embedding.model import Params
from mpvaa_jax.errors import InputError, TrainingError
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training.phases import Phase
from mpvaa_jax.training.step import State, to_host


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def resumed_state(phase: Phase, item: dict[str, Any]) -> State:
    state = phase.start(item["params"])
    leaves = [item["optimizer"][path] for path in _by_path(state.optimizer)]
    average = state.average and {name: item["average"][name] for name in state.average}
    return state._replace(optimizer=jax.tree.unflatten(jax.tree.structure(state.optimizer), leaves), average=average)


class Journal:
    """Every host keeps one, and only the one that `writes` touches the run folder."""

    def __init__(self, run: RunFolder, step: int, *, writes: bool, tensorboard: bool) -> None:
        self._run, self._writes = run, writes
        # What was logged after the checkpoint is about to be done again.
        self.records = [record for record in run.log() if record["step"] <= step] if writes else []
        best = run.best.latest() if writes else None
        self._best = float(best[1]["loss"]) if best else math.inf
        self._board = None
        if tensorboard and writes:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, phase: str, **values: float) -> None:
        self.records.append({"step": step, "phase": phase} | values)
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"{phase}/{name}", value, step)

    def flush(self) -> None:
        if self._writes:
            self._run.write_log(self.records)

    def offer(self, step: int, params: Params, loss: float | None) -> None:
        """Keeps the parameters if they are the best so far. Without a validation loss the latest are."""
        if self._writes and (loss is None or loss < self._best):
            self._best = math.inf if loss is None else loss
            self._run.best.replace(step, {"params": _finite(to_host(params), step), "loss": self._best})

    def checkpoint(self, step: int, state: State) -> None:
        if not self._writes:
            return
        state = _finite(to_host(state), step)
        item = {"params": state.params | state.frozen, "optimizer": _by_path(state.optimizer)}
        self.flush()
        self._run.checkpoints.append(
            step, item | ({"average": state.average | state.frozen} if state.average else {}), keep=2
        )

    def close(self) -> None:
        if self._board:
            self._board.close()


def not_finite(step: int, what: str = "The loss") -> TrainingError:
    return TrainingError(
        f"{what} is not finite at step {step}, so training stopped. The last good checkpoint is kept. "
        "Start a new run with a lower train.learning_rate, or with train.clip_norm set."
    )


def _finite(tree: Any, step: int) -> Any:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise not_finite(step, "A weight or an optimizer's moment")
    return tree


def check_tensorboard() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ImportError:
        raise InputError("runtime.tensorboard needs the extra: pip install 'mpvaa-jax[tensorboard]'.") from None
