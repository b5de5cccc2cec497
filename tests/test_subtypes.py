"""Subtypes: planted ones are found and named, and noise has none."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import FAMILIES, cli, code_name, contents, labels_of, plant, write_frames
from sklearn.metrics import adjusted_rand_score

import mpvaa_jax as mpvaa
from mpvaa_jax.analysis.subtypes.partitions import divide
from mpvaa_jax.analysis.subtypes.places import place
from mpvaa_jax.analysis.subtypes.shuffling import shuffled_records
from mpvaa_jax.readers.synthetic import synthetic_tables


@pytest.fixture(scope="module")
def family(_frames):
    rows = _frames["codes"].merge(_frames["visits"]).query("kind == 'diagnosis' and code != '4280'")
    return rows.groupby("patient_id").code.first().str[0].astype(int) - 5


@pytest.fixture(scope="module")
def found(model, cohort, _frames):
    return mpvaa.cluster(model, cohort, labels={"ill": labels_of(_frames, "binary")})


def test_planted_families_are_found_and_named(found, family):
    cluster = found.assignments.cluster
    assert found.stable
    assert len(found.clusters) == FAMILIES
    assert adjusted_rand_score(family[cluster.index], cluster) > 0.9
    for number, traits in found.traits.groupby("cluster"):
        own = family[cluster.index[cluster == number]].mode().item()
        diagnoses = traits[traits.key.str.startswith("diagnosis/") & (traits.effect > 0)]
        assert set(diagnoses["name"]) - {"heart failure"} <= {code_name(own, member) for member in range(6)}
        assert len(diagnoses) >= 3


def test_traits_and_outcomes_are_those_of_the_tables(found, frames):
    cluster = found.assignments.cluster
    codes = frames["codes"].merge(frames["visits"])
    for trait in found.traits[found.traits.key.str.startswith("diagnosis/")].itertuples():
        has_it = cluster.index.isin(codes.patient_id[codes["name"] == trait.name])
        assert trait.in_cluster == pytest.approx(has_it[cluster == trait.cluster].mean())
        assert trait.in_others == pytest.approx(has_it[cluster != trait.cluster].mean())
    labels = labels_of(frames, "binary")
    rates = labels.label.groupby(labels.patient_id.map(cluster)).agg(["mean", "size"])
    outcomes = found.outcomes.set_index("cluster").sort_index()
    np.testing.assert_allclose(outcomes[["value", "cases"]].astype(float), rates, rtol=1e-5)
    assert ((outcomes.low <= outcomes.value) & (outcomes.value <= outcomes.high)).all()


def test_the_history_network_finds_them_too(sketch, cohort, family):
    cluster = mpvaa.cluster(sketch, cohort, k=FAMILIES).assignments.cluster
    assert adjusted_rand_score(family[cluster.index], cluster) > 0.8


def test_records_of_noise_have_no_stable_clusters(model, frames):
    rng = np.random.default_rng(1)
    for name in ("codes", "labs", "notes"):
        frames[name]["visit_id"] = rng.permutation(frames[name].visit_id)
    noise = mpvaa.cluster(model, mpvaa.Cohort.from_frames(**frames))
    assert not noise.candidates.stable.any()
    assert not noise.clusters.stable.any()
    assert noise.verdict.startswith("There are no stable clusters.")


@pytest.mark.parametrize("seed", range(3))
def test_one_cloud_is_no_subtype_however_long_or_skewed_and_two_clouds_are(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(600, 16)) * np.linspace(0.3, 0.1, 16)

    def divided(first_column, others=noise):
        points = place(others + np.outer(first_column, np.eye(16)[0]), np.ones((600, 1)))
        return divide(points, [], [2], seed)[0]

    skewed = rng.lognormal(size=(600, 16)) * 0.8 ** np.arange(16)
    for cut in (divided(4 * rng.normal(size=600)), divided(rng.gamma(2, size=600)), divided(np.zeros(600), skewed)):
        assert cut.valley.max() < 3
        assert not cut.is_stable
    assert divided(rng.choice([-0.8, 0.8], 600)).valley.min() > 5


def test_shuffling_keeps_each_visits_amount_and_the_cohorts_contents(cohort):
    shuffled = shuffled_records(cohort, np.random.default_rng(0))
    assert shuffled.events.visit_id.equals(cohort.events.visit_id)
    assert shuffled.events.code.str[:3].equals(cohort.events.code.str[:3])
    assert shuffled.events.code.value_counts().to_dict() == cohort.events.code.value_counts().to_dict()
    assert (shuffled.events.code != cohort.events.code)[cohort.events.value.isna()].mean() > 0.8
    results = [records.labs.groupby("item", observed=True).value.sum() for records in (shuffled, cohort)]
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_the_command_writes_tables_and_an_offline_page_in_which_text_stays_text(model, frames, tmp_path, capsys):
    frames["codes"]["name"] = "=<script>$" + frames["codes"]["name"]
    labels_of(frames, "multiclass").to_csv(tmp_path / "went.csv", index=False)
    labels_of(frames, "survival").to_csv(tmp_path / "lived.csv", index=False)
    out = plant(tmp_path / "out", "notes.txt")
    command = ("cluster", model.path, "--data", write_frames(frames, tmp_path / "data"), "--out", out, "--k")
    assert cli(*command, 4, "--labels", tmp_path / "went.csv", tmp_path / "lived.csv") == 0
    assert "4 stable clusters" in capsys.readouterr().out
    assert json.loads((out / "clusters.json").read_text())["k"] == 4
    assert len(pd.read_csv(out / "assignments.csv")) == 300
    assert set(pd.read_csv(out / "outcomes.csv").label) == {"went", "lived"}
    names = pd.read_csv(out / "traits.csv")["name"]
    assert names.str.startswith("'=<script>").any()
    assert not names.str.startswith("=").any()
    page = (out / "clusters.html").read_text()
    assert "&lt;script&gt;$" in page
    for leak in ("<script", "<b>ICU", "http:", "https:"):
        assert leak not in page

    (out / "traits.csv").write_text("mine")
    before = contents(out)
    assert cli(*command, 3) == 2
    assert contents(out) == before


def test_histories_can_end_early_and_those_without_one_are_counted(model, cohort, frames):
    first_start = frames["visits"].groupby("patient_id").start.min()
    with pytest.warns(mpvaa.DataWarning, match="no history by then"):
        early = mpvaa.cluster(model, cohort, k=2, at="2020-06-01 12:00")
    assert set(early.assignments.index) == set(first_start.index[first_start <= "2020-06-01"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "from 2"),
        ({"k": 31}, "too few for 31"),
        ({"at": "visits"}, "one row for each"),
        ({"seed": -1}, "seed"),
    ],
)
def test_mistakes_are_named(model, cohort, options, message):
    with pytest.raises(mpvaa.InputError, match=message):
        mpvaa.cluster(model, cohort, **options)


def test_a_synthetic_cohort_with_subtypes_gives_each_patient_one_condition():
    diagnoses = synthetic_tables(60, seed=0, subtypes=3)["DIAGNOSES_ICD"]
    chronic = diagnoses[diagnoses.ICD9_CODE.isin(["4280", "4019", "25000", "42731"])]
    assert set(zip((chronic.SUBJECT_ID - 10_000) % 3, chronic.ICD9_CODE, strict=True)) == {
        (0, "4280"),
        (1, "4019"),
        (2, "25000"),
    }
    with pytest.raises(mpvaa.InputError, match="from 1 to 12 subtypes"):
        synthetic_tables(60, seed=0, subtypes=13)
