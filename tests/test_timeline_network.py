"""The timeline network against a plain reference, and its moments and outcomes in a worked example."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, frames_of
from steps import random_params, untrained_recipe
from timeline_reference import Reference

import mpvaa_jax as mpvaa
from mpvaa_jax.embedding.requests import Requests
from mpvaa_jax.evaluation.methods import ablated
from mpvaa_jax.model.platforms import tracing_for
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.recipes.timeline.asking import draw_queries
from mpvaa_jax.recipes.timeline.events import Tokenizer
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.outcomes import Futures
from mpvaa_jax.recipes.timeline.outputs import waits_of
from mpvaa_jax.recipes.timeline.sketch import Sketcher
from mpvaa_jax.recipes.timeline.syllabus import Syllabus
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.clock import Clock, measure_clock
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.follow_up import FollowUp, recorded_spans

START = pd.Timestamp("2020-01-13")


def cuts_and_ids(recipe, encoded, at):
    (request,) = Requests(recipe, encoded, read_queries(at, encoded.cohort)).of_host()
    return request.cuts, request.ids


def at_hours(hours):
    return START + pd.to_timedelta(hours, "h")


def ward(patients, seed):
    """Patients with several stays, and labs at odd hours, many of which share a moment."""
    rng = np.random.default_rng(seed)
    frames = frames_of(patients, seed)
    stays = frames["visits"].sample(20 * patients, replace=True, random_state=rng)
    labs = {"visit_id": stays.visit_id, "item": rng.choice(["sodium", "urea", "pulse"], len(stays))}
    time = stays.start + pd.to_timedelta(rng.integers(0, 24 * 60, len(stays)), "min")
    frames["labs"] = pd.DataFrame(labs).assign(value=rng.lognormal(size=len(stays)), time=time)
    return frames


def plain_sketch(reference, tokens, history, now, batch, slot):
    """Spells out every column of the sketch, and multiplies."""
    moments = reference.moments(history, now)
    latest = [held for _, held in moments if held][-1]
    columns = {}
    for token in tokens.keys:
        count, statistics = reference.summary(moments, token)
        values = [np.log1p(count), token in latest, *np.nan_to_num(statistics - 2.5)]
        kinds = ("count", "latest", "last", "mean", "lowest", "highest")
        columns |= {f"{kind} of {token}": value for kind, value in zip(kinds, values, strict=True)}
    fitted = reference.params["sketch"]
    row = np.array([columns.get(name, 0) for name in Sketcher(tokens).names]) - fitted["means"]
    pace = np.log1p(batch.pace[len(batch.moment_patient) + slot]) - fitted["pace_means"]
    sketched = row @ fitted["weights"] + pace @ fitted["pace_weights"]
    return sketched @ reference.params["readout"]["rotation"][-len(sketched) :]


@pytest.mark.parametrize("window", [2, 16], ids=["gathered keys", "dense scores"])
def test_packed_rows_give_what_the_plain_reference_gives_for_each_history_alone(window):
    settings = {"timeline": {"window": window, "resolution_hours": 4}, "model": {"layers": 2}}
    config = mpvaa.load_config(TINY, views={"min_term_patients": 1}, **settings)
    frames = ward(12, seed=window)
    recipe, encoded = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames))
    network, params = recipe.network, random_params(recipe)
    params["sketch"]["weights"] = params["sketch"]["weights"].at[0].set(0)
    targets = network.targets
    reference = Reference(config, encoded.vocabulary, 4, jax.device_get(params))
    assert network.tokens.views == ["dem", "lab", "notes"]

    rng = np.random.default_rng(0)
    asked = frames["labs"].merge(frames["visits"]).sample(14, random_state=rng)
    asked["time"] += pd.to_timedelta(rng.choice([0, 1, 30, 9000], len(asked)), "h")
    cuts, ids = cuts_and_ids(recipe, encoded, asked[["patient_id", "time"]])

    target = np.append(rng.choice(np.arange(1, targets.death), 20), rng.integers(targets.death + 1, len(targets), 20))

    @jax.jit
    def outputs(batch, mix):
        bound = network.bind({"params": params})
        fused = bound.encode(batch, mix).fused.sum(axis=0)
        return fused, bound.decode(fused, batch, target)[0].log_rates, recipe.encode(params, batch, mix).parts[:, -2]

    stream, compared = encoded.stream, 0
    for batch in recipe.batches(encoded, cuts, ids):
        mix = rng.random(len(batch.index), np.float32)
        fused, log_rates, sketched = jax.device_get(outputs(batch, mix))
        for slot in np.flatnonzero(batch.mask):
            cut = cuts[batch.index[slot : slot + 1]]
            rows = np.flatnonzero((stream.patient == cut.patient) & (stream.time <= cut.time))
            hours = (np.append(stream.time[rows], cut.time) - stream.time[rows[0]]) / 3600
            history = list(zip(hours, np.array(stream.keys)[stream.key[rows]], stream.value[rows], strict=False))
            np.testing.assert_allclose(fused[slot], reference.fused(history, hours[-1], mix[slot]), atol=2e-4)
            for column, number in enumerate(target):
                about = (targets.tokens.keys[targets.token[number]], targets.side[number], targets.value[number])
                expected = reference.log_rates(history, hours[-1], fused[slot], targets.row_names, *about)
                np.testing.assert_allclose(
                    log_rates[slot, :, column], expected + params["base"]["log_rates"][number], atol=2e-3
                )
            np.testing.assert_allclose(
                sketched[slot], plain_sketch(reference, network.tokens, history, hours[-1], batch, slot), atol=1e-3
            )
            compared += 1
    assert compared == 14


@pytest.fixture(scope="module")
def two_stays():
    """One patient's events, with moments of two hours: at 0 and 1, at 3, at 6, and a stay from 20 to 24."""
    visits = pd.DataFrame({"patient_id": "a", "visit_id": [1, 2], "start": at_hours([0, 20]), "end": at_hours([6, 24])})
    labs = pd.DataFrame(
        {"visit_id": [1, 1, 1, 2], "item": "urea", "value": [1, 3, 5, 7], "time": at_hours([0, 1, 3, 22])}
    )
    config = mpvaa.load_config(TINY, views={"min_term_patients": 1})
    recipe, encoded = untrained_recipe(config, mpvaa.Cohort.from_frames(visits, labs=labs, midnight="exact"))
    return Tokenizer(encoded, recipe.network.tokens, Clock(2.0, (5.0,), next_visit=True))


def places_of(events, query_hours):
    stop = np.searchsorted(events.hours, query_hours, side="right")
    queries = Queries(np.zeros(len(stop), int), stop, np.array(query_hours, float))
    return build_places(events, Stretches.plain(np.array([0]), events.first[1:]), queries)


def test_a_query_follows_the_complete_moments_and_holds_what_is_known_of_its_own(two_stays):
    places = places_of(two_stays.events, [0.5, 10])
    assert places.hours.tolist() == [1, 3, 6, 20, 22, 24, 0.5, 10]
    assert places.stop[6:].tolist() == [0, 3]
    assert places.idle[6:].tolist() == [0.5, 4]
    entries = places.entries
    is_urea = entries.token == two_stays.tokens.number["lab//urea"]
    place = np.repeat(np.arange(8), np.diff(entries.first))
    assert dict(zip(place[is_urea], entries.events[is_urea], strict=True)) == {0: 2, 1: 1, 4: 1, 6: 1}
    first_moment, *_, query = np.flatnonzero(is_urea)
    assert entries.so_far[is_urea, 0].tolist() == [2, 3, 4, 1]
    last = entries.so_far[:, 1]
    assert entries.mean[first_moment] == pytest.approx((last[first_moment] + last[query]) / 2)
    assert last[query] < last[first_moment]
    assert places.pace[[5, 7]].tolist() == [[10, 2, 4, 4], [6, 1, 6, 10]]


def test_an_outcome_is_the_wait_until_the_next_occurrence_within_follow_up(two_stays):
    events, targets = two_stays.events, Targets(two_stays.tokens)
    hours = np.array([0, 0.5, 4, 10, 12])
    queries = Queries(np.zeros(5, int), np.searchsorted(events.hours, hours, side="right"), hours)
    # Follow-up breaks from hour 8 to 10, and ends in death at 21.
    followed, dies = np.array([8, 8, 8, 21, 21]) - hours, hours >= 10
    syllabus = Syllabus.draw(targets, 1000, None, np.random.default_rng(0))
    outcomes = Futures(events, queries, followed, dies, syllabus).of_row(np.arange(5), 5, 999, row_seed=0)

    def waits(target):
        return waits_of(outcomes)[:, outcomes.target.tolist().index(target)].tolist()

    quantiles = two_stays.tokens.events.quantiles["lab//urea"]
    # The result at hour 22 comes an hour after death, and so counts as at it.
    assert waits(two_stays.tokens.number["lab//urea"]) == [1, 0.5, np.inf, 11, 9]
    assert waits(targets.threshold("lab//urea", ">", quantiles.index(3))) == [3, 2.5, np.inf, 11, 9]
    assert waits(targets.threshold("lab//urea", "<", quantiles.index(5))) == [1, 0.5, np.inf, np.inf, np.inf]
    assert waits(targets.death) == [np.inf, np.inf, np.inf, 11, 9]


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_waits_agree_with_a_plain_search_to_the_second_after_sixty_years(platform):
    recipe, encoded = untrained_recipe(mpvaa.load_config(TINY), mpvaa.Cohort.from_frames(**frames_of(30, 0)))
    rng = np.random.default_rng(0)
    events = Tokenizer(encoded, recipe.network.tokens, Clock(2.0, (), bin_hours=(900.0,), next_visit=True)).events
    late = 60 * 8766 + 1 / 60
    events = dataclasses.replace(events, hours=events.hours + late)
    bounds = late + np.sort(rng.uniform(0, 3000, (30, 4)))
    dies = (np.arange(60) % 2 == 1) & (rng.random(60) < 0.5)
    follow_up = FollowUp(np.arange(60) // 2, bounds[:, ::2].ravel(), bounds[:, 1::2].ravel(), dies)
    queries = draw_queries(events, follow_up, np.arange(30))
    followed, dies = follow_up.after(queries.stretch, queries.hours)
    targets = recipe.network.targets
    futures = Futures(events, queries, followed, dies, Syllabus.draw(targets, 64, None, rng))
    outcomes = futures.of_row(np.arange(len(dies)), len(dies) + 3, futures.counts.sum() + 3, row_seed=0)

    expected = np.full((len(dies) + 3, 64), np.inf)
    for column, target in enumerate(outcomes.target):
        is_it = (events.key_tokens[events.key] == targets.token[target]).any(axis=1)
        if targets.side[target]:
            is_it &= targets.side[target] * (events.value - targets.value[target]) > 0
        for slot, (patient, _, hours) in enumerate(zip(*queries, strict=True)):
            wait = (events.hours - hours)[is_it & (events.patient == patient) & (events.hours > hours)].min(initial=1e9)
            if wait <= followed[slot] + 24 * dies[slot] or (target == targets.death and dies[slot]):
                expected[slot, column] = min(wait, followed[slot])
    assert np.isfinite(expected).sum() > 300
    with tracing_for(platform):
        np.testing.assert_allclose(jax.jit(lambda: waits_of(outcomes))(), expected, atol=1 / 3600, rtol=0)


def test_no_occurrence_is_lost_where_a_row_has_too_little_room(monkeypatch):
    config = mpvaa.load_config(TINY, timeline={"targets": 2000})
    recipe, encoded = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames_of(200, 0)))
    feed = recipe.feed(encoded, np.full(200, "train"), Topology(1))
    feed.shape = feed.shape._replace(moments=1024, slots=1024, entries=1024)

    def rows_and_occurrences(room):
        monkeypatch.setattr(feed, "_occurrence_room", room)
        rows = [row.batch.outcomes for row in feed.work(np.arange(200), np.random.default_rng(0)).rounds]
        return len(rows), sum((row.column < row.target.size).sum() for row in rows)

    (many, found), (few, expected) = rows_and_occurrences(1), rows_and_occurrences(16)
    assert many > few
    assert found == expected


def test_a_row_that_samples_its_tokens_weighs_each_as_one_on_average():
    config = mpvaa.load_config(TINY, timeline={"targets": 32})
    recipe, encoded = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames_of(100, 0)))
    feed = recipe.feed(encoded, np.full(100, "train"), Topology(1))
    tokens = recipe.network.targets.death
    assert tokens > 32
    weights = np.zeros((300, len(recipe.network.targets)))
    for seed in range(300):
        (rows,) = feed.work(np.arange(1), np.random.default_rng(seed)).rounds
        weights[seed, rows.batch.outcomes.target] = rows.batch.outcomes.weight
    assert weights[:, 1:tokens].mean() == pytest.approx(1, abs=0.05)
    rarest_first = 1 + np.argsort(recipe.network.tokens.patients[1:], kind="stable")
    for alike in np.array_split(rarest_first, 4):
        assert weights[:, alike].mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("gap_hours", "times", "clock"),
    [(0.5, 97, Clock(2.0, (6.9, 24.0), False)), (30 * 24, 25, Clock(24.0, (2500.0, 8600.0), False))],
    ids=["intensive care", "a monthly clinic"],
)
def test_the_clock_follows_the_records(gap_hours, times, clock):
    visits = pd.DataFrame({"patient_id": ["a"], "visit_id": 1, "start": START})
    labs = pd.DataFrame({"patient_id": "a", "item": "urea", "value": 1, "time": at_hours(gap_hours * np.arange(times))})
    _, encoded = untrained_recipe(
        mpvaa.load_config(TINY), mpvaa.Cohort.from_frames(visits, labs=labs, midnight="exact")
    )
    measured = measure_clock(encoded, np.ones(1, bool))
    assert (measured.resolution_hours, measured.horizon_hours) == (clock.resolution_hours, clock.horizon_hours)
    assert (measured.bin_hours[0], measured.bin_hours[-1]) == (clock.resolution_hours, gap_hours * (times - 1))
    assert measured.follow_up == "in hospital"


def test_follow_up_has_gaps_a_stand_in_for_a_missing_end_and_no_time_before_entry():
    day = pd.Timestamp("2020-01-01 12:00") + pd.to_timedelta(np.arange(101), "D")
    patients = pd.DataFrame(
        {
            "patient_id": list("abcd"),
            "observed_from": [day[10], None, None, None],
            "observed_until": [day[60], day[20], None, None],
            "death": [day[50], day[70], None, day[40]],
        }
    )
    labs = pd.DataFrame({"patient_id": list("abccd"), "time": day[[0, 0, 0, 100, 5]], "item": "urea", "value": 1})
    cohort = mpvaa.Cohort.from_frames(patients=patients, labs=labs)
    seconds = (day - pd.Timestamp(0)).total_seconds()
    cohort = dataclasses.replace(
        cohort, gaps=pd.DataFrame({"patient_id": "a", "start": seconds[[20]], "end": seconds[[30]]})
    )
    _, encoded = untrained_recipe(mpvaa.load_config(TINY), cohort)
    spans = [recorded_spans(np.arange(4), encoded)]
    asked = np.array([0, 0, 0, 0, 1, 2, 3]), seconds[[5, 15, 25, 35, 5, 5, 5]].to_numpy()
    followed, dies = FollowUp.of(spans, "in the records").after(*asked)
    assert (followed / 86400).tolist() == [0, 5, 0, 15, 15, 95, 35]
    assert np.flatnonzero(dies).tolist() == [3, 6]
    assert (FollowUp.of(spans, "in hospital").after(*asked)[0] / 86400).tolist()[-2:] == [95, 0]


def test_the_times_that_training_asks_about_do_not_depend_on_later_events():
    frames = ward(48, seed=1)
    recipe, encoded = untrained_recipe(mpvaa.load_config(TINY), mpvaa.Cohort.from_frames(**frames))
    whole = Tokenizer(encoded, recipe.network.tokens, recipe.network.clock).events
    is_early = whole.hours < 2000
    columns = {name: getattr(whole, name)[is_early] for name in ("key", "hours", "position", "value", "bound")}
    early = dataclasses.replace(whole, first=np.append(0, np.cumsum(is_early))[whole.first], **columns)
    asked = []
    for events, until in ((whole, 50_000), (early, 2000)):
        follow_up = FollowUp(np.arange(48), np.zeros(48), np.full(48, float(until)), np.zeros(48, bool))
        queries = draw_queries(events, follow_up, np.arange(48))
        asked.append(np.stack([queries.stretch, queries.hours])[:, queries.hours < 2000])
    assert asked[0].shape[1] > 100
    assert not is_early.all()
    np.testing.assert_array_equal(*asked)


def fused_states(name):
    """Gives an ablation's network, random weights, and a function from tables to each patient's sum in eq. 18."""
    config = ablated(mpvaa.load_config(TINY), name)
    recipe, _ = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames_of(30, 0)))
    params = random_params(recipe)
    encode_row = jax.jit(
        lambda batch, mix: recipe.network.bind({"params": params}).encode(batch, mix).fused.sum(axis=0)
    )

    def states(frames, mix=0.5):
        encoded = encode(mpvaa.Cohort.from_frames(**frames), recipe.network.tokens.vocabulary, config.views)
        (batch,) = recipe.batches(encoded, *cuts_and_ids(recipe, encoded, "patients"))
        return encode_row(batch, np.full(len(batch.index), mix, np.float32))[batch.mask]

    return recipe.network, params, states


@pytest.mark.parametrize("name", ["mpvaa", "no-values", "no-time", "no-forecast", "no-graph", "vaa", "mean-pool"])
def test_each_ablation_removes_what_it_names_and_nothing_else(name):
    network, params, states = fused_states(name)
    frames = frames_of(8, 0)
    visits, labs = frames["visits"], frames["labs"]
    wait = 2 * (visits.start - START)
    slower = visits.assign(start=visits.start + wait, end=visits.end + wait)

    def differs(**change):
        return np.abs(states(**{"frames": frames} | change) - states(frames)).max() > 1e-4

    assert differs(frames=frames | {"labs": labs.assign(value=labs.value + 1)}) == (name != "no-values")
    assert differs(frames=frames | {"visits": slower}) == (name != "no-time")
    assert differs(mix=0.9) == (name not in ("vaa", "mean-pool"))
    assert (not network.bin_hours) == (name == "no-forecast")
    assert ("graph" in params) == (name != "no-graph")
