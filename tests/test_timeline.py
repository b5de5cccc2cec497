"""What a trained timeline network promises: a vector at any time, from the past alone, that sees values and time."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import truncation
from helpers import TINY, cli, contents, frames_of
from steps import random_params, untrained_recipe

import mpvaa_jax as mpvaa
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.runs.folder import RunFolder


def embed(model, frames, at="patients"):
    return model.embed(mpvaa.Cohort.from_frames(**frames), at)


def distances(left, right):
    return np.linalg.norm(np.asarray(left) - np.asarray(right), axis=-1)


def knowing(model, cohort):
    """Gives a model with random weights that knows every event of a cohort, so that any of them moves a vector."""
    config = model.config.replace(
        {"views.min_term_patients": 1, "timeline.resolution_hours": 12, "timeline.targets": 16}
    )
    recipe, encoded = untrained_recipe(config, cohort)
    profile = recipe.measure(config, encoded, np.ones(len(cohort), bool))
    return mpvaa.Model(config, encoded.vocabulary, profile, random_params(recipe), step=0)


def assert_same_without_later_rows(model, whole, early, times):
    times = times[times.index.astype(str).isin(early.patient_ids)]
    assert len(times) > 50
    expected = model.embed(whole, truncation.as_moments(times))
    np.testing.assert_allclose(model.embed(early, truncation.as_moments(times)), expected, atol=1e-4)
    later = model.embed(whole, truncation.as_moments(times + pd.Timedelta(hours=12)))
    assert np.median(distances(later, expected)) > 0.1


@pytest.mark.parametrize("format", truncation.FORMATS)
def test_a_vector_is_the_same_without_later_rows(model, tmp_path, format):
    tables, times = truncation.made_up(format, seed=5), truncation.some_times(seed=5)
    whole = truncation.read(tables, tmp_path / "whole")
    early = truncation.read(truncation.truncate(tables, times), tmp_path / "early")
    assert_same_without_later_rows(knowing(model, whole), whole, early, times)


def test_a_vector_at_hour_24_of_the_meds_demo_is_the_same_without_later_rows(model, data, tmp_path):
    tables, times = truncation.meds_demo(data)
    whole = mpvaa.read(data / "mimic-iv-demo-meds")
    early = truncation.read(truncation.truncate(tables, times), tmp_path)
    assert_same_without_later_rows(knowing(model, whole), whole, early, times)


def test_every_asked_time_gets_a_vector_and_changes_no_other(model, frames):
    rng = np.random.default_rng(0)
    visits = frames["visits"][:12].sample(400, replace=True, random_state=rng)
    asked = visits[["patient_id"]].assign(time=visits.start + pd.to_timedelta(rng.normal(0, 200, 400).round(), "h"))
    asked = asked.drop_duplicates()
    vectors = embed(model, frames, asked)
    assert list(vectors.index) == list(asked.itertuples(index=False, name=None))
    np.testing.assert_allclose(embed(model, frames, asked[::17]), vectors[::17], atol=2e-5)
    is_too_early = asked.time < asked.patient_id.map(frames["visits"].groupby("patient_id").start.min())
    assert 0 < is_too_early.sum() < len(asked)
    assert vectors.any(axis=1).tolist() == (~is_too_early).tolist()


def lab_only_patients(values, days=0):
    visits = pd.DataFrame({"patient_id": range(len(values)), "visit_id": range(len(values)), "start": "2020-03-01"})
    labs = visits.assign(item="urea", value=values, time="2020-03-01")
    asked = visits[["patient_id"]].assign(time=pd.Timestamp("2020-03-01") + pd.to_timedelta(days, "D"))
    return {"visits": visits, "labs": labs}, asked


def test_near_values_give_near_vectors_and_high_ones_still_differ(model):
    usual, nearly, high, higher = embed(model, *lab_only_patients([5.0, 5.05, 8.0, 10.0])).to_numpy()
    assert 0 < distances(usual, nearly) < 0.1 * distances(usual, high)
    assert distances(high, higher) > 3 * distances(usual, nearly)


def test_time_without_events_changes_a_vector(model):
    at_once, again, years_on = embed(model, *lab_only_patients([5.0] * 3, days=[1, 1, 3650])).to_numpy()
    assert distances(at_once, again) < 1e-5
    assert distances(at_once, years_on) > 1e-2


def test_a_record_far_longer_than_any_in_training_is_read_whole(model):
    visits = pd.DataFrame(
        {"patient_id": "a", "visit_id": range(600), "start": pd.date_range("2000-01-13", periods=600)}
    )
    codes = visits.assign(kind="diagnosis", system="ICD9", code=["4280"] + ["5001"] * 599)
    by_visit = embed(model, {"visits": visits, "codes": codes}, "visits")
    assert len(by_visit) == 600
    np.testing.assert_allclose(
        embed(model, {"visits": visits[:20], "codes": codes[:20]}, "visits"), by_visit[:20], atol=2e-5
    )
    assert distances(embed(model, {"visits": visits, "codes": codes[1:]}), by_visit[-1:]) > 1e-2


def test_an_unseen_code_lies_near_its_icd_siblings(model):
    visits = pd.DataFrame({"patient_id": ["4280", "4289", "9991"], "visit_id": range(3), "start": "2020-03-01"})
    codes = visits.assign(kind="diagnosis", system="ICD9", code=visits.patient_id)
    known, sibling, stranger = embed(model, {"visits": visits, "codes": codes}).to_numpy()
    assert distances(known, sibling) < 0.7 * distances(known, stranger)


def test_the_parts_add_up_and_the_states_are_what_is_pooled(model, cohort):
    batch = next(iter(model.batches(cohort)))
    encoded = model.compiled(model.params, batch, key=None)
    np.testing.assert_allclose(encoded.parts.sum(axis=1), encoded.vector, atol=1e-5)
    states = np.asarray(jax.jit(model.states)(model.params, batch))
    place = len(batch.moment_patient)
    own = states[:, [*range(batch.first[place], batch.stop[place]), place]]
    np.testing.assert_allclose(encoded.pooled[:, 0], (own.max(axis=1) + own.mean(axis=1)) / 2, atol=1e-5)


def test_labs_alone_train_where_visits_have_only_an_order(tmp_path):
    frames = frames_of(80, 0)
    visits = frames["visits"][["patient_id", "visit_id"]].assign(start=range(len(frames["visits"])))
    cohort = mpvaa.Cohort.from_frames(visits, labs=frames["labs"])
    with pytest.raises(mpvaa.InputError, match="need dates"):
        mpvaa.train(cohort, TINY, tmp_path, timeline={"resolution_hours": 2})
    model = mpvaa.train(cohort, TINY, tmp_path, train={"epochs": 1})
    with pytest.raises(mpvaa.InputError, match="Risks need dates"):
        model.risk(cohort, "lab/urea > 5", "1d")
    assert len(model.embed(cohort, "visits")) == len(visits)
    assert model.embed(cohort, view="lab").any(axis=None)
    assert not model.embed(cohort, view="notes").any(axis=None)


def test_training_can_start_from_another_run_and_grow_the_vocabulary(model, tmp_path):
    frames = frames_of(60, 5)
    frames["codes"].loc[frames["codes"].code == "5001", "code"] = "0011"
    frames["labs"].loc[::2, "item"] = "lactate"
    train = {"init_from": model.path, "epochs": 1, "learning_rate": 1e-9}
    grown = mpvaa.train(mpvaa.Cohort.from_frames(**frames), TINY, tmp_path, train=train)
    assert grown.vocabulary.codes == [*model.vocabulary.codes, "diagnosis/ICD9/0011"]
    assert list(grown.vocabulary.events.quantiles) != list(model.vocabulary.events.quantiles)
    assert grown.vocabulary.events.quantiles["lab//urea"] == model.vocabulary.events.quantiles["lab//urea"]
    # A patient of the first run has the same states in both.
    old, _ = lab_only_patients([3.0, 7.0])
    old = mpvaa.Cohort.from_frames(**old)
    np.testing.assert_allclose(grown.embed(old, view="lab"), model.embed(old, view="lab"), atol=1e-4)


@pytest.mark.parametrize("name", ["default", "demo", "tpu"])
@pytest.mark.parametrize(
    "setting", [{"train": {"cuts": "random"}}, {"graph": {"scope": "patient"}}, {"recipe": "history"}], ids=str
)
def test_no_setting_swaps_the_network(name, setting):
    for source in (name, mpvaa.load_config(name)):
        with pytest.raises(mpvaa.InputError, match="start from sketch"):
            mpvaa.load_config(source, **setting)


def test_a_history_run_resumes_under_its_own_settings_alone(sketch, folder, tmp_path, capsys):
    run = shutil.copytree(sketch.path, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))
    before = contents(run)
    assert cli("train", "--data", folder, "--config", TINY, "--out", run) == 2
    assert "Leave out --config" in capsys.readouterr().err
    assert contents(run) == before
    assert cli("train", "--data", folder, "--out", run, "--set", "train.epochs=7") == 0
    assert RunFolder(run).config.recipe == "history"
    assert RunFolder(run).log()[-1]["epoch"] == 7


@pytest.mark.parametrize("even_steps", [False, True])
def test_rows_that_grow_to_hold_long_records_hold_their_queries_too(model, even_steps):
    patient = np.repeat(np.arange(8), 250)
    start = pd.Timestamp("2000-01-01") + pd.to_timedelta(30 * np.tile(np.arange(250), 8), unit="D")
    visits = pd.DataFrame({"patient_id": patient, "visit_id": np.arange(len(patient)), "start": start})
    codes = visits[["visit_id"]].assign(kind="diagnosis", system="ICD9", code="4280")
    encoded = model.encode_cohort(mpvaa.Cohort.from_frames(visits=visits, codes=codes))
    config = model.config.replace({"runtime.row_tokens": 64, "timeline.even_steps": even_steps})
    profile = model.recipe.measure(config, encoded, np.ones(8, bool))
    feed = recipe_class(config)(config, model.vocabulary, profile).feed(encoded, np.full(8, "train"), Topology(1))
    for step in range(5):
        sizes = [rows.batch.inputs.moment_patient.shape[-1] for rows in feed.training_work(step, step).rounds]
        assert sizes in ([256] * 8, [288] * 8)
