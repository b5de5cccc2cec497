"""The Cohort: the records that every other package works on."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.progress import Reporter, reporter
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.doubts import conclude, repeat_doubts, with_doubts
from mpvaa_jax.records.fingerprints import event_digest, event_sums, main_sums
from mpvaa_jax.records.formats import plain
from mpvaa_jax.records.notes.concepts import add_concepts
from mpvaa_jax.records.stays import make_stays
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.table import Table


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(Records):
    """Patients' records as a few DataFrames. Make one with `mpvaa_jax.read` or `Cohort.from_frames`.

    The main tables are `visits`, `codes`, `labs` and `notes`. `Records` describes their columns, and the other fields.

    Times are float seconds since 1970 if `dated`, and otherwise only give the order. In the tables of events,
    `visit` is a row of `visits`, and `time` is when the event became known.
    """

    @classmethod
    def from_frames(
        cls,
        visits: pd.DataFrame,
        codes: pd.DataFrame | None = None,
        labs: pd.DataFrame | None = None,
        notes: pd.DataFrame | None = None,
        **options: Any,
    ) -> "Cohort":
        """Makes a cohort from DataFrames that have the columns of the plain tables. It needs codes, labs or notes.

        Args:
            visits: One row for each visit, with at least patient_id, visit_id and start.
            codes: One row for each code, with kind, code, and either visit_id or patient_id and time.
            labs: One row for each result, with item and value. It names its visit as `codes` does.
            notes: One row for each note, with text. It names its visit as `codes` does.
            **options: The `data.*` settings, such as `join_hours=0`.

        Returns:
            The cohort.

        Raises:
            InputError: An option is unknown, a column is missing, a value cannot be read, or there are no events.

        Examples:
            >>> visits = pd.DataFrame({"patient_id": "a", "visit_id": [1, 2], "start": ["2020-01-13", "2020-03-24"]})
            >>> codes = pd.DataFrame({"visit_id": [1, 2], "kind": "diagnosis", "system": "ICD9", "code": "428.0"})
            >>> cohort = Cohort.from_frames(visits, codes)
            >>> cohort
            Cohort(plain: 1 patients, 2 visits, 2 codes)
            >>> cohort.codes.code[0]
            'diagnosis/ICD9/4280'
        """
        config = Config().replace({"data": options})
        reading = Reading(config.data)

        def read() -> Records:
            records = plain.read_tables(
                Table.of(visits, "visits", reading),
                None if codes is None else Table.of(codes, "codes", reading),
                None if labs is None else Table.of(labs, "labs", reading),
                None if notes is None else Table.of(notes, "notes", reading),
            )
            records = add_concepts(records, reading)
            conclude(records, reading)
            return records

        records = with_doubts(read)
        repeat_doubts(records)
        return as_cohort(records, origin={"options": dataclasses.asdict(config.data)})

    def __repr__(self) -> str:
        kind = f"synthetic {self.format}" if self.synthetic else self.format
        return f"Cohort({kind}: {len(self):,} patients, {len(self.visits):,} visits, {len(self.codes):,} codes)"

    def __deepcopy__(self, memo: Any) -> "Cohort":
        """Nothing changes a cohort, so scikit-learn's `clone` can share it."""
        return self

    def __len__(self) -> int:
        """The number of patients."""
        return len(self.patient_ids)

    @functools.cached_property
    def patient_ids(self) -> pd.Index:
        """Every patient's id: those who have a visit in the order of `visits`, and then those who have none."""
        ids = pd.Index(self.visits.patient_id.unique(), name="patient_id")
        if self.other_patients:
            return ids.append(pd.Index(self.other_patients, dtype=ids.dtype, name="patient_id"))
        return ids

    @functools.cached_property
    def visit_patient(self) -> Int[np.ndarray, " visits"]:
        """For each visit, its patient's place in `patient_ids`, [visits]."""
        patient, _ = pd.factorize(self.visits.patient_id)
        return patient

    @functools.cached_property
    def coded(self) -> Bool[np.ndarray, " visits"]:
        """Which visits have at least one code, [visits]."""
        return np.bincount(self.codes.visit, minlength=len(self.visits)) > 0

    @functools.cached_property
    def known_visits(self) -> pd.DataFrame:
        """The rows of `visits` without hindsight, as `stays.make_stays` describes them."""
        return make_stays(self.visits, self.visits, dated=self.dated) if self.stays is None else self.stays

    @functools.cached_property
    def open(self) -> Bool[np.ndarray, " visits"]:
        """Which visits have no discharge yet, [visits]. In `visits`, their end is only a stand-in."""
        return self.known_visits["open"].to_numpy()

    @functools.cached_property
    def death(self) -> Float[np.ndarray, " patients"]:
        """When each patient died, or infinity, [patients]."""
        return np.array([self.deaths.get(patient, np.inf) for patient in self.patient_ids.tolist()], float)

    @functools.cached_property
    def after_death(self) -> Bool[np.ndarray, " visits"]:
        """Which visits start after their patient died, [visits]."""
        return self.visits.start.to_numpy() > self.death[self.visit_patient]

    @functools.cached_property
    def event_fingerprint(self) -> str:
        """A digest of what the timeline network reads beyond the tables in `fingerprint`, in any order of rows."""
        return event_digest(event_sums(self, self.known_visits), self.other_patients)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A digest of each table, which the order of the source's rows does not change."""
        return {name: row_sum.digest for name, row_sum in main_sums(self).items()}

    @functools.cached_property
    def visit_counts(self) -> Int[np.ndarray, " patients"]:
        """How many visits each patient has, [patients]."""
        return np.bincount(self.visit_patient, minlength=len(self))

    def size(self, table: str) -> int:
        """Counts the rows of a table, without loading it if the cohort is a store."""
        return len(getattr(self, table))

    @property
    def shard_count(self) -> int:
        """How many shards the patients are in. A cohort in memory is one."""
        return 1

    def shard_patients(self, number: int) -> Int[np.ndarray, " _patients"]:
        """Says who is in a shard."""
        return np.arange(len(self))

    def shard(self, number: int) -> "Cohort":
        """Loads a shard."""
        return self

    def shards(self, title: str = "Reading shards") -> Iterator[tuple[Int[np.ndarray, " _patients"], "Cohort"]]:
        """Goes through the cohort in pieces that fit in memory.

        Yields what `shard_patients` and `shard` give, for each shard.
        """
        shown = reporter() if self.shard_count > 1 else Reporter()
        with shown.task(title, self.shard_count) as advance:
            for number in range(self.shard_count):
                yield self.shard_patients(number), self.shard(number)
                advance(number + 1, "")

    def whole(self) -> "Cohort":
        """Loads all of a store.

        Returns:
            The cohort in memory, which is this one unless it is a store.

        Raises:
            InputError: A store's file is damaged.
        """
        return self

    def select(self, patient_ids: Any) -> "Cohort":
        """Makes the cohort of some patients alone.

        Args:
            patient_ids: One id, or a sequence of them. Numbers are compared as text.

        Returns:
            Their records, in this cohort's order.

        Raises:
            InputError: One of the ids is not in the cohort.

        Examples:
            >>> cohort = mpvaa.read("data/records")
            >>> cohort.select(["pt0004x", "pt0003x"]).patient_ids.tolist()
            ['pt0003x', 'pt0004x']
        """
        wanted = self._checked_ids(patient_ids)
        kept_visits = self.visits.patient_id.isin(wanted).to_numpy()
        kept_notes = kept_visits[self.notes.visit.to_numpy()]
        return dataclasses.replace(
            self,
            visits=self.visits[kept_visits].reset_index(drop=True),
            codes=_keep(self.codes, "visit", kept_visits),
            labs=_keep(self.labs, "visit", kept_visits),
            notes=_keep(self.notes, "visit", kept_visits),
            sources=_keep(self.sources, "visit", kept_visits),
            spans=_keep(self.spans, "note", kept_notes),
            origin={"options": self.origin.get("options", {})},
            **self._select_extras(self.patient_ids.isin(wanted), kept_visits),
        )

    def _checked_ids(self, patient_ids: Any) -> pd.Index:
        if isinstance(patient_ids, str | int):
            patient_ids = [patient_ids]
        wanted = pd.Index(patient_ids).astype(str)
        absent = wanted[~wanted.isin(self.patient_ids)]
        if len(absent):
            raise InputError(f"The cohort has no patient {absent[0]!r} ({len(absent)} of those asked for).")
        return wanted

    def _select_extras(
        self, kept_patients: Bool[np.ndarray, " patients"], kept_visits: Bool[np.ndarray, " visits"]
    ) -> dict[str, Any]:
        """Gives the fields that only the timeline network reads, for some patients."""
        new_visit = np.append(np.cumsum(kept_visits) - 1, -1).astype(np.int32)

        def keep(table: pd.DataFrame, column: str, kept: np.ndarray) -> pd.DataFrame:
            table = _keep(table, column, kept)
            return table.assign(visit=new_visit[table.visit.to_numpy()])

        revisions = {}
        for name, table in self.revisions.items():
            revisions[name] = keep(table, "row", kept_visits[getattr(self, name).visit.to_numpy()])
        kept_others = kept_patients[len(self) - len(self.other_patients) :]
        return {
            "stays": self.known_visits[kept_visits].reset_index(drop=True),
            "events": keep(self.events, "patient", kept_patients),
            "other_notes": keep(self.other_notes, "patient", kept_patients),
            "other_spans": _keep(self.other_spans, "note", kept_patients[self.other_notes.patient.to_numpy()]),
            "other_patients": tuple(itertools.compress(self.other_patients, kept_others)),
            "revisions": {name: table for name, table in revisions.items() if len(table)},
        }


def as_cohort(records: Records, origin: dict[str, Any]) -> Cohort:
    """Makes a cohort of what a reader gave."""
    fields = {field.name: getattr(records, field.name) for field in dataclasses.fields(records)}
    fields["origin"] = origin
    return Cohort(**fields)


def _keep(table: pd.DataFrame, column: str, kept: Bool[np.ndarray, " parents"]) -> pd.DataFrame:
    """Keeps the rows whose `column` points at a kept row of another table, and points them at its new place."""
    table = table[kept[table[column].to_numpy()]].reset_index(drop=True)
    new_place = (np.cumsum(kept) - 1).astype(np.int32)
    return table.assign(**{column: new_place[table[column].to_numpy()]})
