"""`default`, read and trained once without labels, and then the linear probe of `eval` for each task."""

import tempfile

from protocol import SETTINGS, run
from sklearn.metrics import roc_auc_score
from stages import Stages

import mpvaa_jax as mpvaa
from mpvaa_jax.progress import reporting
from mpvaa_jax.tasks.probes.linear import logistic_probe


def fit(vectors, labels, validation, validation_labels):
    judge = lambda probe: roc_auc_score(validation_labels, probe.predict(validation))  # noqa: E731
    return logistic_probe(vectors, labels == 1, judge).predict


def trained():
    cohort = mpvaa.read(SETTINGS["records"], cache=False)
    with tempfile.TemporaryDirectory() as folder:
        return mpvaa.train(cohort, "default", folder), cohort


if __name__ == "__main__":
    stages = Stages()

    def vectors_of(cases):
        with reporting(stages):
            model, cohort = trained()
            vectors = model.embed(cohort, cases[["patient_id", "time"]]).to_numpy()
        print(stages.seconds().to_string())
        return vectors

    run(vectors_of, fit)
