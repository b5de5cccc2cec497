"""Counts what a step computes, and how much of that is useful, from its trace and from some packed steps."""

import dataclasses
import math
import re
import time
from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpvaa_jax.planning.compiling import IN_ATTENTION, Step
from mpvaa_jax.recipes.protocol import Feed, Round
from mpvaa_jax.training.shares import completed, counts_of

_FEWEST_FOR_A_VECTOR = 8
"""A gather or a scatter of shorter slices than this moves its numbers about one by one."""


class Sample(NamedTuple):
    """What the first steps of a run hold, on average."""

    rounds: float
    events: float
    fill: float
    attention: float
    """One device's operations in a step for the pairs of places that do attend."""
    rows: Round
    """The shapes of one device's rows in the first round."""


def sample_steps(feeds: list[Feed], steps: int) -> Sample:
    """Packs the first steps as each host would."""
    rounds = events = attention = 0
    fills: list[tuple[int, int]] = []
    for step in range(steps):
        shares = [feed.training_work(step, step) for feed in feeds]
        counts = np.stack([counts_of(share) for share in shares])
        works = [completed(share, counts) for share in shares]
        rounds += len(works[0].rounds)
        events += works[0].tokens
        batches = [rows.batch for work in works for rows in work.rounds]
        fills += map(feeds[0].filled_share, batches)
        attention += sum(map(feeds[0].attention_operations, batches))
        if step == 0:
            first = works[0].rounds[0]
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), first)
    devices = len(feeds) * len(first.numbers)
    filled, places = np.sum(fills, axis=0).tolist()
    return Sample(rounds / steps, events / steps, filled / places, attention / steps / devices, shapes)


def _count(program: Any, scope: str = "") -> Counter[str]:
    """Adds up the operations of `attention` and of `other` products, and the indices of `scalar` moves."""
    counts = Counter[str]()
    for equation in program.eqns:
        where = f"{scope}/{equation.source_info.name_stack}"
        name = equation.primitive.name
        shapes = [variable.aval.shape for variable in equation.invars]
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            operations = 2 * equation.outvars[0].aval.size * math.prod(shapes[0][axis] for axis in summed)
            counts["attention" if re.search(IN_ATTENTION, where) else "other"] += operations
        elif name.startswith(("gather", "scatter")):
            moved = equation.outvars[0].aval.size if name == "gather" else math.prod(shapes[2])
            indices = math.prod(shapes[1][:-1])
            counts["scalar"] += indices * (moved < _FEWEST_FOR_A_VECTOR * indices)
        for inner in equation.params.values():
            if hasattr(inner, "eqns"):
                repeats = equation.params.get("length", 1)
                counts.update({kind: repeats * count for kind, count in _count(inner, where).items()})
    return counts


def count_operations(step: Step, sample: Sample, platform: str) -> dict[str, float]:
    """Counts one device's matmul operations in a step, the share of them that is useful, and its scalar moves.

    Padding is not useful, and nor are the scores that attention masks.
    """
    # Dense attention stands in for the kernels, whose operations a trace does not show.
    plain = step.config.replace({"runtime.attention": "dense", "runtime.remat": False})
    of_round, _ = dataclasses.replace(step, config=plain).traced(jax.local_devices()[:1], platform)
    counts = _count(of_round.jaxpr)
    operations = sample.rounds * (counts["other"] + counts["attention"])
    return {
        "flops_a_step": operations,
        "useful_share": (sample.rounds * counts["other"] * sample.fill + sample.attention) / operations,
        "scalar_moves_a_step": round(sample.rounds * counts["scalar"]),
    }


def matmul_rate(dtype: str) -> float:
    """Measures the operations a second of one device, as the best of a few large products."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)  # A GPU is faster on equal numbers.
    multiply = jax.jit(jnp.matmul)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        multiply(square, square).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
