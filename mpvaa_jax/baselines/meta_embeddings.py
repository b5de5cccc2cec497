"""Autoencoded meta-embeddings of the three view tables (Bollegala and Bao 2018)."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.baselines.fusions import view_tables
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import BATCH, Weights, dense, dense_weights, fit, unit_rows
from mpvaa_jax.baselines.visits import from_code_vectors

Tables = Float[Array, "codes views width"]


def _encode(weights: Weights, tables: Tables) -> list[Array]:
    return [jax.nn.relu(dense(encoder, tables[:, view])) for view, encoder in enumerate(weights["encoders"])]


def meta_embedding(kind: str, weights: Weights, tables: Tables) -> Float[Array, "codes meta"]:
    encoded = _encode(weights, tables)
    return unit_rows(sum(encoded) if kind == "aaeme" else jnp.concatenate(encoded, axis=-1))


def loss(kind: str, weights: Weights, tables: Tables) -> Float[Array, ""]:
    """DAEME decodes each view from its own encoding and pulls the encodings together.

    The others decode every view from the meta-embedding.
    """
    encoded = _encode(weights, tables)
    sources = encoded if kind == "daeme" else [meta_embedding(kind, weights, tables)] * len(encoded)
    errors = [dense(decoder, sources[view]) - tables[:, view] for view, decoder in enumerate(weights["decoders"])]
    errors += [one - other for one, other in itertools.combinations(encoded, 2)] if kind == "daeme" else []
    return jnp.stack([jnp.square(error).sum(axis=-1).mean() for error in errors]).sum()


def _fuse(kind: str, study: Study) -> Embedder:
    tables, rng = view_tables(study, study.width), np.random.default_rng(study.config.seed)
    views = tables.shape[1]
    each = study.width if kind == "aaeme" else math.ceil(study.width / views)
    weights = {
        "encoders": [dense_weights(rng, study.width, each) for _ in range(views)],
        "decoders": [dense_weights(rng, each * (views if kind == "caeme" else 1), study.width) for _ in range(views)],
    }
    weights = fit(study, lambda w, batch: loss(kind, w, batch), weights, lambda rng, part: rng.choice(tables, BATCH))
    return from_code_vectors(study, np.asarray(meta_embedding(kind, weights, jnp.asarray(tables)))[:, : study.width])


def daeme(study: Study) -> Embedder:
    return _fuse("daeme", study)


def caeme(study: Study) -> Embedder:
    return _fuse("caeme", study)


def aaeme(study: Study) -> Embedder:
    return _fuse("aaeme", study)
