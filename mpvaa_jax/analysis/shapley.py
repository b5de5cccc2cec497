"""Estimates each item's Shapley value: what it adds to a score, on average over the orders in which items could come.

An item is a code or another kind of event, within one visit. A walk starts from an empty history and adds its items in
a random order. After each step the partial history is embedded for real, and the items that were just added are
credited with the change.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.recipes.explaining import Items

_LONGEST_WALK = 192
"""A longer history's items are added several at a time, and share the change."""


def _draw_ranks(items: int, orders: int, seed: int) -> Int[np.ndarray, "orders items"]:
    """Draws each item's place in each order. An order is followed by its reverse, which lowers the variance."""
    rng = np.random.default_rng(seed)
    ranks: list[np.ndarray] = []
    while len(ranks) < orders:
        forward = rng.permutation(items)
        backward = items - 1 - forward
        ranks += [forward, backward]
    return np.array(ranks[:orders])


def _partial_histories(
    model: Model,
    history: Batches,
    items: Items,
    joins_at: Int[np.ndarray, "orders items"],
    steps: int,
) -> Batches:
    """Packs the history as it stands after each step of each walk, walk by walk."""
    orders = len(joins_at)
    # Rows that the model does not read join after the last step, which is never. The last column stands for all
    # of those that lie beyond the ones that it reads.
    unread_row = items.rows.max() + 1
    row_joins_at = np.full((orders, unread_row + 1), steps)
    row_joins_at[:, items.rows] = joins_at[:, items.row_item]

    def has_joined(cut: Int[np.ndarray, " rows"], row: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        order, step = np.divmod(cut, steps)
        return row_joins_at[order, row.clip(max=unread_row)] <= step

    copies = orders * steps
    cuts = history.cuts[np.zeros(copies, int)]
    return model.recipe.batches(history.timeline, cuts, pd.RangeIndex(copies), keep=has_joined)


def _share_gains(
    scores: Float[np.ndarray, "orders steps"], joins_at: Int[np.ndarray, "orders items"]
) -> Float[np.ndarray, " items"]:
    """Shares each step's change of score among the items that joined at it, and averages over the walks."""
    gains = np.diff(scores, axis=1, prepend=0)
    # Whichever item comes first gains what any history would. All share that, or luck would decide who gets it.
    common_gain = gains[:, 0].mean()
    gains[:, 0] -= common_gain

    credits = []
    for step_gains, item_steps in zip(gains, joins_at, strict=True):
        step_sizes = np.bincount(item_steps)
        credits.append(step_gains[item_steps] / step_sizes[item_steps])
    item_count = joins_at.shape[1]
    return np.mean(credits, axis=0) + common_gain / item_count


def shapley_values(
    model: Model,
    history: Batches,
    items: Items,
    direction: Float[np.ndarray, " width"],
    orders: int,
    seed: int,
) -> Float[np.ndarray, " items"]:
    """Estimates what each item of one history adds to the dot product of its vector with a direction.

    Args:
        model: The model that embeds the history.
        history: Batches of that history alone.
        items: What the model reads of it, which must be something.
        direction: The weights of the score, [width].
        orders: How many walks to average over.
        seed: The seed of their orders.

    Returns:
        The estimates, [items]. They add up to the dot product, however few the walks.
    """
    item_count = len(items.keys)
    steps = min(item_count, _LONGEST_WALK)
    joins_at = _draw_ranks(item_count, orders, seed) * steps // item_count
    partial_histories = _partial_histories(model, history, items, joins_at, steps)
    scores = model.vectors(partial_histories) @ direction
    return _share_gains(scores.reshape(orders, steps), joins_at)
