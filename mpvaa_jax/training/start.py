"""Opens a run folder for training: starts a new run, or checks that an old one may go on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from mpvaa_jax.config import Config, check_limits
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import in_bucket
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.runs.lock import LOCK_FILE
from mpvaa_jax.splits import split_patients
from mpvaa_jax.training.feed import Sampler
from mpvaa_jax.training.transfer import grow_vocabulary, inherited_groups, open_donor
from mpvaa_jax.views.cuts import Cuts, at_patients, has_code
from mpvaa_jax.views.histories import token_bounds
from mpvaa_jax.views.layouts import Profile
from mpvaa_jax.views.timeline import Timeline, encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

# Reading options may change, since the fingerprint says whether the cohort did.
_MAY_CHANGE = ("data.", "runtime.", "eval.", "train.epochs", "train.min_steps", "train.checkpoint_every")
_PROFILED = 2048
_STARTING_FILE = ".mpvaa-starting"


def check_own(run: RunFolder) -> None:
    """A folder that holds anything but a run, or the marked start of one, is someone's work."""
    if run.started:
        versions = RunFolder.open(run.path).read("run.json").get("versions")
        if run.holds_results or (isinstance(versions, dict) and "mpvaa-jax" in versions):
            return
        raise InputError(f"{run.path} is not a run folder: mpvaa did not write its run.json. Choose a new --out.")
    if not run.path.exists():
        return
    if not run.path.is_dir():
        raise InputError(f"--out {run.path} is a file, not a folder.")
    # A trainer that has only just taken the lock has written nothing else.
    names = {entry.name for entry in run.path.iterdir() if not _is_lock(entry)}
    if names and _STARTING_FILE not in names:
        raise InputError(f"{run.path} is not empty and is not a run folder. Choose a new folder for --out.")


def _is_lock(entry: epath.Path) -> bool:
    return entry.name == LOCK_FILE and not entry.is_dir() and (in_bucket(entry) or entry.stat().length == 0)


@dataclasses.dataclass(frozen=True)
class Start:
    """What is fitted before training."""

    config: Config
    timeline: Timeline
    profile: Profile
    parts: pd.Series

    def store(self, run: RunFolder, on_start: Callable[[], None]) -> None:
        """Writes it to the run folder, which is marked meanwhile as this program's own."""
        cohort = self.timeline.cohort
        (run.path / _STARTING_FILE).write_text("mpvaa is starting a run in this folder.\n")
        on_start()
        run.write_patients(
            self.parts, cohort.origin | {"synthetic": cohort.synthetic, "fingerprint": cohort.fingerprint}
        )
        run.write_model(self.config, self.timeline.vocabulary, self.profile)
        (run.path / _STARTING_FILE).unlink()


def prepare(cohort: Cohort, config: Config) -> Start:
    """Fits what is fitted before training. It writes nothing, so a mistake found here leaves no folder."""
    check_limits(config.flat())
    donor = open_donor(config)
    inherited = donor.parts if donor and donor.source else {}
    parts = split_patients(cohort, config.split, inherited)
    training = (parts == "train").to_numpy()
    vocabulary = fit_vocabulary(cohort, training, config.views, inherited_groups(donor, config))
    if donor:
        vocabulary = grow_vocabulary(donor.vocabulary, vocabulary)
    timeline = encode(cohort, vocabulary, config.views)
    sampler = Sampler(timeline, training, config)
    if not sampler.size:
        raise InputError(
            f"No training patient has {config.train.min_visits} or more visits with codes. Lower train.min_visits."
        )
    # Whoever the donor trained on stays out of this run's test cases too.
    absent = pd.Series({k: v for k, v in inherited.items() if k not in parts.index}, dtype=object)
    parts = pd.concat([parts, absent]).rename("part").rename_axis("patient_id")
    return Start(config, timeline, _profile(timeline, sampler, training, config), parts)


def _profile(timeline: Timeline, sampler: Sampler, training: np.ndarray, config: Config) -> Profile:
    """Typical sizes from a sample of what training draws, and the largest from whole training histories."""
    cohort, graphs = timeline.cohort, config.graph.scope == "patient"
    whole = at_patients(cohort)
    whole = whole[training[cohort.visit_patient[whole.visit]] & has_code(cohort, whole)]
    visits = whole.visit - timeline.first_visit[whole.visit]
    tokens = token_bounds(timeline, whole)
    heavy: Cuts = whole[np.union1d(*(np.argsort(-size, kind="stable")[: _PROFILED // 8] for size in (visits, tokens)))]
    typical = Profile.measure(timeline, sampler.epoch(0)[:_PROFILED], training, graphs=graphs)
    largest = np.maximum(typical.largest, Profile.measure(timeline, heavy, training, graphs=graphs).largest)
    return dataclasses.replace(typical, largest=largest.tolist())


def check_resumable(run: RunFolder, cohort: Cohort, config: Config) -> None:
    run.check_model_files()
    stored: dict[str, Any] = run.config.flat()
    changed = [
        f"{key} was {stored[key]!r} and is now {value!r}"
        for key, value in config.flat().items()
        if value != stored[key] and not key.startswith(_MAY_CHANGE)
    ]
    if not run.source:
        raise InputError(f"{run.path} holds a model only. To train on from it, set train.init_from and a new --out.")
    tables = [name for name, digest in run.source["fingerprint"].items() if cohort.fingerprint[name] != digest]
    if tables:
        changed.append(f"the data set differs in its {', '.join(tables)}")
    if changed:
        raise InputError(f"{run.path} cannot resume, because {'; '.join(changed)}. Choose a new --out.")


def check_not_shortened(run: RunFolder, config: Config, epoch_steps: int) -> None:
    """Compares the epochs that are really run, since `train.min_steps` adds some on a small cohort."""
    before, now = run.config.train.epochs_for(epoch_steps), config.train.epochs_for(epoch_steps)
    if now < before:
        added = " (train.min_steps adds epochs on a small cohort)" if before > run.config.train.epochs else ""
        raise InputError(
            f"{run.path} cannot resume, because it is a run of {before} epochs{added}, "
            f"and train.epochs may only rise, not fall to {now}. Set it to {before} or more, or choose a new --out."
        )
