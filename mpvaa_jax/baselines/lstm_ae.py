"""LSTM-AE: for each view, an LSTM autoencoder of the sequence of visits. A history is the mean of the views' states."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mpvaa_jax.baselines.fusions import view_tables
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import RECURRENT, Weights, fit, recurrent_weights
from mpvaa_jax.baselines.visits import Known, Visits, over_histories

_VISITS = 8
"""Only the latest visits are read."""
_BATCH = 32
_EMBED_BATCH = 512


class _Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "batch visits width"], lengths: Int[Array, " batch"]) -> tuple[Array, Array]:
        """The encoder's last state, and the visits rebuilt from that state alone."""
        width = x.shape[-1]
        cell = functools.partial(nn.OptimizedLSTMCell, width, recurrent_kernel_init=RECURRENT)
        carry, _ = nn.RNN(cell(), return_carry=True)(x, seq_lengths=lengths)
        states: Any = nn.RNN(cell())(jnp.zeros((*x.shape[:2], 1)), initial_carry=carry)
        return carry[1], nn.Dense(width)(states)


_PerView: Any = nn.vmap(_Autoencoder, {"params": 0}, {"params": True}, in_axes=(2, None), out_axes=-2)


def _loss(weights: Weights, batch: tuple[Array, Array]) -> Float[Array, ""]:
    x, lengths = batch
    real = jnp.arange(x.shape[1])[None] < lengths[:, None]
    return (jnp.square(_PerView().apply(weights, x, lengths)[1] - x).sum(axis=(2, 3)) * real).sum() / real.sum()


def lstm_ae(study: Study) -> Embedder:
    visits, tables = Visits.of(study), view_tables(study, study.width)
    flat = tables.reshape(len(tables), -1)

    def sequences(codes: Any, rows: Int[np.ndarray, "batch visits"]) -> tuple[np.ndarray, np.ndarray]:
        """Rows of -1 go to the end. A visit is scaled by its size, so that long ones do not saturate the gates."""
        rows = np.take_along_axis(rows, np.argsort(rows < 0, axis=1, kind="stable"), 1)
        hot = codes[rows.ravel()]
        x = (hot @ flat) * ((rows.ravel() >= 0) / np.sqrt(hot.sum(axis=1).clip(1)))[:, None]
        return x.reshape(*rows.shape, *tables.shape[1:]).astype(np.float32), (rows >= 0).sum(axis=1)

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, np.ndarray]:
        return sequences(visits.codes, visits.leading_up_to(visits.draw(rng, part, _BATCH), _VISITS))

    weights = recurrent_weights(_PerView(), study.config.seed, *sample(np.random.default_rng(0), "train"))
    weights = fit(study, _loss, weights, sample)
    encode = jax.jit(lambda weights, *batch: _PerView().apply(weights, *batch)[0].mean(axis=1))

    def embed(known: Known) -> np.ndarray:
        rows = known.first[1:, None] - np.arange(_VISITS, 0, -1)
        padded = np.resize(
            np.where(rows >= known.first[:-1, None], rows, -1),
            (len(rows) + -len(rows) % _EMBED_BATCH, _VISITS),
        )
        return np.concatenate(
            [encode(weights, *sequences(known.codes, some)) for some in padded.reshape(-1, _EMBED_BATCH, _VISITS)]
        )[: len(rows)]

    return over_histories(study, embed)
