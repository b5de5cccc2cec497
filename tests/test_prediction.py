"""Predictors: fitting, storing, predicting, scoring elsewhere, and fine-tuning."""

import json
import os
import shutil
import signal

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from helpers import ROOT, cli, contents, frames_of, labels_of, plant, python, write_frames
from sklearn.metrics import brier_score_loss, roc_auc_score

import mpvaa_jax as mpvaa
from mpvaa_jax.errors import Interrupted
from mpvaa_jax.training.step import Stepper

CHANCE = "predicted_boolean_probability"
FLOORS = ("frequency", "history", "counts", "counts-gbm", "summaries", "summaries-gbm", "forecast")
LEAST = {"binary": 0.8, "multiclass": 0.8, "multilabel": 0.8, "regression": 0.5, "survival": 0.65}
QUICK = {"epochs": 2, "batch_size": 32, "check_every": 5, "learning_rate": 0.003}


@pytest.fixture(scope="module")
def predictor(model, cohort, _frames, tmp_path_factory):
    return mpvaa.fit(model, cohort, labels_of(_frames, "binary"), tmp_path_factory.mktemp("predictors") / "binary")


def other_hospital(patients=120):
    frames = frames_of(patients, seed=5)
    for frame in frames.values():
        for column in {"patient_id", "visit_id"} & set(frame):
            frame[column] = "other-" + frame[column]
    return frames


def parts_of(model):
    return pd.read_csv(f"{model.path}/patients/split.csv", index_col="patient_id").part


def is_test(model, labels):
    return labels.patient_id.map(parts_of(model)) == "test"


@pytest.mark.parametrize("kind", LEAST)
def test_each_kind_is_fitted_moved_and_scored_elsewhere(model, cohort, frames, tmp_path, kind):
    labels = labels_of(frames, kind)
    fitted = mpvaa.fit(model, cohort, labels, tmp_path / "here")
    moved = mpvaa.restore_predictor((tmp_path / "here").rename(tmp_path / "there"))
    pd.testing.assert_frame_equal(moved.predict(cohort, labels), fitted.predict(cohort, labels))
    assert not any(b"pt00" in content for content in contents(tmp_path / "there").values())
    metric = moved.head.kind.primary_metric
    assert moved.description.test[metric]["value"] > LEAST[kind]

    own = mpvaa.evaluate(moved, cohort, labels=labels, fitted_patients="skip")["tasks"]["labels"]["mpvaa"]
    assert own[metric]["value"] == pytest.approx(moved.description.test[metric]["value"], abs=1e-4)
    other = other_hospital()
    found = mpvaa.evaluate(moved, mpvaa.Cohort.from_frames(**other), labels=labels_of(other, kind))["tasks"]["labels"]
    assert found["frequency"][metric]["value"] < LEAST[kind] < found["mpvaa"][metric]["value"]
    assert "<b>ICU" not in (tmp_path / "there" / "eval" / "report.html").read_text()


@pytest.mark.report
def test_each_kind_is_evaluated_beside_every_floor_and_the_predictor_is_that_probe(run, cohort, frames):
    model = mpvaa.restore(run)
    labels = {kind: labels_of(frames, kind) for kind in LEAST}
    results = mpvaa.evaluate(model, cohort, tasks=[], labels=labels, shots=[])
    for kind, least in LEAST.items():
        methods, metric = results["tasks"][kind], results["verdicts"][kind]["metric"]
        assert set(methods) == {"mpvaa", *FLOORS}
        assert min(methods[name][metric]["value"] for name in ("mpvaa", "counts", "summaries-gbm")) > least
        predicted = mpvaa.fit(model, cohort, labels[kind]).predict(cohort, labels[kind][is_test(model, labels[kind])])
        written = pd.read_parquet(run / "eval" / "predictions" / f"{kind}.parquet")
        np.testing.assert_allclose(written.iloc[:, -1], predicted.iloc[:, -2], rtol=1e-3, atol=1e-4)
    called = pd.read_parquet(run / "eval" / "predictions" / "binary.parquet")
    assert called.predicted_boolean_value.equals(called[CHANCE] > 0.5)
    accuracy = results["tasks"]["binary"]["mpvaa"]["accuracy"]["value"]
    assert accuracy == pytest.approx((called.predicted_boolean_value == called.boolean_value).mean(), abs=1e-5)
    briers = {floor: results["tasks"]["binary"][floor]["brier"]["value"] for floor in FLOORS}
    assert results["differences"]["binary"]["mpvaa"]["brier"]["floor"] == min(briers, key=briers.get)
    assert "<b>ICU" not in (run / "eval" / "report.html").read_text()


def test_the_labels_of_test_patients_change_nothing(predictor, model, cohort, frames):
    labels = labels_of(frames, "binary")
    flipped = mpvaa.fit(model, cohort, labels.assign(label=labels.label ^ is_test(model, labels)))
    pd.testing.assert_frame_equal(flipped.predict(cohort), predictor.predict(cohort), check_exact=True)


def test_every_row_is_predicted_in_order_and_those_without_a_history_get_the_base_rate(either, cohort, frames):
    labels = labels_of(frames, "binary")
    predictor = mpvaa.fit(either, cohort, labels)
    asked = pd.concat([labels[:30], labels[:2]]).sample(frac=1, random_state=0, ignore_index=True)
    asked.loc[3, "patient_id"] = "nobody"
    asked.loc[7, "time"] = pd.Timestamp("1999-01-01")
    with pytest.warns(mpvaa.DataWarning, match="2 of 32 rows have no history"):
        found = predictor.predict(cohort, asked)
    assert (found.patient_id.tolist(), found.time.tolist()) == (asked.patient_id.tolist(), asked.time.tolist())
    assert list(found.index[~found.predicted_from_history]) == [3, 7]
    np.testing.assert_allclose(found[CHANCE][[3, 7]], labels.label[~is_test(either, labels)].mean(), rtol=1e-6)
    vectors = either.embed(cohort, asked.drop([3, 7])).to_numpy()
    by_hand = 1 / (1 + np.exp(-(vectors @ predictor.head.weights + predictor.head.bias)))
    np.testing.assert_allclose(found[CHANCE].drop([3, 7]), by_hand[:, 0], atol=1e-4)
    assert predictor.predict(cohort).patient_id.tolist() == cohort.patient_ids.tolist()
    by_visit = predictor.predict(cohort, "visits")
    assert by_visit.visit_id.tolist() == cohort.visits.visit_id.tolist()
    np.testing.assert_allclose(by_visit[CHANCE], predictor.predict(cohort, labels)[CHANCE], atol=1e-4)
    with pytest.raises(mpvaa.InputError, match="None of the 1 rows"):
        predictor.predict(cohort, asked[3:4])


def test_eval_fit_and_a_predictors_scoring_take_the_same_cases(run, frames, monkeypatch):
    monkeypatch.setattr("mpvaa_jax.evaluation.run.write_report", lambda output, results, *others: results)
    visits = frames["visits"]
    visits["died"] = visits.index % 40 == 7
    labels = labels_of(frames, "binary").astype({"label": float})
    labels.loc[::25, "time"] = labels.time - pd.Timedelta(days=2000)
    labels.loc[1::100, "patient_id"] = "nobody"
    labels.loc[2::100, "label"] = np.nan
    death = labels.patient_id.map(visits[visits.died].groupby("patient_id").end.min())
    is_case = labels.label.notna() & (labels.patient_id != "nobody") & ~(labels.time > death)
    model, cohort = mpvaa.restore(run), mpvaa.Cohort.from_frames(**frames)
    tested = labels[is_case & is_test(model, labels)]

    lost = f"Only {is_case.sum()} of the {len(labels)} rows of labels are cases"
    with pytest.warns(mpvaa.DataWarning, match=lost):
        evaluated = mpvaa.evaluate(model, cohort, tasks=[], labels=labels, shots=[])["cases"]["labels"]
    with pytest.warns(mpvaa.DataWarning, match=lost):
        predictor = mpvaa.fit(model, cohort, labels)
    with pytest.warns(mpvaa.DataWarning, match=lost):
        scored = mpvaa.evaluate(predictor, cohort, labels=labels, fitted_patients="skip")
    cases = scored["cases"]["labels"]
    assert len(set(evaluated["flow"].values())) == 4
    assert evaluated["flow"].items() <= predictor.description.flow.items() & cases["flow"].items()
    assert evaluated["test"] == predictor.description.cases["test"] == cases["test"] == len(tested)
    assert cases["without_history"] == (tested.index % 25 == 0).sum() > 0
    for metric, interval in scored["tasks"]["labels"]["mpvaa"].items():
        assert predictor.description.test[metric] == pytest.approx(interval, abs=1e-3)

    for none in (labels.assign(label=np.nan), labels.assign(patient_id=labels.index)):
        with pytest.raises(mpvaa.InputError, match=r"None of the .* rows of labels is a case"):
            mpvaa.fit(model, cohort, none)
        with pytest.raises(mpvaa.InputError, match=r"None of the .* rows of labels is a case"):
            mpvaa.evaluate(predictor, cohort, labels=none)


def test_a_store_gives_the_same_predictor_and_predictions(predictor, model, folder, cohort, frames, tmp_path):
    store = mpvaa.prepare(folder, tmp_path / "store", shard_rows=1500)
    assert store.shard_count > 1
    again = mpvaa.fit(model, store, labels_of(frames, "binary"))
    for at in ("patients", "visits", labels_of(frames, "binary")[::-3]):
        pd.testing.assert_frame_equal(again.predict(store, at), predictor.predict(cohort, at), atol=1e-3)
    # Most shards have none of so few labels.
    few = labels_of(frames, "binary").drop_duplicates("label")
    scored = [mpvaa.evaluate(again, records, labels=few, fitted_patients="score") for records in (store, cohort)]
    assert scored[0]["cases"] == scored[1]["cases"]


def test_the_command_line_fits_predicts_and_scores_at_another_hospital(run, folder, frames, tmp_path, capsys):
    labels_of(frames, "binary").to_csv(tmp_path / "ill.csv", index=False)
    fit = ("fit", run, "--labels", tmp_path / "ill.csv", "--out", tmp_path / "ill")
    assert cli(*fit) == 0
    shutil.move(run, tmp_path / "gone")
    before = contents(tmp_path / "ill")

    other = other_hospital()
    other["codes"].loc[other["codes"].kind == "medication", "code"] = "99999999999"
    other["labs"].loc[other["labs"].item == "urea", "value"] += 500
    labels = labels_of(other, "binary")
    labels.to_csv(tmp_path / "theirs.csv", index=False)
    data = ("--data", write_frames(other, tmp_path / "other"))
    assert cli("predict", tmp_path / "ill", *data, "--at", tmp_path / "theirs.csv", "--out", tmp_path / "p.csv") == 0
    predicted = pd.read_csv(tmp_path / "p.csv")
    assert list(predicted) == ["patient_id", "time", "predicted_boolean_value", CHANCE, "predicted_from_history"]
    assert cli("predict", tmp_path / "ill", *data, "--at", tmp_path / "p.csv", "--out", tmp_path / "p.csv") == 2

    assert cli("eval", tmp_path / "ill", *data, "--labels", tmp_path / "theirs.csv", "--out", tmp_path / "out") == 0
    results = json.loads((tmp_path / "out" / "metrics.json").read_text())
    found, coverage = results["tasks"]["theirs"]["mpvaa"], results["coverage"]["theirs"]
    assert found["auroc"]["value"] == pytest.approx(roc_auc_score(labels.label, predicted[CHANCE]), abs=1e-4)
    assert found["brier"]["value"] == pytest.approx(brier_score_loss(labels.label, predicted[CHANCE]), abs=1e-4)
    drugs = int((other["codes"].kind == "medication").sum())
    assert coverage["kinds"]["medication"] == {"events": drugs, "known_events": 0, "distinct": 1, "known_distinct": 0}
    assert coverage["known_share"] == pytest.approx(1 - drugs / (len(other["codes"]) + len(other["labs"])))
    assert [(row["name"], row["share"]) for row in coverage["shifted"]] == [("urea", 1)]
    assert contents(tmp_path / "ill") == before

    capsys.readouterr()
    own = ("eval", tmp_path / "ill", "--data", folder, "--labels", tmp_path / "ill.csv")
    assert cli(*own) == 2
    assert "was fitted on" in capsys.readouterr().err
    assert cli(*own, "--fitted-patients", "score") == 0
    assert "too good" in (tmp_path / "ill" / "eval" / "report.html").read_text()


def test_patients_that_only_the_network_trained_on_count_as_fitted(model, cohort, frames):
    labels = labels_of(frames, "binary")
    predictor = mpvaa.fit(model, cohort, labels[:500])
    with pytest.raises(mpvaa.InputError, match="was fitted on"):
        mpvaa.evaluate(predictor, cohort, labels=labels[520:])


def test_a_model_whose_run_folder_is_gone_is_not_fitted_on_another_split(run, cohort, frames):
    model = mpvaa.restore(run)
    shutil.rmtree(run)
    with pytest.raises(mpvaa.InputError, match="does not exist"):
        mpvaa.fit(model, cohort, labels_of(frames, "binary")[:40])


def test_labels_of_another_kind_or_class_are_refused(predictor, model, cohort, frames):
    with pytest.raises(mpvaa.InputError, match="holds no binary labels"):
        mpvaa.evaluate(predictor, cohort, labels=labels_of(frames, "survival"))
    labels = labels_of(frames, "multiclass")
    fewer = mpvaa.fit(model, cohort, labels[labels.label != "ward"])
    with pytest.raises(mpvaa.InputError, match="class 'ward'"):
        mpvaa.evaluate(fewer, cohort, labels=labels)


def test_fit_overwrites_nothing_and_leaves_nothing_after_a_mistake(predictor, model, cohort, frames, tmp_path):
    labels = labels_of(frames, "binary")
    with pytest.raises(mpvaa.InputError, match="not empty"):
        mpvaa.fit(model, cohort, labels, plant(tmp_path / "mine", "notes.txt"))
    with pytest.raises(mpvaa.InputError, match=r"too few.*0 positive"):
        mpvaa.fit(model, cohort, labels.assign(label=0), tmp_path / "none")
    assert not (tmp_path / "none").exists()

    copy = predictor.save(tmp_path / "copy").path
    before = contents(tmp_path / "copy")
    assert mpvaa.fit(model, cohort, labels, copy).description == predictor.description
    with pytest.raises(mpvaa.InputError, match="other labels"):
        mpvaa.fit(model, cohort, labels[1:], copy)
    assert contents(tmp_path / "copy") == before


def test_few_validation_cases_are_made_up_from_training_and_never_from_test(model, cohort, frames):
    labels = labels_of(frames, "binary")[:90]
    with pytest.warns(mpvaa.DataWarning, match="a third of the patients"):
        predictor = mpvaa.fit(model, cohort, labels)
    cases = predictor.description.cases
    assert cases["test"] == is_test(model, labels).sum()
    assert cases["validation"] > cases["train"] / 4


def test_a_built_in_task_can_be_fitted(model, cohort, frames):
    predictor = mpvaa.fit(model, cohort, "long_stay", hour=30, long_stay_days=3.5)
    days = (frames["visits"].end - frames["visits"].start).dt.days
    assert predictor.description.flow["rows read"] == (days > 1).sum()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "not valid JSON"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 9'), "Upgrade"),
        (lambda text: text.replace('"binary"', '"multiclass"'), "damaged"),
        (lambda text: text.replace('"base_rate": [', '"base_rate": [0.5,'), "does not go with"),
    ],
)
def test_a_damaged_predictor_is_refused_by_name(predictor, tmp_path, damage, message):
    file = shutil.copytree(predictor.path, tmp_path / "copy") / "predictor.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(mpvaa.InputError, match=message):
        mpvaa.restore_predictor(file.parent)


@pytest.mark.parametrize("name", ["predictor-1", "predictor-2"])
def test_the_stored_predictors_predict_what_they_did(name):
    stored = ROOT / "tests" / "stored"
    found = mpvaa.restore_predictor(stored / name).predict(mpvaa.read(stored / "records"))
    expected = pd.read_csv(stored / f"{name}.csv")
    assert list(found) == list(expected)
    np.testing.assert_allclose(found.iloc[:, 1:].astype(float), expected.iloc[:, 1:].astype(float), atol=1e-4)


def test_a_changed_model_is_saved_with_its_split(model, cohort, tmp_path):
    changed = model.with_params(jax.tree.map(lambda weights: 0.9 * weights, model.params))
    changed.save(tmp_path / "saved")
    restored = mpvaa.restore(tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, restored.params, changed.params)
    assert parts_of(restored).equals(parts_of(model))
    before = contents(tmp_path / "saved")
    with pytest.raises(mpvaa.InputError, match="not empty"):
        model.save(tmp_path / "saved")
    with pytest.raises(mpvaa.InputError, match="holds a model only"):
        mpvaa.train(cohort, model.config, tmp_path / "saved")
    with pytest.raises(mpvaa.InputError, match="not finite"):
        model.with_params(jax.tree.map(lambda weights: np.nan * weights, model.params)).save(tmp_path / "broken")
    assert {name: content for name, content in contents(tmp_path / "saved").items() if name != ".lock"} == before
    assert not (tmp_path / "broken").exists()


def first_member(frames):
    """Whether a visit has the first code of any family, which the small model's frozen vector hardly holds."""
    codes, visits = frames["codes"], frames["visits"]
    return visits[["visit_id"]].assign(label=visits.visit_id.isin(codes.visit_id[codes.code.str.fullmatch(".001")]))


def test_fine_tuning_learns_resumes_exactly_and_keeps_its_best_step(model, cohort, frames, tmp_path, monkeypatch):
    options = QUICK | {"epochs": 4, "learning_rate": 0.02, "average": 0.5}
    whole = mpvaa.fit(model, cohort, first_member(frames), finetune=True, **options)
    frozen = mpvaa.fit(model, cohort, first_member(frames))
    assert whole.description.test["auroc"]["value"] > frozen.description.test["auroc"]["value"] + 0.05
    best = min(whole.description.finetuning, key=lambda check: check["validation_loss"])
    assert whole.description.kept_step == best["step"] > 0

    step, taken = Stepper.step, []

    def step_and_signal(self, state, accumulator, work, number):
        taken.append(number)
        if number == 22:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, state, accumulator, work, number)

    monkeypatch.setattr(Stepper, "step", step_and_signal)
    with pytest.raises(Interrupted, match="step 23, which is saved"):
        mpvaa.fit(model, cohort, first_member(frames), tmp_path / "p", finetune=True, **options)
    with pytest.raises(mpvaa.InputError, match="not finished"):
        mpvaa.restore_predictor(tmp_path / "p")
    mpvaa.fit(model, cohort, first_member(frames), tmp_path / "p", finetune=True, **options)
    resumed = mpvaa.restore_predictor(tmp_path / "p")
    assert taken == list(range(len(taken)))
    assert resumed.description == whole.description
    jax.tree.map(np.testing.assert_array_equal, resumed.model.params, whole.model.params)
    assert not (tmp_path / "p" / "checkpoints").exists()


def test_fine_tuning_stops_early_on_labels_that_cannot_be_learned(sketch, cohort, frames):
    labels = first_member(frames).assign(label=lambda table: np.random.default_rng(0).permutation(table.label))
    found = mpvaa.fit(sketch, cohort, labels, finetune=True, **QUICK | {"epochs": 50, "patience": 2}).description
    assert found.finetuning[-1]["step"] == found.kept_step + 2 * QUICK["check_every"]


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression", "survival"])
def test_each_kinds_loss_is_least_at_the_calibrated_scores(model, cohort, frames, kind):
    labels = labels_of(frames, kind)
    head = mpvaa.fit(model, cohort, labels).head
    scores = head.scores(model.embed(cohort, labels).to_numpy())
    columns = labels.drop(columns=["patient_id", "time"])
    truth = pd.get_dummies(columns.label)[list(head.kind.classes)] if kind == "multiclass" else columns
    targets = head.kind.loss_targets(truth.to_numpy(float), scores)
    centre = scores.mean(axis=0)
    losses = [
        head.kind.losses(jax.numpy.asarray(centre + factor * (scores - centre)), jax.numpy.asarray(targets)).mean()
        for factor in (0.3, 1, 3)
    ]
    assert np.argmin(losses) == 1


def test_fine_tuning_on_two_devices_takes_the_same_steps(run, model, cohort, frames, tmp_path):
    labels = labels_of(frames, "survival")
    labels.to_parquet(tmp_path / "labels.parquet")
    settings = [f"fit.{key}={value}" for key, value in (QUICK | {"epochs": 1}).items()]
    command = ("fit", run, "--labels", tmp_path / "labels.parquet", "--out", tmp_path / "p", "--finetune")
    python("-m", "mpvaa_jax", *command, "--set", *settings, devices=2)
    two = pd.DataFrame(mpvaa.restore_predictor(tmp_path / "p").description.finetuning)
    one = mpvaa.fit(model, cohort, labels, finetune=True, **QUICK | {"epochs": 1}).description.finetuning
    assert two.validation_loss.nunique() == len(two) > 3
    np.testing.assert_allclose(two.validation_loss, pd.DataFrame(one).validation_loss, rtol=1e-3)


def test_a_meds_file_has_only_the_columns_of_meds_evaluation(predictor, frames, tmp_path):
    from meds_evaluation.schema import PredictionSchema

    frames["visits"]["patient_id"] = frames["visits"].patient_id.str[2:6].astype(int)
    names = {"patient_id": "subject_id", "time": "prediction_time", "label": "boolean_value"}
    labels = labels_of(frames, "binary").rename(columns=names)[:40]
    labels.loc[5, "subject_id"] = 999_999
    labels.to_parquet(tmp_path / "labels.parquet")
    data = ("--data", write_frames(frames, tmp_path / "data"), "--at", tmp_path / "labels.parquet")
    assert cli("predict", predictor.path, *data, "--out", tmp_path / "p.parquet") == 0
    PredictionSchema.validate(pyarrow.parquet.read_table(tmp_path / "p.parquet"))
    written = pd.read_parquet(tmp_path / "p.parquet")
    assert written.attrs == {"rows_without_history": [5]}
    pd.testing.assert_frame_equal(written[list(labels)], labels, check_dtype=False)
