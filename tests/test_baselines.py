"""Each baseline learns planted structure, and keeps its defining idea."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import TINY
from scipy.special import expit, log_softmax
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.baselines import (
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
from mpvaa_jax.evaluation.baselines.training import dense_weights, recurrent_weights
from mpvaa_jax.recipes.cohort_graph import fit_cohort_graph
from mpvaa_jax.splits import split_patients
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.views.cuts import Cuts

FAMILIES = 4
MEMBERS = 24
WIDTH = 12
TRAINING_PATIENTS = 400

# The prefixes of the ids of the study's four kinds of patient. Only the first kind is trained on.
FAMILY_KEEPERS = "p"
ONE_CODE = "q"
TWO_VISITS = "r"
TWO_CODES = "s"


def code_of(family, member):
    return f"{family + 5}{member:02d}1"


def planted_codes():
    """Gives a row for each code of each visit."""
    rng = np.random.default_rng(0)
    rows = []

    def add_patient(patient, visits):
        for start, codes in enumerate(visits):
            rows.extend((patient, f"{patient}-{start}", start, code) for code in codes)

    for number in range(TRAINING_PATIENTS):
        visits = []
        for _ in range(3):
            members = rng.choice(MEMBERS, 4, replace=False)
            visits.append([code_of(number % FAMILIES, member) for member in members])
        add_patient(f"{FAMILY_KEEPERS}{number}", visits)
    for family in range(FAMILIES):
        for member in range(MEMBERS):
            add_patient(f"{ONE_CODE}{family}{member:02d}", [[code_of(family, member)]])
    first = code_of(0, 0)
    second = code_of(1, 0)
    add_patient(f"{TWO_VISITS}0", [[first], [second]])
    add_patient(f"{TWO_VISITS}1", [[second], [first]])
    add_patient(TWO_CODES, [[first, second]])
    codes = pd.DataFrame(rows, columns=["patient_id", "visit_id", "start", "code"])
    return codes.assign(kind="diagnosis", system="ICD9")


@pytest.fixture(scope="module")
def study():
    """Patients keep to one family of codes. After them come patients of one code each, to read code vectors with."""
    codes = planted_codes()
    cohort = mpvaa.Cohort.from_frames(codes.drop_duplicates("visit_id"), codes)
    config = mpvaa.load_config(TINY, model={"width": WIDTH})
    parts = split_patients(cohort, config.split).where(cohort.patient_ids.str.startswith(FAMILY_KEEPERS), "test")
    return Study(cohort, parts.to_numpy(), config)


def vectors(study, name, prefix):
    """Embeds the whole histories of one kind of patient. Each baseline is fitted once for a study."""
    visits = study.cohort.visits
    visits = visits[visits.patient_id.str.startswith(prefix)]
    last_visits = visits.drop_duplicates("patient_id", keep="last").index.to_numpy()
    embed = study.once(name, lambda: BASELINES[name](study))
    return embed(Cuts(last_visits, np.full(len(last_visits), np.inf)))


def unfitted(study):
    """Copies a study without what has been fitted to it."""
    return Study(study.cohort, study.parts, study.config)


@pytest.mark.parametrize("name", BASELINES)
def test_codes_of_a_family_end_up_together(study, name):
    codes = vectors(study, name, ONE_CODE)
    families = np.repeat(range(FAMILIES), MEMBERS)
    assert codes.shape == (FAMILIES * MEMBERS, WIDTH)
    assert cross_val_score(KNeighborsClassifier(3), codes, families, cv=3).mean() > 0.85
    # Only the recurrent one knows the order of visits.
    forward, backward = vectors(study, name, TWO_VISITS)
    assert np.allclose(forward, backward, atol=1e-5) == (name != "lstm-ae")
    additive = np.allclose(vectors(study, name, TWO_CODES), codes[0] + codes[MEMBERS], atol=1e-4)
    assert additive == (name not in ("med2vec", "nl-one", "nl-mlp", "lstm-ae"))


def test_the_cohort_graph_predicts_held_out_edges_and_is_not_flat(study):
    graph = fit_cohort_graph(study.encoded, study.training, ("dem", "lab"), width=WIDTH, steps=60, seed=0)
    assert min(graph.auroc.values()) > 0.85
    assert np.linalg.svd(graph.tables[:, 0], compute_uv=False)[2] > 0.1 * np.linalg.norm(graph.tables[:, 0])


def test_a_model_trains_on_cohort_wide_graphs(study, tmp_path):
    trained = mpvaa.train(
        study.cohort.select(study.cohort.patient_ids[:TRAINING_PATIENTS]),
        "paper",
        tmp_path,
        train={"learning_rate": 0.01, "epochs": 20},
        model={"width": 20, "layers": 1},
        views={"max_tokens": 128},
        graph={"scope": "cohort", "steps": 60},
    )
    # Code frequencies alone give log(96), and knowing the family log(24).
    assert mpvaa.reconstruction_score(trained, study.cohort).loss.median() < np.log(48)


def test_simple_fusions(study):
    # The tables' first row is the unknown code's, which no patient here has.
    narrow = fusions.view_tables(study, WIDTH // 3)[1:]
    full = fusions.view_tables(study, WIDTH)[1:]
    np.testing.assert_allclose(np.linalg.norm(full, axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(vectors(study, "concat", ONE_CODE), np.hstack(list(narrow.swapaxes(0, 1))), atol=1e-6)
    np.testing.assert_allclose(vectors(study, "avg", ONE_CODE), full.mean(axis=1), atol=1e-6)
    joined = fusions.view_tables(study, WIDTH).reshape(len(full) + 1, -1)
    leading = np.linalg.eigh((joined @ joined.T).astype(float)).eigenvectors[1:, -1]
    np.testing.assert_allclose(np.abs(vectors(study, "svd", ONE_CODE)[:, 0]), np.abs(leading), atol=1e-3)


def test_meta_embedding_losses_on_a_worked_example():
    tables = jnp.array([[[3.0], [4.0], [0.0]]])
    identity = {"w": np.eye(1), "b": np.zeros(1)}
    five_times_the_second = identity | {"w": np.array([[0.0], [5], [0]])}

    def loss(kind, decoder):
        weights = {"encoders": [identity] * 3, "decoders": [decoder] * 3}
        return float(meta_embeddings.loss(kind, weights, tables))

    assert loss("daeme", identity) == pytest.approx(1 + 9 + 16)
    assert loss("aaeme", identity) == pytest.approx(2**2 + 3**2 + 1**2)
    assert loss("caeme", five_times_the_second) == pytest.approx(1 + 0 + 16)


@pytest.mark.parametrize(("count", "pair_weight"), [(10.0, 0.1**0.75), (500.0, 1)])
def test_gloves_loss_is_weighted_least_squares_on_log_counts(count, pair_weight):
    weights = {
        "target": jnp.array([[1.0, 2]]),
        "context": jnp.array([[3.0, -1]]),
        "target_bias": jnp.array([0.5]),
        "context_bias": jnp.array([0.25]),
    }
    batch = (jnp.array([0]), jnp.array([0]), jnp.array([count]))
    expected = pair_weight * (1.75 - np.log(count)) ** 2
    assert glove.loss(weights, batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("name", "module"), [("glove", glove), ("word2vec", word2vec)], ids=["glove", "word2vec"])
def test_a_cohort_with_more_pairs_gets_larger_batches(study, name, module, monkeypatch):
    sizes = []

    def note_batch_size(study, loss, weights, sample, learning_rate):
        targets, *_ = sample(np.random.default_rng(0), "train")
        sizes.append(len(targets))
        return weights

    monkeypatch.setattr(module, "fit", note_batch_size)
    monkeypatch.setattr(module, "_FEWEST_PAIRS", 1)
    for patients in (20, TRAINING_PATIENTS):
        parts = np.where(np.arange(len(study.parts)) < patients, "train", "test")
        BASELINES[name](Study(study.cohort, parts, study.config))
    small, large = sizes
    assert large > 3 * small > 0


def test_skip_gram_pushes_negatives_away():
    weights = {"target": jnp.array([[2.0]]), "context": jnp.array([[1.0], [0.5], [-1]])}
    batch = (jnp.array([0]), jnp.array([0]), jnp.array([[1, 2]]))
    expected = -np.log(expit([2, -1, 2])).sum()
    assert word2vec.loss(weights, batch) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(word2vec.noise_distribution(np.array([1.0, 16])), [1 / 9, 8 / 9])


def test_med2vec_has_both_losses_and_non_negative_code_vectors(study):
    rng = np.random.default_rng(0)
    weights = {
        "codes": dense_weights(rng, 3, 4),
        "visit": dense_weights(rng, 5, 4),
        "out": dense_weights(rng, 4, 3),
    }
    codes = np.array([[1.0, 0, 1]])
    demographics = np.ones((1, 1))
    neighbours = np.array([[[0.0, 0, 0], [0, 1, 0]]])

    hidden = np.maximum(codes @ weights["codes"]["w"], 0)
    visit = np.maximum(np.hstack([hidden, demographics]) @ weights["visit"]["w"], 0)
    (shares,) = np.exp(log_softmax(visit @ weights["out"]["w"]))
    visit_loss = -np.log([1 - shares[0], shares[1], 1 - shares[2]]).sum()
    code_vectors = np.maximum(weights["codes"]["w"], 0)
    code_loss = -log_softmax(code_vectors @ code_vectors[0])[2]

    batch = tuple(jnp.array(values) for values in (codes, demographics, neighbours, [0], [2]))
    assert med2vec.loss(weights, batch) == pytest.approx(visit_loss + code_loss, rel=1e-4)
    assert vectors(study, "med2vec", ONE_CODE).min() == 0


def test_gram_attends_over_ancestors():
    nodes = gram.ancestry(["diagnosis/ICD9/4280", "diagnosis/ICD9/4281", "medication/NDC/1"], "")
    assert nodes[:, 0].tolist() == [0, 1, 2]
    assert nodes[0, 1:].tolist() == nodes[1, 1:].tolist()
    rng = np.random.default_rng(0)
    node_count = nodes.max() + 1
    # With one-hot basic vectors, a code's vector is its attention.
    weights = {
        "basic": np.eye(node_count),
        "child": dense_weights(rng, node_count, 3),
        "ancestor": dense_weights(rng, node_count, 3),
        "score": np.ones(3),
    }
    attention = np.asarray(gram.code_vectors(weights, nodes))
    np.testing.assert_allclose(attention.sum(axis=1), 1, atol=1e-6)
    assert [set(np.flatnonzero(row)) for row in attention] == [set(path[path >= 0]) for path in nodes]
    assert attention[0, nodes[0]].std() > 0.01


def test_gram_takes_the_ccs_hierarchy(data):
    hierarchy = data / "terms" / "ccs_multi_dx_tool_2015.csv"
    nodes = gram.ancestry(["diagnosis/ICD9/4280", "diagnosis/ICD9/39891"], str(hierarchy))
    assert nodes[0, 1:4].tolist() == nodes[1, 1:4].tolist()


def test_visit_encoders_start_from_glove_and_differ_in_depth(study, monkeypatch):
    weights = {
        "codes": np.array([[1.0, -1]]),
        "second": {"w": np.array([[2.0, -2], [7, 7]]), "b": np.zeros(2)},
    }
    for activations, expected in enumerate([[1, -1], [1, 0], [2, 0]]):
        assert visit_encoders.encode(weights, np.ones((1, 1)), activations).tolist() == [expected]
    monkeypatch.setattr(visit_encoders, "fit", lambda study, loss, weights, sample: weights)
    initial = vectors(unfitted(study), "lin", ONE_CODE)
    from_glove = vectors(study, "glove", ONE_CODE)
    np.testing.assert_allclose(initial / np.linalg.norm(initial), from_glove / np.linalg.norm(from_glove), atol=1e-6)


def test_the_large_sums_of_long_visits_do_not_kill_the_mlps_units(study, monkeypatch):
    large = 30 * (glove.glove_vectors(study) + 1)
    monkeypatch.setattr(visit_encoders, "glove_vectors", lambda study: large)
    histories = vectors(unfitted(study), "nl-mlp", FAMILY_KEEPERS)
    is_alive = histories.std(axis=0) > 0
    assert is_alive.mean() > 0.7


def test_the_lstm_decoder_sees_the_visits_only_through_the_encoders_state():
    sequences = np.random.default_rng(0).normal(size=(1, 4, 3, 2)).astype(np.float32)
    lengths = jnp.array([2])
    network = lstm_ae._ViewAutoencoders()
    weights = recurrent_weights(network, 0, sequences, lengths)

    def first_visit_in_second_view(sequences):
        _, rebuilt = network.apply(weights, sequences, lengths)
        return rebuilt[0, 0, 1].sum()

    (gradient,) = np.asarray(jax.jit(jax.grad(first_visit_in_second_view))(sequences))
    is_read = np.abs(gradient).sum(axis=-1) > 0
    # Both real visits are read, in that view alone. The padding is not.
    assert is_read.tolist() == [[False, True, False]] * 2 + [[False] * 3] * 2


def test_recurrent_kernels_start_orthogonal_without_a_factorisation_that_can_deadlock():
    sequences = np.zeros((1, 2, 3, 5), np.float32)
    lengths = np.array([2])
    network = lstm_ae._ViewAutoencoders()
    assert "lapack" not in jax.jit(network.init).lower(jax.random.key(0), sequences, lengths).as_text()
    weights = recurrent_weights(network, 0, sequences, lengths)["params"]
    for cell in ("OptimizedLSTMCell_0", "OptimizedLSTMCell_1"):
        kernels = np.array([weights[cell][f"h{gate}"]["kernel"] for gate in "ifgo"])
        np.testing.assert_allclose(kernels @ kernels.mT, np.broadcast_to(np.eye(5), (4, 3, 5, 5)), atol=1e-5)
