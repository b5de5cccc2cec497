"""What the report says about the cohort itself: its flow, the paper's Tables 1 and 2, and a map of patients."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.evaluation.people import describe_people, people_at
from mpvaa_jax.readers.codes.keys import split_keys
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.schema import KINDS
from mpvaa_jax.splits import PARTS
from mpvaa_jax.tasks.study import Embedder, Study
from mpvaa_jax.views.cuts import Cuts, cuts_at, has_code

_PATIENTS_ON_MAP = 2000


def _describe_returning(cohort: Cohort, is_returning: Bool[np.ndarray, " patients"]) -> dict[str, Any]:
    """Computes the paper's Tables 1 and 2 for these patients."""
    patient_of_code = cohort.visit_patient[cohort.codes.visit.to_numpy()]
    codes = cohort.codes[is_returning[patient_of_code]]
    kind_of_key = split_keys(codes.code.cat.categories).kind.to_numpy(str)
    kind = kind_of_key[codes.code.array.codes]
    distinct_codes = {name: int(codes.code[kind == name].nunique()) for name in KINDS}
    diagnoses_by_visit = pd.Series(kind == "diagnosis").groupby(codes.visit.to_numpy()).sum()
    patients = int(is_returning.sum())
    visits = len(diagnoses_by_visit)
    return {
        "patients": patients,
        "visits": visits,
        "visits a patient": round(visits / max(1, patients), 2),
        "diagnoses a visit": round(float(diagnoses_by_visit.mean()), 1) if visits else 0,
        "most diagnoses in a visit": int(diagnoses_by_visit.max()) if visits else 0,
        "distinct codes": sum(distinct_codes.values()),
        **{f"distinct {name} codes": count for name, count in distinct_codes.items()},
    }


def _count_events(study: Study) -> dict[str, int]:
    """Counts the codes and results of each kind that the run's network is given."""
    cohort = study.cohort
    if study.needs_codes:
        keys = cohort.codes.code.value_counts().to_dict()
        keys["lab/"] = int(cohort.coded[cohort.labs.visit.to_numpy()].sum())
    else:
        keys = study.encoded.stream.key_counts()
    counts = Counter[str]()
    for key, count in keys.items():
        counts[key.partition("/")[0]] += count
    return {kind: counts[kind] for kind in (*KINDS, "lab", "event") if counts[kind]}


def describe_cohort(study: Study) -> dict[str, Any]:
    """Counts what was read, left out and kept. If the run needs codes, visits and patients need one to count."""
    cohort = study.cohort
    visit_counts = np.bincount(cohort.visit_patient[cohort.coded], minlength=len(study.parts))
    kept_parts = study.parts[visit_counts > 0] if study.needs_codes else study.parts
    return {
        "format": cohort.format,
        "synthetic": cohort.synthetic,
        "rows": cohort.rows,
        "dropped": cohort.dropped,
        "visits": int(cohort.coded.sum()) if study.needs_codes else len(cohort.visits),
        "events": _count_events(study),
        "patients": {part: int((kept_parts == part).sum()) for part in PARTS},
        "people": describe_people(people_at(cohort, _whole_records(study))),
        "returning": _describe_returning(cohort, visit_counts > 1),
    }


def _whole_records(study: Study) -> Cuts:
    """Cuts at the end of the record of each patient whom the run can embed."""
    cohort = study.cohort
    cuts = cuts_at(study.encoded, cohort.patient_ids.to_frame(), needs_codes=study.needs_codes)
    return cuts[has_code(cohort, cuts) if study.needs_codes else np.diff(study.encoded.stream.first) > 0]


def map_patients(study: Study, embed: Embedder) -> pd.DataFrame:
    """Places a sample of patients on their vectors' first two principal components, with `age` and `visits`."""
    cohort = study.cohort
    cuts = _whole_records(study)
    shuffled = np.random.default_rng(0).permutation(len(cuts))
    cuts = cuts[shuffled[:_PATIENTS_ON_MAP]]
    vectors = embed(cuts)
    left, strength, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    # Columns of zeros stand in where there are fewer than two components.
    components = np.pad(left * strength, ((0, 0), (0, 2)))
    visits_so_far = pd.Series(cohort.coded | (not study.needs_codes)).groupby(cohort.visit_patient).cumsum().to_numpy()
    return pd.DataFrame(
        {
            "x": components[:, 0],
            "y": components[:, 1],
            "age": people_at(cohort, cuts).age,
            "visits": np.append(visits_so_far, 0)[cuts.visit],
        }
    )
