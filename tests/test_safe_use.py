"""Labels, requests, predictions and exports under default settings: no leak, no wrong answer and no exposure."""

import dataclasses
import json
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
from helpers import PLAIN, ROOT, TINY, cli, contents, labels_of, plant, python, read_files, write_frames
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import mpvaa_jax as mpvaa

STORED = ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def predictor(model, cohort, _frames):
    return mpvaa.fit(model, cohort, labels_of(_frames, "binary"))


def patients_in(model, part):
    split = pd.read_csv(f"{model.path}/patients/split.csv")
    return split.patient_id[split.part == part].tolist()


@pytest.mark.parametrize(("column", "value"), [("index_time", "2020-03-01 10:00"), ("seen", "3/4/2020"), ("hour", 24)])
def test_a_time_under_another_name_is_refused(model, cohort, frames, column, value):
    rows = frames["visits"][["patient_id", "visit_id"]].assign(label=1, **{column: value})
    embedder = mpvaa.PatientEmbedder(cohort, model)
    for use in (model.embed, lambda *given: mpvaa.fit(model, *given), lambda _, rows: embedder.fit_transform(rows)):
        with pytest.raises(mpvaa.InputError, match=f"has a column {column}, and none named time"):
            use(cohort, rows)


def test_a_table_of_visits_is_a_request(model, cohort, frames):
    assert model.embed(cohort, frames["visits"].assign(dob="1960-01-01")).equals(model.embed(cohort, "visits"))


@pytest.mark.parametrize(("in_records", "in_requests"), [("", "-08:00"), ("", "Z"), ("-08:00", ""), ("Z", "")])
def test_requests_and_records_are_read_in_one_zone(model, tmp_path, in_records, in_requests):
    def written(clock, zone):
        return f"2021-03-03T{clock + 8 * (zone == 'Z'):02}:00:00{zone}"

    visits = f"patient_id,visit_id,start\n1,1,{written(9, in_records)}\n"
    requests = pd.DataFrame({"patient_id": 1, "time": [written(clock, in_requests) for clock in (8, 10)]})
    with pytest.raises(mpvaa.InputError, match=r"UTC offset.*data.timezone"):
        model.embed(read_files(tmp_path, **PLAIN | {"visits": visits}), requests)
    vectors = model.embed(read_files(tmp_path, {"timezone": "America/Los_Angeles"}), requests)
    assert vectors.any(axis=1).tolist() == [False, True]


def test_a_time_within_a_discharge_that_has_only_a_date_is_refused(model, tmp_path):
    files = PLAIN | {"visits": "patient_id,visit_id,start,end\n1,1,2021-03-01,2021-03-09\n"}
    cohort = read_files(tmp_path, **files, labs="visit_id,item,value,time\n1,urea,5,2021-03-09 15:00\n")
    request = pd.DataFrame({"patient_id": [1], "time": "2021-03-09 08:00"})
    with pytest.raises(mpvaa.InputError, match=r"data.midnight=unknown"):
        model.embed(cohort, request)
    assert len(model.embed(read_files(tmp_path, {"midnight": "unknown"}), request)) == 1


def test_an_embedder_does_not_score_patients_that_its_model_trained_on(model, cohort, frames):
    rows = frames["visits"][["patient_id", "visit_id"]]
    truth = labels_of(frames, "binary").label

    def scores(kept, **options):
        pipeline = make_pipeline(mpvaa.PatientEmbedder(cohort, model, **options), LogisticRegression())
        return cross_val_score(pipeline, rows[kept], truth[kept], cv=2, error_score="raise")

    with pytest.raises(mpvaa.InputError, match="whole record the model trained on"):
        scores(rows.index >= 0)
    with pytest.warns(mpvaa.DataWarning, match="too good"):
        assert scores(rows.index >= 0, fitted_patients="score").mean() > 0.6
    assert len(scores(rows.patient_id.isin(patients_in(model, "test")))) == 2


def test_an_embedder_that_trains_refuses_a_later_row_of_its_patients(cohort, frames):
    rows = frames["visits"][["patient_id", "visit_id"]]
    first = rows.drop_duplicates("patient_id")
    embedder = mpvaa.PatientEmbedder(cohort, config=mpvaa.load_config(TINY, train={"epochs": 1})).fit(first[:60])
    assert len(embedder.transform(first)) == len(first)
    with pytest.raises(mpvaa.InputError, match="GroupKFold"):
        embedder.transform(rows.drop(first.index))


def test_a_history_is_one_case(model, cohort, frames, predictor):
    labels = labels_of(frames, "binary")
    repeated = mpvaa.fit(model, cohort, pd.concat([labels, labels[:200]]))
    np.testing.assert_array_equal(repeated.head.weights, predictor.head.weights)
    flipped = labels.assign(label=~labels.label)
    with pytest.warns(mpvaa.DataWarning, match="10 disagree"):
        cases = mpvaa.fit(model, cohort, pd.concat([labels, flipped[:5]])).description.cases
    assert sum(cases.values()) == len(labels) - 5
    with pytest.raises(mpvaa.InputError, match="disagree"):
        mpvaa.fit(model, cohort, pd.concat([labels, flipped]))


@pytest.mark.parametrize(
    "names",
    [("float_value", "is_censored"), ("label", "event"), ("duration", "label"), ("float_value", "boolean_value")],
)
def test_no_column_that_changes_a_label_is_ignored(model, cohort, frames, names):
    labels = labels_of(frames, "survival").set_axis(["patient_id", "time", *names], axis="columns")
    with pytest.raises(mpvaa.InputError, match="duration and event"):
        mpvaa.fit(model, cohort, labels)


def test_labels_as_people_write_them(model, cohort, frames):
    labels = labels_of(frames, "regression")
    amounts = labels.label.abs().round()
    money = mpvaa.fit(model, cohort, labels.assign(label=amounts.map("${:,.0f}".format)))
    assert money.description.test == mpvaa.fit(model, cohort, labels.assign(label=amounts)).description.test
    with pytest.raises(mpvaa.InputError, match="amounts with a sign or a unit"):
        mpvaa.fit(model, cohort, labels.assign(label=(amounts % 50).map("{:.0f} days".format)))
    places = labels.assign(label=np.resize(["home", "home", "Home", "ward"], len(labels)))
    assert mpvaa.fit(model, cohort, places).head.kind.class_names == ("home", "ward")
    places.loc[0, "label"] = "home; with care"
    with pytest.raises(mpvaa.InputError, match=r"'home; with care'.*eval.label_kind"):
        mpvaa.fit(model, cohort, places)


def test_the_observed_risk_is_kaplan_and_meiers_where_events_tie_with_censoring(model, cohort, frames):
    rng = np.random.default_rng(0)
    event, end = rng.geometric(0.15, (2, len(frames["visits"])))
    labels = frames["visits"][["visit_id"]].assign(duration=np.minimum(event, end), event=event <= end)
    predictor = mpvaa.fit(model, cohort, labels, horizons=[3])
    metrics = mpvaa.evaluate(predictor, cohort, labels=labels, fitted_patients="score")["tasks"]["labels"]["mpvaa"]
    expected = predictor.predict(cohort, labels).predicted_probability_by_3.mean()
    survival = np.prod(
        [1 - (labels.event & (labels.duration == t)).sum() / (labels.duration >= t).sum() for t in (1, 2, 3)]
    )
    assert metrics["observed_to_expected_by_3"]["value"] * expected == pytest.approx(1 - survival, rel=1e-4)
    with pytest.raises(mpvaa.InputError, match=r"eval.horizons has 55, and no training case is followed beyond"):
        mpvaa.fit(model, cohort, labels, horizons=[3, 55])


def test_readmission_leaves_out_deaths_and_refuses_doubtful_types(model, frames, tmp_path):
    def flow(visits, out):
        results = mpvaa.evaluate(
            model, mpvaa.Cohort.from_frames(**frames | {"visits": visits}), tasks=["readmission"], out=tmp_path / out
        )
        return results["skipped"].get("readmission") or list(results["cases"]["readmission"]["flow"].values())[-1]

    visits = frames["visits"].assign(died=False)
    last = visits.groupby("patient_id").tail(1)[:20]
    later = last.end + pd.to_timedelta(np.resize([10, 50], 20), "D")
    deaths = last.assign(visit_id=last.visit_id + "d", start=later, end=later, type="emergency", died=True)
    assert flow(pd.concat([visits, deaths]), "deaths") == len(visits) - 10
    doubtful = visits.assign(type=np.resize(["emergency", "inpatient"], len(visits)))
    assert "data.visit_type_rules=emergency=inpatient" in flow(doubtful, "types")


def test_predict_refuses_unknown_codes_and_doubts_shifted_labs(predictor, frames, tmp_path):
    codes = frames["codes"].assign(system="LOCAL", name=None)
    foreign = write_frames(frames | {"codes": codes}, tmp_path / "foreign")
    with pytest.raises(mpvaa.InputError, match=r"knows only \d+%.*allow_unknown"):
        predictor.predict(mpvaa.read(foreign))
    command = ("predict", predictor.save(tmp_path / "predictor").path, "--data", foreign, "--out", tmp_path / "p.csv")
    assert (cli(*command) != 0, cli(*command, "--allow-unknown")) == (True, 0)
    labs = frames["labs"].assign(value=lambda rows: rows.value * np.where(rows.item == "urea", 18, 1))
    with pytest.warns(mpvaa.DataWarning, match="values of urea lie beyond training's"):
        predictor.predict(mpvaa.Cohort.from_frames(**frames | {"labs": labs}))


def test_predictions_merge_with_their_labels(predictor, frames, tmp_path):
    visits = frames["visits"].assign(patient_id=lambda rows: rows.patient_id.str[2:6].astype(int))
    cohort = mpvaa.Cohort.from_frames(**frames | {"visits": visits})
    labels = visits[["patient_id", "visit_id"]]
    labels.to_csv(tmp_path / "labels.csv", index=False)
    for given, table in ((labels, labels), (tmp_path / "labels.csv", labels), (labels.astype(str), labels.astype(str))):
        assert len(table.merge(predictor.predict(cohort, given))) == len(labels)


def test_a_store_takes_the_settings_of_a_label_file(model, folder, cohort, tmp_path):
    store = mpvaa.prepare(folder, tmp_path / "store", shard_rows=2000).origin["path"]
    (tmp_path / "at.csv").write_bytes("patient_id,time,café\npt0001x,03/04/2021,é\n".encode("cp1252"))
    with pytest.raises(mpvaa.InputError, match=r"data.date_order"):
        model.embed(mpvaa.read(store), tmp_path / "at.csv")
    found = model.embed(mpvaa.read(store, date_order="dmy", encoding="cp1252"), tmp_path / "at.csv")
    expected = model.embed(cohort, pd.DataFrame({"patient_id": ["pt0001x"], "time": "2021-04-03"}))
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)
    with pytest.raises(mpvaa.InputError, match=r"was prepared with data.join_hours"):
        mpvaa.read(store, join_hours=1)


def test_a_model_reads_only_its_own_unit_and_an_earlier_one_reads_any(either, frames):
    def embed(model, labs):
        return model.embed(mpvaa.Cohort.from_frames(**frames | {"labs": labs}))

    labs = frames["labs"]
    vocabulary = either.vocabulary
    with_units = dataclasses.replace(either, vocabulary=dataclasses.replace(vocabulary, units={"lab//urea": "mg/dl"}))
    earlier = dataclasses.replace(either, vocabulary=dataclasses.replace(vocabulary, units=None))
    is_other = (labs.item == "urea") & (labs.index % 2 == 0)
    mixed = labs.assign(unit=np.where(is_other, "mmol/L", "MG/DL"))
    assert embed(with_units, labs.assign(unit="mg/dL")).equals(embed(either, labs))
    assert embed(with_units, mixed).equals(embed(either, labs[~is_other]))
    assert embed(with_units, labs.assign(unit="mmol/L")).equals(embed(either, labs[labs.item != "urea"]))
    assert embed(earlier, mixed).equals(embed(either, labs))


def test_a_stored_model_finds_the_codes_that_it_spelled_otherwise(tmp_path):
    run = shutil.copytree(STORED / "v2", tmp_path / "run")
    vocabulary = json.loads((run / "vocabulary.json").read_text())
    key = next(key for key in vocabulary["codes"] if "/NDC/" in key)
    (run / "vocabulary.json").write_text(json.dumps(vocabulary).replace(key, f"{key[:-6]}-{key[-6:-2]}-{key[-2:]}"))
    vectors = mpvaa.restore(run).embed(mpvaa.read(STORED / "records"))
    np.testing.assert_allclose(vectors, mpvaa.load_embeddings(run), atol=1e-4)


def test_training_records_units_and_an_export_holds_no_value_of_a_few(frames, tmp_path):
    rng = np.random.default_rng(0)
    visit = frames["visits"].drop_duplicates("patient_id").visit_id
    values = {"few": rng.normal(500, 9, 6), "some": rng.normal(800, 9, 20), "many": rng.normal(200, 9, 300)}
    values["many"][:5] = [987.5, 988.5, 989.5, 990.5, 991.5]
    added = [
        pd.DataFrame({"visit_id": visit[: len(value)], "item": item, "value": value}) for item, value in values.items()
    ]
    labs = pd.concat([*added, pd.DataFrame({"visit_id": visit, "item": "few"})]).assign(unit="mg/dL")
    codes = pd.concat([frames["codes"], pd.DataFrame({"visit_id": visit[:9], "kind": "diagnosis", "code": "rare"})])
    cohort = mpvaa.Cohort.from_frames(**frames | {"labs": labs, "codes": codes})
    model = mpvaa.train(cohort, TINY, tmp_path / "run", train={"epochs": 1})
    assert model.vocabulary.units == {f"lab//{item}": "mg/dl" for item in values}
    assert ("diagnosis//rare" in model.vocabulary.codes, model.vocabulary.events.quantiles["lab//many"][-1] > 900) == (
        True,
        True,
    )

    shared = mpvaa.export(model, tmp_path / "shared")
    quantiles = shared.vocabulary.events.quantiles
    assert ("diagnosis//rare" in shared.vocabulary.codes, "lab//few" in quantiles) == (False, False)
    assert not np.isin(np.float32(quantiles["lab//some"]), np.float32(values["some"])).any()
    assert 215 < quantiles["lab//many"][-1] < 240
    assert np.corrcoef(np.ravel(shared.embed(cohort)), np.ravel(model.embed(cohort)))[0, 1] > 0.9


def test_a_predictor_is_exported_without_its_patients(predictor, cohort, model, tmp_path):
    assert cli("export", predictor.save(tmp_path / "own").path, "--out", tmp_path / "shared") == 0
    shared = mpvaa.restore_predictor(tmp_path / "shared")
    assert (min(shared.model.vocabulary.patients[1:]) >= 10, shared.was_fitted_on(cohort.patient_ids).any()) == (
        True,
        False,
    )
    assert not any(cohort.origin["path"].encode() in content for content in contents(tmp_path / "shared").values())
    own, copy = (each.predict(cohort).predicted_boolean_probability for each in (predictor, shared))
    assert (own - copy).abs().mean() < 0.03


def test_a_killed_embed_leaves_private_files_that_the_next_one_clears(model, tmp_path):
    kill = (
        "import os, sys; from mpvaa_jax.cli import main; from mpvaa_jax.embedding import vector_files; "
        "vector_files._write_csv = lambda *_: os._exit(9); main(sys.argv[1:])"
    )
    assert python("-c", kill, "embed", model.path, "--out", tmp_path / "a.csv", check=False).returncode == 9
    (left,) = tmp_path.iterdir()
    assert (stat.S_IMODE(left.stat().st_mode), len(list(left.glob("*.float32")))) == (0o700, 1)
    plant(tmp_path, ".mpvaa-vectors-0123abcd/mine.txt")
    plant(tmp_path, ".mpvaa-vectors-0123abcd/.lock")
    never_locked = ".mpvaa-vectors-4567abcd/0-0.float32"
    plant(tmp_path, never_locked)
    assert cli("embed", model.path, "--out", tmp_path / "b.csv") == 0
    kept = {"b.csv", ".mpvaa-vectors-0123abcd/mine.txt", never_locked}
    assert set(contents(tmp_path)) - {".mpvaa-vectors-0123abcd/.lock"} == kept
    assert not left.exists()


def test_inspect_and_the_report_count_events_outside_coded_visits(model, frames, tmp_path, capsys):
    outside = frames["visits"][["patient_id"]].drop_duplicates().assign(time="2019-06-01 10:00")
    codes = pd.concat([frames["codes"], outside.assign(kind="medication", system="NDC", code="7")])
    labs = pd.concat([frames["labs"], outside.assign(item="urea", value=5.0)])
    data = write_frames(frames | {"codes": codes, "labs": labs}, tmp_path / "data")
    assert cli("inspect", data, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (sum(summary["codes"].values()), summary["labs"]) == (len(codes), len(labs))
    assert summary["coverage"]["patients_with_labs"] == 1
    results = mpvaa.evaluate(model, mpvaa.read(data), tasks=["heart_failure"], out=tmp_path / "eval")
    assert sum(results["cohort"]["events"].values()) == len(codes) + len(labs)


def test_a_run_without_next_visits_is_not_said_to_forecast_them(frames, tmp_path):
    visits = frames["visits"].assign(patient_id=frames["visits"].visit_id)
    cohort = mpvaa.Cohort.from_frames(**frames | {"visits": visits})
    model = mpvaa.train(cohort, TINY, tmp_path / "run", train={"epochs": 1})
    results = mpvaa.evaluate(model, cohort, tasks=[], labels=visits[["visit_id"]].assign(label=visits.age > 50))
    assert "mpvaa" not in results["trained_on_next_visit"]
    assert "trained to predict the next visit" not in (tmp_path / "run" / "eval" / "report.html").read_text()
