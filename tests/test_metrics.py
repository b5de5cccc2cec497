"""Metrics and probes against scikit-learn."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, ndcg_score, roc_auc_score

from mpvaa_jax.tasks import metrics
from mpvaa_jax.tasks.kinds.ranking import CodeSets, top_codes
from mpvaa_jax.tasks.probes import components, few_shot, linear, ranking
from mpvaa_jax.tasks.probes.search import scalings


@pytest.mark.parametrize("seed", range(5))
def test_weighted_auroc_and_average_precision_with_ties(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(200) < 0.3
    patient = rng.integers(60, size=200)
    scores = np.round(rng.normal(size=200) + labels, seed % 3)
    weights = metrics.bootstrap_weights(patient, 4, seed)
    assert (weights[:, 0] == 1).all()
    assert all(len(np.unique(weights[patient == number], axis=0)) == 1 for number in set(patient))
    expected = [
        [score(labels, scores, sample_weight=w) for w in weights.T]
        for score in (roc_auc_score, average_precision_score)
    ]
    np.testing.assert_allclose(metrics.ranking_quality(labels, scores, weights), expected, atol=1e-6)


@pytest.mark.parametrize("decimals", [0, 3])
def test_auroc_over_draws_resamples_the_draws_and_the_cases(decimals):
    rng = np.random.default_rng(decimals)
    labels = rng.random(100) < 0.3
    scores = np.round(rng.normal(size=(100, 5)) + labels[:, None], decimals)
    weights = metrics.bootstrap_weights(rng.integers(40, size=100), 3, 0)
    draw_weights = metrics.bootstrap_weights(np.arange(5), 3, 1)
    aurocs = np.array([[roc_auc_score(labels, s, sample_weight=w) for w in weights.T] for s in scores.T])
    np.testing.assert_allclose(metrics.auroc_by_column(labels, scores), aurocs[:, 0])
    expected = (aurocs * draw_weights).mean(axis=0)
    np.testing.assert_allclose(metrics.auroc_over_draws(labels, scores, weights, draw_weights), expected, atol=1e-6)


@pytest.mark.parametrize(("cases", "width", "dense"), [(16, 60, True), (16, 60, False), (80, 5, True)])
def test_few_shot_logistic_regression(cases, width, dense):
    rng = np.random.default_rng(0)
    x = (rng.exponential(size=(cases, width)) * (rng.random((cases, width)) < 0.2)).astype(np.float32)
    labels = x[:, 0] + rng.normal(size=cases) > 0
    paths = few_shot.logistic_paths(x if dense else sparse.csr_array(x), labels)
    for scaling, path in zip(scalings(x), paths, strict=True):
        for penalty, weights in zip(linear.LOGISTIC_PENALTIES, path.T, strict=True):
            reference = linear._penalised(LogisticRegression(solver="newton-cholesky", tol=1e-10), penalty)
            expected = reference.fit(scaling(x).astype(float), labels).coef_[0] * scaling.factor
            np.testing.assert_allclose(weights, expected, atol=2e-3 * np.abs(expected).max())


def hits_of(scores, truth):
    return CodeSets(sparse.csr_array(truth), truth.sum(axis=1), sparse.csr_array(truth.shape)).hits(top_codes(scores))


@pytest.mark.parametrize(("codes", "cutoff"), [(60, 5), (60, 15), (60, 25), (9, 15)])
def test_ndcg(codes, cutoff):
    rng = np.random.default_rng(cutoff)
    truth = rng.random((40, codes)) < 0.3
    scores = rng.normal(size=(40, codes))
    truth[:, 0] = True
    by_case = metrics.ndcg(hits_of(scores, truth), truth.sum(axis=1), cutoff)
    assert by_case.mean() == pytest.approx(ndcg_score(truth, scores, k=cutoff))


def test_ties_are_not_broken_by_the_label():
    assert hits_of(np.zeros((200, 200)), np.eye(200, dtype=int)).sum() == 25


@pytest.mark.parametrize(
    ("cases", "width", "largest_side"), [(200, 30, 6000), (30, 200, 6000), (60, 200, 40)], ids=["tall", "wide", "large"]
)
def test_principal_components_of_sparse_vectors(cases, width, largest_side, monkeypatch):
    monkeypatch.setattr(components, "_LARGEST_EXACT_SIDE", largest_side)
    rng = np.random.default_rng(0)
    dense = (rng.normal(1, [8, 4, 2, 1], (cases + 5, 4)) @ (rng.random((4, width)) < 0.2)).astype(np.float32)
    training, others = sparse.csr_array(dense[:cases]), sparse.csr_array(dense[cases:])
    found = components.Components.of(training)
    expected = PCA(4).fit(dense[:cases])
    np.testing.assert_allclose(found.energy[:4], expected.singular_values_**2, rtol=1e-3)
    np.testing.assert_allclose(abs(found(others, 4)), abs(expected.transform(dense[cases:])), atol=0.01)


def four_classes(cases, width, dense):
    rng = np.random.default_rng(0)
    x = (rng.random((cases, width)) < 0.3).astype(np.float32)
    label = (x[:, :4] * 3 + rng.gumbel(size=(cases, 4))).argmax(axis=1)
    x = x if dense else sparse.csr_array(x)
    scaling = scalings(x)[1]
    truth = sparse.csr_array(np.eye(4, dtype=np.float32)[label])
    plain = scaling(x) if dense else scaling(x).toarray()
    return x, plain, label, ranking._Problem.of(x, truth, scaling)


@pytest.mark.parametrize(
    ("cases", "width", "dense"), [(300, 10, True), (300, 10, False), (30, 80, True), (30, 80, False)]
)
def test_ridge_and_softmax_probes(cases, width, dense):
    x, plain, label, problem = four_classes(cases, width, dense)
    for penalty, probe in zip(ranking.RIDGE_PENALTIES, ranking._ridge_path(problem), strict=True):
        np.testing.assert_allclose(
            probe.predict(x), Ridge(penalty).fit(plain, np.eye(4)[label]).predict(plain), atol=2e-3
        )
    for penalty, probe in zip(ranking.SOFTMAX_PENALTIES, ranking._softmax_path(problem), strict=True):
        reference = linear._penalised(LogisticRegression(tol=1e-8, max_iter=1000), penalty)
        expected = reference.fit(plain, label).predict_proba(plain)
        np.testing.assert_allclose(softmax(probe.predict(x), axis=1), expected, atol=2e-2)
