"""Finds where a run stands, and replaces its best parameters if they are lost."""

import math

from mpvaa_jax.errors import TrainingError, warn
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.runs.items import Item


def latest_checkpoint(run: RunFolder) -> tuple[int, Item | None]:
    """Gives the step and the content of the checkpoint to resume from, or 0 and None if there is none yet.

    Raises:
        TrainingError: There are checkpoints, and none can be read. Training would start again unnoticed.
    """
    latest = run.checkpoints.latest()
    steps = run.checkpoints.steps()
    if latest is None and steps:
        raise TrainingError(
            f"Every checkpoint in {run.checkpoints.folder} is damaged or unreadable "
            f"(steps {', '.join(map(str, steps))}), so training stopped and left them as they are. "
            "Put back a good copy, or choose a new --out to train from the start."
        )
    return latest or (0, None)


def repair_best(run: RunFolder) -> bool:
    """Fills `best/` from the checkpoint with the lowest validation loss, if it holds nothing whole.

    Args:
        run: A run that has a whole checkpoint and has ended an epoch, so that it has had best parameters.

    Returns:
        Whether they had to be replaced.
    """
    if run.best.latest() is not None:
        return False
    losses = {record["step"]: record["validation_loss"] for record in run.log() if "validation_loss" in record}
    step, checkpoint = min(run.checkpoints.latest_first(), key=lambda pair: losses.get(pair[0], math.inf))
    params = checkpoint.get("average", checkpoint["params"])
    run.best.replace(step, {"params": params, "loss": losses.get(step, math.inf)})
    message = f"{run.best.folder} held no whole parameters, and now holds those of the checkpoint at step {step:,}."
    if losses and min(losses.values()) < losses.get(step, math.inf):
        message += f" Step {min(losses, key=losses.__getitem__):,} had a lower validation loss, but is lost."
    warn(message)
    return True
