"""The floors and the few-shot draws, against answers worked by hand. No network is trained."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import average_precision_score, ndcg_score, roc_auc_score

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.floors.counts import count_vectors
from mpvaa_jax.evaluation.scoring import Scorer
from mpvaa_jax.tasks.built_in import TASKS
from mpvaa_jax.tasks.kinds.binary import Binary
from mpvaa_jax.tasks.probes.search import Probe
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Task
from mpvaa_jax.views.cuts import Cuts, at_visits

FAILURE = "4280"
PRESSURE = "4019"
DIABETES = "2500"
ASTHMA = "4939"


def study_of(timelines, labs=None, **settings):
    """A patient's id starts with their part of the split, and their timeline has the diagnoses of each visit."""
    visits = []
    codes = []
    for patient, encoded in timelines.items():
        for number, diagnoses in enumerate(encoded):
            visit = f"{patient}/{number}"
            visits.append((patient, visit, pd.Timestamp("2020-01-01") + pd.Timedelta(days=100 * number)))
            codes += [(visit, "diagnosis", "ICD9", code) for code in diagnoses]
    cohort = mpvaa.Cohort.from_frames(
        pd.DataFrame(visits, columns=["patient_id", "visit_id", "start"]).assign(gender="F"),
        pd.DataFrame(codes, columns=["visit_id", "kind", "system", "code"]),
        labs=labs,
    )
    parts = np.array([patient.split()[0] for patient in cohort.patient_ids])
    config = mpvaa.Config().replace({"eval": {"bootstraps": 5, "shots": [1], "draws": 1} | settings})
    return Study(cohort, parts, config)


def values_of(score):
    """Each metric on the test cases themselves."""
    return {metric: replicates[0] for metric, replicates in score["metrics"].items()}


def test_count_vectors_of_a_worked_example():
    timelines = {"train a": [[PRESSURE], [PRESSURE, FAILURE], [PRESSURE]], "test b": [[FAILURE, ASTHMA]]}
    labs = pd.DataFrame({"visit_id": ["train a/1", "train a/2"], "item": "urea", "value": 9, "low": 2, "high": 7})
    study = study_of(timelines, labs)
    cuts = at_visits(study.cohort)
    vectors = count_vectors(study, cuts)
    assert vectors.dtype == np.float32
    assert vectors.indices.dtype == np.int32

    vocabulary = study.encoded.vocabulary
    columns = [*vocabulary.codes, *vocabulary.features["lab"], *vocabulary.features["dem"], "visits"]
    table = pd.DataFrame(vectors.toarray(), study.cohort.visits.visit_id[cuts.visit], columns)
    unknown = vocabulary.codes[0]
    pressure = f"diagnosis/ICD9/{PRESSURE}"
    failure = f"diagnosis/ICD9/{FAILURE}"
    high_urea = "urea=high"
    # Only training patients give a code a column, so asthma counts as the unknown code.
    assert vocabulary.codes == [unknown, pressure, failure]

    every_visit = {"gender=1": 1, "stay=0": 1}
    expected = {
        "train a/0": {pressure: np.log(2)},
        "train a/1": {
            pressure: np.log(3) / np.sqrt(2),
            failure: np.log(2) / np.sqrt(2),
            high_urea: np.log(2) / np.sqrt(2),
            "gap=3": 1 / 2,
            "visits": np.log(2),
        },
        "train a/2": {
            pressure: np.log(4) / np.sqrt(3),
            failure: np.log(2) / np.sqrt(3),
            high_urea: np.log(3) / np.sqrt(3),
            "gap=3": 2 / 3,
            "visits": np.log(3),
        },
        "test b/0": {failure: np.log(2), unknown: np.log(2)},
    }
    assert set(table.index) == set(expected)
    for visit, row in table.iterrows():
        assert dict(row[row != 0]) == pytest.approx(expected[visit] | every_visit), visit


def test_the_unfitted_floors_of_heart_failure():
    timelines = {
        "train a": [[FAILURE], [FAILURE], [PRESSURE]],
        "validation a": [[FAILURE], [FAILURE]],
        "validation b": [[PRESSURE], [PRESSURE]],
        "test a": [[FAILURE], [FAILURE], [PRESSURE], [FAILURE]],
        "test b": [[PRESSURE], [PRESSURE], [FAILURE]],
        "test c": [[FAILURE], [FAILURE]],
        "test d": [[PRESSURE], [PRESSURE]],
    }
    truth = np.array([True, False, True, False, True, True, False])
    share_so_far = np.array([1, 1, 2 / 3, 0, 0, 1, 0])
    study = study_of(timelines)
    scorer = Scorer(study, TASKS["heart_failure"](study))

    auroc = roc_auc_score(truth, share_so_far)
    history, frequency = (values_of(scorer.unfitted(floor)) for floor in ("history", "frequency"))
    # Half of the training cases are positive, so the base rate is 0.5.
    assert (frequency["brier"], frequency["observed_to_expected"]) == pytest.approx((0.25, truth.mean() / 0.5))
    for name in ("brier", "calibration_slope", "observed_to_expected"):
        del history[name], frequency[name]
    assert history == pytest.approx(
        {
            "auroc": auroc,
            "auprc": average_precision_score(truth, share_so_far),
            # The validation cases score 0 and 1, so the probability is 0.5 halfway.
            "accuracy": np.mean((share_so_far > 0.5) == truth),
            "auroc@1": auroc,
            "standardised_auroc@1": auroc,
        }
    )
    # A probability of exactly 0.5 calls no case positive.
    assert frequency == pytest.approx(
        {"auroc": 0.5, "auprc": truth.mean(), "accuracy": 1 - truth.mean(), "auroc@1": 0.5, "standardised_auroc@1": 0.5}
    )


# The next visits of training cases have pressure 4 times, diabetes 3 times, failure twice and asthma once.
DIAGNOSES = {
    "train a": [[ASTHMA], [PRESSURE, DIABETES, FAILURE, ASTHMA], [PRESSURE, DIABETES, FAILURE]],
    "train b": [[ASTHMA], [PRESSURE, DIABETES], [PRESSURE]],
    "validation a": [[PRESSURE], [DIABETES]],
    "test a": [[ASTHMA], [FAILURE], [ASTHMA, DIABETES]],
    "test b": [[DIABETES, FAILURE], [FAILURE]],
}


@pytest.mark.parametrize(
    ("floor", "scores"),
    [
        ("frequency", [[4, 3, 2, 1], [4, 3, 2, 1], [4, 3, 2, 1]]),
        # The latest visit's codes come first, then the visit's before, and frequency orders the ties.
        ("history", [[4, 3, 2, 101], [4, 3, 102, 81], [4, 103, 102, 1]]),
    ],
)
def test_the_unfitted_floors_of_next_diagnoses(floor, scores):
    # The columns are pressure, diabetes, failure and asthma.
    truth = [[0, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0]]
    study = study_of(DIAGNOSES)
    values = values_of(Scorer(study, TASKS["next_diagnoses"](study)).unfitted(floor))
    assert values["ndcg@15"] == pytest.approx(ndcg_score(truth, scores, k=15))
    assert values["recall@5"] == 1


@pytest.mark.parametrize("floor", ["frequency", "history"])
def test_new_diagnoses_rank_what_the_patient_has_had_last(floor):
    timelines = {
        "train a": [[ASTHMA], [PRESSURE, DIABETES, FAILURE]],
        "train b": [[ASTHMA], [PRESSURE, DIABETES]],
        "train c": [[ASTHMA], [PRESSURE]],
        "test a": [[PRESSURE], [PRESSURE, FAILURE]],
    }
    study = study_of(timelines)
    values = values_of(Scorer(study, TASKS["new_diagnoses"](study)).unfitted(floor))
    # Only failure is new. Pressure is the commonest code, but drops behind diabetes, failure and asthma.
    assert values["ndcg@15"] == pytest.approx(ndcg_score([[0, 0, 1, 0]], [[-1, 2, 1, 0]]))


def scorer_of(truth, **settings):
    """Each case is a patient of its own. Half are for training, and a quarter each for validation and test."""
    parts = np.resize(["train", "validation", "train", "test"], len(truth))
    study = study_of({f"{part} {number}": [[PRESSURE]] for number, part in enumerate(parts)}, **settings)
    cuts = Cuts(np.arange(len(truth)), study.cohort.visits.end.to_numpy())
    labels = truth.astype(float)[:, None]
    return Scorer(study, Task("made up", "", Binary(), cuts, study.parts, labels, np.zeros(len(truth)), {}))


def test_boosting_learns_an_interaction_that_the_linear_probe_cannot():
    features = np.random.default_rng(0).random((1000, 4)) < 0.5
    scorer = scorer_of(features[:, 0] ^ features[:, 1])
    vectors = sparse.csr_array(features.astype(np.float32))
    assert values_of(scorer.vectors(vectors, boosted=True))["auroc"] > 0.99
    assert values_of(scorer.vectors(vectors))["auroc"] < 0.65


def every_fifth_is_positive(**settings):
    """Gives 20 positive and 80 negative training cases, and 10 and 40 for validation."""
    return scorer_of(np.arange(200) % 5 == 0, **settings)


def test_a_draw_has_as_many_cases_of_each_class_as_its_size():
    scorer = every_fifth_is_positive(shots=[3, 20, 21, 128], draws=4)
    draws = scorer.draws
    assert list(draws) == [3, 20]
    for shots, draws_of_size in draws.items():
        assert len(draws_of_size) == 4
        for rows, validation in draws_of_size:
            assert len(rows) == len(set(rows)) == 2 * shots
            assert scorer.task.truth[rows].sum() == shots
            assert set(scorer.task.part[rows]) == {"train"}
            positives = min(shots, 10)
            assert len(validation) == len(set(validation)) == positives + shots
            assert scorer.task.truth[validation].sum() == positives
            assert set(scorer.task.part[validation]) == {"validation"}


def test_draws_follow_the_seed_of_the_split_alone():
    scorer = every_fifth_is_positive(shots=[5], draws=3)

    def draws_with(changes):
        study = dataclasses.replace(scorer.study, config=scorer.study.config.replace(changes))
        draws = Scorer(study, scorer.task).draws
        return [frozenset(np.concatenate(draw)) for draw in draws[5]]

    draws = draws_with({})
    assert len(set(draws)) == 3
    assert draws_with({"seed": 1}) == draws
    assert draws_with({"eval.shots": [2, 5], "eval.draws": 4})[:3] == draws
    assert not set(draws_with({"split.seed": 1})) & set(draws)


def test_every_method_is_fitted_and_chosen_on_the_same_draws(monkeypatch):
    seen = []

    def note_the_cases(vectors, labels, judge):
        seen.append(vectors[:, 0].tolist())
        judge(Probe(lambda vectors: seen.append(vectors[:, 0].tolist()) or vectors[:, 1], "none"))
        return Probe(lambda vectors: vectors[:, 1], "none")

    def note_the_few_cases(vectors, labels, validation_vectors, validation_labels):
        seen.extend([vectors[:, 0].tolist(), validation_vectors[:, 0].tolist()])
        return np.eye(2)

    monkeypatch.setattr("mpvaa_jax.tasks.kinds.binary.logistic_probe", note_the_cases)
    monkeypatch.setattr("mpvaa_jax.tasks.kinds.binary.boosted_probe", note_the_cases)
    monkeypatch.setattr("mpvaa_jax.evaluation.scoring.few_shot_weights", note_the_few_cases)
    scorer = every_fifth_is_positive(shots=[3, 21], draws=2)
    first, second = scorer.draws[3]
    expected = [rows.tolist() for rows in (scorer.task.rows("train"), scorer.task.rows("validation"), *first, *second)]
    for seed, boosted in enumerate([False, False, True]):
        seen.clear()
        numbered = np.column_stack([np.arange(200), np.random.default_rng(seed).random(200)])
        score = scorer.vectors(numbered, boosted=boosted)
        assert seen == expected
        calibration = ["brier", "calibration_slope", "observed_to_expected"]
        assert list(score["metrics"]) == ["auroc", "auprc", "accuracy", *calibration, "auroc@3", "standardised_auroc@3"]


def test_the_standardised_auroc_ignores_the_scale_of_columns():
    scorer = every_fifth_is_positive(shots=[8], draws=10)
    vectors = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
    vectors[:, 0] += 2 * scorer.task.truth[:, 0]
    plain = values_of(scorer.vectors(vectors))
    vectors[:, 0] *= 64
    stressed = values_of(scorer.vectors(vectors))
    assert stressed["standardised_auroc@8"] == pytest.approx(plain["standardised_auroc@8"])
    assert stressed["auroc@8"] > plain["auroc@8"] + 0.1
