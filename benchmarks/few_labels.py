"""Tries two simple explanations of the vectors' gain with few labels. docs/results.md has the figures.

    python benchmarks/few_labels.py RUN DATA --labels FILE

`forecast` is ridge regression from counts to the next visit's diagnoses, with no network.
`standardised` is the run's own vectors, with each column scaled to a variance of 1.
"""

import argparse
import tempfile

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.preprocessing import StandardScaler

import mpvaa_jax as mpvaa
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import cuts_at
from mpvaa_jax.evaluation.floors import count_vectors
from mpvaa_jax.evaluation.tasks import TASKS
from mpvaa_jax.runs.folder import RunFolder

PENALTIES = (1, 10, 100, 1000)


def forecast(study: Study) -> pd.DataFrame:
    """Each visit's predicted next diagnoses. Training patients fit the ridge, and validation ones choose it."""
    task = TASKS["next_diagnoses"](study)
    counts, truth = count_vectors(study, task.cuts).toarray(), task.labels.toarray()
    train, validation = task.rows("train"), task.rows("validation")
    ridges = [Ridge(penalty).fit(counts[train], truth[train]) for penalty in PENALTIES]
    best = min(ridges, key=lambda ridge: mean_squared_error(truth[validation], ridge.predict(counts[validation])))
    cuts, ids = cuts_at(study.cohort, "visits")
    return pd.DataFrame(np.asarray(best.predict(count_vectors(study, cuts)), np.float32), ids)


def standardised(model: mpvaa.Model, study: Study) -> pd.DataFrame:
    """The model's vector at each visit, standardised as training patients' are."""
    vectors = model.embed(study.cohort, at="visits")
    is_training = vectors.index.get_level_values("patient_id").isin(study.cohort.patient_ids[study.training])
    return StandardScaler().set_output(transform="pandas").fit(vectors[is_training]).transform(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--labels", nargs="*", default=[])
    args = parser.parse_args()
    model, cohort = mpvaa.restore(args.run), mpvaa.read(args.data)
    study = Study(cohort, cohort.patient_ids.map(RunFolder(args.run).parts).to_numpy(), model.config)
    methods = {"standardised": standardised(model, study), "forecast": forecast(study)}
    tasks = ["heart_failure", "heart_failure_incident"]
    with tempfile.TemporaryDirectory() as out:
        results = mpvaa.evaluate(model, cohort, tasks=tasks, labels=args.labels, methods=methods, out=out, shots=[32])
    for task, scores in results["tasks"].items():
        print(f"{task}: AUROC with 32 positives")
        for method, metrics in scores.items():
            print(f"  {method:<14}{metrics['auroc@32']['value']:.3f}")


if __name__ == "__main__":
    main()
