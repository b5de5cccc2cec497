"""The Cohort: the records that every other package works on."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError
from mpvaa_jax.notebooks import facts_html
from mpvaa_jax.progress import Reporter, reporter
from mpvaa_jax.records import by_visit, categories
from mpvaa_jax.records.fingerprints import digests, table_sums
from mpvaa_jax.records.schema import CODE_PREFIXES, COLUMNS, LAB, Description, end_to_end, in_cohort_order, table_of

_TABLES_OF_PATIENTS = [name for name, columns in COLUMNS.items() if "patient_id" in columns]
_NUMBERS_A_ROW = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cohort(Description):
    """Patients' records as a few DataFrames. Make one with `mpvaa_jax.read` or `Cohort.from_frames`.

    The main tables are `patients`, `visits` and `events`. `codes`, `labs` and `notes` are derived, and show what lies
    in visits. Times are float seconds since 1970 if `dated`, and otherwise only give the order.
    """

    patients: pd.DataFrame
    """patient_id, birth, gender, death, observed_from, observed_until, hospital, and part (a given split)."""
    visits: pd.DataFrame
    """patient_id, visit_id, start, end, age, gender, weight_kg, height_cm, type and died, by patient and then time."""
    events: pd.DataFrame
    """Every code, result and measure, in no order: patient_id, time, visit_id, code (its key), value, level (against
    the row's own range) and source (the value behind a mapped code). `time` is when it became known: -inf from the
    first, inf while it waits for a discharge, and NaN if only hindsight tells. `paper` and `sketch` place it by
    hindsight_visit_id and hindsight_time."""
    documents: pd.DataFrame
    """Every note, by patient: note_id and text, with the columns that place an event."""
    stays: pd.DataFrame
    """The rows of `visits`, as they were known while each was under way. `make_stays` describes the columns."""
    gaps: pd.DataFrame = field(default_factory=functools.partial(table_of, "gaps"))
    """patient_id, start and end of each break between a patient's `observed_from` and `observed_until`."""
    vectors: pd.DataFrame = field(default_factory=functools.partial(table_of, "vectors"))
    """Every vector, in no order: patient_id, time, visit_id, view, and vector, which is a list of float32."""
    spans: pd.DataFrame = field(default_factory=functools.partial(table_of, "spans"))
    """The concepts in notes: patient_id, note (its place among that patient's), start and stop (in words), concept."""
    links: pd.DataFrame = field(default_factory=functools.partial(table_of, "links"))
    """concept and code, for the note concepts that name billing codes."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The folder, under `path`, and the `options` that it was read with."""

    def __post_init__(self) -> None:
        """Gives the id columns of events the ids of `patients` and `visits` as categories, so their codes are rows."""
        visit_ids = pd.Index(self.visits.visit_id.array)
        ids = {"patient_id": self.patient_ids.rename(None), "visit_id": visit_ids, "hindsight_visit_id": visit_ids}
        for name in ("events", "documents", "vectors"):
            table = getattr(self, name)
            differing = [key for key in ids if key in table and not table[key].cat.categories.equals(ids[key])]
            vars(self)[name] = table.assign(**{key: table[key].cat.set_categories(ids[key]) for key in differing})

    @classmethod
    def from_frames(
        cls,
        visits: pd.DataFrame | None = None,
        codes: pd.DataFrame | None = None,
        labs: pd.DataFrame | None = None,
        notes: pd.DataFrame | None = None,
        *,
        patients: pd.DataFrame | None = None,
        events: pd.DataFrame | None = None,
        vectors: pd.DataFrame | None = None,
        **options: Any,
    ) -> "Cohort":
        """Makes a cohort from DataFrames that have the columns of the plain tables. Any one table of events is enough.

        Args:
            visits: One row for each visit, with at least patient_id, visit_id and start. Without it, every other row
                needs a patient_id and a time.
            codes: One row for each code, with kind, code, and either visit_id or patient_id and time.
            labs: One row for each result, with item and value. It names its visit as `codes` does.
            notes: One row for each note, with text. It names its visit as `codes` does.
            patients: One row for each patient, with patient_id and any of birth, gender, death, observed_from,
                observed_until and hospital.
            events: One row for each event of a view of your own, with patient_id, time, view and code, and any of
                value, unit, name and visit_id.
            vectors: One row for each vector, with patient_id, time, view, and either vector, a column of lists or
                arrays, or v0, v1 and so on.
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
            >>> cohort.events.code[0]
            'diagnosis/ICD9/4280'
        """
        from mpvaa_jax.readers.sources import read_frames  # The readers import this module.

        frames = {"patients": patients, "visits": visits, "codes": codes, "labs": labs, "notes": notes}
        frames |= {"events": events, "vectors": vectors}
        return read_frames({name: frame for name, frame in frames.items() if frame is not None}, options)

    def __repr__(self) -> str:
        kind = f"synthetic {self.format}" if self.synthetic else self.format
        counts = f"{len(self):,} patients, {self.sizes['visits']:,} visits, {self.sizes['codes']:,} codes"
        return f"Cohort({kind}: {counts})"

    def _repr_html_(self) -> str:
        sizes = {name: size for name, size in self.sizes.items() if name != "spans"}
        left_out = "; ".join(f"{rows:,} {reason}" for reason, rows in self.dropped.items())
        facts = {"patients": len(self), **sizes, "rows left out": left_out, "doubts": " ".join(self.doubts)}
        return facts_html(f"A cohort of {'synthetic ' * self.synthetic}records, in the {self.format} format", facts)

    def __deepcopy__(self, memo: Any) -> "Cohort":
        """Nothing changes a cohort, so scikit-learn's `clone` can share it."""
        return self

    def __len__(self) -> int:
        """The number of patients."""
        return len(self.patient_ids)

    @functools.cached_property
    def codes(self) -> pd.DataFrame:
        """visit (a row of `visits`), code and time. There is one row for each pair of a visit and a code, sorted."""
        return by_visit.codes_in_visits(self.events)

    @functools.cached_property
    def labs(self) -> pd.DataFrame:
        """visit, item, value, text (where the result is in words), level and time of the results in visits."""
        return by_visit.labs_in_visits(self.events)

    @functools.cached_property
    def notes(self) -> pd.DataFrame:
        """visit, note_id, text and time of the notes in visits."""
        return by_visit.notes_in_visits(self.documents)

    @functools.cached_property
    def sources(self) -> pd.DataFrame:
        """visit, code and source, which is the source value behind a mapped code."""
        return by_visit.sources_in_visits(self.events)

    @functools.cached_property
    def patient_ids(self) -> pd.Index:
        """Every patient's id: those who have a visit, sorted, and then those who have none."""
        return pd.Index(self.patients.patient_id)

    @functools.cached_property
    def parts(self) -> dict[str, str]:
        """The data set's own split, by patient id."""
        return self.patients.set_index("patient_id").part.dropna().to_dict()

    @functools.cached_property
    def death(self) -> Float[np.ndarray, " patients"]:
        """When each patient died, or infinity, [patients]. No network sees it."""
        return self.patients.death.fillna(np.inf).to_numpy()

    @functools.cached_property
    def visit_patient(self) -> Int[np.ndarray, " visits"]:
        """For each visit, its patient's place in `patient_ids`, [visits]."""
        patient, _ = pd.factorize(self.visits.patient_id)
        return patient

    @functools.cached_property
    def visit_counts(self) -> Int[np.ndarray, " patients"]:
        """How many visits each patient has, [patients]."""
        return np.bincount(self.visit_patient, minlength=len(self))

    @functools.cached_property
    def row_counts(self) -> Int[np.ndarray, " patients"]:
        """How many visits, events and notes each patient has in all, [patients]. A wide vector counts as several."""
        counts = sum(table.patient_id.value_counts(sort=False).to_numpy() for table in (self.events, self.documents))
        vector_rows = 1 + self.vectors.vector.list.len().to_numpy(int) // _NUMBERS_A_ROW
        of_vectors = np.bincount(self.vectors.patient_id.array.codes, vector_rows, len(self)).astype(int)
        return self.visit_counts + counts + of_vectors

    @functools.cached_property
    def coded(self) -> Bool[np.ndarray, " visits"]:
        """Which visits have at least one code, [visits]."""
        return np.bincount(self.codes.visit, minlength=len(self.visits)) > 0

    @functools.cached_property
    def open(self) -> Bool[np.ndarray, " visits"]:
        """Which visits have no discharge yet, [visits]. In `visits`, their end is only a stand-in."""
        return self.stays["open"].to_numpy()

    @functools.cached_property
    def after_death(self) -> Bool[np.ndarray, " visits"]:
        """Which visits start after their patient died, [visits]."""
        return self.visits.start.to_numpy() > self.death[self.visit_patient]

    @functools.cached_property
    def span_documents(self) -> Int[np.ndarray, " spans"]:
        """For each span, its note's row in `documents`, [spans]."""
        patient = self.patient_ids.get_indexer(self.spans.patient_id)
        return np.searchsorted(self.documents.patient_id.array.codes, patient) + self.spans.note.to_numpy()

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """How many visits, codes, labs, notes, vectors and spans there are. A store knows without being loaded."""
        return {
            "visits": len(self.visits),
            "codes": int(by_visit.starts_with(self.events.code, CODE_PREFIXES).sum()),
            "labs": int(by_visit.starts_with(self.events.code, LAB).sum()),
            "notes": len(self.documents),
            "vectors": len(self.vectors),
            "spans": len(self.spans),
        }

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A digest of each kind of record, which the order of the source's rows does not change."""
        return digests(table_sums(shard.tables) for _, shard in self.shards())

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that are not derived, by name."""
        return {name: getattr(self, name) for name in COLUMNS}

    @property
    def shard_count(self) -> int:
        """How many shards the patients are in. A cohort in memory is one."""
        return 1

    def shard_patients(self, number: int) -> Int[np.ndarray, " _patients"]:
        """Gives the places in `patient_ids` of a shard's patients."""
        return np.arange(len(self))

    def shard(self, number: int) -> "Cohort":
        """Loads a shard."""
        return self

    def shards(self, title: str = "Reading shards") -> Iterator[tuple[Int[np.ndarray, " _patients"], "Cohort"]]:
        """Goes through the cohort in pieces that fit in memory, each with the places of its patients."""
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
        tables = {name: getattr(self, name) for name in _TABLES_OF_PATIENTS}
        kept = {
            name: table[categories.is_in(table.patient_id, wanted)].reset_index(drop=True)
            for name, table in tables.items()
        }
        return dataclasses.replace(self, **kept, origin={"options": self.origin.get("options", {})})

    def _checked_ids(self, patient_ids: Any) -> pd.Index:
        if isinstance(patient_ids, str | int):
            patient_ids = [patient_ids]
        wanted = pd.Index(patient_ids).astype(str)
        absent = wanted[~categories.is_in(wanted, self.patient_ids)]
        if len(absent):
            raise InputError(f"The cohort has no patient {absent[0]!r} ({len(absent)} of those asked for).")
        return wanted


def check_is_cohort(cohort: object) -> None:
    """Refuses anything else where a user's cohort is expected."""
    if not isinstance(cohort, Cohort):
        raise InputError(f"Expected a Cohort, not {type(cohort).__name__}. Use mpvaa.read or Cohort.from_frames.")


def join(cohorts: Sequence[Cohort], origin: dict[str, Any]) -> Cohort:
    """Joins one or more cohorts, no two of which share a patient. Its names and counts are the first one's."""
    tables = {name: end_to_end([getattr(cohort, name) for cohort in cohorts]) for name in COLUMNS}
    patients = tables["patients"]
    tables["patients"] = in_cohort_order(patients, categories.is_in(patients.patient_id, tables["visits"].patient_id))
    patient_ids = pd.Index(tables["patients"].patient_id)
    for name in ("gaps", "visits", "stays", "documents", "spans"):
        order = np.argsort(patient_ids.get_indexer(tables[name].patient_id), kind="stable")
        tables[name] = tables[name].iloc[order].reset_index(drop=True)
    tables["links"] = tables["links"].drop_duplicates().sort_values(["concept", "code"], ignore_index=True)
    return Cohort(**tables, **cohorts[0].described(), origin=origin)
