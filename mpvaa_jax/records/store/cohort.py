"""A `Cohort` whose records stay on disk until they are asked for."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from typing_extensions import override

from mpvaa_jax.config import Config, DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.records.cohort import Cohort, as_cohort
from mpvaa_jax.records.store import files
from mpvaa_jax.records.store.joining import join
from mpvaa_jax.records.tables.zones import WITH_OFFSET

_NOT_ABOUT_READING = ("cache", "cache_dir")
_FOR_LABEL_FILES = ("date_order", "date_format", "encoding", "decimal")
"""The settings that a file of labels or times may need, however the store's own files were written."""


def _of_whole(name: str) -> Any:
    """Makes a field that has every shard loaded and joined, the first time that one such is read."""
    return property(lambda store: getattr(store.whole(), name))


class StoredCohort(Cohort):
    """A store that `mpvaa prepare` wrote. It can be used wherever a `Cohort` can.

    Training, embedding and evaluation read a shard at a time, and `select` reads the shards that it needs.
    Reading a table such as `visits` loads the whole cohort, and keeps it.

    Attributes:
        info: What its mpvaa-store.json holds.
    """

    visits = _of_whole("visits")
    codes = _of_whole("codes")
    labs = _of_whole("labs")
    notes = _of_whole("notes")
    spans = _of_whole("spans")
    links = _of_whole("links")
    sources = _of_whole("sources")
    stays = _of_whole("stays")
    events = _of_whole("events")
    other_notes = _of_whole("other_notes")
    other_spans = _of_whole("other_spans")
    other_patients = _of_whole("other_patients")
    revisions = _of_whole("revisions")
    deaths = _of_whole("deaths")

    def __init__(self, path: Path) -> None:
        if not (path / files.STORE_FILE).exists():
            raise InputError(f"{path} is an unfinished store. Run the same `mpvaa prepare` again to finish it.")
        version = files.read_json(path / files.STORE_FILE, dict[str, Any]).get("format_version")
        if isinstance(version, int) and version > files.STORE_VERSION:
            raise InputError(f"{path} is a store of format version {version}. Upgrade mpvaa-jax to open it.")
        self._path = path
        self.info = files.read_json(path / files.STORE_FILE, files.StoreInfo)
        # The fields of a frozen dataclass cannot be assigned.
        vars(self).update(vars(self.info.facts), origin={"path": str(path), "options": self.info.options})

    def __repr__(self) -> str:
        kind = f"synthetic {self.format}" if self.synthetic else self.format
        counts = f"{len(self):,} patients, {self.size('visits'):,} visits, {self.size('codes'):,} codes"
        return f"Cohort({kind}: {counts}, in {self.shard_count:,} stored shards)"

    def __reduce__(self) -> tuple[type, tuple[Path], dict[str, Any]]:
        """A worker process opens the store itself."""
        return StoredCohort, (self._path,), {"origin": self.origin}

    @functools.cached_property
    def patients(self) -> pd.DataFrame:
        """Each patient's shard and numbers of rows, as `joining.in_cohort_order` gives them."""
        return files.read_frame(self._path / files.PATIENTS_FILE, self.info.patients_checksum)

    @functools.cached_property
    @override
    def patient_ids(self) -> pd.Index:
        return pd.Index(self.patients.patient_id)

    @functools.cached_property
    @override
    def visit_counts(self) -> Int[np.ndarray, " patients"]:
        return self.patients.visits.to_numpy()

    @functools.cached_property
    @override
    def fingerprint(self) -> dict[str, str]:
        return self.info.fingerprint

    @functools.cached_property
    @override
    def event_fingerprint(self) -> str:
        return self.info.event_fingerprint

    @functools.cached_property
    def parts(self) -> dict[str, str]:  # type: ignore[override]
        """The data set's own split, by patient id."""
        parts: dict[str, str] = {}
        for number in range(self.shard_count):
            parts |= files.read_shard_info(files.shard_folder(self._path, number)).parts
        return parts

    @property
    @override
    def shard_count(self) -> int:
        return self.info.shards

    @override
    def size(self, table: str) -> int:
        return self.info.sizes[table]

    @override
    def shard_patients(self, number: int) -> Int[np.ndarray, " _patients"]:
        return np.flatnonzero(self.patients.shard == number)

    @override
    def shard(self, number: int) -> Cohort:
        records = files.read_shard(files.shard_folder(self._path, number))
        records = dataclasses.replace(records, units=self.units, zones=self.zones)
        return as_cohort(records, {"options": self.origin["options"]})

    @override
    def whole(self) -> Cohort:
        return self._whole

    @functools.cached_property
    def _whole(self) -> Cohort:
        return self._joined([shard for _, shard in self.shards()], self.origin)

    @override
    def select(self, patient_ids: Any) -> Cohort:
        is_wanted = self.patient_ids.isin(self._checked_ids(patient_ids))
        return self._joined(list(self._selections(is_wanted)), {"options": self.origin["options"]})

    def _selections(self, is_wanted: np.ndarray) -> Iterator[Cohort]:
        numbers = np.unique(self.patients.shard[is_wanted]).tolist()
        for number in numbers or [0]:
            shard = self.shard(number)
            yield shard.select(shard.patient_ids[is_wanted[self.shard_patients(number)]])

    def _joined(self, cohorts: list[Cohort], origin: dict[str, Any]) -> Cohort:
        return as_cohort(dataclasses.replace(join(cohorts), **vars(self.info.facts)), origin)


def is_store(path: Path) -> bool:
    """Tells a store, finished or not, from a folder of tables."""
    return (path / files.STORE_FILE).exists() or (path / files.UNFINISHED_FILE).exists()


def open_store(path: Path, options: DataConfig) -> StoredCohort:
    """Opens a store.

    `options` is the `data.*` settings that were asked for. One that does not bear on files of labels or times must be
    its default, or what the store was read with.
    """
    store = StoredCohort(path)
    stored = Config.from_stored({"data": store.info.options}).data
    for_labels = {}
    for name, value in vars(options).items():
        allowed = [getattr(stored, name), getattr(DataConfig(), name), *([store.format] if name == "format" else [])]
        if value in allowed or name in _NOT_ABOUT_READING:
            continue
        if not _leaves_records_alone(name, value, store, stored):
            raise InputError(
                f"{path} was prepared with data.{name}={getattr(stored, name)!r}, and cannot be read with {value!r}. "
                "Leave the setting out, or prepare another store with it."
            )
        for_labels[name] = value
    store.origin["options"] = store.info.options | for_labels
    return store


def _leaves_records_alone(name: str, value: Any, store: StoredCohort, stored: DataConfig) -> bool:
    """Says whether a setting can apply to files of labels or times alone."""
    if name == "timezone":
        return not stored.timezone and (value == "UTC" or WITH_OFFSET.isdisjoint(store.zones))
    if name == "columns":
        return all(rule in stored.columns or rule.startswith(("labels.", "times.")) for rule in value)
    return name in _FOR_LABEL_FILES
