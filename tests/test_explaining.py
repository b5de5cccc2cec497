"""Explanations of a predictor, of single events and at a time, and neighbours at a time."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import cli, labels_of
from scipy.special import logit
from sklearn.metrics.pairwise import cosine_similarity

import mpvaa_jax as mpvaa

PATIENT = "pt0003x"


@pytest.fixture(scope="module")
def first_end(_frames):
    visits = _frames["visits"].query("patient_id == @PATIENT")
    assert len(visits) > 1
    return visits.end.min() + pd.Timedelta(hours=23, minutes=59, seconds=59)


def test_a_prediction_at_a_time_is_split_among_the_events_that_were_known(either, cohort, frames, first_end):
    predictor = mpvaa.fit(either, cohort, labels_of(frames, "binary"))
    asked = pd.DataFrame({"patient_id": [PATIENT], "time": [first_end]})
    chance = predictor.predict(cohort, asked).predicted_boolean_probability.item()
    found = mpvaa.explain(either, cohort, PATIENT, probe=predictor, at=first_end, orders=2)
    assert found.score == pytest.approx(logit(chance), abs=1e-3)
    for contributions in (found.events.contribution, found.codes.contribution, found.visits, found.views):
        assert found.baseline + contributions.sum() == pytest.approx(found.score, abs=1e-3)
    assert list(found.visits.index) == [f"{PATIENT}-0"]
    assert found.events.time.max() <= first_end
    assert f"{chance:.1%}" in found.prediction
    by_table = mpvaa.explain(either, cohort, PATIENT, probe=predictor, at=asked, orders=2)
    pd.testing.assert_frame_equal(by_table.events, found.events)


def test_each_result_of_a_lab_is_compared_with_a_typical_value(model, frames):
    weights = np.random.default_rng(0).normal(size=16)

    def with_results(*values):
        labs = pd.DataFrame({"patient_id": "a", "time": "2019-01-15 10:00", "item": "sodium", "value": values})
        return mpvaa.Cohort.from_frames(frames["visits"], labs=labs).select("a")

    found = mpvaa.explain(model, with_results(9.0, 1.0), "a", probe=weights, orders=2)
    events = found.events.set_index("name")
    typical = events.typical.iloc[0]
    low, high = frames["labs"].query("item == 'sodium'").value.quantile([0.4, 0.6])
    assert low < typical < high
    pairs = ((9, 1), (9, typical), (typical, 1), (typical, typical))
    both, first, second, neither = ((model.embed(with_results(*pair)) @ weights).item() for pair in pairs)
    assert found.baseline == pytest.approx(neither, abs=1e-3)
    assert events.contribution["sodium: 9"] == pytest.approx((first - neither + both - second) / 2, abs=1e-3)
    assert events.contribution["sodium: 1"] == pytest.approx((second - neither + both - first) / 2, abs=1e-3)
    ordinary = mpvaa.explain(model, with_results(typical, 1.0), "a", probe=weights, orders=2).events
    assert ordinary.contribution[ordinary.value == typical].item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression", "survival"])
def test_every_kind_of_predictor_is_explained_on_a_page(model, cohort, folder, frames, tmp_path, capsys, kind):
    predictor = mpvaa.fit(model, cohort, labels_of(frames, kind), tmp_path / "p")
    found = mpvaa.explain(model, cohort, PATIENT, probe=predictor)
    assert found.baseline + found.events.contribution.sum() == pytest.approx(found.score, rel=1e-3, abs=1e-3)
    if kind == "regression":
        predicted = predictor.predict(cohort.select(PATIENT)).predicted_float_value.item()
        assert found.score == pytest.approx(predicted, rel=1e-3)
    command = ("explain", tmp_path / "p", "--data", folder, "--patient", PATIENT)
    chosen = ("--class", "<b>ICU") if kind == "multiclass" else ()
    capsys.readouterr()
    assert cli(*command, *chosen, "--out", tmp_path / "a.html") == 0
    page = (tmp_path / "a.html").read_text()
    assert ("&lt;b&gt;ICU" in page) == ("<b>ICU" in capsys.readouterr().out) == bool(chosen)
    assert "<b>ICU" not in page
    assert cli(*command, "--class", "nothing") == 2


@pytest.mark.parametrize(("at", "message"), [("1999-01-01", "by that time"), ("visits", "one row"), ("soon", "soon")])
def test_a_time_that_gives_no_single_history_is_refused(model, cohort, at, message):
    with pytest.raises(mpvaa.InputError, match=message):
        mpvaa.explain(model, cohort, PATIENT, at=at)


def test_neighbours_at_a_time_know_nothing_later(either, cohort, frames, first_end, capsys):
    visits = frames["visits"]
    seen = visits.patient_id[visits.end <= first_end].unique()
    vectors = either.embed(cohort, pd.DataFrame({"patient_id": seen, "time": first_end})).droplevel("time")
    expected = pd.Series(cosine_similarity(vectors.loc[[PATIENT]], vectors)[0], vectors.index).nlargest(4)[1:]
    neighbours = mpvaa.similar(either, cohort, PATIENT, top=3, at=first_end)
    assert neighbours.index.get_level_values("patient_id").tolist() == expected.index.tolist()
    np.testing.assert_allclose(neighbours.similarity, expected, atol=1e-5)

    known = frames["codes"].merge(visits[visits.end <= first_end])
    own, nearest = (set(known.code[known.patient_id == patient]) for patient in (PATIENT, expected.index[0]))
    assert {entry.split()[0].rpartition("/")[2] for entry in neighbours.shared.iloc[0]} == own & nearest
    assert cli("similar", either.path, "--patient", PATIENT, "--at", first_end, "--top", 3, "--json") == 0
    assert [row["patient_id"] for row in json.loads(capsys.readouterr().out)] == expected.index.tolist()
