"""The steps of fine-tuning: labelled cases as rows for each device. They are a pure function of the seed."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.prediction.cases import EmbeddedCases
from mpvaa_jax.recipes.protocol import AnyBatch, Round, Work

LOSS = "label"
_FEWEST_ROWS = 4
"""A step has at least this many rows, since short rows are quicker."""


class LabelledRow(NamedTuple):
    """One of the model's batches, with what its slots should predict.

    Attributes:
        batch: The batch.
        targets: What `FileKind.loss_targets` gave for each slot's case, [slots, targets].
        counts: Which slots count, [slots].
    """

    batch: AnyBatch
    targets: Shaped[np.ndarray, "*slots targets"]
    counts: Shaped[np.ndarray, "*slots"]


def _work(rows: list[LabelledRow]) -> Work:
    """Deals a step's rows to the devices. A device that is left without one repeats a row, which does not count."""
    devices = jax.local_device_count()
    by_shape: dict[str, list[LabelledRow]] = {}
    for row in rows:
        by_shape.setdefault(str(jax.tree.map(np.shape, row)), []).append(row)
    rounds = []
    for alike in by_shape.values():
        filler = alike[0]._replace(counts=np.zeros_like(alike[0].counts))
        for first in range(0, len(alike), devices):
            dealt = [*alike[first : first + devices], *[filler] * devices][:devices]
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves)[:, None], *dealt)
            rounds.append(Round(stacked, np.zeros((devices, 1), np.int32)))
    cases = sum(int(row.counts.sum()) for row in rows)
    return Work(rounds, {LOSS: cases}, cases)


def epoch_steps(
    model: Model, cases: EmbeddedCases, targets: Float[np.ndarray, "train targets"], config: Config, epoch: int
) -> Iterator[Work]:
    """Packs every training case once, in an order that follows from the seed and the epoch."""
    cuts = cases.cuts("train")
    order = np.random.default_rng([config.seed, epoch]).permutation(len(cuts))
    row_size = max(1, config.fit.batch_size // max(_FEWEST_ROWS, jax.local_device_count()))
    batches = model.recipe.batches(
        cases.histories.timeline, cuts, pd.RangeIndex(len(cuts)), order=order, batch_size=row_size
    )
    step_of_case = np.argsort(order) // config.fit.batch_size
    for _, of_step in itertools.groupby(batches, lambda batch: step_of_case[batch.index[batch.mask][0]]):
        yield _work([LabelledRow(batch, targets[batch.index].astype(np.float32), batch.mask) for batch in of_step])
