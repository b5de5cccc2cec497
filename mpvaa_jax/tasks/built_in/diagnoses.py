"""Two ways to ask which diagnoses the next visit has. The paper calls this sequential disease prediction."""

import numpy as np
from jaxtyping import Bool
from scipy import sparse

from mpvaa_jax.arrays import binary, incidence
from mpvaa_jax.tasks.kinds.ranking import CodeSets, Ranking
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Candidates, Task
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.visit_tokens import count_matrix

_HISTORY_FADE = 0.8
"""In the `history` floor, a visit counts this many times as much as the one after it."""


class _Diagnoses:
    """Every visit's diagnoses. Matrices have a column for each of the cohort's codes, of any kind."""

    def __init__(self, study: Study) -> None:
        codes = study.cohort.codes
        visit_count = len(study.cohort.visits)
        self._study = study
        self._keys = codes.code.cat.categories
        is_diagnosis = np.asarray(self._keys.str.startswith("diagnosis/"), bool)
        code = codes.code.array.codes
        diagnosis = np.where(is_diagnosis[code], code, -1)
        self._facts = Facts.of(codes.visit.to_numpy(), diagnosis, codes.time.to_numpy(), visit_count)
        self._by_visit = incidence(self._facts.owner, self._facts.value, (visit_count, len(self._keys)))

    def visits_coded_in(self, system: str) -> Bool[np.ndarray, " visits"]:
        """Says which visits have a diagnosis of a code system."""
        is_of_system = np.asarray(self._keys.str.contains(f"/{system}/"), float)
        return self._by_visit @ is_of_system > 0

    def _of_next_visit(self, candidates: Candidates) -> sparse.csr_array:
        """Marks the diagnoses of each case's next visit, [cases, codes]."""
        return self._by_visit[candidates.next_visit]

    def _of_history(self, candidates: Candidates) -> sparse.csr_array:
        """Counts the diagnoses known by each case's cut, recent ones for more, [cases, codes]."""
        encoded = self._study.encoded
        return count_matrix(encoded, candidates.whole_cuts, self._facts, len(self._keys), fade=_HISTORY_FADE)

    def task(self, name: str, question: str, candidates: Candidates, *, new_only: bool) -> Task:
        """Drops the cases whose next visit has nothing to predict, and labels the rest."""
        candidates.thin()
        history = self._of_history(candidates)
        truth = self._of_next_visit(candidates)
        if new_only:
            truth = truth - truth.multiply(binary(history.copy()))
            truth.eliminate_zeros()
        relevant = np.diff(truth.indptr)
        has_answer = relevant > 0
        rule = "whose next visit has a new diagnosis" if new_only else "whose next visit has a diagnosis"
        candidates.keep(rule, has_answer)

        is_training_visit = self._study.training[self._study.cohort.visit_patient]
        training_codes = np.flatnonzero(self._by_visit[is_training_visit].sum(axis=0))
        history = history[has_answer][:, training_codes]
        barred = history if new_only else sparse.csr_array(history.shape)
        codes = CodeSets(truth[has_answer][:, training_codes], relevant[has_answer], barred)
        return candidates.task(name, question, Ranking(), codes, history)


def next_diagnoses(study: Study) -> Task:
    """Asks for all of the next visit's diagnoses."""
    candidates = Candidates.with_next_visit(study)
    question = "Which diagnoses does the next visit have?"
    return _Diagnoses(study).task("next_diagnoses", question, candidates, new_only=False)


def new_diagnoses(study: Study) -> Task:
    """Asks for those of the next visit's diagnoses that the patient has not had."""
    candidates = Candidates.with_next_visit(study)
    diagnoses = _Diagnoses(study)
    # Across a change of code system, every diagnosis would look new.
    has_icd9 = diagnoses.visits_coded_in("ICD9")
    has_icd10 = diagnoses.visits_coded_in("ICD10")
    only_icd9 = has_icd9 & ~has_icd10
    crosses = only_icd9[candidates.cuts.visit] & has_icd10[candidates.next_visit]
    candidates.keep("that do not cross from ICD-9 to ICD-10", ~crosses)
    question = "Which diagnoses does the next visit have that are new to the patient?"
    return diagnoses.task("new_diagnoses", question, candidates, new_only=True)
