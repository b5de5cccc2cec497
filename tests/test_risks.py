"""Risks without labels, on patients whose true hazards are known."""

import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, cli, optimised, write_frames
from scipy.stats import norm

import mpvaa_jax as mpvaa

pytestmark = pytest.mark.slow

ENTRY = pd.Timestamp("2010-03-01 12:00")
YEAR = pd.Timedelta(days=365.25)
PATIENTS = 3000
FAILURE, TWIN, OTHER_TWIN, LONER = (f"diagnosis/ICD10/{code}" for code in ("I509", "K210", "M545", "J069"))
HAZARDS = {"I509": (0.1, 0.4), "I501": (0.05, 0.2), "K210": (0.2, 0.2), "J069": (0.2, 0.2), "urea": (1.0, 1.0)}
"""How often each occurs in a year, in the fit and in the frail. M545 comes with every K210, and at no other time."""
DEATH = np.array([0.04, 0.3])


def made_up(patients, seed):
    """Half are frail, as a code says up to three years before they enter. Nobody dies before entry."""
    rng = np.random.default_rng(seed)
    ids = np.arange(patients)
    frail = ids % 2
    dies, leaves = rng.exponential(1 / DEATH[frail]), rng.uniform(0.3, 6, patients)
    until = np.minimum(dies, leaves)

    def at(years):
        return (ENTRY + years * YEAR).round("s")

    people = pd.DataFrame({"patient_id": ids, "observed_from": ENTRY, "observed_until": at(pd.Index(until))})
    people["death"] = people.observed_until.where(dies < leaves)
    rows = [
        pd.DataFrame({"patient_id": ids, "years": -rng.uniform(0, 3, patients), "code": np.where(frail, "R54", "Z000")})
    ]
    for code, rates in HAZARDS.items():
        who = np.repeat(ids, rng.poisson(np.array(rates)[frail] * until))
        rows.append(pd.DataFrame({"patient_id": who, "years": rng.uniform(0, until[who]), "code": code}))
    rows.append(rows[3].assign(code="M545"))
    rows.append(pd.DataFrame({"patient_id": [1, 3], "years": until[[1, 3]] / 2, "code": "Q909"}))
    events = pd.concat(rows, ignore_index=True)
    events["time"] = at(pd.Index(events.pop("years")))
    labs = events[events.code == "urea"].rename(columns={"code": "item"})
    labs = labs.assign(value=rng.normal(10 + labs.patient_id % 2).round(3))
    codes = events[events.code != "urea"].assign(kind="diagnosis", system="ICD10")
    return {"patients": people, "codes": codes, "labs": labs}


def true_risk(rates, years, *, or_death=False):
    total = np.asarray(rates) + DEATH
    return (1 if or_death else np.asarray(rates) / total) * (1 - np.exp(-total * years))


@pytest.fixture(scope="module")
def tables():
    return made_up(PATIENTS, seed=0)


@pytest.fixture(scope="module")
def followed(tables):
    return mpvaa.Cohort.from_frames(**tables)


@pytest.fixture(scope="module")
def trained(followed, tmp_path_factory):
    changes = {"model": {"encoder_width": 16}, "train": {"epochs": 8, "batch_size": 64, "learning_rate": 0.01}}
    with optimised():
        return mpvaa.train(followed, TINY, tmp_path_factory.mktemp("risks") / "run", **changes)


def at_time(time=ENTRY, patients=400):
    return pd.DataFrame({"patient_id": np.arange(patients), "time": time})


TRUTH = {
    "death": lambda years: true_risk([0, 0], years, or_death=True),
    FAILURE: lambda years: true_risk(HAZARDS["I509"], years),
    "diagnosis/ICD10/I50": lambda years: true_risk([0.15, 0.6], years),
    "diagnosis/ICD10/I50.9 | death": lambda years: true_risk(HAZARDS["I509"], years, or_death=True),
    f"{TWIN} | {OTHER_TWIN}": lambda years: true_risk([0.2, 0.2], years),
    f"{TWIN} | {LONER}": lambda years: true_risk([0.4, 0.4], years),
    "lab/urea > 11": lambda years: true_risk(norm.sf([1, 0]), years),
    "lab/Urea<9.7": lambda years: true_risk(norm.cdf([-0.3, -1.3]), years),
}


def test_risks_match_the_truth_under_censoring_late_entry_and_a_competing_death(trained, followed):
    risks = trained.risk(followed, list(TRUTH), within=["1y", "3y"], at=at_time())
    assert risks.index.equals(trained.embed(followed, at_time()).index)
    by_frailty = risks.groupby(np.arange(len(risks)) % 2).mean()
    for (event, within), found in by_frailty.items():
        np.testing.assert_allclose(found, TRUTH[event](int(within[0])), rtol=0.12, atol=0.02, err_msg=event)


def test_a_risk_is_the_same_without_later_rows_the_death_or_the_end_of_follow_up(trained, followed, tables):
    time = ENTRY + YEAR / 4
    people = tables["patients"][tables["patients"].observed_until > time]
    at = at_time(time)[lambda rows: rows.patient_id.isin(people.patient_id)]
    early = {name: tables[name][tables[name].time <= time] for name in ("codes", "labs")}
    early = mpvaa.Cohort.from_frames(patients=people[["patient_id", "observed_from"]], **early)
    arguments = (list(TRUTH), ["1y", "3y"], at)
    np.testing.assert_allclose(trained.risk(early, *arguments), trained.risk(followed, *arguments), atol=1e-5)


def test_a_risk_never_falls_with_time_a_wider_event_or_a_looser_threshold(trained, followed):
    rng = np.random.default_rng(0)
    thresholds = [f"lab/urea > {value:.2f}" for value in np.sort(rng.uniform(8.5, 12.5, 6))]
    members = ["death", FAILURE, "diagnosis/ICD10/I501", TWIN, LONER, *thresholds]
    unions = [rng.choice(members, size, replace=False).tolist() for size in (2, 2, 3, 4, 7)]
    unions += [[FAILURE, "diagnosis/ICD10/I50"], ["death", TWIN]]
    durations = [f"{days:.2f}d" for days in np.sort(rng.uniform(0.1, 1500, 9))]
    events = [*members, "diagnosis/ICD10/I50", *map(" | ".join, unions)]
    # Random weights, since a trained model would mostly keep the order without being made to.
    noisy = jax.tree.map(
        lambda weights: weights + rng.normal(0, 0.1, weights.shape).astype("f4"), trained.params["hazards"]
    )
    risks = trained.with_params(trained.params | {"hazards": noisy}).risk(
        followed, events, durations, at_time(patients=99)
    )
    assert risks.min(axis=None) >= 0
    assert risks.max(axis=None) <= 1
    pairs = [(" | ".join(union), member) for union in unions for member in union]
    pairs += [("diagnosis/ICD10/I50", FAILURE), *itertools.pairwise(thresholds)]
    for wider, narrower in pairs:
        assert (risks[wider] >= risks[narrower] - 1e-6).all(axis=None), (wider, narrower)
    for event in events:
        assert (np.diff(risks[event], axis=1) >= 0).all()


@pytest.mark.parametrize(
    ("event", "within", "cause"),
    [
        ("diagnosis/ICD10/Q909", "1y", "Too few training patients"),
        ("death | diagnosis/ICD10/Q909", "1y", "Too few training patients"),
        ("diagnosis/ICD10/R54", "1y", "during follow-up"),
        ("lab/ureea > 11", "1y", "nearest that it knows: lab/urea"),
        ("daeth", "1y", "nearest that it knows: death"),
        ("diagnosis/ICD10/I590", "1y", "diagnosis/ICD10/I50"),
        ("death |", "1y", "knows no event"),
        ("lab/urea > 110", "1y", "outside the values"),
        ("lab/urea >= 11", "1y", "strict"),
        (f"{FAILURE} > 1", "1y", "no numbers"),
        ("death", "7y", "beyond the follow-up"),
        ("death", "3 months", "h, d or y"),
        ("death", 30, "h, d or y"),
        ("death", "0d", "above 0"),
        (["death", "death"], "1y", "twice"),
        ([], "1y", "at least one"),
    ],
)
def test_what_the_model_cannot_know_is_refused(trained, followed, event, within, cause):
    with pytest.raises(mpvaa.InputError, match=cause):
        trained.risk(followed, event, within)


def test_models_without_deaths_or_hazards_say_so(model, sketch, cohort):
    with pytest.raises(mpvaa.InputError, match="hold no death"):
        model.risk(cohort, "death", "30d")
    with pytest.raises(mpvaa.InputError, match="Only the timeline network"):
        sketch.risk(cohort, "death", "30d")
    with pytest.raises(mpvaa.InputError, match=r"train\.init_from"):
        mpvaa.restore(Path(__file__).parent / "stored/v2").risk(cohort, "death", "30d")


def test_a_history_that_is_empty_or_unknown_gets_no_risk(trained, followed, tables):
    with pytest.warns(mpvaa.DataWarning, match="2 of 2 risks are NaN"):
        assert trained.risk(followed, "death", "1y", at_time(ENTRY - 4 * YEAR, 2)).isna().all(axis=None)
    foreign = mpvaa.Cohort.from_frames(codes=tables["codes"][:50].assign(system="SNOMED"))
    with pytest.raises(mpvaa.InputError, match="knows only 0%"):
        trained.risk(foreign, "death", "1y")


def test_the_pure_form_and_an_exports_function_give_the_same_risks(trained, followed, tmp_path):
    events, within = ["death", f"{TWIN} | lab/urea > 11.2"], ["30d", "1y", "2y"]
    batches = trained.batches(followed, at_time(patients=9))
    (batch,) = batches
    questions = trained.questions(events, within)
    expected = trained.risk(followed, events, within, at_time(patients=9)).to_numpy()[batch.index[batch.mask]]

    def total(params):
        risks = trained.apply_risk(params, batch, questions)
        return risks.sum(), risks

    gradients, risks = jax.jit(jax.grad(total, has_aux=True))(trained.params)
    np.testing.assert_allclose(risks[batch.mask].reshape(9, -1), expected, atol=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.abs(gradients["inputs"]).max() > 0

    shared = mpvaa.export(trained, tmp_path / "shared")
    function = jax.export.deserialize(bytearray((tmp_path / "shared/risk.jaxexport").read_bytes()))
    (batch,) = shared.batches(followed, at_time(patients=9))
    risks = function.call(batch.arrays(), shared.questions(events, within).arrays())
    np.testing.assert_allclose(risks[batch.mask].reshape(9, -1), expected, atol=0.01)


def test_an_explanation_of_a_risk_adds_up_and_blames_the_cause(trained, followed, tmp_path):
    time = ENTRY + YEAR / 4
    explanation = mpvaa.explain(trained, followed, "5", risk="death", within="1y", at=time, orders=4)
    risk = trained.risk(followed, "death", "1y", at_time(time, 6)).death.iloc[5]
    assert explanation.score == pytest.approx(risk, abs=1e-5)
    for parts in (explanation.events.contribution, explanation.views):
        assert explanation.baseline + parts.sum() == pytest.approx(risk, abs=1e-5)
    assert explanation.codes.code.iloc[0] == "diagnosis/ICD10/R54"
    explanation.to_html(tmp_path / "page.html")
    assert f"{risk:.1%}" in (tmp_path / "page.html").read_text()


def test_a_predictor_starts_from_a_related_risk(trained, followed, tmp_path):
    labels = at_time(patients=200).assign(label=lambda rows: (rows.patient_id % 2 == 1) ^ (rows.patient_id % 7 == 0))
    fitted = mpvaa.fit(trained, followed, labels, tmp_path / "predictor", risk="death", within="1y")
    restored = mpvaa.restore_predictor(tmp_path / "predictor")
    chance = restored.predict(followed, labels).predicted_boolean_probability
    np.testing.assert_allclose(chance, fitted.predict(followed, labels).predicted_boolean_probability, atol=1e-6)
    risk = trained.risk(followed, "death", "1y", labels[["patient_id", "time"]]).death.to_numpy()
    inputs = np.column_stack([trained.embed(followed, labels[["patient_id", "time"]]), 3 * np.log(risk / (1 - risk))])
    np.testing.assert_allclose(np.log(chance / (1 - chance)), restored.head.scores(inputs)[:, 0], atol=1e-3)
    assert (chance > 0.5).eq(labels.label).mean() > 0.8
    with pytest.raises(mpvaa.InputError, match="other settings"):
        mpvaa.fit(trained, followed, labels, tmp_path / "predictor")


def test_a_run_checks_its_own_risks(trained, followed, tmp_path):
    results = mpvaa.evaluate(trained, followed, tasks=["risks"], out=tmp_path)["risks"]
    assert results == json.loads((tmp_path / "metrics.json").read_text())["risks"]
    assert results["within"] == "2y"
    death = results["questions"]["death"]
    assert death["observed"]["value"] == pytest.approx(TRUTH["death"](2).mean(), abs=0.04)
    assert set(death["auroc"]) == {"mpvaa", "summaries", "summaries-gbm"}
    assert all(0.75 < scores["observed_to_expected"]["value"] < 1.33 for scores in results["questions"].values())
    assert "Risks without labels" in (tmp_path / "report.html").read_text()


def test_the_command_writes_the_table_and_spares_the_records(trained, tmp_path):
    tables = made_up(20, seed=1)
    folder = write_frames(tables, tmp_path / "records")
    command = ("risk", trained.path, "--data", folder, "--event", "death", "--event", FAILURE, "--within", "30d", "1y")
    assert cli(*command, "--out", tmp_path / "risks.csv") == 0
    written = pd.read_csv(tmp_path / "risks.csv", index_col="patient_id")
    assert list(written)[:2] == ["death within 30d", "death within 1y"]
    np.testing.assert_allclose(written, trained.risk(mpvaa.read(folder), ["death", FAILURE], ["30d", "1y"]), atol=1e-6)
    assert cli(*command, "--out", folder / "patients.csv") == 2
