"""similar, explain, the heads' scores, the scikit-learn transformer and export."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, cli, python, write_frames
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mpvaa_jax as mpvaa
from mpvaa_jax.runs.folder import RunFolder

FAMILY_DIGIT = len("diagnosis/ICD9/")
"""Where a diagnosis's key has the digit that names its family."""


@pytest.fixture(scope="module")
def family(_frames):
    """Each patient's family of codes, as the first digit of their diagnoses other than heart failure."""
    rows = _frames["codes"].merge(_frames["visits"]).query("kind == 'diagnosis' and code != '4280'")
    return rows.groupby("patient_id").code.first().str[0]


def test_similar_patients_and_codes(model, cohort, family, capsys):
    neighbours = mpvaa.similar(model, cohort, "pt0003x", top=5)
    vectors = model.embed(cohort)
    (similarity,) = cosine_similarity(vectors.loc[["pt0003x"]], vectors)
    expected = pd.Series(similarity, vectors.index).nlargest(6)[1:]
    assert list(neighbours.index) == list(expected.index)
    np.testing.assert_allclose(neighbours.similarity, expected, atol=1e-5)
    assert (family[neighbours.index] == family["pt0003x"]).all()

    patient_codes = set(cohort.select("pt0003x").codes.code)
    nearest_codes = set(cohort.select(neighbours.index[0]).codes.code)
    shared = {entry.split()[0] for entry in neighbours.shared.iloc[0]}
    assert shared == patient_codes & nearest_codes
    assert shared

    assert cli("similar", model.path, "--code", "600.1", "--top", 3, "--json") == 0
    similar_codes = json.loads(capsys.readouterr().out)
    assert sum(row["code"].startswith("6") for row in similar_codes) >= 2
    assert cli("similar", model.path, "--patient", "pt0003x") == 0
    assert cli("similar", model.path, "--patient", "nobody") == 2
    assert cli("similar", model.path, "--code", "nothing") == 2


def test_attributions_add_up_to_the_score(model, cohort, family):
    vectors = model.embed(cohort)
    vector = vectors.loc[["pt0003x"]]
    probe = make_pipeline(StandardScaler(), LogisticRegression()).fit(vectors, family == "5")
    for options, expected in (
        ({}, np.linalg.norm(vector)),
        ({"other": "pt0004x"}, cosine_similarity(vector, vectors.loc[["pt0004x"]]).item()),
        ({"probe": probe}, probe.decision_function(vector).item()),
    ):
        explanation = mpvaa.explain(model, cohort, "pt0003x", **options)
        assert explanation.score == pytest.approx(expected, abs=1e-3)
        for contributions in (explanation.codes.contribution, explanation.visits, explanation.views):
            assert explanation.baseline + contributions.sum() == pytest.approx(expected, abs=1e-3)

    forest = RandomForestClassifier(5, random_state=0).fit(vectors, vectors.e0 > 0)
    with pytest.raises(mpvaa.InputError, match="linear"):
        mpvaa.explain(model, cohort, "pt0003x", probe=forest)


@pytest.mark.parametrize(("view", "table"), [("notes", "notes"), ("lab", "labs")])
def test_a_view_is_credited_with_its_own_records_alone(model, cohort, frames, view, table):
    visit_with_records = getattr(cohort, table).visit[0]
    patient = cohort.visits.patient_id[visit_with_records]
    assert abs(mpvaa.explain(model, cohort, patient, orders=1).views[view]) > 1e-3
    del frames[table]
    explanation = mpvaa.explain(model, mpvaa.Cohort.from_frames(**frames), patient, orders=1)
    assert explanation.views[view] == 0
    assert explanation.views.sum() == pytest.approx(explanation.score, abs=1e-4)


def test_removing_the_top_codes_moves_the_score_more_than_removing_random_ones(model, cohort, frames):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=16)
    patients = frames["visits"].patient_id.value_counts().index[:12]
    tables = [mpvaa.explain(model, cohort, patient, probe=weights).codes for patient in patients]
    codes = frames["codes"]
    visit_and_key = codes.visit_id + codes.kind + "/" + codes.system + "/" + codes.code

    def scores_without(removed_tables):
        removed = pd.concat(removed_tables)
        kept = codes[~visit_and_key.isin(removed.visit_id + removed.code)]
        thinned = mpvaa.Cohort.from_frames(**frames | {"codes": kept})
        return model.embed(thinned).loc[patients] @ weights

    without_top = scores_without([table.head(2) for table in tables])
    without_random = []
    for _ in range(3):
        without_random.append(scores_without([table.sample(2, random_state=rng) for table in tables]))
    assert (without_top < np.mean(without_random, axis=0)).mean() > 0.8


def test_the_explanation_page_is_offline_and_escapes_the_data(model, frames, tmp_path):
    frames["visits"].loc[frames["visits"].patient_id == "pt0003x", "patient_id"] = "<script>$x"
    data = write_frames(frames, tmp_path / "data")
    out = tmp_path / "a.html"
    assert cli("explain", model.path, "--data", data, "--patient", "<script>$x", "--out", out) == 0
    page = out.read_text()
    assert page.count("data:image/png") == 3
    assert "&lt;script&gt;$x" in page
    for leak in ("<script", "http:", "https:", "arrived feeling"):
        assert leak not in page


def test_next_diagnoses_come_from_the_patients_family(model, cohort, family):
    diagnoses = mpvaa.next_diagnoses(model, cohort, top=3)
    assert diagnoses.loc["pt0003x", "rank"].tolist() == [1, 2, 3]
    diagnoses = diagnoses[diagnoses["name"] != "heart failure"]
    predicted_family = diagnoses.code.str[FAMILY_DIGIT]
    assert (predicted_family == family[diagnoses.index]).mean() > 0.9


def test_the_reconstruction_score_flags_a_record_that_mixes_families(model, frames):
    codes = frames["codes"]
    one_of_each_family = ["5041", "6001", "7051", "8011"]
    mixed = codes.iloc[:4].assign(visit_id="pt0003x-0", kind="diagnosis", system="ICD9", code=one_of_each_family)
    of_other_patients = codes[~codes.visit_id.str.startswith("pt0003x")]
    frames["codes"] = pd.concat([of_other_patients, mixed])
    scores = mpvaa.reconstruction_score(model, mpvaa.Cohort.from_frames(**frames))
    assert scores.unusual["pt0003x"]
    assert scores.unusual.mean() < 0.1


def test_the_transformer_works_in_pipelines(model, cohort, family):
    embedder = mpvaa.PatientEmbedder(cohort, model)
    pipeline = make_pipeline(embedder, LogisticRegression())
    accuracies = cross_val_score(pipeline, list(family.index), family, cv=3, error_score="raise")
    assert accuracies.min() > 0.9

    ids = ["pt0009x", "pt0001x", "pt0009x"]
    fitted = clone(embedder).fit(ids)
    fitted = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_allclose(fitted.transform(ids), model.embed(cohort).loc[ids], atol=1e-5)

    visits = cohort.visits[["patient_id", "visit_id"]][::-50]
    visit_vectors = fitted.set_output(transform="pandas").transform(visits)
    np.testing.assert_allclose(visit_vectors, model.embed(cohort, "visits")[::-50], atol=1e-5)


def test_the_transformer_trains_on_the_patients_it_is_given_alone(cohort, family):
    config = mpvaa.load_config(
        TINY, train={"epochs": 1}, graph={"scope": "none"}, views={"max_tokens": 128}, runtime={"row_tokens": 128}
    )
    fitted = mpvaa.PatientEmbedder(cohort, config=config).fit(family.index[family != "8"])
    assert {key[FAMILY_DIGIT] for key in fitted.model_.vocabulary.codes if key.startswith("diagnosis")} == set("4567")
    assert np.isfinite(fitted.transform(family.index)).all()


def test_an_export_holds_no_patient_path_or_note_and_runs_without_this_package(model, cohort, folder, tmp_path):
    run = shutil.copytree(model.path, tmp_path / "run")
    out = tmp_path / "shared"
    stored = RunFolder(run)
    private_paths = {"split": {"file": "/secret/split.csv"}, "data": {"lexicon": "/secret/a.rrf"}}
    stored.write("config.json", stored.read("config.json") | private_paths)
    assert cli("export", run, "--out", out) == 0
    content = b"".join(path.read_bytes() + path.name.encode() for path in out.rglob("*") if path.is_file())
    content += repr(RunFolder(out).best.latest()).encode()
    for planted in ("pt00", "/secret", str(folder), str(tmp_path), str(ROOT), "site-packages", "arrived feeling"):
        assert planted.encode() not in content, planted
    shared = mpvaa.restore(out)
    np.testing.assert_array_equal(shared.embed(cohort), model.embed(cohort))

    batch = next(iter(shared.batches(cohort)))
    np.savez(tmp_path / "batch.npz", **batch.arrays())
    script = """
import sys, jax, numpy
function = jax.export.deserialize(bytearray(open("shared/embed.jaxexport", "rb").read()))
numpy.save("vectors.npy", function.call(dict(numpy.load("batch.npz"))))
print(function.platforms, "mpvaa_jax" in sys.modules)
"""
    assert python("-c", script, cwd=tmp_path).stdout == "('cpu', 'cuda', 'tpu') False\n"
    np.testing.assert_allclose(
        np.load(tmp_path / "vectors.npy")[batch.mask],
        model.embed(cohort).iloc[batch.index[batch.mask]],
        atol=1e-5,
    )
    assert cli("export", run, "--out", out) == 2


def test_an_export_can_leave_rare_terms_out(model, cohort, tmp_path):
    patient_counts = zip(model.vocabulary.codes, model.vocabulary.patients, strict=True)
    commonest_procedure = max(count for key, count in patient_counts if key.startswith("procedure"))
    fewest = commonest_procedure + 1
    shared = mpvaa.export(model, tmp_path / "shared", min_patients=fewest)
    assert "procedure" not in (tmp_path / "shared" / "vocabulary.json").read_text()
    assert min(shared.vocabulary.features["notes"].values()) >= fewest
    kept = [model.vocabulary.codes.index(key) for key in shared.vocabulary.codes]
    np.testing.assert_array_equal(shared.params["code_vectors"], np.asarray(model.params["code_vectors"])[kept])
    assert np.isfinite(shared.embed(cohort)).all(axis=None)
