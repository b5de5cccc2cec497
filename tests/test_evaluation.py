"""Whole evaluations: the tasks' cases, the files, what must not leak, and a new kind of label."""

import base64
import dataclasses
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, cli, frames_of
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import mpvaa_jax as mpvaa
from mpvaa_jax.embedding.vector_files import spreadsheet_csv
from mpvaa_jax.evaluation.baselines import BASELINES, glove
from mpvaa_jax.evaluation.methods import ablated
from mpvaa_jax.splits import split_patients
from mpvaa_jax.tasks.built_in import TASKS
from mpvaa_jax.tasks.kinds.base import Kind, Predicted
from mpvaa_jax.tasks.metrics import mean
from mpvaa_jax.tasks.probes.search import Probe, best_of
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Candidates

HEART = ["heart_failure"]
FLOORS = ("frequency", "history", "counts", "counts-gbm", "summaries", "summaries-gbm", "forecast")


@pytest.fixture(autouse=True)
def _without_the_report(request, monkeypatch):
    """Drawing takes seconds, so only the tests that read the report ask for it."""
    if "report" not in request.keywords:
        monkeypatch.setattr("mpvaa_jax.evaluation.run.write_report", lambda output, results, *others: results)


@pytest.fixture
def restored(model, tmp_path):
    """The model, restored from a copy of its folder that an evaluation may write to."""
    return mpvaa.restore(shutil.copytree(model.path, tmp_path / "run"))


def parts_of(model):
    return pd.read_csv(f"{model.path}/patients/split.csv", index_col="patient_id").part


def test_tasks_on_patient_timelines():
    timelines = {
        "gets it": [("01-01", "4019"), ("01-20", ""), ("06-01", "4019 4280")],
        "had it": [("01-01", "42833"), ("03-01", "2500"), ("03-20", "4019")],
        "never": [("01-01", "4019"), ("08-01", "4019")],
        "crosses": [("01-01", "4019"), ("02-05", "I509")],
    }
    rows = [
        (who, f"{who} {n}", f"2020-{day}", codes)
        for who, encoded in timelines.items()
        for n, (day, codes) in enumerate(encoded)
    ]
    visits = pd.DataFrame(rows, columns=["patient_id", "visit_id", "start", "code"]).assign(
        died=lambda v: v.visit_id == "never 1"
    )
    codes = visits.assign(code=visits.code.str.split(), kind="diagnosis").explode("code").dropna()
    cohort = mpvaa.Cohort.from_frames(visits, codes.assign(system=np.where(codes.code.str[0] == "I", "ICD10", "ICD9")))
    study = Study(cohort, np.array(["train"] * 4), mpvaa.Config())

    def cases(name):
        task = TASKS[name](study)
        answers = task.truth.relevant if name.endswith("diagnoses") else task.truth[:, 0] == 1
        return dict(zip(cohort.visits.visit_id[task.cuts.visit], answers, strict=True))

    assert cases("heart_failure") == {
        "gets it 0": True,
        "had it 0": False,
        "had it 1": False,
        "never 0": False,
        "crosses 0": True,
    }
    assert cases("heart_failure_incident") == {"gets it 0": True, "never 0": False, "crosses 0": True}
    assert sorted(cases("heart_failure_paper").items(), key=lambda case: case[1])[0] == ("never 0", False)
    assert len(cases("heart_failure_paper")) == 2
    assert cases("next_diagnoses") == {
        "gets it 0": 2,
        "had it 0": 1,
        "had it 1": 1,
        "never 0": 1,
        "crosses 0": 1,
    }
    assert cases("new_diagnoses") == {"gets it 0": 1, "had it 0": 1, "had it 1": 1}
    assert {visit for visit, label in cases("readmission").items() if label} == {"gets it 0", "had it 1"}
    assert "never 1" not in cases("readmission")


def test_long_histories_give_fewer_cases_of_every_patient_and_say_so(cohort):
    def labels_within(events):
        study = Study(cohort, np.array(["train", "validation", "test"] * 100), mpvaa.load_config(TINY, eval=events))
        task = TASKS["heart_failure"](study)
        return pd.Series(task.truth[:, 0], task.cuts.visit)

    everyone = labels_within({})
    with pytest.warns(mpvaa.DataWarning, match="at most 1 cases a patient"):
        few = labels_within({"history_events": 1})
    assert list(cohort.visit_patient[few.index]) == sorted(set(cohort.visit_patient[everyone.index]))
    assert len(few) < len(everyone)
    pd.testing.assert_series_equal(few, everyone[few.index])


@pytest.mark.report
def test_eval_writes_every_task_and_floor_and_keeps_text_as_text(restored, frames, tmp_path, capsys):
    labels = frames["visits"].assign(
        subject_id=lambda v: v.patient_id, prediction_time=lambda v: v.end, boolean_value=lambda v: v.age > 50
    )
    path = tmp_path / "=<b>old$.parquet"
    labels[["subject_id", "prediction_time", "boolean_value"]].to_parquet(path)
    assert cli("eval", restored.path, "--labels", path, "--compare", "glove") == 0
    assert "the best floor" in capsys.readouterr().out
    folder = tmp_path / "run" / "eval"
    results = json.loads((folder / "metrics.json").read_text())
    assert {*results["tasks"], *results["skipped"]} == {
        *("heart_failure", "heart_failure_incident", "heart_failure_paper", "next_diagnoses", "new_diagnoses"),
        *("readmission", "in_hospital_death", "long_stay", path.stem),
    }
    assert set(results["tasks"]["heart_failure"]) == {"mpvaa", *FLOORS, "glove"}
    assert (folder / "figures" / "figure3.pdf").exists()
    assert set(results["tasks"]["heart_failure"]["mpvaa"]) == {
        "auroc",
        "auprc",
        "accuracy",
        "brier",
        "calibration_slope",
        "observed_to_expected",
        "auroc@8",
        "standardised_auroc@8",
    }
    found = {method: metrics["ndcg@15"] for method, metrics in results["tasks"]["next_diagnoses"].items()}
    assert found["frequency"]["high"] < found["mpvaa"]["low"] < found["mpvaa"]["value"] < found["mpvaa"]["high"]
    difference = results["differences"]["next_diagnoses"]["mpvaa"]["ndcg@15"]
    assert difference["value"] == pytest.approx(
        found["mpvaa"]["value"] - max(found[f]["value"] for f in FLOORS if not f.endswith("-gbm")), abs=1e-5
    )
    assert results["tasks"][path.stem]["counts"]["auroc"]["value"] > 0.95

    page = (folder / "report.html").read_text()
    assert "<b>old" not in page
    assert "=&lt;b&gt;old$" in page
    assert not any(leak in page for leak in ("http:", "https:", "pt00", "arrived feeling"))
    assert "\n'=<b>old$," in (folder / "tables" / "metrics.csv").read_text()
    predicted = pd.read_parquet(folder / "predictions" / path.name)
    assert list(predicted) == [
        "subject_id",
        "prediction_time",
        "boolean_value",
        "predicted_boolean_value",
        "predicted_boolean_probability",
    ]
    assert set(predicted.subject_id.map(parts_of(restored))) == {"test"}


def test_spreadsheet_cells_stay_text_and_numbers_stay_numbers():
    table = pd.DataFrame({"id": ["=1+1", "-123", "@x", "-a"], "value": -1.5})
    assert spreadsheet_csv(table).split()[1:] == ["'=1+1,-1.5", "-123,-1.5", "'@x,-1.5", "'-a,-1.5"]
    assert spreadsheet_csv(pd.DataFrame({"mixed": [7499, 2.66]}, dtype=object)).split()[1:] == ["7499", "2.66"]


def test_shuffled_labels_score_at_chance(restored):
    frames = frames_of(700, 1)
    labels = frames["visits"].assign(label=np.random.default_rng(0).permutation(frames["visits"].age > 50))
    # Most of the patients that the run has not seen are tested, which narrows chance at little cost.
    model = dataclasses.replace(restored, config=restored.config.replace({"split.fractions": (0.2, 0.1, 0.7)}))
    quick = {"shots": [], "bootstraps": 5, "baseline_steps": 20}
    cohort = mpvaa.Cohort.from_frames(**frames)
    results = mpvaa.evaluate(model, cohort, tasks=[], labels=labels[["visit_id", "label"]], compare=["glove"], **quick)
    assert results["cases"]["labels"]["test"] > 750
    assert set(results["tasks"]["labels"]) == {"mpvaa", *FLOORS, "glove"}
    for found in results["tasks"]["labels"].values():
        assert found["auroc"]["value"] == pytest.approx(0.5, abs=0.06)


def test_labels_without_a_case_are_skipped_with_the_reason(restored, cohort):
    labels = pd.DataFrame({"patient_id": ["nobody", "pt0003x"], "time": "2021-01-01", "label": [1, None]})
    with pytest.warns(mpvaa.DataWarning, match="2 rows read, 1 with a label, 0 of a known patient"):
        results = mpvaa.evaluate(restored, cohort, tasks=[], labels=labels)
    assert results["skipped"] == {"labels": "0 positive and 0 negative test cases; it needs 10 of each"}


def test_changing_test_patients_changes_nothing_that_was_fitted(restored, cohort, frames, tmp_path):
    visits = frames["visits"]
    test = visits.visit_id[visits.patient_id.map(parts_of(restored)) == "test"]
    changed = test[::2]
    for name, column, value in (
        ("labs", "value", 1e4),
        ("notes", "text", "novel words"),
        ("visits", "age", 1),
    ):
        frames[name].loc[frames[name].visit_id.isin(changed), column] = value
    extra = pd.DataFrame(
        [(v, "diagnosis", "ICD9", f"{100 + n}", "poorly") for v in changed for n in range(30)],
        columns=frames["codes"].columns,
    )
    other = mpvaa.Cohort.from_frames(**frames | {"codes": pd.concat([frames["codes"], extra])})
    again = mpvaa.train(other, TINY, tmp_path / "again")
    assert again.vocabulary == restored.vocabulary
    pd.testing.assert_frame_equal(again.embed(cohort), restored.embed(cohort), check_exact=True)

    labels = visits.assign(label=visits.weight_kg > 70)[["visit_id", "label"]]
    results = [
        mpvaa.evaluate(m, c, tasks=["next_diagnoses"], labels=labels, shots=[])
        for m, c in ((restored, cohort), (again, other))
    ]
    assert results[0]["probes"] == results[1]["probes"]
    left, right = (pd.read_parquet(f"{m.path}/eval/predictions/labels.parquet") for m in (restored, again))
    untouched = ~left.subject_id.isin(visits.patient_id[changed.index])
    assert untouched.any()
    pd.testing.assert_frame_equal(left[untouched], right[untouched], atol=1e-4)


def test_a_data_sets_own_split_cannot_put_training_patients_in_the_test(restored, cohort):
    honest = mpvaa.evaluate(restored, cohort, tasks=HEART)
    assert (
        mpvaa.evaluate(restored, dataclasses.replace(cohort, patients=cohort.patients.assign(part="test")), tasks=HEART)
        == honest
    )


@pytest.mark.parametrize("view", ["lab", "notes"])
def test_removing_the_view_that_holds_the_signal_loses_it(tmp_path, view):
    frames, rng = frames_of(500, 2), np.random.default_rng(0)
    visits, codes = frames["visits"], frames["codes"].query("code != '4280'")
    warned = rng.random(len(visits)) < 0.4
    struck = visits[pd.Series(warned).groupby(visits.patient_id).shift(fill_value=False)]
    frames["codes"] = pd.concat([codes, struck[["visit_id"]].assign(kind="diagnosis", system="ICD9", code="4280")])
    if view == "lab":
        frames["labs"] = visits[["visit_id"]].assign(item="bnp", value=np.where(warned, 900, 50), low=0, high=100)
    else:
        frames["notes"] = visits[["visit_id"]].assign(
            text=np.where(warned, "ankles swollen today", "ankles normal today")
        )
    cohort = mpvaa.Cohort.from_frames(**frames)
    small = {"graph": {"scope": "none"}, "views": {"max_tokens": 128}, "runtime": {"row_tokens": 128}}
    quick = {"train": {"epochs": 3}, "model": {"dropout": 0, "width": 128}, "eval": {"draws": 1}}
    trained = mpvaa.train(cohort, TINY, tmp_path, **small, **quick)
    found = mpvaa.evaluate(trained, cohort, tasks=HEART, compare=[f"no-{view}"])["tasks"]["heart_failure"]
    assert found["mpvaa"]["auroc"]["value"] > 0.9
    assert found[f"no-{view}"]["auroc"]["value"] < 0.62


def test_a_comparison_keeps_what_is_finished_and_survives_a_failure(restored, cohort, monkeypatch):
    calls = []

    def broken(study):
        raise RuntimeError("out of luck")

    monkeypatch.setitem(BASELINES, "glove", lambda study: calls.append(study.config.seed) or glove.glove(study))
    monkeypatch.setitem(BASELINES, "gram", broken)
    first = mpvaa.evaluate(restored, cohort, tasks=["next_diagnoses"], compare=["gram", "glove"])
    assert first["skipped"] == {"gram": "failed: out of luck"}
    assert mpvaa.evaluate(restored, cohort, tasks=["next_diagnoses"])["tasks"] == first["tasks"]
    assert "glove" in first["tasks"]["next_diagnoses"]
    both = mpvaa.evaluate(restored, cohort, tasks=["next_diagnoses"], compare=["glove"], seeds=2)
    assert calls == [0, 1]
    for method in ("mpvaa", "glove"):
        seeds = both["seeds"]["next_diagnoses"][method]
        assert len(set(seeds)) == 2
        assert both["tasks"]["next_diagnoses"][method]["ndcg@15"]["value"] == pytest.approx(np.mean(seeds), abs=1e-5)
    with pytest.raises(mpvaa.InputError, match="Did you mean 'word2vec'"):
        mpvaa.evaluate(restored, cohort, compare=["wordvec"])


def test_a_researchers_own_vectors_and_method_get_the_same_evaluation(restored, cohort):
    class Mine:
        def fit(self, training):
            self.saw = set(training.patient_ids)

        def embed(self, cohort, at):
            return restored.embed(cohort, at)

    mine, table = Mine(), restored.embed(cohort, "visits")
    found = mpvaa.evaluate(
        restored, cohort, tasks=HEART, methods={"table": table[::-1], "object": mine}, outcome_codes="ICD9:50*"
    )
    found = {method: metrics["auroc"]["value"] for method, metrics in found["tasks"]["heart_failure"].items()}
    assert found["table"] == found["object"] == pytest.approx(found["mpvaa"], abs=1e-3)
    assert found["history"] == 1
    assert mine.saw == set(parts_of(restored).loc[lambda part: part == "train"].index)
    with pytest.raises(mpvaa.InputError, match="vectors of 'short' lack"):
        mpvaa.evaluate(restored, cohort, tasks=HEART, methods={"short": table[:50]})


HISTORY_ABLATIONS = ("mmaa", "mmvaa", "vaa", "mpvaa-sin", "no-graph", "no-dem", "mean-pool")


@pytest.mark.parametrize("name", HISTORY_ABLATIONS)
def test_each_ablation_of_the_history_network_removes_what_it_names(sketch, cohort, name):
    batch = next(iter(sketch.batches(cohort)))
    changed = dataclasses.replace(sketch, config=ablated(sketch.config, name))
    shapes, rng = (
        jax.eval_shape(changed.network.init, jax.random.key(0), batch, batch.mask * 0.5)["params"],
        np.random.default_rng(0),
    )
    params = jax.tree.map(lambda shape: rng.normal(size=shape.shape).astype(np.float32), shapes)
    encode = jax.jit(changed.encode)
    first, second = (encode(params, batch, key=jax.random.key(seed)) for seed in (0, 1))
    assert np.array_equal(first.vector, second.vector) == (name in ("mmaa", "mmvaa", "vaa", "mean-pool"))
    assert first.pooled.shape[::2] == {"mmaa": (1, 16), "mmvaa": (3, 16), "no-dem": (2, 8)}.get(name, (3, 8))
    assert ("graph" in params) == (name != "no-graph")
    order = np.lexsort((-np.arange(len(batch.slot)), batch.slot))
    reordered = batch._replace(
        **{field: getattr(batch, field)[order] for field in ("code", "visit", "repeats", "group", "member")}
    )
    assert np.allclose(encode(params, reordered, key=jax.random.key(0)).pooled, first.pooled, atol=1e-3) == (
        name not in ("vaa", "mpvaa-sin")
    )


class Numbers(Kind):
    """A kind of label that the package knows nothing about: regression, scored by R²."""

    primary_metric = "r2"
    metrics_note = "r2 is the share of variance explained."

    def shortage(self, truth, fewest, part):
        return "" if len(truth) >= fewest else f"{len(truth)} {part} cases; it needs {fewest}"

    def predict(self, split, *, boosted):
        assert not boosted

        def fit(penalty):
            return Probe(Ridge(penalty).fit(*split.train).predict, f"ridge {penalty}")

        def judge(probe):
            return -np.square(probe.predict(split.validation.vectors) - split.validation.truth).mean()

        probe = best_of([map(fit, (100, 10, 1))], judge)
        return Predicted(probe.predict(split.test.vectors), probe.choice)

    def frequency_floor(self, split):
        return Predicted(np.full(len(split.test.truth), split.train.truth.mean()))

    def history_floor(self, split):
        return Predicted(split.test.vectors)

    def primary(self, truth, expected, weights):
        return mean(1 - np.square(expected - truth) / truth.var(), weights)

    def case_counts(self, truth):
        return {"test_distinct": len(set(truth))}

    def prediction_table(self, truth, expected):
        return {"float_value": truth, "predicted_float_value": expected}


def age_at_next_visit(study, name, source):
    cases = Candidates.with_next_visit(study)
    age = study.cohort.visits.age.to_numpy(float)
    return cases.task(name, "How old next time?", Numbers(), age[cases.next_visit], age[cases.cuts.visit])


@pytest.mark.report
def test_a_new_kind_of_label_needs_only_its_own_class(restored, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("mpvaa_jax.tasks.choosing.label_task", age_at_next_visit)
    results = mpvaa.evaluate(restored, cohort, tasks=[], labels={"age": None})
    r2 = {method: metrics["r2"]["value"] for method, metrics in results["tasks"]["age"].items()}
    assert list(r2) == ["mpvaa", "frequency", "history", "counts", "summaries", "forecast"]
    assert r2["frequency"] <= 0
    assert 0.9 < r2["counts"] < r2["history"]
    verdict = results["verdicts"]["age"]
    assert (verdict["metric"], verdict["verdict"], verdict["floor"]) == ("r2", "worse than", "history")
    assert {"female", "male"} <= set(results["groups"]["age"])

    folder = tmp_path / "run" / "eval"
    predictions = pd.read_parquet(folder / "predictions" / "age.parquet")
    assert list(predictions) == ["subject_id", "prediction_time", "float_value", "predicted_float_value"]
    assert r2_score(predictions.float_value, predictions.predicted_float_value) == pytest.approx(r2["mpvaa"], abs=1e-4)
    assert results["cases"]["age"]["test_distinct"] == predictions.float_value.nunique()

    page = (folder / "report.html").read_text()
    assert f"How old next time? The {len(predictions)} test cases are of" in page
    assert Numbers.metrics_note in page
    assert "R² by sex and age" in page
    assert "auroc" not in page
    assert base64.b64encode((folder / "figures" / "task_age.png").read_bytes()).decode() in page
    assert set(pd.read_csv(folder / "tables" / "metrics.csv").metric) == {"r2"}

    # A second evaluation has only the kept scores to go on.
    monkeypatch.setattr(Numbers, "primary", None)
    monkeypatch.setattr("mpvaa_jax.evaluation.run.write_report", lambda output, results, *others: results)
    assert mpvaa.evaluate(restored, cohort, tasks=[], labels={"age": None}) == results


def count_readmission_cases(admissions_file, parts):
    """Counts the readmission task's cases in MIMIC's own table."""
    stays = pd.read_csv(admissions_file, parse_dates=["admittime", "dischtime"], dtype={"subject_id": str})
    pairs = stays.merge(stays, on="subject_id", suffixes=("", "_other")).query("hadm_id != hadm_id_other")
    wait = pairs.admittime_other - pairs.dischtime
    readmitted = pairs.hadm_id[wait.between(pd.Timedelta(0), pd.Timedelta(days=30))]
    transferred = pairs.hadm_id[(wait <= pd.Timedelta(0)) & (pairs.dischtime_other > pairs.dischtime)]
    survived = stays[(stays.hospital_expire_flag == 0) & ~stays.hadm_id.isin(transferred)]
    patients = pd.read_csv(admissions_file.with_name("patients.csv.gz"), parse_dates=["dod"], dtype={"subject_id": str})
    # A death that has only a date counts as at the end of that day.
    death = survived.subject_id.map(patients.set_index("subject_id").dod) + pd.Timedelta(days=1)
    dies_soon = death - survived.dischtime <= pd.Timedelta(days=30)
    survived = survived[survived.hadm_id.isin(readmitted) | ~dies_soon]
    part = survived.subject_id.map(parts)
    test_positives = survived[part == "test"].hadm_id.isin(readmitted).sum()
    return {**part.value_counts(), "test_positives": test_positives}


def count_next_visit_cases(admissions_file, parts):
    """Counts the admissions that another follows, unless that one began before their discharge."""
    stays = pd.read_csv(admissions_file, dtype=str).sort_values("admittime")
    following = pd.to_datetime(stays.groupby("subject_id").admittime.shift(-1))
    had_begun = following < pd.to_datetime(stays.dischtime)
    return dict(stays.subject_id[following.notna() & ~had_begun].map(parts).value_counts())


def test_a_run_on_the_mimic_demo_embeds_and_evaluates_every_open_data_set(data, tmp_path):
    run = tmp_path / "run"
    quick = ["train.epochs=1", "graph.steps=0", "views.grouping=icd3", "views.min_count=3", "timeline.targets=128"]
    assert cli("train", "--data", data / "mimic-iii-demo", "--config", TINY, "--out", run, "--set", *quick) == 0
    model = mpvaa.restore(run)
    asked = ["heart_failure_paper", "next_diagnoses", "readmission"]
    scored = {
        "mimic-iii-demo": [],
        "mimic-iv-demo": ["next_diagnoses", "readmission"],
        "mimic-iv-demo-meds": ["next_diagnoses"],
        "mimic-iv-demo-omop": ["next_diagnoses"],
        "synthea-omop": ["next_diagnoses"],
    }
    results_by_data_set = {}
    for name, expected in scored.items():
        cohort = mpvaa.read(data / name)
        vectors = model.embed(cohort)
        assert len(vectors) == (28 if name == "synthea-omop" else 100)
        assert np.isfinite(vectors).all(axis=None)
        results = mpvaa.evaluate(model, cohort, tasks=asked)
        assert list(results["tasks"]) == expected, name
        assert list(results["skipped"]) == [task for task in asked if task not in expected], name
        for task, reason in results["skipped"].items():
            is_doubted = name.endswith("omop") and task == "readmission"
            assert ("readmissions cannot be counted" if is_doubted else "it needs 10") in reason, name
        results_by_data_set[name] = results

    results = results_by_data_set["mimic-iv-demo"]
    assert list(results["tasks"]["readmission"]) == ["mpvaa", *FLOORS]
    assert results["tasks"]["readmission"]["frequency"]["auroc"]["value"] == 0.5
    ndcg = {method: metrics["ndcg@15"] for method, metrics in results["tasks"]["next_diagnoses"].items()}
    assert ndcg["history"]["low"] > ndcg["frequency"]["high"]

    admissions = data / "mimic-iv-demo" / "hosp" / "admissions.csv.gz"
    parts = split_patients(mpvaa.read(data / "mimic-iv-demo"), model.config.split)
    for task, count in (("readmission", count_readmission_cases), ("next_diagnoses", count_next_visit_cases)):
        described = ("question", "flow", "people", "outcomes")
        counted = {key: value for key, value in results["cases"][task].items() if key not in described}
        assert counted == count(admissions, parts), task
