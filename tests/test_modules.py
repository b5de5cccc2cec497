"""The modules alone, on data that is not medical."""

import functools

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

from mpvaa_jax.model import GCN, Encoder, MixedPooling, MultiHeadAttention, MultiViewDecoder, attend
from mpvaa_jax.model.attention import Compute
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.model.pooling import draw_mix
from mpvaa_jax.views import Edges

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("causal", "window"), [(False, 0), (True, 0), (False, 3), (True, 5)])
def test_blocked_attention_and_its_gradients_match_a_masked_softmax(causal, window):
    segment = np.repeat([0, 1, 2, 3, -1], [1, 21, 4, 13, 6])
    query, key = np.indices((45, 45))
    mask = (segment[query] == segment[key]) & (segment[query] >= 0)
    mask |= query == key
    if causal:
        mask &= key <= query
    if window:
        mask &= abs(query - key) <= window

    def plain(q, k, v):
        scores = jnp.einsum("qhd,khd->hqk", q, k) / 2
        weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
        return jnp.einsum("hqk,khd->qhd", weights, v)

    def blocked(q, k, v):
        return attend(q, k, v, segment, causal=causal, window=window, compute=Compute(kernel="blocked", block=8))

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(attention):
        attended, backward = jax.vjp(attention, *normal(3, 45, 2, 4))
        return [attended, *backward(normal(45, 2, 4, seed=1))]

    np.testing.assert_allclose(with_gradients(blocked), with_gradients(plain), atol=1e-5)


def test_a_token_with_a_count_is_attended_to_as_its_copies_are():
    counts = np.array([3, 1, 2, 7, 1])
    segment = np.array([0, 0, 0, 1, 1])
    inputs = normal(3, 5, 2, 4)
    copies = attend(*inputs.repeat(counts, axis=1), segment.repeat(counts))
    counted = attend(*inputs, segment, counts=counts.astype(float))
    np.testing.assert_allclose(counted.repeat(counts, axis=0), copies, atol=1e-5)


def test_windowed_attention_takes_memory_linear_in_the_length():
    def memory(tokens):
        x = jax.ShapeDtypeStruct((tokens, 16), jnp.float32)
        encoder = Encoder(heads=2, window=32)
        params = jax.eval_shape(encoder.init, KEY, x)
        gradient = jax.jit(jax.grad(lambda params, x: encoder.apply(params, x).sum()))
        return gradient.lower(params, x).compile().memory_analysis().temp_size_in_bytes

    assert memory(4096) < 4.5 * memory(1024)


def test_pooling_on_a_worked_example():
    x = jnp.array([[1.0, -2], [3, -6], [5, 7], [99, 99]])
    segment = jnp.array([0, 0, 1, -1])

    def pool(kind):
        return MixedPooling(kind).apply({}, x, segment, jnp.array([0.25, 1, 0.5])).tolist()

    assert pool("mixed") == [[2.25, -3.5], [5, 7], [0, 0]]
    assert pool("concat")[0] == [3, -2, 2, -4]
    assert pool("last") == [[3, -6], [5, 7], [0, 0]]
    assert (pool("mean")[0], pool("max")[0]) == ([2, -4], [3, -2])


def test_lambda_depends_on_the_key_and_the_patient_alone():
    patients = jnp.arange(2000, dtype=jnp.uint32)
    mix = draw_mix(KEY, patients)
    np.testing.assert_array_equal(draw_mix(jax.random.key(0), patients[::-1]), mix[::-1])
    assert not np.any(draw_mix(jax.random.key(1), patients) == mix)
    per_quarter, _ = np.histogram(mix, 4, (0, 1))
    assert per_quarter.min() > 430


def test_no_decoder_position_depends_on_its_own_or_a_later_input():
    decoder = MultiViewDecoder(heads=2, layers=2, scaled_gate=True, compute=Compute(kernel="blocked", block=4))
    x = normal(10, 8)
    fused = normal(2, 8)
    segment = np.repeat([0, 1], [6, 4])
    params = jax.jit(decoder.init)(KEY, x, fused, segment)
    jacobian = jax.jit(jax.jacrev(lambda x: decoder.apply(params, x, fused, segment)))(x)
    reach = np.abs(jacobian).sum(axis=(1, 3))
    output, source = np.indices((10, 10))
    np.testing.assert_array_equal(reach > 0, (source < output) & (segment[source] == segment[output]))


def test_the_first_gradient_of_a_deep_decoder_is_of_ordinary_size():
    decoder = MultiViewDecoder(heads=2, layers=3)
    x = normal(5, 16)
    fused = normal(1, 16)
    params = jax.jit(decoder.init)(KEY, x, fused)

    def loss(params):
        return (decoder.apply(params, x, fused) * normal(5, 16, seed=1)).mean()

    gradients = jax.jit(jax.grad(loss))(params)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradients)) < 10


def test_gcn_matches_jraphs_graph_convolution():
    upper = np.triu(np.random.default_rng(0).random((70, 70)) < 0.4, 1)
    senders, receivers = np.nonzero(upper | upper.T)
    graph = jraph.GraphsTuple(normal(70, 5), None, receivers, senders, None, np.array([70]), np.array([len(senders)]))
    params = GCN(6).init(KEY, graph)

    def layer(graph, name):
        return jraph.GraphConvolution(lambda x: x @ params["params"][name], add_self_edges=True)(graph)

    hidden = layer(graph, "w0")
    expected = jax.nn.softmax(layer(hidden._replace(nodes=jax.nn.relu(hidden.nodes)), "w1").nodes)
    np.testing.assert_allclose(GCN(6).apply(params, graph), expected, atol=1e-6)


def test_sums_along_edges_have_the_gradient_of_the_matrix_and_stay_exact_at_a_hub():
    rng = np.random.default_rng(0)
    matrix = np.zeros((5, 9))
    edges = Edges(rng.integers(9, size=2500), rng.integers(5, size=2500), normal(2500, 1), 2500)
    np.add.at(matrix, (edges.receivers, edges.senders), edges.weights[:, 0])
    gradient = jax.grad(lambda x: (gather_sum(x, edges, 5)[:, 0] * normal(5, 3)).sum())(normal(9, 1, 3))
    np.testing.assert_allclose(gradient[:, 0], matrix.T @ normal(5, 3), atol=1e-3)
    hub = Edges(np.zeros(3000, int), np.zeros(3000, int), np.ones((3000, 1), np.float32), 3000)
    assert gather_sum(jnp.ones((1, 1, 1), jnp.bfloat16), hub, 1).item() == 3000


def test_attention_without_positions_follows_a_permutation_and_checks_its_width():
    x = normal(7, 8)
    attention = MultiHeadAttention(heads=2)
    order = np.random.default_rng(0).permutation(7)
    params = attention.init(KEY, x)
    np.testing.assert_allclose(attention.apply(params, x[order]), attention.apply(params, x)[order], atol=1e-5)
    with pytest.raises(ValueError, match=r"width \(8\).*heads \(3\)"):
        MultiHeadAttention(heads=3).init(KEY, x)
