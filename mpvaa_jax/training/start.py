"""Starts a new run: checks that its folder is free, and fits and stores what comes before training."""

import dataclasses
from collections.abc import Callable

import pandas as pd
from etils import epath

from mpvaa_jax.config import VIEWS, Config, check_limits
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import check_writable, entries_of, in_bucket
from mpvaa_jax.locks import LOCK_FILE, is_claim
from mpvaa_jax.readers.sources import READING_RULES
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import AnyProfile
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.splits import split_patients
from mpvaa_jax.training.transfer import grow_vocabulary, inherited_groups, open_donor
from mpvaa_jax.views.encoded import EncodedCohort, encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

_STARTING_FILE = ".mpvaa-starting"


def check_run_folder(run: RunFolder) -> None:
    """Checks that training may write in a folder: it is new or empty, or holds a run or the marked start of one."""
    _check_not_anothers(run)
    check_writable(run.path)


def _check_not_anothers(run: RunFolder) -> None:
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
    names = {entry.name for entry in entries_of(run.path) if not _is_lock(entry)}
    if names and _STARTING_FILE not in names:
        raise InputError(f"{run.path} is not empty and is not a run folder. Choose a new folder for --out.")


def _is_lock(entry: epath.Path) -> bool:
    if in_bucket(entry):
        return is_claim(entry)
    return entry.name == LOCK_FILE and not entry.is_dir() and entry.stat().length == 0


@dataclasses.dataclass(frozen=True)
class Start:
    """What is fitted before training.

    Attributes:
        config: The settings of the run.
        encoded: The cohort, encoded in the vocabulary that was fitted.
        profile: The sizes that fix the shape of batches.
        parts: Each patient's part of the split, by id.
    """

    config: Config
    encoded: EncodedCohort
    profile: AnyProfile
    parts: pd.Series

    def store(self, run: RunFolder, on_start: Callable[[], None]) -> None:
        """Writes it to a run folder, which is marked meanwhile as this program's own. `on_start` may add files."""
        cohort = self.encoded.cohort
        (run.path / _STARTING_FILE).write_text("mpvaa is starting a run in this folder.\n")
        on_start()
        source = cohort.origin | {"synthetic": cohort.synthetic, "fingerprint": cohort.fingerprint}
        source["reading_rules"] = READING_RULES
        run.write_patients(self.parts, source)
        run.write_model(self.config, self.encoded.vocabulary, self.profile)
        (run.path / _STARTING_FILE).unlink()


def prepare(cohort: Cohort, config: Config) -> Start:
    """Splits the patients and fits the vocabulary. It writes nothing, so a mistake found here leaves no folder."""
    check_limits(config.flat())
    donor = open_donor(config)
    inherited = donor.parts if donor and donor.source else {}
    parts = split_patients(cohort, config.split, inherited)
    training = (parts == "train").to_numpy()
    recipe = recipe_class(config)
    groups = inherited_groups(donor, config)
    vocabulary = fit_vocabulary(cohort, training, config.views, groups, for_timeline=not recipe.needs_codes)
    if donor:
        vocabulary = grow_vocabulary(donor.vocabulary, vocabulary)
    vocabulary = recipe.complete_vocabulary(config, encode(cohort, vocabulary, config.views), training)
    if vocabulary.events and not config.model.views:
        config = config.replace({"model.views": list(dict.fromkeys([*VIEWS, *vocabulary.events.views]))})
    encoded = encode(cohort, vocabulary, config.views)
    profile = recipe.measure(config, encoded, training)
    if donor and recipe_class(donor.config, donor.profile).can_train:
        profile = recipe.for_adapting(profile, vocabulary, donor.vocabulary)
    # Whoever the donor trained on stays out of this run's test cases too.
    absent = {patient: part for patient, part in inherited.items() if patient not in parts.index}
    parts = pd.concat([parts, pd.Series(absent, dtype=object)]).rename("part").rename_axis("patient_id")
    return Start(config, encoded, profile, parts)
