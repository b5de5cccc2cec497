"""The summaries and the forecast floor, against pandas, scikit-learn and answers worked by hand."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import frames_of
from scipy import sparse, stats
from sklearn.linear_model import Ridge

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.floors import forecast
from mpvaa_jax.evaluation.floors.event_index import EventIndex, EventRanges
from mpvaa_jax.evaluation.floors.summaries import Summariser, summaries, summaries_for_boosting
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.views.cuts import Cuts, at_visits, patients_of

HOUR = 3600


def study_of(frames):
    cohort = mpvaa.Cohort.from_frames(**frames)
    return Study(cohort, np.resize(["train", "train", "validation", "test"], len(cohort.patient_ids)), mpvaa.Config())


def events_of(study):
    stream = study.encoded.stream
    return pd.DataFrame({name: getattr(stream, name) for name in ("patient", "time", "key", "value", "visit")})


def described(events, summariser):
    """The counts and the statistics of some events, with NaN for what is missing."""
    counts = events.key.value_counts().reindex(summariser.keys.key, fill_value=0)
    table = events.dropna().groupby("key").value.agg(["first", "last", "min", "max", "mean"]).assign(measured=1)
    return [*counts, *table.reindex(summariser.items.key).fillna({"measured": 0}).to_numpy().ravel()]


def test_an_index_describes_any_stretch():
    rng = np.random.default_rng(0)
    events = pd.DataFrame({"owner": rng.integers(-1, 3, 900), "column": rng.integers(-1, 4, 900)})
    events["value"] = rng.integers(-50, 50, 900).astype(np.float32)
    index = EventIndex(*(events[name].to_numpy() for name in events), shape=(4, 5))
    stretches = EventRanges(rng.integers(4, size=30), *np.sort(rng.integers(901, size=(2, 30)), axis=0))
    counts = index.counts(stretches).toarray()
    statistics = index.statistics(stretches).toarray().reshape(30, 5, 6)
    for row, (owner, start, stop) in enumerate(zip(*stretches, strict=True)):
        inside = events[start:stop]
        values = inside[inside.owner == owner].groupby("column").value
        table = values.agg(["first", "last", "min", "max", "mean", "count"]).reindex(range(5), fill_value=0)
        np.testing.assert_array_equal(counts[row], table["count"])
        np.testing.assert_allclose(statistics[row], table.assign(count=table["count"] > 0).astype(float), atol=1e-5)


@pytest.mark.parametrize("dated", [True, False])
def test_summaries_hold_the_whole_history_and_its_recent_window(dated):
    frames = frames_of(40, 0)
    if not dated:
        frames["visits"] = frames["visits"].drop(columns="end").assign(start=lambda visits: visits.index)
    study = study_of(frames)
    summariser = Summariser.of(study)
    events = events_of(study)
    cuts = at_visits(study.cohort)[:20]
    cuts = dataclasses.replace(cuts, time=cuts.time + 5 * HOUR * dated)
    vectors = summaries_for_boosting(study)(cuts)
    for vector, patient, visit, time in zip(
        vectors, patients_of(study.cohort, cuts), cuts.visit, cuts.time, strict=True
    ):
        whole = events[(events.patient == patient) & (events.time <= time)]
        recent = whole[whole.visit == visit]
        elapsed = [0, 0]
        if dated:
            recent = whole[whole.time > time - summariser.clock.horizon_hours[0] * HOUR]
            elapsed = (time - whole.time.iloc[[-1, 0]]) / HOUR / summariser.clock.resolution_hours
        recency = np.log1p([len(whole), len(recent), *elapsed])
        np.testing.assert_allclose(
            vector, [*described(whole, summariser), *described(recent, summariser), *recency], rtol=1e-5
        )


def test_numbers_become_normal_scores_among_training_patients():
    study = study_of(frames_of(300, 0))
    summariser = Summariser.of(study)
    item = summariser.items.key.tolist().index(summariser.stream.keys.index("lab//sodium"))
    events = events_of(study)
    training = events[(events.key == summariser.items.key[item]) & study.training[events.patient]].value
    cuts = at_visits(study.cohort)
    last = len(summariser.keys) + 6 * item + 1
    raw = summaries_for_boosting(study)(cuts)[:, last]
    scores = summaries(study)(cuts)[:, last]
    usual = np.abs(raw - 5) < 3
    expected = stats.norm.ppf(stats.percentileofscore(training, raw[usual], kind="mean") / 100)
    np.testing.assert_allclose(scores[usual], expected, atol=0.08)
    assert set(scores[np.isnan(raw)]) == {0}


def test_a_history_before_any_event_has_an_empty_summary():
    study = study_of(frames_of(40, 0))
    cuts = Cuts(np.array([-1]), np.array([0.0]), np.array([3]))
    assert not summaries(study)(cuts).any()


def test_futures_hold_what_followed_and_end_with_the_records():
    study = study_of(frames_of(40, 0))
    summariser = Summariser.of(study)
    events = events_of(study)
    *horizons, next_visit = forecast.futures_of(study)
    assert len(horizons) == 2
    for future, hours in zip([*horizons, next_visit], [*summariser.clock.horizon_hours, None], strict=True):
        cuts = future.sample(study.training, 15, np.random.default_rng(0))
        patients = patients_of(study.cohort, cuts)
        assert len(cuts) == 15
        assert study.training[patients].all()
        for targets, patient, visit, time in zip(
            future.targets(cuts).toarray(), patients, cuts.visit, cuts.time, strict=True
        ):
            own = events[events.patient == patient]
            if hours:
                assert time + hours * HOUR <= events.time.max()
                followed = own[own.time.between(time, time + hours * HOUR, inclusive="right")]
            else:
                followed = own[own.visit == visit + 1]
                assert len(followed)
            means = followed.groupby("key").value.mean().reindex(summariser.items.key).to_numpy(float)
            values = np.where(np.isnan(means), 0, summariser.normal_scores(np.arange(len(means)), means))
            no_death = [0] if hours else []
            expected = [*np.isin(summariser.keys.key, followed.key), *values, *no_death]
            np.testing.assert_allclose(targets, expected, atol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_ridge_is_the_one_that_validation_prefers(form):
    rng = np.random.default_rng(0)
    inputs = rng.normal(1, size=(300, 40)).astype(np.float32)
    targets = (inputs[:, :3] + 3 * rng.normal(size=(300, 3)) > 0).astype(np.float32)
    ridges = [Ridge(penalty).fit(inputs[:150], targets[:150]) for penalty in forecast._PENALTIES]
    best = min(ridges, key=lambda ridge: np.square(ridge.predict(inputs[150:]) - targets[150:]).sum())
    assert best not in (ridges[0], ridges[-1])
    targets = sparse.csr_array(targets)
    weights = forecast.ridge_weights(form(inputs[:150]), targets[:150], form(inputs[150:]), targets[150:])
    np.testing.assert_allclose(weights, best.coef_.T, atol=1e-5)


@pytest.mark.parametrize("floor", [summaries, summaries_for_boosting, forecast.forecast])
def test_a_floor_learns_nothing_from_test_patients_or_from_their_future(floor):
    frames = frames_of(60, 0)
    study = study_of(frames)
    visits = frames["visits"]
    is_test = visits.patient_id.isin(study.cohort.patient_ids[study.parts == "test"])
    changed = visits.visit_id[is_test & visits.patient_id.duplicated()]
    frames["labs"].loc[frames["labs"].visit_id.isin(changed), "value"] = 1e6
    frames["codes"].loc[frames["codes"].visit_id.isin(changed), "code"] = "1234"
    cuts = at_visits(study.cohort)
    before = floor(study)(cuts)
    after = floor(study_of(frames))(cuts)
    is_changed = study.cohort.visits.visit_id.isin(changed).to_numpy()
    np.testing.assert_allclose(after[~is_changed], before[~is_changed], atol=1e-5)
    assert not np.allclose(after[is_changed], before[is_changed], equal_nan=True)


def test_wide_summaries_stay_sparse_and_many_forecasts_are_projected(monkeypatch):
    study = study_of(frames_of(60, 0))
    cuts = at_visits(study.cohort)
    dense = summaries(study)(cuts)
    whole = forecast.forecast(study)(cuts)
    monkeypatch.setattr("mpvaa_jax.evaluation.floors.summaries._WIDEST_DENSE", 0)
    monkeypatch.setattr(forecast, "_WIDEST", 100)
    np.testing.assert_array_equal(summaries(study)(cuts).toarray(), dense)
    projected = forecast.forecast(study)(cuts)
    assert projected.shape[1] == 100 < whole.shape[1]
    distances = [np.linalg.norm(np.diff(vectors, axis=0), axis=1) for vectors in (whole, projected)]
    assert np.corrcoef(distances)[0, 1] > 0.9


def test_records_without_a_future_have_an_empty_forecast():
    visits = pd.DataFrame({"patient_id": range(8), "visit_id": range(8), "start": "2020-01-01"})
    study = study_of({"visits": visits, "codes": visits[["visit_id"]].assign(kind="diagnosis", code="4280")})
    np.testing.assert_array_equal(forecast.forecast(study)(at_visits(study.cohort)), np.zeros((8, 1)))
