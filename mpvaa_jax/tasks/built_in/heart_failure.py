"""Three ways to ask whether the next visit has heart failure, or the outcome that `eval.outcome_codes` lists."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.readers.codes.maps import in_code_list, read_code_list
from mpvaa_jax.records import categories
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Candidates, Task, Unsupported
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.visit_tokens import count_matrix

# CCS category 108, with the SNOMED codes and OMOP concepts that it maps to.
HEART_FAILURE = (
    "ICD9:39891 ICD9:428* ICD10:I0981 ICD10:I50* SNOMED:84114007 SNOMED:42343007 SNOMED:88805009 "
    "OMOP:316139 OMOP:319835 OMOP:443587 OMOP:4229440 OMOP:40479192 OMOP:40479576 OMOP:40480602 "
    "OMOP:40480603 OMOP:40481042 OMOP:40481043 OMOP:44782719 OMOP:44782733"
)


def _source_key(code: pd.Series, source: pd.Series) -> pd.Series:
    """Makes a key for the code that the source recorded, of the same kind as the one it was mapped to."""
    return code.str.replace("/.*", "//", regex=True) + source


def _is_outcome_code(study: Study) -> Bool[np.ndarray, " code_rows"]:
    """Says which rows of `cohort.codes` are on the outcome's list, as they are or as the source recorded them."""
    codes = study.cohort.codes
    sources = study.cohort.sources
    code_list = read_code_list(study.config.eval.outcome_codes or HEART_FAILURE)
    is_listed = categories.per_row(codes.code.array, in_code_list(codes.code.cat.categories, code_list), False)
    if len(sources):
        source_keys = categories.combine([sources.code.array, sources.source.array], _source_key)
        listed_sources = sources[
            categories.per_row(source_keys, in_code_list(source_keys.categories, code_list), False)
        ]
        listed_pairs = pd.MultiIndex.from_frame(listed_sources[["visit", "code"]])
        is_listed |= pd.MultiIndex.from_frame(codes[["visit", "code"]]).isin(listed_pairs)
    return is_listed


def _find_outcome(study: Study) -> Facts:
    """Gives each visit with the outcome one fact, of value 0, which holds when the outcome became known."""
    is_outcome = _is_outcome_code(study)
    if not is_outcome.any():
        raise Unsupported("no visit has any of the outcome's codes; eval.outcome_codes sets the list")
    codes = study.cohort.codes
    value = np.where(is_outcome, 0, -1)
    return Facts.of(codes.visit.to_numpy(), value, codes.time.to_numpy(), len(study.cohort.visits))


def _visits_with(outcome: Facts) -> Bool[np.ndarray, " visits"]:
    return np.diff(outcome.first) > 0


def _question(study: Study) -> str:
    outcome = "one of the listed codes" if study.config.eval.outcome_codes else "heart failure"
    return f"Does the next visit have {outcome}?"


def _outcome_task(name: str, question: str, study: Study, candidates: Candidates, outcome: Facts) -> Task:
    """Labels each case by its next visit. Its history is the share of its visits so far that had the outcome."""
    visits_with_outcome = count_matrix(study.encoded, candidates.whole_cuts, outcome, 1).toarray()[:, 0]
    is_positive = _visits_with(outcome)[candidates.next_visit]
    return candidates.binary_task(name, question, is_positive, history=visits_with_outcome / candidates.visits_so_far)


def _balanced(
    study: Study, candidates: Candidates, is_positive: Bool[np.ndarray, " cases"]
) -> Bool[np.ndarray, " cases"]:
    """Picks as many cases of each class as the smaller has, in each part of the split, by a hash of the patient."""
    patient_ids = study.cohort.visits.patient_id.iloc[candidates.cuts.visit]
    order = hash_ids(patient_ids, f"balance {study.config.split.seed}")
    table = pd.DataFrame({"part": candidates.part, "label": is_positive, "order": order})
    smaller_class = table.groupby("part").label.transform(lambda labels: min(labels.sum(), (~labels).sum()))
    place_in_class = table.groupby(["part", "label"]).order.rank(method="first")
    return (place_in_class <= smaller_class.astype(int)).to_numpy()


def heart_failure(study: Study) -> Task:
    """Asks at every visit that another follows."""
    candidates = Candidates.with_next_visit(study)
    outcome = _find_outcome(study)
    candidates.thin()
    return _outcome_task("heart_failure", _question(study), study, candidates, outcome)


def heart_failure_incident(study: Study) -> Task:
    """Asks only while the patient has not had the outcome."""
    candidates = Candidates.with_next_visit(study)
    outcome = _find_outcome(study)
    had_it_by_visit = pd.Series(_visits_with(outcome)).groupby(study.cohort.visit_patient).cummax().to_numpy()
    candidates.keep("who have not had it", ~had_it_by_visit[candidates.whole_cuts.visit])
    candidates.thin()
    question = f"{_question(study)} Asked of patients who have not had it."
    return _outcome_task("heart_failure_incident", question, study, candidates, outcome)


def heart_failure_paper(study: Study) -> Task:
    """Asks as the paper does: once for each patient, about the last visit, with as many negatives as positives."""
    candidates = Candidates.with_next_visit(study)
    outcome = _find_outcome(study)
    visit_has_it = _visits_with(outcome)
    patient_ever_has_it = np.bincount(study.cohort.visit_patient, visit_has_it) > 0
    candidates.keep("whose next visit is the last", candidates.visit_after_next < 0)
    candidates.keep(
        "positive, or who never had it", visit_has_it[candidates.next_visit] | ~patient_ever_has_it[candidates.patient]
    )
    candidates.keep("after balancing", _balanced(study, candidates, visit_has_it[candidates.next_visit]))
    question = f"{_question(study)} The paper's design: one case a patient, negatives never had it, classes balanced."
    return _outcome_task("heart_failure_paper", question, study, candidates, outcome)
