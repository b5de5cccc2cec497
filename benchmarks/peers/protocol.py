"""What every method's process does: features once, and then a model for each task."""

import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

FOLDER = Path(sys.argv[1])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
SHOTS = 32
DRAWS = 5

Fit = Callable[[Any, np.ndarray, Any, np.ndarray], Callable[[Any], np.ndarray]]
"""Takes the features and labels of training and validation cases, and gives a function that scores others."""


def used() -> tuple[float, float]:
    """Gives the CPU seconds and the peak memory in GB so far, with those of any child processes."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    own = resource.getrusage(resource.RUSAGE_SELF)
    # `ru_maxrss` of this process would count its parent's too.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kilobytes = max(int(status["VmHWM"].split()[0]), children.ru_maxrss)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime, kilobytes * 1024 / 1e9


def few(rows: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.permutation(rows[labels[rows] == label])[:SHOTS] for label in (0, 1)])


def run(features_of: Callable[[pd.DataFrame], Any], fit: Fit, risks: pd.DataFrame | None = None) -> None:
    """Writes each task's AUROCs, and the cost of all tasks up to it. The fits on few labels are not counted.

    A task that has a column in `risks` is scored by that, and no label is used.
    """
    results = []
    uncounted = 0.0
    cases = pd.read_parquet(FOLDER / "cases.parquet")
    features = features_of(cases)
    for task in cases.columns.drop(["subject_id", "patient_id", "time", "part"]):
        labels = cases[task].fillna(-1).to_numpy(int)
        parts = ("train", "validation", "test")
        train, validation, test = (np.flatnonzero((cases.part == part) & (labels >= 0)) for part in parts)
        draws = [(few(train, labels, seed), few(validation, labels, seed)) for seed in range(DRAWS)]
        aurocs = []
        costs = []
        for fitted, judged in [(train, validation), *draws]:
            if risks is not None and task in risks:
                scores = risks[task].to_numpy()[test]
            else:
                scores = fit(features[fitted], labels[fitted], features[judged], labels[judged])(features[test])
            aurocs.append(roc_auc_score(labels[test], scores))
            costs.append(used())
        seconds, peak = costs[0]
        row = {"task": task, "auroc": aurocs[0], "auroc@32": np.mean(aurocs[1:])}
        results.append(row | {"cpu_seconds": seconds - uncounted, "peak_gb": peak})
        uncounted += costs[-1][0] - seconds
        print(results[-1], flush=True)
    pd.DataFrame(results).to_csv(FOLDER / f"{Path(sys.argv[0]).stem}.csv", index=False)
