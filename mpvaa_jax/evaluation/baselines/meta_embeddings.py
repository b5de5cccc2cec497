"""DAEME, CAEME and AAEME (§3.4): autoencoded meta-embeddings of the three view tables (Bollegala and Bao 2018).

Each view has an encoder and a decoder. The three variants differ in how the encodings are joined into a code's
meta-embedding, and in what the decoders read:

| Variant | Meta-embedding | A decoder reads |
|---|---|---|
| DAEME | The encodings side by side | Its view's encoding |
| CAEME | The encodings side by side | The meta-embedding |
| AAEME | The sum of the encodings | The meta-embedding |
"""

import functools
import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.evaluation.baselines.fusions import view_tables
from mpvaa_jax.evaluation.baselines.training import BATCH_SIZE, Weights, dense, dense_weights, fit, unit_rows
from mpvaa_jax.evaluation.baselines.visits import from_code_vectors
from mpvaa_jax.tasks.study import Embedder, Study

Variant = Literal["daeme", "caeme", "aaeme"]
Tables = Float[Array, "codes views width"]


def _encode_views(weights: Weights, tables: Tables) -> list[Float[Array, "codes encoded"]]:
    return [jax.nn.relu(dense(encoder, tables[:, view])) for view, encoder in enumerate(weights["encoders"])]


def meta_embedding(variant: Variant, weights: Weights, tables: Tables) -> Float[Array, "codes meta"]:
    """Joins each code's views into one vector."""
    encodings = _encode_views(weights, tables)
    if variant == "aaeme":
        return unit_rows(sum(encodings))
    return unit_rows(jnp.concatenate(encodings, axis=-1))


def loss(variant: Variant, weights: Weights, tables: Tables) -> Float[Array, ""]:
    """Scores how well the decoders rebuild the views. DAEME also pulls the views' encodings together."""
    if variant == "daeme":
        decoder_inputs = _encode_views(weights, tables)
    else:
        decoder_inputs = [meta_embedding(variant, weights, tables)] * len(weights["decoders"])
    errors = []
    for view, decoder in enumerate(weights["decoders"]):
        errors.append(dense(decoder, decoder_inputs[view]) - tables[:, view])
    if variant == "daeme":
        for first, second in itertools.combinations(decoder_inputs, 2):
            errors.append(first - second)
    squared_errors = [jnp.square(error).sum(axis=-1).mean() for error in errors]
    return jnp.stack(squared_errors).sum()


def _initial_weights(variant: Variant, views: int, width: int, seed: int) -> Weights:
    """Sizes the encodings so that the meta-embedding is at least `width` wide."""
    rng = np.random.default_rng(seed)
    encoding_width = width if variant == "aaeme" else math.ceil(width / views)
    decoder_input_width = encoding_width * views if variant == "caeme" else encoding_width
    return {
        "encoders": [dense_weights(rng, width, encoding_width) for _ in range(views)],
        "decoders": [dense_weights(rng, decoder_input_width, width) for _ in range(views)],
    }


def _fit_autoencoder(variant: Variant, study: Study) -> Embedder:
    tables = view_tables(study, study.width)

    # The examples are codes and not patients, so training and validation draw from the same ones.
    def sample(rng: np.random.Generator, part: str) -> Float[np.ndarray, "batch views width"]:
        return rng.choice(tables, BATCH_SIZE)

    weights = _initial_weights(variant, views=tables.shape[1], width=study.width, seed=study.config.seed)
    weights = fit(study, functools.partial(loss, variant), weights, sample)
    vectors = np.asarray(meta_embedding(variant, weights, jnp.asarray(tables)))
    return from_code_vectors(study, vectors[:, : study.width])


def daeme(study: Study) -> Embedder:
    """Fits the decoupled autoencoded meta-embedding."""
    return _fit_autoencoder("daeme", study)


def caeme(study: Study) -> Embedder:
    """Fits the concatenated autoencoded meta-embedding."""
    return _fit_autoencoder("caeme", study)


def aaeme(study: Study) -> Embedder:
    """Fits the averaged autoencoded meta-embedding."""
    return _fit_autoencoder("aaeme", study)
