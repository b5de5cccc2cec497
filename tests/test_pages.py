"""The curves that reports draw, the plots of a patient's page, and what notebooks show."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from helpers import labels_of
from matplotlib.figure import Figure
from scipy.stats import CensoredData, ecdf

import mpvaa_jax as mpvaa
from mpvaa_jax.tasks.curves import Outcomes, curves_of
from mpvaa_jax.tasks.metrics import bootstrap_weights

PATIENT = "pt0003x"
HOSTILE = "<script>alert(1)</script>"


def censored_cases(seed, cases=2000):
    """The sicker are lost sooner, so censoring differs between groups."""
    rng = np.random.default_rng(seed)
    rate = np.exp(rng.normal(size=cases))
    event, lost = rng.exponential(1 / rate), rng.exponential(2 / np.sqrt(rate))
    return -np.expm1(-rate * 0.5), Outcomes((event < lost) * 1.0, np.minimum(event, lost), event < lost, 0.5)


@pytest.mark.parametrize("seed", range(3))
def test_curves_at_a_horizon_are_kaplan_meiers_within_each_group(seed):
    risk, outcomes = censored_cases(seed)
    curves = curves_of(risk, outcomes, bootstrap_weights(np.arange(len(risk)), 200, seed))

    def had_it(members, times):
        sample = CensoredData.right_censored(outcomes.durations[members], ~outcomes.is_settled[members])
        return ecdf(sample).cdf.evaluate(times)

    for group, members in zip(curves["groups"], np.split(np.argsort(risk), 4), strict=True):
        np.testing.assert_allclose(group["observed"], had_it(members, group["times"]), atol=1e-5)
    point = curves["decision"][10]
    called = risk >= point["threshold"]
    chance, odds = had_it(called, 0.5), point["threshold"] / (1 - point["threshold"])
    assert point["model"] == pytest.approx(called.mean() * (chance - (1 - chance) * odds), abs=1e-5)
    assert sum(point["low"] <= point["predicted"] <= point["high"] for point in curves["calibration"]) >= 8


def test_a_tenth_without_an_event_still_has_an_interval():
    had = Outcomes.untimed(np.repeat([0.0, 1.0], [950, 50]))
    lowest = curves_of(np.linspace(0, 0.5, 1000), had, bootstrap_weights(np.arange(1000), 20, 0))["calibration"][0]
    assert (lowest["value"], lowest["high"]) == (0, 0.03)


def test_a_patients_plots_show_the_risks_that_the_model_gives(model, cohort):
    found = mpvaa.explain(model, cohort, PATIENT, risk="visit/inpatient", within="90d", orders=2)
    own, typical = found.figures["horizon"].axes[0].lines
    assert np.interp(90, *own.get_data()) == pytest.approx(found.score, abs=0.005)
    assert f"For a typical patient it is {np.interp(90, *typical.get_data()):.1%}"[:-2] in found.prediction
    times, course = found.figures["history"].axes[0].lines[0].get_data()
    middle = pd.DataFrame({"patient_id": [PATIENT], "time": pd.to_datetime(times[len(times) // 2], unit="D")})
    asked = model.risk(cohort, "visit/inpatient", "90d", at=middle).iloc[0, 0]
    assert min(abs(course[len(times) // 2 - 1 :][:3] - asked)) < 1e-3
    assert course[-1] == pytest.approx(found.score, abs=1e-4)
    assert all(isinstance(figure, Figure) for figure in found.figures.values())
    assert found.events["name"].str.len().min() > 0


def test_durations_are_spoken_of_in_their_unit(model, cohort, frames):
    labels = labels_of(frames, "survival")
    horizons = [round(labels.duration.median()), 2]
    predictor = mpvaa.fit(model, cohort, labels.assign(duration_unit="Days"), horizons=horizons)
    assert "within 2 days" in mpvaa.explain(model, cohort, PATIENT, probe=predictor, orders=1).prediction
    with pytest.raises(mpvaa.InputError, match="in years, and the predictor's are in days"):
        mpvaa.evaluate(predictor, cohort, labels=labels.assign(duration_unit="y"))
    for units in ("m", "fortnights", np.resize(["days", "years"], len(labels))):
        with pytest.raises(mpvaa.InputError, match="Give the same unit in every row"):
            mpvaa.fit(model, cohort, labels.assign(duration_unit=units))


@pytest.mark.report
def test_notebooks_show_users_text_as_text(model, frames):
    frames["codes"]["name"] = HOSTILE
    cohort = mpvaa.Cohort.from_frames(**frames)
    labels = labels_of(frames, "multiclass")
    labels["label"] = HOSTILE + labels.label.astype(str)
    predictor = mpvaa.fit(model, cohort, labels)
    results = mpvaa.evaluate(predictor, cohort, labels=labels, fitted_patients="skip")
    subtypes = mpvaa.cluster(model, cohort, k=2, labels={"kind": labels})
    with_text = (results, subtypes, mpvaa.explain(model, cohort, PATIENT, probe=predictor, orders=1))
    for shown in (cohort, model, predictor, *with_text):
        page = shown._repr_html_()
        assert "<table" in page
        assert "<script" not in page
        assert "<html" not in page
    for shown in with_text:
        assert "&lt;script&gt;" in shown._repr_html_()
        assert all(figure._repr_png_().startswith(b"\x89PNG") for figure in shown.figures.values())
    assert str(len(cohort)) in cohort._repr_html_()
    assert json.loads(json.dumps(results)) == copy.deepcopy(results)
