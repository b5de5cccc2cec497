"""The next-visit loss, the forecast and the variance scaler, with weights set by hand and answers worked out."""

from math import log, sqrt

import jax
import numpy as np
import pytest

from mpvaa_jax.model.counts import Forecast, VarianceScaler
from mpvaa_jax.recipes.history.losses import next_visit_loss
from mpvaa_jax.recipes.history.packing import Layout, blank

CODES = 4
LAYOUT = Layout(slots=3, tokens=10, visits=6, features=1, groups=1, classes=1, edges=1, pairs=1, targets=6)
SPEEDUP = 5
"""What the stored gates and the stored log deviation are multiplied by. Checkpoints depend on it."""


def row_with(layout=LAYOUT, **columns):
    """A blank row, some of whose columns start with the given values. The rest of each is real padding."""
    batch = blank(layout)
    for name, values in columns.items():
        getattr(batch, name)[: len(values)] = values
    return batch


SHARES = np.array([[1 / 2, 1 / 4, 1 / 8, 1 / 8], [0.1, 0.2, 0.3, 0.4], [0.7, 0.1, 0.1, 0.1]], np.float32)
LOGITS = np.log(SHARES) + np.float32([[3], [-1], [0]])
"""Their softmax is SHARES, whatever is added to a row."""


def loss_and_gradient(batch):
    return jax.value_and_grad(next_visit_loss)(LOGITS, batch)


def test_the_codes_of_a_next_visit_share_its_weight_and_histories_add_up():
    loss, gradient = loss_and_gradient(row_with(target_slot=[0, 0, 1, 2, 2, 2], target=[1, 2, 3, 0, 1, 2]))
    assert loss == pytest.approx((log(4) + log(8)) / 2 - log(0.4) - (log(0.7) + 2 * log(0.1)) / 3, rel=1e-5)
    wanted_shares = [[0, 1 / 2, 1 / 2, 0], [0, 0, 0, 1], [1 / 3, 1 / 3, 1 / 3, 0]]
    np.testing.assert_allclose(gradient, SHARES - wanted_shares, atol=1e-6)


@pytest.mark.parametrize("targets", [1, 6])
def test_padding_is_no_target_of_the_last_slot(targets):
    batch = row_with(LAYOUT._replace(targets=targets), target_slot=[2], target=[3])
    assert next_visit_loss(LOGITS, batch) == pytest.approx(log(10), rel=1e-5)


def test_a_history_with_no_next_visit_adds_no_loss_and_no_gradient():
    loss, gradient = loss_and_gradient(row_with(target_slot=[1], target=[1]))
    assert loss == pytest.approx(log(5), rel=1e-5)
    np.testing.assert_allclose(gradient, [[0, 0, 0, 0], [0.1, -0.8, 0.3, 0.4], [0, 0, 0, 0]], atol=1e-6)

    loss, gradient = loss_and_gradient(row_with())
    assert loss == 0
    np.testing.assert_array_equal(gradient, 0)


def test_a_repeated_target_counts_once():
    """Several codes that the vocabulary lacks all become the unknown code, 0."""
    batch = row_with(target_slot=[0, 0, 0, 0], target=[0, 0, 0, 2])
    assert next_visit_loss(LOGITS, batch) == pytest.approx((log(2) + log(8)) / 2, rel=1e-5)


def two_histories():
    """Slot 0 has the visits {1, 2}, {1}, {1} and {1, 3}. Slot 1 has the one visit {2}, and slot 2 is empty."""
    return row_with(
        code=[1, 2, 1, 1, 1, 3, 2],
        slot=[0, 0, 0, 0, 0, 0, 1],
        visit=[0, 0, 1, 2, 3, 3, 4],
        repeats=[4, 1, 4, 4, 4, 1, 1],
        visit_slot=[0, 0, 0, 0, 1],
        recency=[3, 2, 1, 0, 0],
    )


LEARNED = np.float32([[1, 2], [-1, 0], [0, 0]])
HEAD = {"kernel": np.float32([[1, 0, 2, -1], [0, 3, 1, 1]]), "bias": np.float32([0.5, 0, 0, -2])}
HEAD_LOGITS = np.array([[1.5, 6, 4, -1], [-0.5, 0, -2, -1], [0.5, 0, 0, -2]])
EVER = np.array([[0, sqrt(log(5) / 2), sqrt(log(2) / 2), sqrt(log(2) / 2)], [0, 0, sqrt(log(2)), 0], [0, 0, 0, 0]])
"""sqrt(log(1 + count) / sqrt(visits)) for each code of `two_histories`."""
LATEST = np.array([[0, 1 / 2, 0, 1 / 2], [0, 0, 1, 0], [0, 0, 0, 0]])
"""1 / sqrt(visits) for each code of their latest visits."""


def forecast(ever_gate=0, latest_gate=0, code_gate=(0, 0, 0, 0)):
    params = {
        "head": HEAD,
        "gate": np.float32([ever_gate, latest_gate]) / SPEEDUP,
        "code_gate": np.float32(code_gate) / SPEEDUP,
    }
    return Forecast(CODES).apply({"params": params}, LEARNED, two_histories())


def test_with_its_gates_shut_the_forecast_is_a_linear_head():
    np.testing.assert_allclose(forecast(), HEAD_LOGITS, atol=1e-6)


def test_the_first_gate_copies_each_code_of_a_history_by_its_count():
    np.testing.assert_allclose(forecast(ever_gate=2), HEAD_LOGITS + 2 * EVER, atol=1e-5)


def test_the_second_gate_copies_the_latest_visit_alone():
    np.testing.assert_allclose(forecast(latest_gate=3), HEAD_LOGITS + 3 * LATEST, atol=1e-5)


def test_a_codes_own_gate_corrects_the_first_gate_only_where_a_history_has_the_code():
    logits = forecast(ever_gate=2, latest_gate=3, code_gate=[7, 1, -2, 0])
    np.testing.assert_allclose(logits, HEAD_LOGITS + [9, 3, 0, 2] * EVER + 3 * LATEST, atol=1e-5)


def test_a_new_forecast_already_favours_a_historys_own_codes():
    no_vector = np.zeros_like(LEARNED)
    logits, _ = Forecast(CODES).init_with_output(jax.random.key(0), no_vector, two_histories())
    np.testing.assert_allclose(logits, 1.5 * (EVER + LATEST), atol=1e-5)


VECTORS = np.float32([[4, 2], [-2, 2], [1, 6], [1, -2], [500, -500]])
FILLED = np.array([True, True, True, True, False])
MEAN = [1, 2]
TOTAL_VARIANCE = (9 + 9 + 16 + 16) / 4


def scaler_params(mean, deviation):
    return {"mean": np.float32(mean), "log_deviation": np.array(log(deviation) / SPEEDUP, np.float32)}


def scaler_loss(params, vectors=VECTORS):
    return VarianceScaler(2).apply({"params": params}, vectors, FILLED, method="loss")


def scaler_factor(params):
    return VarianceScaler(2).apply({"params": params}, method="factor")


def test_the_scalers_loss_is_zero_and_its_gradient_is_a_gaussians():
    params = scaler_params(mean=[0, 0], deviation=2)
    loss, (gradient, vector_gradient) = jax.value_and_grad(scaler_loss, argnums=(0, 1))(params, VECTORS)
    assert scaler_factor(params) == pytest.approx(1 / 2)
    assert loss == 0
    np.testing.assert_array_equal(vector_gradient, 0)
    # The four filled slots sum to (4, 8), and their squared lengths to 70. The loss has a weight of 0.01.
    np.testing.assert_allclose(gradient["mean"], [-0.01 * 4 / 2**2, -0.01 * 8 / 2**2], rtol=1e-5)
    assert gradient["log_deviation"] == pytest.approx(0.01 * SPEEDUP * (4 - 70 / 2**2), rel=1e-5)


def test_the_scaler_rests_at_the_mean_and_the_variance_of_the_filled_slots():
    gradient = jax.grad(scaler_loss)(scaler_params(MEAN, sqrt(TOTAL_VARIANCE)))
    np.testing.assert_allclose(gradient["mean"], 0, atol=1e-6)
    np.testing.assert_allclose(gradient["log_deviation"], 0, atol=1e-6)


@pytest.mark.parametrize("deviation", [1, 20])
def test_gradient_descent_scales_the_total_variance_to_one_from_either_side(deviation):
    def descend(_, params):
        return jax.tree.map(lambda value, slope: value - 0.2 * slope, params, jax.grad(scaler_loss)(params))

    params = jax.lax.fori_loop(0, 20_000, descend, scaler_params([0, 0], deviation))
    scaled = VECTORS[FILLED] * scaler_factor(params)
    assert scaled.var(axis=0).sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(params["mean"], MEAN, atol=1e-3)
