"""Each baseline learns planted structure, and keeps its defining idea."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TINY
from scipy.special import expit, log_softmax
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import mpvaa_jax as mpvaa
from mpvaa_jax.baselines import (
    BASELINES,
    fusions,
    glove,
    gram,
    lstm_ae,
    med2vec,
    meta_embeddings,
    visit_encoders,
    word2vec,
)
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.baselines.trainer import dense_weights, recurrent_weights
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.recipes.cohort_graph import fit_cohort_graph
from mpvaa_jax.splits import split_patients

FAMILIES, MEMBERS = 4, 24


@pytest.fixture(scope="module")
def study():
    """Patients keep to one family of codes. After them come patients of one code each, to read code vectors with."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(400):
        for step in range(3):
            rows += [
                (f"p{patient}", f"p{patient}-{step}", step, f"{patient % FAMILIES + 5}{m:02d}1")
                for m in rng.choice(MEMBERS, 4, False)
            ]
    rows += [(f"q{f}{m:02d}", f"q{f}{m:02d}", 0, f"{f + 5}{m:02d}1") for f in range(FAMILIES) for m in range(MEMBERS)]
    rows += [
        (f"r{n}", f"r{n}-{step}", step, code)
        for n, own in enumerate([("5001", "6001"), ("6001", "5001")])
        for step, code in enumerate(own)
    ]
    rows += [("s", "s", 0, "5001"), ("s", "s", 0, "6001")]
    codes = pd.DataFrame(rows, columns=["patient_id", "visit_id", "start", "code"]).assign(
        kind="diagnosis", system="ICD9"
    )
    cohort, config = (
        mpvaa.Cohort.from_frames(codes.drop_duplicates("visit_id"), codes),
        mpvaa.load_config(TINY, model={"width": 12}),
    )
    return Study(
        cohort,
        split_patients(cohort, config.split).where(cohort.patient_ids.str.startswith("p"), "test").to_numpy(),
        config,
    )


def vectors(study, name, prefix):
    visits = study.cohort.visits
    rows = visits[visits.patient_id.str.startswith(prefix)].drop_duplicates("patient_id", keep="last").index.to_numpy()
    return study.once(name, lambda: BASELINES[name](study))(Cuts(rows, np.full(len(rows), np.inf)))


@pytest.mark.parametrize("name", BASELINES)
def test_codes_of_a_family_end_up_together(study, name):
    codes = vectors(study, name, "q")
    assert codes.shape == (FAMILIES * MEMBERS, 12)
    assert cross_val_score(KNeighborsClassifier(3), codes, np.repeat(range(FAMILIES), MEMBERS), cv=3).mean() > 0.85
    # Only the recurrent one knows the order of visits.
    assert np.allclose(*vectors(study, name, "r"), atol=1e-5) == (name != "lstm-ae")
    additive = np.allclose(vectors(study, name, "s"), codes[0] + codes[MEMBERS], atol=1e-4)
    assert additive == (name not in ("med2vec", "nl-one", "nl-mlp", "lstm-ae"))


def test_the_cohort_graph_predicts_held_out_edges_and_is_not_flat(study):
    graph = fit_cohort_graph(study.timeline, study.training, ("dem", "lab"), width=12, steps=60, seed=0)
    assert min(graph.auroc.values()) > 0.85
    assert np.linalg.svd(graph.tables[:, 0], compute_uv=False)[2] > 0.1 * np.linalg.norm(graph.tables[:, 0])


def test_a_model_trains_on_cohort_wide_graphs(study, tmp_path):
    small = {
        "model": {"width": 20, "layers": 1},
        "views": {"max_tokens": 128},
        "graph": {"scope": "cohort", "steps": 60},
    }
    trained = mpvaa.train(
        study.cohort.select(study.cohort.patient_ids[:400]),
        "paper",
        tmp_path,
        train={"learning_rate": 0.01, "epochs": 20},
        **small,
    )
    # Code frequencies alone give log(96), and knowing the family log(24).
    assert mpvaa.reconstruction_score(trained, study.cohort).loss.median() < np.log(48)


def test_simple_fusions(study):
    narrow, full = (fusions.view_tables(study, width)[1:] for width in (4, 12))
    np.testing.assert_allclose(np.linalg.norm(full, axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(vectors(study, "concat", "q"), np.hstack(list(narrow.swapaxes(0, 1))), atol=1e-6)
    np.testing.assert_allclose(vectors(study, "avg", "q"), full.mean(axis=1), atol=1e-6)
    joined = fusions.view_tables(study, 12).reshape(len(full) + 1, -1)
    leading = np.linalg.eigh((joined @ joined.T).astype(float))[1][1:, -1]
    np.testing.assert_allclose(np.abs(vectors(study, "svd", "q")[:, 0]), np.abs(leading), atol=1e-3)


def test_meta_embedding_losses_on_a_worked_example():
    tables, same = np.array([[[3.0], [4.0], [0.0]]]), {"w": np.eye(1), "b": np.zeros(1)}

    def loss(kind, decoders):
        return float(meta_embeddings.loss(kind, {"encoders": [same] * 3, "decoders": decoders}, tables))

    assert loss("daeme", [same] * 3) == pytest.approx(1 + 9 + 16)
    assert loss("aaeme", [same] * 3) == pytest.approx(2**2 + 3**2 + 1**2)
    assert loss("caeme", [same | {"w": np.array([[0.0], [5], [0]])}] * 3) == pytest.approx(1 + 0 + 16)


def test_gloves_loss_is_weighted_least_squares_on_log_counts():
    weights = {
        "own": np.array([[1.0, 2]]),
        "context": np.array([[3.0, -1]]),
        "own_bias": np.array([0.5]),
        "context_bias": np.array([0.25]),
    }
    for count, weight in ((10.0, 0.1**0.75), (500.0, 1)):
        assert glove.loss(weights, ([0], [0], np.array([count]))) == pytest.approx(
            weight * (1.75 - np.log(count)) ** 2, rel=1e-5
        )


@pytest.mark.parametrize("module", [glove, word2vec])
def test_a_cohort_with_more_pairs_gets_larger_batches(study, module, monkeypatch):
    sizes = []

    def fit(study, loss, weights, sample, rate):
        sizes.append(len(sample(np.random.default_rng(0), "train")[0]))
        return weights

    monkeypatch.setattr(module, "fit", fit)
    monkeypatch.setattr(module, "_FEWEST_PAIRS", 1)
    for patients in (20, 400):
        parts = np.where(np.arange(len(study.parts)) < patients, "train", "test")
        BASELINES[module.__name__.rpartition(".")[2]](Study(study.cohort, parts, study.config))
    assert sizes[1] > 3 * sizes[0] > 0


def test_skip_gram_pushes_negatives_away():
    weights = {"own": np.array([[2.0]]), "context": np.array([[1.0], [0.5], [-1]])}
    assert word2vec.loss(weights, ([0], [0], np.array([[1, 2]]))) == pytest.approx(
        -np.log(expit([2, -1, 2])).sum(), rel=1e-5
    )
    np.testing.assert_allclose(word2vec.noise_distribution(np.array([1.0, 16])), [1 / 9, 8 / 9])


def test_med2vec_has_both_losses_and_non_negative_code_vectors(study):
    rng = np.random.default_rng(0)
    weights = {
        "codes": dense_weights(rng, 3, 4),
        "visit": dense_weights(rng, 5, 4),
        "out": dense_weights(rng, 4, 3),
    }
    codes, dem, neighbours = np.array([[1.0, 0, 1]]), np.ones((1, 1)), np.array([[[0.0, 0, 0], [0, 1, 0]]])
    positive = np.maximum(weights["codes"]["w"], 0)
    visit = np.maximum(np.hstack([np.maximum(codes @ weights["codes"]["w"], 0), dem]) @ weights["visit"]["w"], 0)
    p = np.exp(log_softmax(visit @ weights["out"]["w"]))[0]
    expected = -np.log([1 - p[0], p[1], 1 - p[2]]).sum() - log_softmax(positive @ positive[0])[2]
    assert med2vec.loss(weights, (codes, dem, neighbours, np.array([0]), np.array([2]))) == pytest.approx(
        expected, rel=1e-4
    )
    assert vectors(study, "med2vec", "q").min() == 0


def test_gram_attends_over_ancestors():
    nodes = gram.ancestry(["diagnosis/ICD9/4280", "diagnosis/ICD9/4281", "medication/NDC/1"], "")
    assert nodes[:, 0].tolist() == [0, 1, 2]
    assert nodes[0, 1:].tolist() == nodes[1, 1:].tolist()
    rng, count = np.random.default_rng(0), nodes.max() + 1
    weights = {
        "basic": np.eye(count),
        "child": dense_weights(rng, count, 3),
        "ancestor": dense_weights(rng, count, 3),
        "score": np.ones(3),
    }
    mix = np.asarray(gram.code_vectors(weights, nodes))
    np.testing.assert_allclose(mix.sum(axis=1), 1, atol=1e-6)
    assert [set(np.flatnonzero(row)) for row in mix] == [set(own[own >= 0]) for own in nodes]
    assert mix[0, nodes[0]].std() > 0.01


def test_gram_takes_the_ccs_hierarchy(data):
    nodes = gram.ancestry(
        ["diagnosis/ICD9/4280", "diagnosis/ICD9/39891"], str(data / "terms" / "ccs_multi_dx_tool_2015.csv")
    )
    assert nodes[0, 1:4].tolist() == nodes[1, 1:4].tolist()


def test_visit_encoders_start_from_glove_and_differ_in_depth(study, monkeypatch):
    weights = {
        "codes": np.array([[1.0, -1]]),
        "second": {"w": np.array([[2.0, -2], [7, 7]]), "b": np.zeros(2)},
    }
    assert [np.asarray(visit_encoders.encode(weights, np.ones((1, 1)), n)).tolist() for n in range(3)] == [
        [[1, -1]],
        [[1, 0]],
        [[2, 0]],
    ]
    monkeypatch.setattr(visit_encoders, "fit", lambda study, loss, weights, sample: weights)
    untrained = Study(study.cohort, study.parts, study.config)
    start, own = vectors(untrained, "lin", "q"), vectors(study, "glove", "q")
    np.testing.assert_allclose(start / np.linalg.norm(start), own / np.linalg.norm(own), atol=1e-6)


def test_the_large_sums_of_long_visits_do_not_kill_the_mlps_units(study, monkeypatch):
    large = 30 * (glove.glove_vectors(study) + 1)
    monkeypatch.setattr(visit_encoders, "glove_vectors", lambda study: large)
    codes = vectors(Study(study.cohort, study.parts, study.config), "nl-mlp", "p")
    assert (codes.std(axis=0) > 0).mean() > 0.7


def test_the_lstm_decoder_sees_the_visits_only_through_the_encoders_state():
    x, lengths, network = (
        np.random.default_rng(0).normal(size=(1, 4, 3, 2)).astype(np.float32),
        np.array([2]),
        lstm_ae._PerView(),
    )
    weights = recurrent_weights(network, 0, x, lengths)
    reach = (
        np.abs(jax.jit(jax.grad(lambda x: network.apply(weights, x, lengths)[1][0, 0, 1].sum()))(x)).sum(axis=-1)[0] > 0
    )
    assert reach.tolist() == [[False, True, False]] * 2 + [[False] * 3] * 2


def test_recurrent_kernels_start_orthogonal_without_a_factorisation_that_can_deadlock():
    inputs, network = (np.zeros((1, 2, 3, 5), np.float32), np.array([2])), lstm_ae._PerView()
    assert "lapack" not in jax.jit(network.init).lower(jax.random.key(0), *inputs).as_text()
    weights = recurrent_weights(network, 0, *inputs)["params"]
    kernels = np.array([weights[f"OptimizedLSTMCell_{n}"][f"h{gate}"]["kernel"] for n in (0, 1) for gate in "ifgo"])
    np.testing.assert_allclose(kernels @ kernels.mT, np.broadcast_to(np.eye(5), (8, 3, 5, 5)), atol=1e-5)
