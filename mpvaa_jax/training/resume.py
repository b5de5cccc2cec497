"""Resumes a run: checks that it may go on, finds where it stands, and replaces best parameters that are lost."""

import math
from typing import Any

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError, TrainingError, warn
from mpvaa_jax.migrations.fingerprints import changed_records
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.sources import READING_RULES
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder, model_params
from mpvaa_jax.runs.items import Item
from mpvaa_jax.training.journal import OWES_VALIDATION

# Reading options may change, since the fingerprint says whether the cohort did.
_MAY_CHANGE = ("data.", "runtime.", "eval.", "fit.", "train.epochs", "train.min_steps", "train.checkpoint_every")


def latest_checkpoint(run: RunFolder) -> tuple[int, Item | None]:
    """Gives the step and the content of the checkpoint to resume from, or 0 and None if there is none yet."""
    latest = run.checkpoints.latest()
    steps = run.checkpoints.steps()
    if latest is None and steps:
        raise TrainingError(
            f"Every checkpoint in {run.checkpoints.folder} is damaged or unreadable "
            f"(steps {', '.join(map(str, steps))}), so training stopped and left them as they are. "
            "Put back a good copy, or choose a new --out to train from the start."
        )
    if latest is None:
        return 0, None
    step, checkpoint = latest
    run.check_params(checkpoint["params"])
    return step, checkpoint


def owes_validation(run: RunFolder, step: int) -> bool:
    """Says whether a signal stopped the run at the end of an epoch, before it had been validated."""
    records = [record for record in run.log() if record["step"] == step]
    return bool(records) and OWES_VALIDATION in records[-1]


def repair_best(run: RunFolder) -> bool:
    """Fills `best/` from the checkpoint with the lowest validation loss, if it holds nothing whole."""
    if run.best.latest() is not None:
        return False
    losses = {record["step"]: record["validation_loss"] for record in run.log() if "validation_loss" in record}
    checkpoints = dict(run.checkpoints.latest_first())
    step = min(checkpoints, key=lambda step: losses.get(step, math.inf))
    loss = losses.get(step, math.inf)
    params = model_params(checkpoints[step])
    run.best.replace(step, {"params": params, "loss": loss})
    message = f"{run.best.folder} held no whole parameters, and now holds those of the checkpoint at step {step:,}."
    best_step = min(losses, key=lambda step: losses[step], default=step)
    if losses.get(best_step, loss) < loss:
        message += f" Step {best_step:,} had a lower validation loss, but is lost."
    warn(message)
    return True


def check_resumable(run: RunFolder, cohort: Cohort, config: Config) -> bool:
    """Checks that a run's files are whole, and that it would go on with the settings and records that it began with.

    Returns whether the run may be touched. A finished run whose records an earlier release read differently may not,
    and a warning says so.
    """
    run.check_model_files()
    run.log()  # A damaged log is refused now, and not after the cohort is encoded.
    if run.config.recipe != config.recipe:
        raise InputError(
            f"{run.path} cannot resume, because it is a run of the {run.config.recipe} network. "
            "Leave out --config to go on with its own settings, or choose a new --out."
        )
    stored: dict[str, Any] = run.config.flat()
    changed = [
        f"{key} was {stored[key]!r} and is now {value!r}"
        for key, value in config.flat().items()
        if value != stored[key] and not key.startswith(_MAY_CHANGE) and (key, value) != ("model.views", ())
    ]
    if not run.source or run.source.get("saved"):
        raise InputError(f"{run.path} holds a model only. To train on from it, set train.init_from and a new --out.")
    tables = ", ".join(changed_records(run.source, cohort))
    if tables and _was_read_by_other_rules(run, cohort):
        reason = (
            f"its records now read differently in their {tables}. It was started by an earlier release, "
            "with other rules for reading, and the files may have changed too"
        )
        if not changed and _is_finished(run, config):
            warn(f"{run.path} is finished, and is left as it is, though {reason}. To train again, choose a new --out.")
            return False
        changed.append(f"{reason}. To go on from its weights, set train.init_from={run.path}")
    elif tables:
        changed.append(f"the data set differs in its {tables}")
    if changed:
        raise InputError(f"{run.path} cannot resume, because {'; '.join(changed)}. Choose a new --out.")
    if not recipe_class(run.config, run.profile).can_train:
        if not _is_finished(run, config):
            raise InputError(
                f"{run.path} cannot resume, because it is a run of an earlier timeline network, which had no hazards. "
                f"To go on from its weights, set train.init_from={run.path}, and choose a new --out."
            )
        reporter().say(f"{run.path} is finished.")
        return False
    return True


def _was_read_by_other_rules(run: RunFolder, cohort: Cohort) -> bool:
    """Says whether the run is older than today's rules, and these may well be its own files."""
    if run.source.get("reading_rules") == READING_RULES:
        return False
    is_same_folder = "path" in cohort.origin and cohort.origin["path"] == run.source.get("path")
    return is_same_folder or set(cohort.patient_ids) >= set(run.parts)


def _is_finished(run: RunFolder, config: Config) -> bool:
    """Says without the records whether the run has had all its epochs, and has stored its vectors."""
    ends = [record for record in run.log() if "validation_loss" in record]
    if not ends or run.embeddings.latest() is None:
        return False
    # The first epoch's end also counts the steps of an earlier phase, so this errs only after a single epoch.
    epoch_steps = ends[-1]["step"] - (ends[-2]["step"] if len(ends) > 1 else 0)
    return ends[-1]["epoch"] >= config.train.epochs_for(epoch_steps)


def check_not_shortened(run: RunFolder, config: Config, epoch_steps: int) -> None:
    """Compares the epochs that are really run, since `train.min_steps` adds some on a small cohort."""
    before = run.config.train.epochs_for(epoch_steps)
    now = config.train.epochs_for(epoch_steps)
    if now < before:
        added = " (train.min_steps adds epochs on a small cohort)" if before > run.config.train.epochs else ""
        raise InputError(
            f"{run.path} cannot resume, because it is a run of {before} epochs{added}, "
            f"and train.epochs may only rise, not fall to {now}. Set it to {before} or more, or choose a new --out."
        )
