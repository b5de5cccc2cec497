"""Evaluation of a model that needs no codes, and of visits that overlap."""

import numpy as np
import pandas as pd
import pytest
from helpers import frames_of

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.baselines import BASELINES
from mpvaa_jax.evaluation.floors.counts import count_vectors
from mpvaa_jax.evaluation.floors.summaries import summaries
from mpvaa_jax.tasks.built_in import TASKS
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import label_task
from mpvaa_jax.views.cuts import has_code, next_visits


@pytest.fixture
def stays():
    """Makes a study of one patient. Stay 1 begins during stay 0, stay 2 as stay 1 ends, and stay 3 has no code."""
    visits = pd.DataFrame({"patient_id": "a", "visit_id": range(4)})
    visits["start"] = pd.to_datetime(["2020-01-01", "2020-01-05", "2020-03-01", "2020-06-01"])
    visits["end"] = pd.to_datetime(["2020-01-10", "2020-03-01", "2020-03-05", "2020-06-02"])
    codes = visits[["visit_id"]][:3].assign(kind="diagnosis", system="ICD9", code="4280")
    labs = pd.DataFrame({"visit_id": [0], "item": "urea", "value": 9, "low": 2, "high": 7, "time": "2020-01-02"})
    cohort = mpvaa.Cohort.from_frames(visits, codes, labs)
    return lambda **options: Study(cohort, np.array(["train"]), mpvaa.Config(), **options)


def test_a_visit_that_began_before_the_cut_is_neither_next_nor_a_readmission(stays):
    task = TASKS["heart_failure"](stays())
    assert task.cuts.visit.tolist() == [0, 1]
    assert next_visits(stays().cohort).tolist() == [2, 2, -1, -1]
    # The first three stays are one spell in hospital.
    assert TASKS["readmission"](stays()).cuts.visit.tolist() == [2]
    assert TASKS["readmission"](stays(needs_codes=False)).truth.tolist() == [[0], [0]]


def test_a_labelled_case_needs_only_a_known_patient(stays):
    times = ["2019-12-01", "2020-01-03", "2020-04-01", "2020-04-01"]
    labels = pd.DataFrame({"patient_id": ["a", "a", "a", "stranger"], "time": times, "label": 1})
    assert label_task(stays(), "mine", labels).cuts.visit.tolist() == [2]
    study = stays(needs_codes=False)
    task = label_task(study, "mine", labels)
    assert task.cuts.visit.tolist() == [-1, 0, 2]
    assert task.history.tolist() == [0, 1, 3]

    vocabulary = study.encoded.vocabulary
    columns = [*vocabulary.codes, *vocabulary.features["lab"], *vocabulary.features["dem"], "visits"]
    counts = pd.DataFrame(count_vectors(study, task.cuts).toarray(), columns=columns)
    assert not counts.iloc[0].any()
    assert counts["urea=high"].tolist() == pytest.approx([0, np.log(2), np.log(2) / np.sqrt(3)])
    assert counts["diagnosis/ICD9/4280"][1] == 0


@pytest.mark.parametrize("coded", [True, False], ids=["some codes", "labs only"])
def test_a_whole_evaluation_without_codes(coded, model, tmp_path, monkeypatch):
    monkeypatch.setattr("mpvaa_jax.evaluation.run.write_report", lambda output, results, *others: results)
    frames = frames_of(200, 0)
    if not coded:
        del frames["codes"]
    cohort = mpvaa.Cohort.from_frames(**frames)

    # The summaries stand in for the model's vectors, as they tell an empty history from any other without an error.
    monkeypatch.setattr("mpvaa_jax.evaluation.methods.of_run", lambda model, study: summaries(study))

    def of_codes(study):
        return lambda cuts: np.ones((len(cuts), 1)) if has_code(study.cohort, cuts).all() else None

    def mine(cohort, at):
        return (at if isinstance(at, pd.DataFrame) else frames["visits"][["patient_id", "visit_id"]]).assign(x=1.0)

    monkeypatch.setitem(BASELINES, "glove", of_codes)
    first = frames["visits"].drop_duplicates("patient_id")
    early = first.assign(time=first.start - pd.Timedelta(days=1), label=False)
    late = first.assign(time=first.end, label=True)
    labels = pd.concat([early, late])[["patient_id", "time", "label"]]
    options = {"compare": ["glove"], "methods": {"mine": mine}, "bootstraps": 5, "shots": [4], "draws": 1}
    tasks = [] if coded else ["new_diagnoses"]
    results = mpvaa.evaluate(model, cohort, tasks=tasks, labels=labels, out=tmp_path, **options)

    aurocs = {method: metrics["auroc"]["value"] for method, metrics in results["tasks"]["labels"].items()}
    perfect = {"mpvaa", "history", "counts", "counts-gbm", "summaries", "summaries-gbm", *["glove"] * coded}
    assert {method for method in aurocs if aurocs[method] == 1} >= perfect
    assert aurocs["mine"] == 0.5
    assert list(results["skipped"]) == ([] if coded else ["new_diagnoses", "glove"])
    assert all("it needs codes" in reason for reason in results["skipped"].values())
    assert sum(results["cohort"]["patients"].values()) == 200
    assert results["groups"]["labels"] == {}
    predictions = pd.read_parquet(tmp_path / "predictions" / "labels.parquet")
    assert len(predictions) == 2 * results["cohort"]["patients"]["test"]
    predicted = predictions.merge(labels, left_on=["subject_id", "prediction_time"], right_on=["patient_id", "time"])
    assert len(predicted) == len(predictions)
    assert (predicted.label == predicted.predicted_boolean_value).all()
