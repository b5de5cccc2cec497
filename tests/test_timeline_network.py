"""The timeline network against a plain reference, and its moments and futures in a worked example."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, frames_of
from steps import random_weights, untrained_recipe
from timeline_reference import Reference

import mpvaa_jax as mpvaa
from mpvaa_jax.embedding.requests import Requests
from mpvaa_jax.evaluation.methods import ablated
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.recipes.timeline.decoder import place_losses
from mpvaa_jax.recipes.timeline.events import Tokenizer
from mpvaa_jax.recipes.timeline.futures import CENSORED, future_ranges
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.outputs import slot_outputs
from mpvaa_jax.views.clock import Clock, measure_clock
from mpvaa_jax.views.encoded import encode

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


@pytest.mark.parametrize("window", [2, 16], ids=["gathered keys", "dense scores"])
def test_packed_rows_give_what_the_plain_reference_gives_for_each_history_alone(window):
    settings = {"timeline": {"window": window, "resolution_hours": 4, "targets": 40}, "model": {"layers": 2}}
    config = mpvaa.load_config(TINY, views={"min_term_patients": 1}, **settings)
    frames = ward(12, seed=window)
    recipe, encoded = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames))
    network, blank = recipe.network, recipe.blank_batch()
    params = random_weights(network, blank, np.zeros(len(blank.first)))
    reference = Reference(config, encoded.vocabulary, 4, jax.device_get(params))
    assert network.tokens.views == ["dem", "lab", "notes"]
    assert network.tokens.targets < len(network.tokens.keys)

    rng = np.random.default_rng(0)
    asked = frames["labs"].merge(frames["visits"]).sample(14, random_state=rng)
    asked["time"] += pd.to_timedelta(rng.choice([0, 1, 30, 9000], len(asked)), "h")
    cuts, ids = cuts_and_ids(recipe, encoded, asked[["patient_id", "time"]])

    @jax.jit
    def outputs(batch, mix):
        found = slot_outputs(network, params, batch, mix)
        counts = found.trunk.tallies.so_far(batch)[-len(mix) :]
        return found.fused.sum(axis=0), found.logits, place_losses(found.logits["past"], counts, network.tokens)

    stream, compared = encoded.stream, 0
    for batch in recipe.batches(encoded, cuts, ids):
        mix = rng.random(len(batch.index), np.float32)
        fused, logits, losses = jax.device_get(outputs(batch, mix))
        for slot in np.flatnonzero(batch.mask):
            cut = cuts[batch.index[slot : slot + 1]]
            rows = np.flatnonzero((stream.patient == cut.patient) & (stream.time <= cut.time))
            hours = (np.append(stream.time[rows], cut.time) - stream.time[rows[0]]) / 3600
            history = list(zip(hours, np.array(stream.keys)[stream.key[rows]], stream.value[rows], strict=False))
            np.testing.assert_allclose(fused[slot], reference.fused(history, hours[-1], mix[slot]), atol=2e-4)
            for head in ("past", "next_visit"):
                expected = reference.logits(history, hours[-1], mix[slot], head)
                np.testing.assert_allclose(logits[head][slot], expected, atol=1e-3)
            loss = reference.loss(logits["past"][slot], reference.moments(history, hours[-1]))
            assert losses[slot] == pytest.approx(loss, rel=1e-4)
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
    assert entries.mean[first_moment] == pytest.approx((entries.last[first_moment] + entries.last[query]) / 2)
    assert entries.last[query] < entries.last[first_moment]


def test_a_future_that_passes_the_end_of_the_record_is_censored_and_a_quiet_one_is_empty(two_stays):
    horizon, next_visit = future_ranges(two_stays.events, places_of(two_stays.events, [10])).swapaxes(0, 1).tolist()
    censored = [CENSORED, CENSORED]
    assert horizon == [[1, 3], [2, 3], [3, 3], censored, censored, censored, [3, 3]]
    assert next_visit == [[3, 6]] * 3 + [censored] * 3 + [[3, 6]]


def test_a_visit_after_a_death_is_no_target(two_stays):
    cohort = two_stays.encoded.cohort
    encoded = dataclasses.replace(
        two_stays.encoded,
        cohort=dataclasses.replace(cohort, patients=cohort.patients.assign(death=cohort.visits.end[0])),
    )
    events = Tokenizer(encoded, two_stays.tokens, two_stays.events.clock).events
    assert (future_ranges(events, places_of(events, [10]))[:, 1] == CENSORED).all()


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
    assert measure_clock(encoded, np.ones(1, bool)) == clock


def visits_without_a_discharge(folder):
    """A MEDS data set of 48 patients, whose visits are known only from the ids on their labs."""
    rows = pd.MultiIndex.from_product([range(48), range(4), range(3)], names=["subject_id", "visit", "lab"]).to_frame()
    rows["time"] = at_hours(500 * rows.visit + 5 * rows.lab + 1)
    rows["visit_id"] = 10 * rows.subject_id + rows.visit
    (folder / "data").mkdir()
    events = rows[["subject_id", "time", "visit_id"]].assign(code="LAB//urea", numeric_value=np.arange(len(rows)))
    events.to_parquet(folder / "data" / "0.parquet", index=False)
    return mpvaa.read(folder)


@pytest.mark.parametrize("discharged", [True, False])
def test_no_training_future_holds_a_moment_that_its_place_knows_or_one_of_another_patient(discharged, tmp_path):
    config = mpvaa.load_config(TINY, timeline={"resolution_hours": 4}, views={"max_tokens": 12})
    cohort = mpvaa.Cohort.from_frames(**ward(48, seed=1)) if discharged else visits_without_a_discharge(tmp_path)
    recipe, encoded = untrained_recipe(config, cohort)
    feed = recipe.feed(encoded, np.full(48, "train"), Topology(1))
    futures = queries = 0
    for work in (feed.training_work(step, step) for step in range(4)):
        for row in (jax.tree.map(lambda column: column[0, 0], rows.batch) for rows in work.rounds):
            place, future = np.nonzero(row.futures[..., 1] > row.futures[..., 0])
            first, stop = row.futures[place, future].T
            assert (row.hours[first] > row.hours[place]).all()
            assert (row.first[stop - 1] == row.first[place]).all()
            futures, queries = futures + len(place), queries + row.mask.sum()
    assert futures > 500
    assert queries > 20


def fused_states(name):
    """Gives an ablation's network, random weights, and a function from tables to each patient's sum in eq. 18."""
    config = ablated(mpvaa.load_config(TINY), name)
    recipe, _ = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames_of(30, 0)))
    blank = recipe.blank_batch()
    params = random_weights(recipe.network, blank, np.zeros(len(blank.first)))
    encode_row = jax.jit(lambda batch, mix: slot_outputs(recipe.network, params, batch, mix).fused.sum(axis=0))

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
    assert (network.heads == ("past",)) == (name == "no-forecast")
    assert ("graph" in params) == (name != "no-graph")
