"""Scores -> the contents of metrics.json: intervals, paired differences and verdicts."""

from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.metrics import interval
from mpvaa_jax.evaluation.scoring import Score, Scorer, primary_metric
from mpvaa_jax.records.codes.keys import KINDS, split_keys
from mpvaa_jax.splits import PARTS

Scores = dict[str, dict[str, list[Score]]]
"""By task and method, one for each seed."""
_SECTIONS = ("tasks", "differences", "against_mpvaa", "verdicts", "groups", "seeds", "probes", "cases")


def _averaged(scores: list[Score], section: str) -> dict[str, np.ndarray]:
    return {name: np.mean([score[section][name] for score in scores], axis=0) for name in scores[0][section]}


def verdict(difference: dict[str, Any]) -> str:
    return "better than" if difference["low"] > 0 else "worse than" if difference["high"] < 0 else "level with"


def summarise(scorers: dict[str, Scorer], scores: Scores) -> dict[str, Any]:
    """With several seeds, each bootstrap replicate is the mean over them."""
    results: dict[str, Any] = {section: {} for section in _SECTIONS}
    for name, scorer in scorers.items():
        task, methods, primary = scorer.task, scores[name], primary_metric(scorer.task)
        values = {method: _averaged(own, "metrics") for method, own in methods.items()}
        # The best floor is picked on the test cases themselves, which can only count against a method.
        floors = [method for method in values if method in FLOORS]
        best = {metric: max(floors, key=lambda floor: values[floor][metric][0]) for metric in values["mpvaa"]}
        differences = {
            method: {
                metric: interval(own[metric] - values[floor][metric]) | {"floor": floor}
                for metric, floor in best.items()
            }
            for method, own in values.items()
            if method not in FLOORS
        }
        difference = differences["mpvaa"][primary]
        sections = {
            "tasks": {method: {metric: interval(v) for metric, v in own.items()} for method, own in values.items()},
            "differences": differences,
            "against_mpvaa": {
                method: {metric: interval(v - values["mpvaa"][metric]) for metric, v in own.items()}
                for method, own in values.items()
                if method != "mpvaa"
            },
            "verdicts": {"metric": primary, "verdict": verdict(difference)} | difference,
            "groups": {
                group: {
                    "cases": int(mask.sum()),
                    "methods": {m: interval(_averaged(own, "groups")[group]) for m, own in methods.items()},
                }
                for group, mask in scorer.groups.items()
            },
            "seeds": {
                method: [round(score["metrics"][primary][0], 6) for score in own] for method, own in methods.items()
            },
            "probes": {method: own[0]["probe"] for method, own in methods.items()},
            "cases": {"question": task.question, "flow": task.flow}
            | {part: len(task.rows(part)) for part in PARTS}
            | ({"test_positives": int(task.labels[task.rows("test")].sum())} if task.binary else {}),
        }
        for section, value in sections.items():
            results[section][name] = value
    return results


def describe_cohort(study: Study) -> dict[str, Any]:
    """The cohort's flow, and the paper's Tables 1 and 2 for its patients with two or more visits."""
    cohort = study.cohort
    visits = np.bincount(cohort.visit_patient[cohort.coded], minlength=len(study.parts))
    codes = cohort.codes[visits[cohort.visit_patient[cohort.codes.visit.to_numpy()]] > 1]
    kind = split_keys(codes.code.cat.categories).kind.to_numpy(str)[codes.code.array.codes]
    distinct = {name: int(codes.code[kind == name].nunique()) for name in KINDS}
    diagnoses = pd.Series(kind == "diagnosis").groupby(codes.visit.to_numpy()).sum()
    return {
        "format": cohort.format,
        "synthetic": cohort.synthetic,
        "rows": cohort.rows,
        "dropped": cohort.dropped,
        "visits": int(cohort.coded.sum()),
        "patients": {part: int(((study.parts == part) & (visits > 0)).sum()) for part in PARTS},
        "returning": {
            "patients": int((visits > 1).sum()),
            "visits": len(diagnoses),
            "visits a patient": round(len(diagnoses) / max(1, int((visits > 1).sum())), 2),
            "diagnoses a visit": round(float(diagnoses.mean()), 1) if len(diagnoses) else 0,
            "most diagnoses in a visit": int(diagnoses.max()) if len(diagnoses) else 0,
            "distinct codes": sum(distinct.values()),
            **{f"distinct {name} codes": count for name, count in distinct.items()},
        },
    }
