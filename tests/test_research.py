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


@pytest.fixture(params=["model", "sketch"])
def either(request, model, sketch):
    """The model of each network in turn."""
    return {"model": model, "sketch": sketch}[request.param]


@pytest.fixture(scope="module")
def mixed_frames(_frames):
    """The usual records, with a patient who has only labs, one who has no visit, and events outside visits."""
    frames = dict(_frames)
    frames["codes"] = frames["codes"][~frames["codes"].visit_id.str.startswith("pt0001x")]
    labs = [("pt0001x", "sodium", 3.0), ("pt0001x", "sodium", 9.5), ("walk-in", "urea", 8.0), ("stranger", "tin", 1.0)]
    labs = pd.DataFrame(labs, columns=["patient_id", "item", "value"])
    labs["time"] = pd.date_range("2019-01-15", periods=len(labs), freq="7D")
    codes = pd.DataFrame({"patient_id": ["walk-in", "pt0003x"], "time": pd.Timestamp("2019-02-20")})
    frames["labs"] = pd.concat([frames["labs"], labs])
    frames["codes"] = pd.concat([frames["codes"], codes.assign(kind="diagnosis", system="ICD9", code="4280")])
    return frames


def assert_adds_up(explanation, expected):
    assert explanation.score == pytest.approx(expected, abs=1e-3)
    for contributions in (explanation.codes.contribution, explanation.visits, explanation.views):
        assert explanation.baseline + contributions.sum() == pytest.approx(expected, abs=1e-3)


def test_similar_patients_and_codes(either, cohort, family, capsys):
    neighbours = mpvaa.similar(either, cohort, "pt0003x", top=5)
    vectors = either.embed(cohort)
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

    assert cli("similar", either.path, "--code", "600.1", "--top", 3, "--json") == 0
    similar_codes = json.loads(capsys.readouterr().out)
    assert sum(row["code"].startswith("6") for row in similar_codes) >= 2
    assert cli("similar", either.path, "--patient", "pt0003x") == 0
    assert cli("similar", either.path, "--patient", "nobody") == 2
    assert cli("similar", either.path, "--code", "nothing") == 2


def test_attributions_add_up_to_the_score(either, cohort, family):
    vectors = either.embed(cohort)
    vector = vectors.loc[["pt0003x"]]
    probe = make_pipeline(StandardScaler(), LogisticRegression()).fit(vectors, family == "5")
    for options, expected in (
        ({}, np.linalg.norm(vector)),
        ({"other": "pt0004x"}, cosine_similarity(vector, vectors.loc[["pt0004x"]]).item()),
        ({"probe": probe}, probe.decision_function(vector).item()),
    ):
        explanation = mpvaa.explain(either, cohort, "pt0003x", **options)
        assert_adds_up(explanation, expected)

    forest = RandomForestClassifier(5, random_state=0).fit(vectors, vectors.e0 > 0)
    with pytest.raises(mpvaa.InputError, match="linear"):
        mpvaa.explain(either, cohort, "pt0003x", probe=forest)


@pytest.mark.parametrize(("view", "table"), [("notes", "notes"), ("lab", "labs")])
def test_a_view_is_credited_with_its_own_records_alone(either, cohort, frames, view, table):
    visit_with_records = getattr(cohort, table).visit[0]
    patient = cohort.visits.patient_id[visit_with_records]
    assert abs(mpvaa.explain(either, cohort, patient, orders=1).views[view]) > 1e-3
    del frames[table]
    explanation = mpvaa.explain(either, mpvaa.Cohort.from_frames(**frames), patient, orders=1)
    assert explanation.views[view] == 0
    assert explanation.baseline + explanation.views.sum() == pytest.approx(explanation.score, abs=1e-4)


def test_rounding_is_not_credited_to_a_view_without_records(sketch, frames):
    del frames["labs"]
    history = sketch.batches(mpvaa.Cohort.from_frames(**frames).select(["pt0003x"]))
    parts = np.ones((1, len(sketch.recipe.part_names), sketch.width))
    passes = iter([parts, parts + 1e-7])
    terms = sketch.recipe.explainer(history).view_terms(lambda batches: next(passes))
    assert not terms["lab"].any()
    assert terms["dem"].all()
    np.testing.assert_allclose(sum(terms.values()), parts[0].sum(axis=0), rtol=1e-12)


def test_a_view_of_the_timeline_gets_what_the_score_would_lose_without_its_table(model, cohort, frames):
    weights = np.random.default_rng(0).normal(size=16)
    found = mpvaa.explain(model, cohort, "pt0003x", probe=weights, orders=1)
    assert list(found.views.index) == ["dem", "lab", "notes", "encoded codes", "the rest"]
    typical = found.events.groupby(found.events.code.str.rpartition("/")[2]).typical.first()
    visits, labs = frames["visits"], frames["labs"]
    weight = visits.weight_kg.mask(visits.weight_kg.notna(), typical.filter(like="weight").item())
    for view, changed in {
        "dem": {"visits": visits.drop(columns="gender").assign(age=typical["age"], weight_kg=weight)},
        "lab": {"labs": labs.assign(value=labs.item.map(typical))},
        "notes": {"notes": None},
        "encoded codes": {"codes": None},
    }.items():
        without = model.embed(mpvaa.Cohort.from_frames(**frames | changed).select("pt0003x")) @ weights
        assert found.views[view] == pytest.approx(found.score - without.item(), abs=1e-4), view
    kinds = set(found.codes.code.str.partition("/")[0])
    assert kinds >= {"diagnosis", "lab", "note", "patient", "visit"}
    assert not found.codes.duplicated(["visit_id", "code"]).any()


def test_the_tools_read_patients_without_codes_or_visits(model, mixed_frames, tmp_path):
    cohort = mpvaa.Cohort.from_frames(**mixed_frames)
    vectors = model.embed(cohort)
    found = {patient: mpvaa.explain(model, cohort, patient, orders=2) for patient in ("pt0001x", "walk-in")}
    for patient, explanation in found.items():
        assert_adds_up(explanation, np.linalg.norm(vectors.loc[patient]))
        assert explanation.visits.index[-1] == "(outside visits)"
    assert found["pt0001x"].views["encoded codes"] == 0
    outside = found["pt0001x"].codes.query("visit_id == '(outside visits)'")
    assert outside[["code", "name"]].to_numpy().tolist() == [["lab//sodium", "sodium: 2 values from 3 to 9.5"]]
    assert found["walk-in"].codes.sort_index()["name"].tolist() == ["urea: 8", "heart failure"]
    found["walk-in"].to_html(tmp_path / "a.html")
    assert "urea: 8" in (tmp_path / "a.html").read_text()

    shared = mpvaa.similar(model, cohort, "walk-in", top=len(cohort)).shared
    assert shared["pt0003x"] == ["diagnosis/ICD9/4280 heart failure"]
    assert shared["pt0001x"] == []
    assert len(mpvaa.next_diagnoses(model, cohort, top=1)) == len(cohort)
    assert np.isfinite(mpvaa.reconstruction_score(model, cohort).loss["walk-in"])
    embedder = mpvaa.PatientEmbedder(cohort, model).fit(None)
    np.testing.assert_allclose(embedder.transform(["walk-in"]), vectors.loc[["walk-in"]], atol=1e-5)

    assert not vectors.loc["stranger"].any()
    assert_adds_up(mpvaa.explain(model, cohort, "walk-in", other="stranger", orders=1), 0)
    with pytest.raises(mpvaa.InputError, match="nothing to explain"):
        mpvaa.explain(model, cohort, "stranger")
    with pytest.warns(mpvaa.DataWarning, match="is zero"):
        assert not mpvaa.similar(model, cohort, "stranger").similarity.any()


def test_two_events_get_their_exact_shapley_values(model, mixed_frames):
    # Both come at one time, so leaving either out of the records does not move the clock.
    codes = {"patient_id": "a", "time": "2019-01-15", "kind": "diagnosis", "system": "ICD9"}
    codes = pd.DataFrame(codes | {"code": ["4280", model.vocabulary.codes[5].rpartition("/")[2]]})
    weights = np.random.default_rng(0).normal(size=16)
    cohorts = [mpvaa.Cohort.from_frames(mixed_frames["visits"], codes=rows) for rows in (codes, codes[:1], codes[1:])]
    both, first, second = ((model.embed(cohort.select("a")) @ weights).item() for cohort in cohorts)
    found = mpvaa.explain(model, cohorts[0], "a", probe=weights, orders=2).codes.set_index("code").contribution
    assert found["diagnosis/ICD9/4280"] == pytest.approx((first + both - second) / 2, abs=1e-4)
    assert found.drop("diagnosis/ICD9/4280").item() == pytest.approx((second + both - first) / 2, abs=1e-4)


def test_the_tools_work_with_a_model_that_trained_on_labs_alone(model, frames, tmp_path):
    cohort = mpvaa.Cohort.from_frames(frames["visits"], labs=frames["labs"])
    embedder = mpvaa.PatientEmbedder(cohort, config=mpvaa.load_config(TINY, train={"epochs": 1}))
    labs_model = embedder.fit(cohort.patient_ids[:100]).model_
    few = cohort.select(cohort.patient_ids[:8])
    vectors = labs_model.embed(few)
    assert len(labs_model.embed_codes()) == 0
    assert not labs_model.embed(few, view="notes").any(axis=None)
    assert labs_model.embed(few, view="lab").any(axis=None)
    assert mpvaa.similar(labs_model, few, "pt0003x", top=2).shared.tolist() == [[], []]
    with pytest.raises(mpvaa.InputError, match="knows no code"):
        mpvaa.similar(labs_model, code="428.0")
    with pytest.raises(mpvaa.InputError, match="forecasts no diagnosis"):
        mpvaa.next_diagnoses(labs_model, few)

    explanation = mpvaa.explain(labs_model, few, "pt0003x", orders=1)
    assert_adds_up(explanation, np.linalg.norm(vectors.loc["pt0003x"]))
    assert explanation.views[["notes", "encoded codes"]].tolist() == [0, 0]
    explanation.to_html(tmp_path / "a.html")
    assert mpvaa.export(labs_model, tmp_path / "shared", min_patients=1).vocabulary == labs_model.vocabulary
    assert "views dem, lab." in (tmp_path / "shared" / "README.md").read_text()


def test_removing_the_top_codes_moves_the_score_more_than_removing_random_ones(either, cohort, frames):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=16)
    patients = frames["visits"].patient_id.value_counts().index[:12]
    tables = [mpvaa.explain(either, cohort, patient, probe=weights).codes for patient in patients]
    tables = [table[table.code.str.match("diagnosis|procedure|medication")] for table in tables]
    codes = frames["codes"]
    visit_and_key = codes.visit_id + codes.kind + "/" + codes.system + "/" + codes.code

    def scores_without(removed_tables):
        removed = pd.concat(removed_tables)
        kept = codes[~visit_and_key.isin(removed.visit_id + removed.code)]
        thinned = mpvaa.Cohort.from_frames(**frames | {"codes": kept})
        return either.embed(thinned).loc[patients] @ weights

    without_top = scores_without([table.head(2) for table in tables])
    without_random = []
    for _ in range(3):
        without_random.append(scores_without([table.sample(2, random_state=rng) for table in tables]))
    assert (without_top < np.mean(without_random, axis=0)).mean() > 0.8


def test_the_explanation_page_is_offline_and_escapes_the_data(either, sketch, frames, tmp_path):
    frames["visits"].loc[frames["visits"].patient_id == "pt0003x", "patient_id"] = "<script>$x"
    for frame in frames.values():
        frame["visit_id"] = frame.visit_id.replace("pt0003x-0", "<script>$v")
    data = write_frames(frames, tmp_path / "data")
    out = tmp_path / "a.html"
    assert cli("explain", either.path, "--data", data, "--patient", "<script>$x", "--out", out) == 0
    page = out.read_text()
    has_graphs = either is sketch
    assert page.count("data:image/png") == (4 if has_graphs else 3)
    assert ("graphs" in page) == has_graphs
    assert ("between moments" in page) != has_graphs
    assert "&lt;script&gt;$v" in page
    assert "&lt;script&gt;$x" in page
    for leak in ("<script", "http:", "https:", "arrived feeling"):
        assert leak not in page


def test_next_diagnoses_come_from_the_patients_family(either, cohort, family):
    diagnoses = mpvaa.next_diagnoses(either, cohort, top=3)
    assert diagnoses.loc["pt0003x", "rank"].tolist() == [1, 2, 3]
    diagnoses = diagnoses[diagnoses["name"] != "heart failure"]
    predicted_family = diagnoses.code.str[FAMILY_DIGIT]
    assert (predicted_family == family[diagnoses.index]).mean() > 0.9


@pytest.mark.parametrize("network", ["timeline", "history"])
def test_the_reconstruction_score_flags_a_record_that_mixes_families(network, sketch, cohort, frames, tmp_path):
    # In so few steps, a timeline network that also forecasts learns only how common each event is.
    only_rebuilding = {"timeline": {"forecast_weight": 0}, "train": {"epochs": 20}}
    either = sketch if network == "history" else mpvaa.train(cohort, TINY, tmp_path, **only_rebuilding)
    codes = frames["codes"]
    one_of_each_family = ["5041", "6001", "7051", "8011"]
    mixed = codes.iloc[:4].assign(visit_id="pt0003x-0", kind="diagnosis", system="ICD9", code=one_of_each_family)
    of_other_patients = codes[~codes.visit_id.str.startswith("pt0003x")]
    frames["codes"] = pd.concat([of_other_patients, mixed])
    scores = mpvaa.reconstruction_score(either, mpvaa.Cohort.from_frames(**frames))
    visits = frames["visits"].patient_id.value_counts()
    as_long = scores.loss[visits == visits["pt0003x"]]
    assert as_long["pt0003x"] > as_long.quantile(0.95)
    lower, upper = np.quantile(scores.loss, [0.25, 0.75])
    assert scores.unusual.equals(scores.loss > upper + 1.5 * (upper - lower))
    # The timeline network's loss also holds the labs and the notes, which are noise here.
    assert scores.unusual["pt0003x"] or either.config.recipe == "timeline"
    assert scores.unusual.mean() < 0.1


def test_the_transformer_works_in_pipelines(model, cohort, family):
    embedder = mpvaa.PatientEmbedder(cohort, model, fitted_patients="score")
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


def test_the_transformer_refuses_a_row_that_gets_no_vector(either, cohort):
    embedder = mpvaa.PatientEmbedder(cohort, either, fitted_patients="score").fit(None)
    rows = pd.DataFrame({"patient_id": "pt0003x", "visit_id": ["pt0003x-0", "absent"]})
    np.testing.assert_allclose(embedder.transform(rows[:1]), either.embed(cohort, rows[:1]), atol=1e-5)
    with pytest.raises(mpvaa.InputError, match="1 of the rows"):
        embedder.transform(rows)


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
    assert cli("export", run, "--out", out, "--min-patients", 1) == 0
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


def test_an_export_can_leave_rare_terms_out(sketch, cohort, tmp_path):
    patient_counts = zip(sketch.vocabulary.codes, sketch.vocabulary.patients, strict=True)
    commonest_procedure = max(count for key, count in patient_counts if key.startswith("procedure"))
    fewest = commonest_procedure + 1
    shared = mpvaa.export(sketch, tmp_path / "shared", min_patients=fewest)
    assert "procedure" not in (tmp_path / "shared" / "vocabulary.json").read_text()
    assert min(shared.vocabulary.features["notes"].values()) >= fewest
    kept = [sketch.vocabulary.codes.index(key) for key in shared.vocabulary.codes]
    np.testing.assert_array_equal(shared.params["code_vectors"], np.asarray(sketch.params["code_vectors"])[kept])
    assert np.isfinite(shared.embed(cohort)).all(axis=None)
    assert "history network" in (tmp_path / "shared" / "README.md").read_text()


def test_an_export_of_the_timeline_leaves_rare_events_and_their_quantiles_out(model, cohort, tmp_path):
    old = model.vocabulary
    counts = dict(zip(old.codes[1:], old.patients[1:], strict=True)) | old.events.patients
    rarer_lab = min(("lab//sodium", "lab//urea"), key=counts.get)
    fewest = counts[rarer_lab] + 1
    shared = mpvaa.export(model, tmp_path / "shared", min_patients=fewest)
    new = shared.vocabulary
    common = {key for key, count in counts.items() if count >= fewest}
    assert {*new.codes[1:], *new.events.patients} == common
    assert set(new.events.quantiles) == set(old.events.quantiles) & common
    stored = (tmp_path / "shared" / "vocabulary.json").read_text()
    for rare in ("procedure", "osis", rarer_lab.removeprefix("lab//")):
        assert rare not in stored

    old_inputs = dict(zip(old.events.input_names(old.codes), np.asarray(model.params["inputs"]), strict=True))
    kept_inputs = [old_inputs[name] for name in new.events.input_names(new.codes)]
    np.testing.assert_array_equal(shared.params["inputs"], kept_inputs)
    assert np.isfinite(shared.embed(cohort)).all(axis=None)
    card = (tmp_path / "shared" / "README.md").read_text()
    assert "timeline network" in card
    assert f"{sum(key.startswith('note/') for key in common)} note terms" in card
    assert f"quantiles for the {len(new.events.quantiles)} " in card
