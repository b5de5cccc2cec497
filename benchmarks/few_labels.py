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
TASK_NAMES = ("heart_failure", "heart_failure_incident")
SHOTS = 32


def forecast(study: Study) -> pd.DataFrame:
    """Predicts each visit's next diagnoses from counts. Training patients fit the ridge, and validation ones choose it.

    Args:
        study: The cohort and the run's split.

    Returns:
        A row for each visit, indexed by patient and visit, with a column for each diagnosis.
    """
    task = TASKS["next_diagnoses"](study)
    counts = count_vectors(study, task.cuts).toarray()
    truth = task.labels.truth.toarray()
    train = task.rows("train")
    validation = task.rows("validation")

    def validation_error(ridge: Ridge) -> float:
        return mean_squared_error(truth[validation], ridge.predict(counts[validation]))

    ridges = [Ridge(penalty).fit(counts[train], truth[train]) for penalty in PENALTIES]
    best = min(ridges, key=validation_error)
    cuts, ids = cuts_at(study.cohort, "visits")
    predicted = best.predict(count_vectors(study, cuts))
    return pd.DataFrame(np.asarray(predicted, np.float32), ids)


def standardised(model: mpvaa.Model, study: Study) -> pd.DataFrame:
    """Scales the model's vectors so that each column has a mean of 0 and a variance of 1 among training patients.

    Args:
        model: The trained model.
        study: The cohort and the run's split.

    Returns:
        A row for each visit, indexed by patient and visit.
    """
    vectors = model.embed(study.cohort, at="visits")
    training_ids = study.cohort.patient_ids[study.training]
    is_training = vectors.index.get_level_values("patient_id").isin(training_ids)
    scaler = StandardScaler().set_output(transform="pandas")
    scaler.fit(vectors[is_training])
    return scaler.transform(vectors)


def main() -> None:
    """Evaluates both methods beside the run and the floors, and prints each one's AUROC with few labels."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--labels", nargs="*", default=[])
    args = parser.parse_args()

    model = mpvaa.restore(args.run)
    cohort = mpvaa.read(args.data)
    parts = cohort.patient_ids.map(RunFolder(args.run).parts).to_numpy()
    study = Study(cohort, parts, model.config)
    methods = {"standardised": standardised(model, study), "forecast": forecast(study)}
    with tempfile.TemporaryDirectory() as out:
        results = mpvaa.evaluate(
            model, cohort, tasks=TASK_NAMES, labels=args.labels, methods=methods, out=out, shots=[SHOTS]
        )
    for task, by_method in results["tasks"].items():
        print(f"{task}: AUROC with {SHOTS} positives")
        for method, metrics in by_method.items():
            auroc = metrics[f"auroc@{SHOTS}"]["value"]
            print(f"  {method:<14}{auroc:.3f}")


if __name__ == "__main__":
    main()
