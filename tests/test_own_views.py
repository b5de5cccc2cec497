"""Views of a user's own: the tables `events` and `vectors`, prefixes, and views that are missing."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, assert_same_cohort, cli, frames_of, python, read_files, spelled, write_frames
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.floors.summaries import Summariser
from mpvaa_jax.evaluation.methods import ablated, ablations_of
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.views.projections import fit_projections

SETTINGS = {"model": {"width": 96, "encoder_width": 16}, "views": {"prefixes": ["medication/=drugs"]}}
VIEWS = ("dem", "lab", "notes", "drugs", "ecg", "scan", "watch")


def own_frames(patients=500):
    """An outcome shows only in `ecg`, of 48 noisy numbers. `scan` is wide, and only some patients have one."""
    frames = frames_of(patients, seed=1)
    rng = np.random.default_rng(0)
    first = frames["visits"].groupby("patient_id", as_index=False).agg(time=("end", "first"))
    label = rng.random(patients) < 0.4
    ecg = rng.normal(size=(patients, 48)) + np.outer(label, rng.choice([-0.3, 0.3], 48))
    scans = first[::3].assign(view="Scan", vector=list(rng.normal(size=(len(first[::3]), 80)).astype(np.float32)))
    frames["vectors"] = pd.concat([first.assign(view="ecg", vector=list(1000 + 50 * ecg)), scans])
    days = frames["visits"][["patient_id"]].assign(time=frames["visits"].end)
    frames["events"] = days.assign(view="watch", code="steps", value=rng.integers(9000, size=len(days)), name="Steps")
    return frames, ecg, label


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    frames, ecg, label = own_frames()
    cohort = mpvaa.Cohort.from_frames(**frames)
    return mpvaa.train(cohort, TINY, tmp_path_factory.mktemp("own") / "run", **SETTINGS), cohort, frames, ecg, label


def vectors_of(*rows, **columns):
    table = pd.DataFrame({"patient_id": "a", "time": "2020-01-13 10:00", "view": "ecg", "vector": list(rows)} | columns)
    return mpvaa.Cohort.from_frames(vectors=table)


@pytest.mark.parametrize(
    "cells",
    [
        'vector\n{0},"[0.5, -2, 1e-1]"\n{1},"[7,8]"',
        'vector\n{0},"[ 0.5 -2.\n  0.1]"\n{1},7;8',
        "v0,v1,v2\n{0},0.5,-2,.1\n{1},7,8,",
        "V3,V1,V2\n{0},0.1,0.5,-2\n{1},NA,7,8",
    ],
)
def test_vectors_read_alike_however_they_are_saved(tmp_path, cells):
    text = "patient_id,time,view," + cells.format("a,2020-01-13 10:00,ECG", "b,2020-01-14,chest x-ray")
    vectors = read_files(tmp_path, vectors=text).vectors
    assert list(vectors.view) == ["ecg", "chest_x-ray"]
    assert vectors.vector.tolist() == [[0.5, -2, pytest.approx(0.1)], [7, 8]]
    assert spelled(vectors.time) == ["2020-01-13 10:00", "2020-01-14 23:59"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 2], [1, 2, 3], [3, 4]], "row 2, .* has 3 numbers, and others of the view ecg have 2"),
        ([[1], [1, 2], [3, 4]], "row 1, .* has 1 numbers"),
        ([[1, 2], [3, 4], [np.nan, 1]], "row 3, .* number 0 is missing, NaN"),
        ([[1, 2], [3, 1e300]], "row 2, .* number 1 is missing, NaN or infinite"),
        ([[1, 2], None], "row 2, .* holds no number"),
        (["[1 2 ... 3]"], "row 1, .* number 2 is missing"),
        (["1,5 2,5"], "row 1, .* number 1 is missing"),
        ([np.zeros((2, 2))], "holds lists or records"),
        ([np.zeros(20_000)], "more than 16,384 numbers"),
    ],
)
def test_a_bad_vector_is_refused_with_its_row(rows, message):
    with pytest.raises(mpvaa.InputError, match=message):
        vectors_of(*rows)


@pytest.mark.parametrize(
    ("table", "text", "message"),
    [
        ("vectors", "view,v0,v1\n{0},x,1,2\n{0},x,,2", "row 2, column v0"),
        ("vectors", "view,v0,v1\n{0},x,1,2\n{0},x,1,2\n{0},x,1,NaN", "row 3, column v1"),
        ("vectors", "view,v0,v2\n{0},x,1,2", "v2 where v1 should come"),
        ("vectors", "view,e0\n{0},x,1", "either a column vector"),
        ("events", "view,code\n{0},,a", "row 1, column view"),
        ("events", "view,code\n{0},a/b,a", "no name of a view"),
        ("events", "code\n{0},a", "no column view"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, table, text, message):
    with pytest.raises(mpvaa.InputError, match=message):
        read_files(tmp_path, **{table: "patient_id,time," + text.format("a,2020-01-13")})


def test_events_keep_their_values_units_and_names_and_those_of_lab_are_labs(tmp_path):
    rows = ["watch,steps,9000,,Steps a day", "lab,Sodium,131,mmol/L,", "survey,smokes,yes,,", "watch,,1,,"]
    text = "patient_id,time,view,code,value,unit,name\n" + "".join(f"a,2020-01-13 10:00,{row}\n" for row in rows)
    cohort = read_files(tmp_path, events=text)
    values = {"view/watch/steps": 9000, "lab//sodium": 131, "view/survey/smokes": -1, "view/survey/smokes=text:yes": -1}
    assert dict(zip(cohort.events.code, cohort.events.value.fillna(-1), strict=True)) == values
    assert (cohort.names["view/watch/steps"], cohort.units) == ("Steps a day", {"lab//sodium": "mmol/l"})
    assert cohort.dropped == {"events: no code": 1}


def test_components_are_those_of_the_training_patients_standardised_vectors():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(60, 3)) * [9, 4, 2] @ rng.normal(size=(3, 12))) * 10.0 ** rng.integers(-2, 3, 12)
    cohort = vectors_of(*vectors, patient_id=[f"{number:02d}" for number in range(60)])
    (projection,) = fit_projections(cohort, np.arange(60) < 40, 2).values()
    standardised = (vectors - vectors[:40].mean(axis=0)) / vectors[:40].std(axis=0)
    expected = PCA(2).fit(standardised[:40]).transform(standardised)
    np.testing.assert_allclose(np.abs(projection.components(vectors, "ecg")), np.abs(expected), atol=1e-4)


def test_a_store_holds_the_vectors_of_its_folder_and_refuses_two_widths(tmp_path):
    frames, _, _ = own_frames(90)
    vectors = frames.pop("vectors")
    vectors = vectors.assign(vector=vectors.vector.map(list))
    folder = write_frames(frames, tmp_path / "records")
    vectors.to_parquet(folder / "vectors.parquet")
    store, cohort = mpvaa.prepare(folder, tmp_path / "store", shard_rows=1200), mpvaa.read(folder)
    assert store.shard_count > 1
    assert_same_cohort(store, cohort)
    assert mpvaa.read(folder).fingerprint == cohort.fingerprint
    training = np.arange(90) % 4 > 0
    assert fit_projections(store, training, 8) == fit_projections(cohort, training, 8)

    ecg = vectors[:90]
    ecg.assign(vector=[*ecg.vector[:89], [1.0]]).to_parquet(folder / "vectors.parquet")
    with pytest.raises(mpvaa.InputError, match=r"row 90, .* 1 numbers"):
        mpvaa.prepare(folder, tmp_path / "other", shard_rows=1200)


@pytest.mark.slow
def test_each_view_has_an_encoder_and_an_outcome_in_one_reaches_the_vector(own):
    model, cohort, _, ecg, label = own
    assert model.config.model.views == tuple(model.vocabulary.events.views) == VIEWS
    assert mpvaa.train(cohort, TINY, model.path, **SETTINGS).step == model.step

    def auroc(vectors):
        vectors = vectors / vectors.std()
        probe = LogisticRegression(C=0.05, max_iter=500).fit(vectors[:350], label[:350])
        return roc_auc_score(label[350:], probe.decision_function(vectors[350:]))

    assert auroc(model.embed(cohort).to_numpy()) > auroc(ecg) - 0.1 > 0.75
    risks = model.risk(cohort.select("pt0001x"), ["watch/steps > 2000", "view/watch/steps > 7000"], "90d")
    assert 0 < risks.iloc[0, 1] < risks.iloc[0, 0] < 1


@pytest.mark.slow
def test_a_view_reads_only_its_own_events_and_none_early(own):
    model, cohort, frames, _, _ = own
    vectors = frames["vectors"]
    changed = mpvaa.Cohort.from_frames(**frames | {"vectors": vectors.assign(vector=vectors.vector * 1.1)})
    some = [records.select(cohort.patient_ids[:9]) for records in (cohort, changed)]
    assert np.array_equal(*(model.embed(records, view="drugs") for records in some))
    assert not np.allclose(*(model.embed(records, view="ecg") for records in some))
    before = vectors[:9][["patient_id"]].assign(time=vectors.time[:9] - pd.Timedelta(hours=1))
    assert np.array_equal(*(model.embed(records, before) for records in some))


@pytest.mark.slow
def test_a_missing_view_is_named_and_another_width_is_refused(own):
    model, _, frames, _, _ = own
    with pytest.warns(mpvaa.DataWarning, match="trained with the ecg view, but this cohort has none"):
        vectors = model.embed(mpvaa.Cohort.from_frames(frames["visits"], frames["codes"]).select("pt0001x"))
    assert np.isfinite(vectors).all(axis=None)
    with pytest.warns(mpvaa.DataWarning, match="left out.*vector/other/"):
        model.embed(vectors_of([1, 2], view="other"))
    with pytest.raises(mpvaa.InputError, match="view ecg have 2 numbers, and the model trained on 48"):
        model.embed(vectors_of([1, 2]))


@pytest.mark.slow
def test_training_drops_a_patients_whole_view_and_validation_does_not(own):
    model, cohort, _, _, _ = own
    parts = np.where(np.arange(len(cohort)) < 450, "train", "validation")
    feed = model.recipe.feed(model.encode_cohort(cohort), parts, Topology(1, 1, 0))
    keys = np.array([*model.vocabulary.codes, *model.vocabulary.events.patients])

    def share_with(works, key):
        rows = [rows.batch.inputs for work in works for rows in work.rounds]
        whose = [np.append(row.moment_patient, row.patient)[row.place[keys[row.token] == key]] for row in rows]
        return len(set(np.concatenate(whose))) / len({patient for row in rows for patient in row.patient[row.mask]})

    epoch = [feed.training_work(step, step) for step in range(feed.epoch_steps)]
    assert share_with(epoch, "vector/ecg/") == share_with(epoch, "vector/ecg/47") == pytest.approx(0.85, abs=0.06)
    assert share_with(epoch, "visit//start") == share_with([feed.validation_work(0)], "vector/ecg/") == 1


@pytest.mark.slow
def test_explanations_ablations_floors_and_exports_follow(own, tmp_path):
    model, cohort, _, _, _ = own
    explanation = mpvaa.explain(model, cohort, "pt0003x")
    assert set(VIEWS) < set(explanation.views.index)
    assert explanation.views["ecg"] != 0 != explanation.views["drugs"]
    assert explanation.codes.name.str.startswith("ecg").sum() == 1

    assert "no-ecg" in ablations_of(model.config)
    assert set(VIEWS) - set(ablated(model.config, "no-ecg").model.views) == {"ecg"}
    summariser = Summariser(Study(cohort, np.full(len(cohort), "train"), model.config, needs_codes=False))
    assert {"vector/ecg/47", "view/watch/steps"} < {summariser.stream.keys[key] for key in summariser.items.key}

    mpvaa.export(model, tmp_path / "shared", min_patients=200)
    stored = json.loads((tmp_path / "shared" / "vocabulary.json").read_text())
    assert (set(model.vocabulary.projections), set(stored["projections"])) == ({"ecg", "scan"}, {"ecg"})
    assert mpvaa.restore(tmp_path / "shared").config.model.views == VIEWS


def test_views_that_cannot_be_are_refused(cohort, tmp_path):
    with pytest.raises(mpvaa.InputError, match=r"model\.views.*'labs'.*lab"):
        mpvaa.train(cohort, TINY, tmp_path, model={"views": ["dem", "labs"]})
    for config, settings, message in (
        ("paper", {"model.views": ["dem", "ecg"]}, "has only dem, lab, notes"),
        ("paper", {"views.prefixes": ["medication/=drugs"]}, "no such setting"),
        ("default", {"views.prefixes": ["medication/"]}, "rules such as"),
        ("default", {"views.prefixes": ["a=b", "A=c"]}, "each prefix once"),
    ):
        with pytest.raises(mpvaa.InputError, match=message):
            mpvaa.load_config(config).replace(settings)


def test_the_manuals_tables_are_read(tmp_path, capsys):
    tables = re.findall(r"`records/(\w+)\.csv`:\n\n```csv\n(.*?)```", (ROOT / "docs" / "views.md").read_text(), re.S)
    read_files(tmp_path, **dict(tables))
    assert cli("inspect", tmp_path, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["patients"], summary["other_events"], summary["vectors"]) == (2, 3, 2)


@pytest.mark.slow
def test_the_example_encodes_notes_at_the_times_that_they_are_known(tmp_path):
    texts = ["Chest pain and short of breath. " * 40, "Dyspnoea with pain in the chest.", "Sprained left ankle."]
    visits = pd.DataFrame({"patient_id": list("abc"), "visit_id": list("xyz"), "start": "2020-01-13 10:00"})
    frames = {"visits": visits.assign(end="2020-01-15 09:00"), "notes": visits[["visit_id"]].assign(text=texts)}
    folder = write_frames(frames, tmp_path / "records")
    python(ROOT / "examples" / "note_vectors.py", folder, folder / "vectors.parquet")
    vectors = mpvaa.read(folder).vectors
    assert spelled(vectors.time) == ["2020-01-15 09:00"] * 3
    likeness = np.corrcoef(vectors.vector.tolist())
    assert likeness[0, 1] > likeness[0, 2] + 0.2


def test_a_views_name_is_the_same_however_its_letters_are_typed():
    views = ["génome", "ge\u0301nome", "\uff27énome"]
    events = pd.DataFrame({"patient_id": ["a", "b", "c"], "time": "2020-03-14", "view": views, "code": "apoe4"})
    assert set(mpvaa.Cohort.from_frames(events=events).events.code) == {"view/génome/apoe4"}
