"""Estimates each event's Shapley value: what it adds to a score, on average over the orders in which events could come.

An item is all the events of one code or lab within one visit. A walk starts from a history that has only the
measurements, each at a typical value. It adds the items in a random order, and the events of each item in a random
order too. After each step the partial history is embedded for real, and the events that were just added are credited
with the change. An item's events come in together, so their values add up to the item's own Shapley value (Owen 1977).
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.recipes.explaining import Items

_LONGEST_WALK = 192
"""A longer history's items are added several at a time, and share the change."""
_STEPS_WITHIN_ITEMS = 320
"""How many further steps may divide items into their events. Beyond that, a few events at a time share the change."""


def _step_counts(items: Items) -> Int[np.ndarray, " items"]:
    """Says in how many steps each item is added."""
    further_events = np.bincount(items.row_item) - 1
    if len(further_events) > _LONGEST_WALK:
        return np.ones_like(further_events)
    return 1 + further_events * min(_STEPS_WITHIN_ITEMS, further_events.sum()) // max(1, further_events.sum())


def _draw_walks(items: Items, orders: int, seed: int) -> tuple[Int[np.ndarray, "orders rows"], int]:
    """Draws the step at which each row joins each walk, and counts the steps.

    A walk is followed by its reverse, which lowers the variance.
    """
    rng = np.random.default_rng(seed)
    item = items.row_item
    sizes = np.bincount(item)
    counts = _step_counts(items)
    total = int(counts.sum())
    walks: list[np.ndarray] = []
    while len(walks) < orders:
        rank = rng.permutation(len(counts))
        first_step = offsets(counts[np.argsort(rank)])[rank]
        turn = pd.Series(rng.random(len(item))).groupby(item).rank(method="first").to_numpy(int) - 1
        forward = first_step[item] + turn * counts[item] // sizes[item]
        walks += [forward, total - 1 - forward]
    steps = _LONGEST_WALK if len(counts) > _LONGEST_WALK else total
    return np.array(walks[:orders]) * steps // total, steps


def _partial_histories(
    model: Model,
    history: Batches,
    items: Items,
    joins_at: Int[np.ndarray, "orders rows"],
    steps: int,
) -> Batches:
    """Packs the history as it stands after each step of each walk, walk by walk."""
    orders = len(joins_at)
    # Rows that the model does not read join after the last step, which is never. The last column stands for all
    # of those that lie beyond the ones that it reads.
    unread_row = items.rows.max() + 1
    row_joins_at = np.full((orders, unread_row + 1), steps)
    row_joins_at[:, items.rows] = joins_at

    def has_joined(cut: Int[np.ndarray, " rows"], row: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        order, step = np.divmod(cut, steps)
        return row_joins_at[order, row.clip(max=unread_row)] <= step

    copies = orders * steps
    cuts = history.cuts[np.zeros(copies, int)]
    return model.recipe.batches(history.encoded, cuts, pd.RangeIndex(copies), keep=has_joined)


def _share_gains(
    scores: Float[np.ndarray, "orders steps"], joins_at: Int[np.ndarray, "orders rows"], items: Items
) -> Float[np.ndarray, " rows"]:
    """Shares each step's change of score among the rows that joined at it, and averages over the walks."""
    gains = np.diff(scores, axis=1, prepend=0)
    # The first item of an empty history gains what any history would. All share that, or luck would decide who gets it.
    common_gain = gains[:, 0].mean() if np.isnan(items.row_typical).all() else 0.0
    gains[:, 0] -= common_gain

    share_of_item = 1 / np.bincount(items.row_item)[items.row_item]
    credits = []
    for step_gains, row_steps in zip(gains, joins_at, strict=True):
        step_sizes = np.bincount(row_steps, share_of_item)
        credits.append(step_gains[row_steps] * share_of_item / step_sizes[row_steps])
    return np.mean(credits, axis=0) + common_gain * share_of_item / len(items.keys)


def shapley_values(
    model: Model,
    history: Batches,
    items: Items,
    score: Callable[[Batches], Float[np.ndarray, " histories"]],
    orders: int,
    seed: int,
) -> Float[np.ndarray, " rows"]:
    """Divides a score that is 0 where a walk starts among `items.rows`. The shares add up, however few the walks."""
    joins_at, steps = _draw_walks(items, orders, seed)
    partial_histories = _partial_histories(model, history, items, joins_at, steps)
    scores = score(partial_histories)
    return _share_gains(scores.reshape(orders, steps), joins_at, items)
