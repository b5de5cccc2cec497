"""Estimates each code's Shapley value: what it adds to a score, on average over the orders in which codes could come.

A walk starts from an empty history and adds its tokens in a random order. After each step the partial history is
embedded for real, with graphs of its own, and the tokens that were just added are credited with the change.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.embedding import Batches, Model

_LONGEST_WALK = 192
"""A longer history's codes are added several at a time, and share the change."""


def _draw_ranks(tokens: int, orders: int, seed: int) -> Int[np.ndarray, "orders tokens"]:
    """Draws each token's place in each order. An order is followed by its reverse, which lowers the variance."""
    rng = np.random.default_rng(seed)
    ranks: list[np.ndarray] = []
    while len(ranks) < orders:
        forward = rng.permutation(tokens)
        backward = tokens - 1 - forward
        ranks += [forward, backward]
    return np.array(ranks[:orders])


def _partial_histories(
    model: Model,
    history: Batches,
    token_rows: Int[np.ndarray, " tokens"],
    joins_at: Int[np.ndarray, "orders tokens"],
    steps: int,
) -> Batches:
    """Packs the history as it stands after each step of each walk, walk by walk."""
    orders = len(joins_at)
    # Tokens that the model does not read join after the last step, which is never.
    row_joins_at = np.full((orders, len(history.timeline.tokens.value)), steps)
    row_joins_at[:, token_rows] = joins_at

    def has_joined(cut: Int[np.ndarray, " rows"], row: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        order, step = np.divmod(cut, steps)
        return row_joins_at[order, row] <= step

    copies = orders * steps
    cuts = history.cuts[np.zeros(copies, int)]
    return model.recipe.batches(history.timeline, cuts, pd.RangeIndex(copies), keep=has_joined)


def _share_gains(
    scores: Float[np.ndarray, "orders steps"], joins_at: Int[np.ndarray, "orders tokens"]
) -> Float[np.ndarray, " tokens"]:
    """Shares each step's change of score among the tokens that joined at it, and averages over the walks."""
    gains = np.diff(scores, axis=1, prepend=0)
    # Whichever code comes first gains what any history would. All share that, or luck would decide who gets it.
    common_gain = gains[:, 0].mean()
    gains[:, 0] -= common_gain

    credits = []
    for step_gains, token_steps in zip(gains, joins_at, strict=True):
        step_sizes = np.bincount(token_steps)
        credits.append(step_gains[token_steps] / step_sizes[token_steps])
    token_count = joins_at.shape[1]
    return np.mean(credits, axis=0) + common_gain / token_count


def shapley_values(
    model: Model,
    history: Batches,
    token_rows: Int[np.ndarray, " tokens"],
    direction: Float[np.ndarray, " width"],
    orders: int,
    seed: int,
) -> Float[np.ndarray, " tokens"]:
    """Estimates what each token of one history adds to the dot product of its vector with a direction.

    Args:
        model: The model that embeds the history.
        history: Batches of that history alone.
        token_rows: The rows of `history.timeline.tokens` that the model reads, [tokens].
        direction: The weights of the score, [width].
        orders: How many walks to average over.
        seed: The seed of their orders.

    Returns:
        The estimates, [tokens]. They add up to the dot product, however few the walks.
    """
    token_count = len(token_rows)
    steps = min(token_count, _LONGEST_WALK)
    joins_at = _draw_ranks(token_count, orders, seed) * steps // token_count
    partial_histories = _partial_histories(model, history, token_rows, joins_at, steps)
    scores = model.vectors(partial_histories) @ direction
    return _share_gains(scores.reshape(orders, steps), joins_at)
