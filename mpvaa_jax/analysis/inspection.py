"""What a user checks before training."""

from typing import Any

import numpy as np

from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.codes.keys import KINDS, split_keys
from mpvaa_jax.views.timeline import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

_COMMONEST = 5


def _spread(counts: np.ndarray) -> dict[str, int]:
    values = np.quantile(counts[counts > 0], [0.5, 0.9, 0.99, 1], method="inverted_cdf")
    return dict(zip(("median", "p90", "p99", "most"), map(int, values), strict=True))


def _mentioned(cohort: Cohort, config: ViewsConfig) -> float:
    """The share of the codes of visits with a note that have a mention, with some context, in it."""
    everyone = np.ones(len(cohort.patient_ids), bool)
    timeline = encode(cohort, fit_vocabulary(cohort, everyone, config), config)
    with_note = np.isin(timeline.tokens.owner, cohort.notes.visit)
    return float((np.diff(timeline.contexts.first) > 0)[with_note].sum() / max(with_note.sum(), 1))


def describe(cohort: Cohort, config: ViewsConfig) -> dict[str, Any]:
    visits, coded, patient = cohort.visits, cohort.coded, cohort.visit_patient
    counts = cohort.codes.code.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    kind = split_keys(list(counts.index)).kind.to_numpy(str)
    visit, end = cohort.codes.visit.to_numpy(), visits.end.to_numpy()
    has = {name: np.bincount(getattr(cohort, name).visit, minlength=len(visits)) > 0 for name in ("labs", "notes")}
    has |= {name: visits[name].notna().to_numpy() for name in ("age", "gender", "weight_kg", "height_cm")}
    coverage = {f"visits_with_{name}": float(mask[coded].mean()) for name, mask in has.items()}
    coverage["codes_with_a_name"] = float(np.mean([key in cohort.names for key in counts.index]))
    if len(cohort.notes):
        coverage["codes_mentioned_in_their_notes"] = _mentioned(cohort, config)
    notable = {
        "visits_without_a_code": ~coded,
        "visits_that_overlap_an_earlier_one": visits.start
        < visits.end.groupby(patient).cummax().groupby(patient).shift(),
        "codes_known_after_discharge": cohort.codes.time.to_numpy() > end[visit],
        "labs_known_after_discharge": cohort.labs.time.to_numpy() > end[cohort.labs.visit.to_numpy()],
        "labs_of_visits_without_a_code": ~coded[cohort.labs.visit.to_numpy()],
        "histories_longer_than_max_tokens": np.bincount(patient[visit]) > config.max_tokens,
    }
    return {
        "format": cohort.format,
        "synthetic": cohort.synthetic,
        "dated": cohort.dated,
        "patients": len(cohort),
        "returning_patients": int((np.bincount(patient[coded]) > 1).sum()),
        "visits": int(coded.sum()),
        "codes": {name: int(counts[kind == name].sum()) for name in KINDS},
        "distinct_codes": {name: int((counts[kind == name] > 0).sum()) for name in KINDS},
        "labs": len(cohort.labs),
        "notes": len(cohort.notes),
        "lengths": {
            "visits_a_patient": _spread(np.bincount(patient[coded])),
            "codes_a_visit": _spread(np.bincount(visit)),
            "codes_a_patient": _spread(np.bincount(patient[visit])),
        },
        "coverage": {name: round(share, 4) for name, share in coverage.items()},
        "commonest": [
            {"code": key, "visits": int(count), "name": cohort.names.get(key, "")}
            for name in KINDS
            for key, count in counts[kind == name].head(_COMMONEST).items()
        ],
        "notable": {name: int(mask.sum()) for name, mask in notable.items()},
        "rows": cohort.rows,
        "dropped": cohort.dropped,
    }
