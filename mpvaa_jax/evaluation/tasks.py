"""The questions that vectors are scored on, each as a set of cases."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import Cuts, at_moments, at_visits, has_code, next_visits
from mpvaa_jax.batching.graphs import binary, incidence
from mpvaa_jax.batching.histories import count_matrix
from mpvaa_jax.records.codes.maps import in_code_list, read_code_list
from mpvaa_jax.records.moments import read_moments
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.dates import DAY
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.splits import PARTS
from mpvaa_jax.views.facts import Facts

FEWEST_TEST_CASES = 10
READMISSION_DAYS = 30
# CCS category 108, with the SNOMED codes and OMOP concepts that it maps to.
HEART_FAILURE = (
    "ICD9:39891 ICD9:428* ICD10:I0981 ICD10:I50* SNOMED:84114007 SNOMED:42343007 SNOMED:88805009 "
    "OMOP:316139 OMOP:319835 OMOP:443587 OMOP:4229440 OMOP:40479192 OMOP:40479576 OMOP:40480602 "
    "OMOP:40480603 OMOP:40481042 OMOP:40481043 OMOP:44782719 OMOP:44782733"
)


class Unsupported(Exception):
    """The cohort cannot support a task. The message says why."""


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    question: str
    cuts: Cuts
    part: np.ndarray
    labels: Bool[np.ndarray, " cases"] | sparse.csr_array
    """For a ranking task, cases by the diagnoses that training patients have."""
    history: Float[np.ndarray, " cases"] | sparse.csr_array
    """What the patient's own past says."""
    flow: dict[str, int]
    """How many cases are left after each rule."""
    relevant: Int[np.ndarray, " cases"] | None = None
    """For a ranking task, each case's number of true codes, with those that no method can name."""
    new_only: bool = False

    @property
    def binary(self) -> bool:
        return self.relevant is None

    def rows(self, part: str) -> Int[np.ndarray, " rows"]:
        return np.flatnonzero(self.part == part)

    def checked(self) -> "Task":
        for part, fewest in zip(PARTS[::-1], (FEWEST_TEST_CASES, 1, 1), strict=True):
            rows = self.rows(part)
            positives = int(self.labels[rows].sum())
            if self.binary and min(positives, len(rows) - positives) < fewest:
                found = f"{positives} positive and {len(rows) - positives} negative {part} cases"
                raise Unsupported(f"{found}; it needs {fewest} of each")
            if len(rows) < fewest or not positives:
                raise Unsupported(
                    f"{len(rows)} {part} cases; it needs {fewest}, with codes that training patients have"
                )
        return self


@dataclass
class _Cases:
    """Cuts, narrowed one rule at a time."""

    study: Study
    cuts: Cuts
    flow: dict[str, int] = field(default_factory=dict)

    def keep(self, rule: str, mask: Bool[np.ndarray, " cuts"]) -> "_Cases":
        self.cuts = self.cuts[mask]
        self.flow[rule] = len(self.cuts)
        return self

    @classmethod
    def at_visits(cls, study: Study) -> "_Cases":
        cuts = at_visits(study.cohort)
        cases = cls(study, cuts, {"visits with a code": len(cuts)})
        return cases.keep("with a code known by discharge", has_code(study.cohort, cuts))

    @property
    def part(self) -> np.ndarray:
        return self.study.parts[self.study.cohort.visit_patient[self.cuts.visit]]

    def visits_so_far(self) -> Float[np.ndarray, " cases"]:
        return self.cuts.visit - self.study.timeline.first_visit[self.cuts.visit] + 1.0

    def task(self, name: str, question: str, labels: np.ndarray, history: np.ndarray) -> Task:
        return Task(name, question, self.cuts, self.part, labels, history, self.flow).checked()


def _with_next(study: Study) -> tuple[_Cases, Int[np.ndarray, " visits"]]:
    cases, following = _Cases.at_visits(study), next_visits(study.cohort)
    return cases.keep("with a next visit", following[cases.cuts.visit] >= 0), following


def _outcome(study: Study) -> Facts:
    cohort, listed = study.cohort, read_code_list(study.config.eval.outcome_codes or HEART_FAILURE)
    codes, sources = cohort.codes, cohort.sources
    found = text.per_row(codes.code.array, in_code_list(codes.code.cat.categories, listed), False)
    if len(sources):
        keys = text.combine(
            [sources.code.array, sources.source.array],
            lambda code, raw: code.str.replace("/.*", "//", regex=True) + raw,
        )
        hits = sources[text.per_row(keys, in_code_list(keys.categories, listed), False)]
        found |= pd.MultiIndex.from_frame(codes[["visit", "code"]]).isin(
            pd.MultiIndex.from_frame(hits[["visit", "code"]])
        )
    if not found.any():
        raise Unsupported("no visit has any of the outcome's codes; eval.outcome_codes sets the list")
    return Facts.of(codes.visit.to_numpy(), np.where(found, 0, -1), codes.time.to_numpy(), len(cohort.visits))


def _heart_failure(study: Study, name: str) -> Task:
    (cases, following), outcome, cohort = _with_next(study), _outcome(study), study.cohort
    has = np.diff(outcome.first) > 0
    question = (
        f"Does the next visit have {'one of the listed codes' if study.config.eval.outcome_codes else 'heart failure'}?"
    )
    if name == "heart_failure_incident":
        question += " Asked of patients who have not had it."
        had = pd.Series(has).groupby(cohort.visit_patient).cummax().to_numpy()
        cases.keep("who have not had it", ~had[cases.cuts.visit])
    if name == "heart_failure_paper":
        question += " The paper's design: one case a patient, negatives never had it, classes balanced."
        cases.keep("whose next visit is the last", following[following[cases.cuts.visit]] < 0)
        ever = np.bincount(cohort.visit_patient, has)[cohort.visit_patient] > 0
        cases.keep("positive, or who never had it", has[following[cases.cuts.visit]] | ~ever[cases.cuts.visit])
        order = hash_ids(cohort.visits.patient_id.iloc[cases.cuts.visit], f"balance {study.config.split.seed}")
        table = pd.DataFrame({"part": cases.part, "label": has[following[cases.cuts.visit]], "order": order})
        each = table.groupby("part").label.transform(lambda labels: min(labels.sum(), (~labels).sum())).astype(int)
        cases.keep(
            "after balancing",
            (table.groupby(["part", "label"]).order.rank(method="first") <= each).to_numpy(),
        )
    share = count_matrix(study.timeline, cases.cuts, outcome, 1).toarray()[:, 0] / cases.visits_so_far()
    return cases.task(name, question, has[following[cases.cuts.visit]], share)


def _diagnoses(study: Study, name: str) -> Task:
    (cases, following), cohort, new_only = _with_next(study), study.cohort, name == "new_diagnoses"
    keys, code, visit = (
        cohort.codes.code.cat.categories,
        cohort.codes.code.array.codes,
        cohort.codes.visit.to_numpy(),
    )
    diagnosis = np.asarray(keys.str.startswith("diagnosis/"), bool)
    facts = Facts.of(visit, np.where(diagnosis[code], code, -1), cohort.codes.time.to_numpy(), len(cohort.visits))
    by_visit = incidence(facts.owner, facts.value, (len(cohort.visits), len(keys)))
    if new_only:
        old, new = (by_visit @ np.asarray(keys.str.contains(f"/{s}/"), float) > 0 for s in ("ICD9", "ICD10"))
        crosses = old[cases.cuts.visit] & ~new[cases.cuts.visit] & new[following[cases.cuts.visit]]
        cases.keep("that do not cross from ICD-9 to ICD-10", ~crosses)
    past = count_matrix(study.timeline, cases.cuts, facts, len(keys), fade=0.8)
    truth = by_visit[following[cases.cuts.visit]]
    if new_only:
        truth = truth - truth.multiply(binary(past.copy()))
        truth.eliminate_zeros()
    relevant = np.diff(truth.indptr)
    cases.keep(f"whose next visit has a {'new ' * new_only}diagnosis", relevant > 0)
    known = np.flatnonzero(by_visit[study.training[cohort.visit_patient]].sum(axis=0))
    truth, past = (matrix[relevant > 0][:, known] for matrix in (truth, past))
    question = f"Which diagnoses does the next visit have{' that are new to the patient' * new_only}?"
    return Task(
        name, question, cases.cuts, cases.part, truth, past, cases.flow, relevant[relevant > 0], new_only
    ).checked()


def _readmission(study: Study) -> Task:
    visits, patient = study.cohort.visits, study.cohort.visit_patient
    if not study.cohort.dated:
        raise Unsupported("it needs dates, and the visits' `start` only gives their order")
    untyped = bool(visits.type.isna().all())
    inpatient = (visits.type == "inpatient").fillna(untyped).to_numpy(bool)
    cases = _Cases.at_visits(study)
    cases.keep("that are inpatient stays", inpatient[cases.cuts.visit])
    cases.keep("that did not end in death", ~visits.died.to_numpy()[cases.cuts.visit])
    stays, own = np.flatnonzero(inpatient), cases.cuts.visit
    start = visits.start.to_numpy()
    after = np.searchsorted(patient[stays] + 1j * start[stays], patient[own] + 1j * cases.cuts.time)
    stay = np.append(stays, -1)[np.maximum(after, np.searchsorted(stays, own, side="right"))]
    labels = (stay >= 0) & (patient[stay] == patient[own]) & (start[stay] - cases.cuts.time <= READMISSION_DAYS * DAY)
    question = (
        f"Does an inpatient stay start within {READMISSION_DAYS} days of this one's discharge? A stay with no later "
        "record counts as no readmission, so the rate is understated near the end of the data."
    ) + " No visit has a type, so all count as inpatient." * untyped
    return cases.task("readmission", question, labels, cases.visits_so_far())


def label_task(study: Study, name: str, source: TableLike) -> Task:
    moments = read_moments(source, study.cohort, labelled=True)
    cuts, labels = at_moments(study.cohort, moments), moments.label.to_numpy()
    cases = _Cases(study, cuts, {"rows read": len(cuts), "with a label": int((~np.isnan(labels)).sum())})
    usable = ~np.isnan(labels) & has_code(study.cohort, cuts)
    cases.keep("of a known patient or visit, with a code known by then", usable)
    return cases.task(name, "Your own label.", labels[usable] == 1, cases.visits_so_far())


TASKS: dict[str, Callable[[Study], Task]] = {
    **{
        name: functools.partial(_heart_failure, name=name)
        for name in ("heart_failure", "heart_failure_incident", "heart_failure_paper")
    },
    **{name: functools.partial(_diagnoses, name=name) for name in ("next_diagnoses", "new_diagnoses")},
    "readmission": _readmission,
}
