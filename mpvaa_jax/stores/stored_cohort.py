"""A `Cohort` whose records stay on disk until they are asked for."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from typing_extensions import override

from mpvaa_jax.config import Config, DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.zones import WITH_OFFSET
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort, join
from mpvaa_jax.stores import layout

_NOT_ABOUT_READING = ("cache", "cache_dir")
_FOR_LATER_USE = ("date_order", "date_format", "encoding", "decimal", "name_encoder")
"""The settings that a model, or a file of labels or times, may need, however the store's own files were written."""


def _of_whole(name: str) -> Any:
    """Makes a field that has every shard loaded and joined, the first time that one such is read."""
    return property(lambda store: getattr(store.whole(), name))


class StoredCohort(Cohort):
    """A store that `mpvaa prepare` wrote. It can be used wherever a `Cohort` can.

    Every command reads a shard at a time where it can, and `select` reads the shards that it needs.
    Reading a table such as `visits` loads the whole cohort, and keeps it.

    Attributes:
        info: What its mpvaa-store.json holds.
    """

    gaps = _of_whole("gaps")
    visits = _of_whole("visits")
    stays = _of_whole("stays")
    events = _of_whole("events")
    documents = _of_whole("documents")
    vectors = _of_whole("vectors")
    spans = _of_whole("spans")
    links = _of_whole("links")

    def __init__(self, path: Path) -> None:
        self._path = path
        self.info = layout.read_store_info(path)
        origin = {"path": str(path), "options": self.info.options}
        # The fields of a frozen dataclass cannot be assigned.
        vars(self).update(self.info.description.described(), origin=origin, sizes={"vectors": 0} | self.info.sizes)

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, in {self.shard_count:,} stored shards)"

    def __reduce__(self) -> tuple[type, tuple[Path], dict[str, Any]]:
        """A worker process opens the store itself."""
        return StoredCohort, (self._path,), {"origin": self.origin}

    def _tables(self, number: int, only: str = "") -> dict[str, pd.DataFrame]:
        return layout.read_tables(layout.shard_folder(self._path, number), self.info.format_version, only)

    @functools.cached_property
    def _index(self) -> pd.DataFrame:
        return layout.read_index(self._path, self.info)

    @functools.cached_property
    def patients(self) -> pd.DataFrame:  # type: ignore[override]
        """Every patient's facts, which are read without the other tables."""
        patients = pd.concat(self._tables(number, "patients")["patients"] for number in range(self.shard_count))
        return self._index[["patient_id"]].merge(patients, how="left")

    @functools.cached_property
    @override
    def patient_ids(self) -> pd.Index:
        return pd.Index(self._index.patient_id)

    @functools.cached_property
    @override
    def visit_counts(self) -> Int[np.ndarray, " patients"]:
        return self._index.visits.to_numpy()

    @functools.cached_property
    @override
    def row_counts(self) -> Int[np.ndarray, " patients"]:
        return self._index.rows.to_numpy()

    @functools.cached_property
    @override
    def fingerprint(self) -> dict[str, str]:
        return self.info.fingerprint or super().fingerprint

    @property
    @override
    def shard_count(self) -> int:
        return self.info.shards

    @override
    def shard_patients(self, number: int) -> Int[np.ndarray, " _patients"]:
        return np.flatnonzero(self._index.shard == number)

    @override
    def shard(self, number: int) -> Cohort:
        return Cohort(**self._tables(number), **self.described(), origin={"options": self.origin["options"]})

    @override
    def whole(self) -> Cohort:
        return self._whole

    @functools.cached_property
    def _whole(self) -> Cohort:
        return join([shard for _, shard in self.shards()], self.origin)

    @override
    def select(self, patient_ids: Any) -> Cohort:
        wanted = self._index[categories.is_in(self.patient_ids, self._checked_ids(patient_ids))]
        numbers = np.unique(wanted.shard).tolist() or [0]
        selections = [self.shard(number).select(wanted.patient_id[wanted.shard == number]) for number in numbers]
        return join(selections, {"options": self.origin["options"]})


def is_store(path: Path) -> bool:
    """Tells a store, finished or not, from a folder of tables."""
    return (path / layout.STORE_FILE).exists() or (path / layout.UNFINISHED_FILE).exists()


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
    return name in _FOR_LATER_USE
