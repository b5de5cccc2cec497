"""LSTM-AE (§3.4): for each view, an LSTM autoencoder of the sequence of visits.

A visit enters as the sum of its codes' vectors in that view. A history is the mean of the encoders' last states.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from mpvaa_jax.arrays import round_up
from mpvaa_jax.config import VIEWS
from mpvaa_jax.evaluation.baselines.fusions import concatenate_views, view_tables
from mpvaa_jax.evaluation.baselines.training import RECURRENT_INIT, Weights, fit, recurrent_weights
from mpvaa_jax.evaluation.baselines.visits import CodedVisits, KnownVisits, from_known_visits
from mpvaa_jax.tasks.study import Embedder, Study

_LATEST_VISITS = 8
"""How many visits of a history are read."""
_TRAINING_BATCH_SIZE = 32
_EMBEDDING_BATCH_SIZE = 512


class _Autoencoder(nn.Module):
    """The autoencoder of one view."""

    @nn.compact
    def __call__(
        self, sequences: Float[Array, "batch visits width"], lengths: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch width"], Float[Array, "batch visits width"]]:
        """Gives the encoder's last state, and the visits as rebuilt from that state alone."""
        batch_size, visit_count, width = sequences.shape
        make_cell = functools.partial(nn.OptimizedLSTMCell, width, recurrent_kernel_init=RECURRENT_INIT)
        carry, _ = nn.RNN(make_cell(), return_carry=True)(sequences, seq_lengths=lengths)
        _, last_state = carry
        blank_inputs = jnp.zeros((batch_size, visit_count, 1))
        decoder_states: Any = nn.RNN(make_cell())(blank_inputs, initial_carry=carry)
        return last_state, nn.Dense(width)(decoder_states)


_ViewAutoencoders: Any = nn.vmap(
    _Autoencoder, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=(2, None), out_axes=-2
)
"""An autoencoder with separate weights for each view. Its input and outputs have a views axis before the width."""


def _loss(
    weights: Weights, batch: tuple[Float[Array, "batch visits views width"], Int[Array, " batch"]]
) -> Float[Array, ""]:
    """Averages the squared error of the rebuilt visits over those that are not padding."""
    sequences, lengths = batch
    is_real = jnp.arange(sequences.shape[1])[None] < lengths[:, None]
    _, rebuilt = _ViewAutoencoders().apply(weights, sequences, lengths)
    squared_errors = jnp.square(rebuilt - sequences).sum(axis=(2, 3))
    return (squared_errors * is_real).sum() / is_real.sum()


def _encode(
    weights: Weights, sequences: Float[Array, "batch visits views width"], lengths: Int[Array, " batch"]
) -> Float[Array, "batch width"]:
    last_states, _ = _ViewAutoencoders().apply(weights, sequences, lengths)
    return last_states.mean(axis=1)


def _sequences(
    code_vectors: Float[np.ndarray, "codes views_width"], codes: sparse.csr_array, rows: Int[np.ndarray, "batch visits"]
) -> tuple[Float[np.ndarray, "batch visits views width"], Int[np.ndarray, " batch"]]:
    """Turns rows of `codes`, padded with -1, into sequences of vectors that are padded at the end, and lengths."""
    padding_last = np.argsort(rows < 0, axis=1, kind="stable")
    rows = np.take_along_axis(rows, padding_last, axis=1)
    is_real = rows >= 0
    visit_codes = codes[rows.ravel()]
    # A visit is scaled by its size, so that long ones do not saturate the gates. Padding is scaled to zero.
    scales = is_real.ravel() / np.sqrt(visit_codes.sum(axis=1).clip(1))
    vectors = (visit_codes @ code_vectors) * scales[:, None]
    return vectors.reshape(*rows.shape, len(VIEWS), -1).astype(np.float32), is_real.sum(axis=1)


def _latest_visits(known: KnownVisits) -> Int[np.ndarray, "cuts visits"]:
    """Lists each history's latest visits as rows of `known.codes`, padded at the front with -1."""
    starts = known.bounds[:-1, None]
    stops = known.bounds[1:, None]
    rows = stops - np.arange(_LATEST_VISITS, 0, -1)
    return np.where(rows >= starts, rows, -1)


def _whole_batches(rows: Int[np.ndarray, "cuts visits"]) -> Int[np.ndarray, "batches batch visits"]:
    """Repeats histories to fill the last batch, so that only one shape is compiled."""
    padded = np.resize(rows, (round_up(len(rows), _EMBEDDING_BATCH_SIZE), _LATEST_VISITS))
    return padded.reshape(-1, _EMBEDDING_BATCH_SIZE, _LATEST_VISITS)


def lstm_ae(study: Study) -> Embedder:
    """Fits LSTM-AE, the only baseline whose vectors depend on the order of the visits."""
    visits = CodedVisits.of(study)
    code_vectors = concatenate_views(view_tables(study, study.width))

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        last_visits = visits.draw(rng, part, _TRAINING_BATCH_SIZE)
        return _sequences(code_vectors, visits.codes, visits.leading_up_to(last_visits, _LATEST_VISITS))

    example_batch = sample(np.random.default_rng(0), "train")
    weights = recurrent_weights(_ViewAutoencoders(), study.config.seed, *example_batch)
    weights = fit(study, _loss, weights, sample)
    encode = jax.jit(_encode)

    def embed(known: KnownVisits) -> Float[np.ndarray, "cuts width"]:
        rows = _latest_visits(known)
        vectors = []
        for batch_rows in _whole_batches(rows):
            sequences, lengths = _sequences(code_vectors, known.codes, batch_rows)
            vectors.append(encode(weights, sequences, lengths))
        return np.concatenate(vectors)[: len(rows)]

    return from_known_visits(study, embed)
