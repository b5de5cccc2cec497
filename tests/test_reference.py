"""The packed, grouped JAX path against the plain equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import frames_of
from jax.flatten_util import ravel_pytree

import mpvaa_jax as mpvaa
from mpvaa_jax.model import MPVAA
from mpvaa_jax.recipes.history.histories import build_histories
from mpvaa_jax.recipes.history.losses import reconstruction_loss
from mpvaa_jax.recipes.history.packing import Layout, pack
from mpvaa_jax.views.cuts import at_patients
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

PATIENTS = 14
LAYOUT = Layout(
    slots=16, tokens=200, visits=64, features=2048, groups=96, classes=160, edges=1500, pairs=1500, targets=8
)


def age_bin(age):
    if age < 1:
        return "neonate"
    if age < 40:
        return "adult"
    return "middle" if age < 70 else "old"


def weight_bin(weight_kg):
    if weight_kg < 50:
        return "under"
    return "healthy" if weight_kg < 80 else "over"


def plain_visits(frames, patient, keys):
    """A patient's visits as the reference takes them, read straight from the tables."""
    visits = []
    for row in frames["visits"].query("patient_id == @patient").sort_values("start").itertuples():
        codes = frames["codes"][frames["codes"].visit_id == row.visit_id]
        labs = frames["labs"][frames["labs"].visit_id == row.visit_id]
        notes = frames["notes"][frames["notes"].visit_id == row.visit_id]
        numbers = [keys.index(f"{code.kind}/{code.system}/{code.code}") for code in codes.itertuples()]
        visits.append(
            {
                "codes": set(numbers),
                "names": dict(zip(numbers, codes["name"], strict=True)),
                "dem": {age_bin(row.age), weight_bin(row.weight_kg), row.gender},
                "lab": {(lab.item, lab.value < lab.low, lab.value > lab.high) for lab in labs.itertuples()},
                "words": " ".join(notes.text).split(),
            }
        )
    return visits


def packed(seed, kernel, **model):
    """A small cohort in one row, and the paper's network with random weights."""
    frames = frames_of(PATIENTS, seed)
    rng = np.random.default_rng(seed)
    cohort = mpvaa.Cohort.from_frames(**frames)
    config = mpvaa.load_config(
        "paper",
        model={"width": 8, "heads": 2, "layers": 2} | model,
        views={"min_term_patients": 1},
        runtime={"attention": kernel},
    )
    vocabulary = fit_vocabulary(cohort, np.ones(PATIENTS, bool), config.views)
    histories = build_histories(encode(cohort, vocabulary, config.views), at_patients(cohort))
    batch = pack(histories, np.arange(PATIENTS), np.arange(PATIENTS), LAYOUT)
    network = MPVAA(config, len(vocabulary.codes), sum(vocabulary.feature_counts), block=8)
    mix = rng.random(LAYOUT.slots, np.float32)
    # Weights far from their initial values, so that every term moves the result.
    shapes = jax.eval_shape(network.init, jax.random.key(0), batch, mix)["params"]
    params = jax.tree.map(lambda shape: rng.normal(0, 0.5, shape.shape).astype(np.float32), shapes)
    params["graph"]["w0"] *= 0.5
    return frames, cohort, vocabulary, network, params, batch, mix


@pytest.mark.parametrize(("seed", "kernel", "merge"), [(0, "blocked", True), (1, "blocked", False), (2, "dense", True)])
def test_equations_2_to_21(seed, kernel, merge, monkeypatch):
    monkeypatch.setattr("mpvaa_jax.model.encoder._WIDE", 8)
    frames, cohort, vocabulary, network, params, batch, mix = packed(seed, kernel)

    @jax.jit
    def run(params, batch):
        bound = network.clone(merge=merge).bind({"params": params})
        return (
            bound.graph_logits(batch)[batch.group],
            bound.encode(batch, mix).vector,
            reconstruction_loss(bound(batch, mix), batch),
        )

    logits, vectors, losses = map(np.asarray, run(params, batch))
    assert vectors[:PATIENTS].std(axis=0).mean() > 1e-3
    exact = jax.tree.map(lambda x: x.astype(np.float64), params)
    for slot, patient in enumerate(cohort.patient_ids):
        visits = plain_visits(frames, patient, vocabulary.codes)
        expected_logits, expected_vector, log_probabilities = reference.mpvaa(visits, exact, heads=2, mix=mix[slot])
        in_slot = batch.slot == slot
        np.testing.assert_allclose(logits[in_slot], expected_logits, atol=1e-5, rtol=1e-5)
        np.testing.assert_allclose(vectors[slot], expected_vector, atol=1e-5, rtol=1e-5)
        np.testing.assert_allclose(-losses[in_slot], log_probabilities, atol=1e-5, rtol=1e-5)


def test_encoding_equal_tokens_once_changes_no_gradient():
    *_, network, params, batch, mix = packed(3, "dense", layers=1)
    assert network.merges()
    assert (batch.group_size > 0).sum() < 0.7 * (batch.slot < PATIENTS).sum()

    def gradients(network):
        def loss(params):
            encoded = network.apply({"params": params}, batch, mix, method="encode")
            return jnp.sin(encoded.vector).sum()

        flat, _ = ravel_pytree(jax.jit(jax.grad(loss))(params))
        return flat

    expected = gradients(network.clone(merge=False))
    np.testing.assert_allclose(gradients(network), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "change",
    [
        {"code_vectors": True},
        {"recency": 2},
        {"raw_features": True},
        {"positions": True},
        {"window": 2},
        {"dropout": 0.1},
    ],
)
def test_tokens_that_can_differ_are_not_merged(change):
    assert not MPVAA(mpvaa.load_config("paper", model=change), 5, 5).merges()
