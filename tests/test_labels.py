"""Label files of every kind, and each kind's probes and metrics against scikit-learn and scikit-survival."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY
from scipy import sparse
from scipy.special import expit, logit, softmax
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sksurv import metrics as survival_metrics
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

import mpvaa_jax as mpvaa
from mpvaa_jax.tasks.built_in.stays import stay_labels
from mpvaa_jax.tasks.censoring import cumulative_hazard
from mpvaa_jax.tasks.kinds.base import Examples
from mpvaa_jax.tasks.kinds.binary import Binary
from mpvaa_jax.tasks.kinds.classes import Multiclass, Multilabel
from mpvaa_jax.tasks.kinds.regression import Regression
from mpvaa_jax.tasks.kinds.survival import Survival
from mpvaa_jax.tasks.label_table import read_labels
from mpvaa_jax.tasks.metrics import bootstrap_weights
from mpvaa_jax.tasks.probes.linear import cox_weights
from mpvaa_jax.tasks.task import Unsupported

NAN = np.nan


@pytest.fixture(scope="module")
def stored_model():
    """Labels are refused before a model is used, so one that needs no training will do."""
    return mpvaa.restore(ROOT / "tests" / "stored" / "v3")


def table(**columns):
    rows = len(next(iter(columns.values())))
    return pd.DataFrame({"visit_id": [f"v{number}" for number in range(rows)], **columns})


KINDS = {
    "words for yes": ({"label": ["yes", "N", None]}, "binary", (), [[1], [0], [NAN]]),
    "MEDS's four": (
        {"boolean_value": [None, None], "integer_value": None, "float_value": [0.0, 1.0], "categorical_value": None},
        "regression",
        (),
        [[0], [1]],
    ),
    "numbered classes": ({"label": [10, 2, None]}, "multiclass", ("2", "10"), [[0, 1], [1, 0], [NAN, NAN]]),
    "grades": ({"integer_value": [0, 1, 2]}, "multiclass", ("0", "1", "2"), np.eye(3)),
    "words": ({"categorical_value": ["b, c", "a"]}, "multiclass", ("a", "b, c"), [[0, 1], [1, 0]]),
    "counts": ({"label": range(12)}, "regression", (), np.arange(12)[:, None]),
    "amounts": ({"label": [0.5, -2]}, "regression", (), [[0.5], [-2]]),
    "bars": ({"label": ["b|a", "b", None]}, "multilabel", ("a", "b"), [[1, 1], [0, 1], [0, 0]]),
    "lists": ({"label": [["b", "a"], ["b"], []]}, "multilabel", ("a", "b"), [[1, 1], [0, 1], [0, 0]]),
    "columns": (
        {"label_x": [1, 0, None], "label_y": [1, 1, None]},
        "multilabel",
        ("x", "y"),
        [[1, 1], [0, 1], [NAN] * 2],
    ),
    "durations": ({"duration": [3.5, 0, None], "event": [1, 0, None]}, "survival", (), [[3.5, 1], [0, 0], [NAN] * 2]),
}


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_reads_the_same_from_every_form(cohort, tmp_path, name, form):
    columns, kind, classes, truth = KINDS[name]
    source = table(**columns)
    if form != "frame":
        getattr(source, f"to_{form}")(tmp_path / f"labels.{form}", index=False)
        source = tmp_path / f"labels.{form}"
    found = read_labels(source, cohort)
    assert (found.kind, found.classes) == (kind, classes)
    np.testing.assert_array_equal(found.truth, truth)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["2020-01-02", "2021-03-04"]}, "holds dates"),
        ({"label": [f"seen on ward {number}" for number in range(300)]}, "free text"),
        ({"duration": [1, 2], "event": [1, 2]}, "row 2, column event.*Competing risks"),
        ({"duration": [1, -2], "event": [1, 0]}, "row 2, column duration.*negative"),
        ({"duration": [1, 2], "event": [1, None]}, "row 2, column event.*rest of its label"),
        ({"duration": [1, 2]}, "has no column label or .*duration with event"),
        ({"label": [0, 1] * 20 + [9]}, "row 41, column label: '9' is not 1, 0"),
        ({"label": [*np.arange(20) / 3, "high"]}, "row 21, column label: 'high' is not a number"),
        ({"label": [[0, 1, 0], [1, 1, 0]]}, "names a class twice"),
        ({"label": [{"a": 1}, {"a": 2}]}, "lists or records"),
        ({"float_value": [1.5], "categorical_value": ["a"]}, "both float_value and categorical_value"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(stored_model, cohort, columns, message):
    with pytest.raises(mpvaa.InputError, match=message):
        mpvaa.fit(stored_model, cohort, table(**columns))


def test_the_kind_can_be_named(stored_model, cohort):
    assert read_labels(table(label=[0, 1, 2]), cohort, "regression").truth.tolist() == [[0], [1], [2]]
    with pytest.raises(mpvaa.InputError, match="holds no survival labels"):
        mpvaa.fit(stored_model, cohort, table(label=[0, 1]), label_kind="survival")


def drawn(name, rng, cases, width=6):
    """Vectors, labels that follow from their first columns, and the true predictions."""
    vectors = rng.normal(size=(cases, width)).astype(np.float32)
    scores = 1.2 * vectors[:, :3].astype(float) - [1, 0, 0.5]
    if name == "regression":
        return Regression(), vectors, 1e4 + 50 * (scores[:, :1] + rng.normal(size=(cases, 1))), 1e4 + 50 * scores[:, :1]
    if name == "multiclass":
        chances = softmax(scores, axis=1)
        return Multiclass(tuple("abc")), vectors, rng.multinomial(1, chances).astype(float), chances
    if name == "survival":
        # Whole days, so that events and censorings tie.
        event, end = (np.ceil(rng.exponential(scale)) for scale in (10 * np.exp(-scores[:, 0]), np.full(cases, 40)))
        truth = np.column_stack([np.minimum(event, end), event <= end])
        kind = Survival((5.0, 20.0), (0.5, 2.0))
        return kind, vectors, truth, kind.expected(scores[:, :1])
    kind, chances = (Binary(), expit(scores[:, :1])) if name == "binary" else (Multilabel(tuple("abc")), expit(scores))
    return kind, vectors, (rng.random(chances.shape) < chances).astype(float), chances


def slope_of(has, chance):
    return LogisticRegression(C=1e9, tol=1e-9).fit(logit(chance)[:, None], has).coef_.item()


def by_the_libraries(name, truth, expected):
    first, guess = truth[:, 0], expected[:, 0]
    if name == "regression":
        return {
            "r2": metrics.r2_score(first, guess),
            "mae": metrics.mean_absolute_error(first, guess),
            "rmse": metrics.root_mean_squared_error(first, guess),
            "spearman": spearmanr(first, guess).statistic,
            "calibration_slope": np.polyfit(guess, first, 1)[0],
        }
    if name == "survival":
        # The library weighs an event as if the censoring at its own time came first, so events move just before it.
        cases = Surv.from_arrays(truth[:, 1] == 1, first - 1e-6 * truth[:, 1])
        found = {"c_index": survival_metrics.concordance_index_censored(truth[:, 1] == 1, first, guess)[0]}
        aurocs, _ = survival_metrics.cumulative_dynamic_auc(cases, cases, guess, [5, 20])
        _, briers = survival_metrics.brier_score(cases, cases, 1 - expected[:, 1:], [5, 20])
        for horizon, auroc, brier in zip((5, 20), aurocs, briers, strict=True):
            found |= {f"auroc_by_{horizon}": auroc, f"brier_by_{horizon}": brier}
        return found
    rarer = np.minimum(truth.sum(axis=0), (1 - truth).sum(axis=0))
    found = {
        "auroc": metrics.roc_auc_score(truth, expected),
        "auprc": metrics.average_precision_score(truth, expected),
        "calibration_slope": np.average(list(map(slope_of, truth.T, expected.T)), weights=rarer),
        "brier": metrics.brier_score_loss(truth.ravel(), expected.ravel()),
    }
    if name == "binary":
        return found | {
            "accuracy": metrics.accuracy_score(first, guess > 0.5),
            "observed_to_expected": first.sum() / guess.sum(),
        }
    if name == "multilabel":
        return found | {"micro_auroc": metrics.roc_auc_score(truth, expected, average="micro")}
    actual, called = truth.argmax(axis=1), expected.argmax(axis=1)
    return found | {
        "accuracy": metrics.accuracy_score(actual, called),
        "f1": metrics.f1_score(actual, called, average="macro"),
        "brier": metrics.brier_score_loss(actual, expected),
        "log_loss": metrics.log_loss(actual, expected),
    }


NAMES = ["binary", "multiclass", "multilabel", "regression", "survival"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_metrics_agree_with_the_libraries_on_the_sample_and_on_a_resample(name, seed):
    kind, _, truth, expected = drawn(name, np.random.default_rng(seed), 400)
    if name == "survival":
        expected[:, 0] = expected[:, 0].round(1)
        truth[truth[:, 0] == truth[:, 0].max(), 1] = 1
    weights = bootstrap_weights(np.arange(400) // 2, 1, seed)
    found = kind.metrics(truth, expected, weights)
    for metric, value in by_the_libraries(name, truth, expected).items():
        assert found[metric][0] == pytest.approx(value, rel=1e-4), metric
    again = np.repeat(np.arange(400), weights[:, 1].astype(int))
    for metric, value in kind.metrics(truth[again], expected[again], weights[again, :1]).items():
        # These keep the sample's own ranks, censoring weights or fit in every replicate.
        is_approximate = metric.startswith(("spearman", "calibration_slope")) or "_by_" in metric
        assert found[metric][1] == pytest.approx(value[0], rel=0.1 if is_approximate else 1e-4), metric


def test_cox_and_its_baseline_and_the_base_rate_agree_with_scikit_survival():
    kind, vectors, truth, _ = drawn("survival", np.random.default_rng(0), 300)
    durations, events, vectors = truth[:, 0], truth[:, 1] == 1, vectors.astype(float)
    theirs = CoxPHSurvivalAnalysis(alpha=3.0).fit(vectors, Surv.from_arrays(events, durations))
    weights = cox_weights(vectors, durations, events, 3.0, np.zeros(6))
    np.testing.assert_allclose(weights, theirs.coef_, atol=1e-3)
    at = np.array([5.0, 20.0])
    np.testing.assert_allclose(
        cumulative_hazard(durations, events, vectors @ weights, at), theirs.cum_baseline_hazard_(at), rtol=1e-3
    )
    times, surviving = kaplan_meier_estimator(events, durations)
    np.testing.assert_allclose(kind.average(truth)[1:], 1 - surviving[np.searchsorted(times, at, "right") - 1])


@pytest.mark.parametrize(("boosted", "form"), [(False, np.asarray), (False, sparse.csr_array), (True, np.asarray)])
@pytest.mark.parametrize("name", NAMES)
def test_a_calibrated_probe_recovers_the_true_predictions(name, boosted, form):
    kind, vectors, truth, true = drawn(name, np.random.default_rng(1), 3000)
    train, validation = (Examples(form(vectors[rows]), truth[rows]) for rows in (slice(1200), slice(1200, 2600)))
    probe = kind.fit(train, validation, boosted=boosted)
    calibration = kind.calibrate(probe.predict(validation.vectors), validation.truth)
    found = calibration.expected(probe.predict(form(vectors[2600:])))
    for column in kind.observable:
        assert metrics.r2_score(true[2600:, column], found[:, column]) > (0.75 if boosted else 0.93)


@pytest.mark.parametrize("name", NAMES)
def test_calibration_on_a_handful_of_cases_stays_finite_and_keeps_the_order(name):
    rng = np.random.default_rng(2)
    kind, _, truth, _ = drawn(name, rng, 8)
    outputs = len(kind.class_names) or 1
    for scores in (100 * truth[:, :outputs], -100 * truth[:, :outputs], np.zeros((8, outputs))):
        calibration = kind.calibrate(scores, truth)
        chances = calibration.expected(scores)[:, list(kind.observable)]
        assert (calibration.slope > 0).all()
        assert np.isfinite(chances).all()
        assert name in ("regression", "survival") or 0.001 < chances.min() <= chances.max() < 0.999


def test_a_class_that_training_lacks_is_still_predicted():
    kind, vectors, truth, _ = drawn("multiclass", np.random.default_rng(0), 400)
    train = np.flatnonzero(truth[:200, 0] == 0)
    validation = Examples(vectors[200:], truth[200:])
    scores = kind.fit(Examples(vectors[train], truth[train]), validation, boosted=False).predict(validation.vectors)
    chances = kind.calibrate(scores, validation.truth).expected(scores)
    np.testing.assert_allclose(chances.mean(axis=0), validation.truth.mean(axis=0), atol=0.02)


def test_the_tasks_of_a_stay_on_patient_timelines():
    stays = [
        ("dies on day 3", "01-01 10:00", "01-04 10:00", True, "inpatient"),
        ("dies before the hour", "01-01 10:00", "01-01 20:00", True, "inpatient"),
        ("leaves on day 2", "01-01 10:00", "01-03 10:00", False, "inpatient"),
        ("is transferred", "01-01 10:00", "01-01 22:00", False, "inpatient"),
        ("is transferred", "01-01 22:00", "01-12 10:00", True, "inpatient"),
        ("stays exactly a week", "01-01 10:00", "01-08 10:00", False, "inpatient"),
        ("is no inpatient", "01-01 10:00", "01-20 10:00", False, "outpatient"),
        ("is still there", "01-01 10:00", None, False, "inpatient"),
    ]
    visits = pd.DataFrame(stays, columns=["patient_id", "start", "end", "died", "type"])
    visits = visits.assign(visit_id=visits.index, start="2020-" + visits.start, end="2020-" + visits.end)
    cohort = mpvaa.Cohort.from_frames(visits, visits[["visit_id"]].assign(kind="diagnosis", code="x"))

    def labels(name, **settings):
        found, _ = stay_labels(cohort, name, mpvaa.load_config(TINY, eval=settings).eval)
        hours = settings.get("hour", 24)
        assert set(found.queries.time) == {pd.Timestamp("2020-01-01 10:00").timestamp() + 3600 * hours}
        return dict(zip(found.queries.patient_id, found.truth[:, 0], strict=True))

    nobody = {"dies on day 3": 0, "leaves on day 2": 0, "is transferred": 0, "stays exactly a week": 0}
    assert labels("in_hospital_death") == nobody | {"dies on day 3": 1, "is transferred": 1}
    assert labels("long_stay") == nobody | {"is transferred": 1}
    assert labels("in_hospital_death", hour=6)["dies before the hour"] == 1
    assert labels("long_stay", hour=48, long_stay_days=3) == {
        "dies on day 3": 0,
        "is transferred": 1,
        "stays exactly a week": 1,
    }
    with pytest.raises(Unsupported, match="already longer"):
        labels("long_stay", hour=200)
