"""Packs histories end to end into rows of a fixed shape."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.batching.histories import TABLES, Histories


class Layout(NamedTuple):
    """How many histories a row holds, and how many rows of each of their tables."""

    slots: int
    tokens: int
    visits: int
    features: int
    groups: int
    classes: int
    edges: int
    pairs: int
    targets: int


class Edges(NamedTuple):
    """A sparse matrix. Only the first `used` entries cost time; the rest have weight 0."""

    senders: Int[Any, "*rows edges"]
    receivers: Int[Any, "*rows edges"]
    weights: Float[Any, "*rows edges views"]
    used: Int[Any, "*rows"]


class Batch(NamedTuple):
    """One row of histories. Padding points one past the last slot."""

    index: Int[Any, "*rows slots"]  # type: ignore[assignment]
    """Which history fills each slot, or -1."""
    mask: Bool[Any, "*rows slots"]
    patient: UInt32[Any, "*rows slots"]
    """A hash of the patient's id, from which λ is drawn."""
    code: Int[Any, "*rows tokens"]
    slot: Int[Any, "*rows tokens"]
    visit: Int[Any, "*rows tokens"]
    repeats: Float[Any, "*rows tokens"]
    """How often the token's code occurs in its history."""
    group: Int[Any, "*rows tokens"]
    member: Int[Any, "*rows tokens"]
    """The token's class."""
    recency: Int[Any, "*rows visits"]
    visit_slot: Int[Any, "*rows visits"]
    features: Edges
    """From a feature to `view * visits + visit`."""
    group_size: Float[Any, "*rows groups"]
    class_slot: Int[Any, "*rows classes"]
    adjacency: Edges
    """From group to group."""
    similarity: Edges
    """From class to group."""
    target: Int[Any, "*rows targets"]
    """The codes of the histories' next visits."""
    target_slot: Int[Any, "*rows targets"]

    def arrays(self) -> dict[str, Any]:
        """A flat dict, for an exported function or `numpy.savez`."""
        flat: dict[str, Any] = {}
        for name, value in self._asdict().items():
            flat |= (
                {f"{name}.{k}": v for k, v in value._asdict().items()} if isinstance(value, Edges) else {name: value}
            )
        return flat

    @classmethod
    def from_arrays(cls, flat: Mapping[str, Any]) -> "Batch":
        values: list[Any] = [
            flat[name] if name in flat else Edges(*(flat[f"{name}.{k}"] for k in Edges._fields)) for name in cls._fields
        ]
        return cls(*values)


def needs(histories: Histories) -> Int[np.ndarray, "histories limits"]:
    """What each history takes of each of a Layout's limits."""
    return np.column_stack([np.ones(len(histories), int), histories.sizes])


def first_fit(sizes: Int[np.ndarray, "histories limits"], layout: Layout) -> list[Int[np.ndarray, " chosen"]]:
    """Fills rows one at a time with the longest histories that still fit. Every history must fit a row."""
    waiting, rows = np.argsort(-sizes[:, 1], kind="stable"), []
    while len(waiting):
        room, chosen, open_ = np.array(layout), [], waiting
        while len(open_ := open_[(sizes[open_] <= room).all(axis=1)]):
            run = int((np.cumsum(sizes[open_], axis=0) <= room).all(axis=1).sum())
            chosen.append(open_[:run])
            room, open_ = room - sizes[open_[:run]].sum(axis=0), open_[run:]
        rows.append(np.sort(np.concatenate(chosen)))
        waiting = waiting[~np.isin(waiting, rows[-1])]
    return rows


def pack(
    histories: Histories,
    chosen: Int[np.ndarray, " chosen"],
    index: Int[np.ndarray, " chosen"],
    layout: Layout,
) -> Batch:
    """A row of the chosen histories, whose slots are labelled `index`."""
    slot, rows, shift = {}, {}, {}
    for table, sizes in zip(TABLES, histories.sizes.T, strict=True):
        first = offsets(sizes)
        slot[table], rows[table] = spans(first[chosen], first[chosen + 1])
        shift[table] = offsets(sizes[chosen])[:-1] - first[chosen]

    def padded(values: np.ndarray, size: int, fill: int = 0, dtype: type = np.int32) -> np.ndarray:
        shape = (size, *values.shape[1:])
        out: np.ndarray = np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)
        out[: len(values)] = values
        return out

    def column(name: str, points_to: str = "", fill: int = 0, dtype: type = np.int32) -> np.ndarray:
        table = name.split(".")[0]
        if name not in histories.columns:
            return padded(np.zeros((0, 3) if name == "pairs.weight" else 0), getattr(layout, table), fill, dtype)
        values = histories.columns[name][rows[table]]
        return padded(
            values + shift[points_to][slot[table]] if points_to else values,
            getattr(layout, table),
            fill,
            dtype,
        )

    def slots(table: str) -> np.ndarray:
        return padded(slot[table], getattr(layout, table), layout.slots)

    def edges(table: str, senders: np.ndarray, receivers: np.ndarray) -> Edges:
        weights = column(f"{table}.weight", dtype=np.float32).reshape(len(senders), -1)
        return Edges(senders, receivers, weights, np.array(len(rows[table]), np.int32))

    index = padded(index, layout.slots, -1)
    feature_visit = column("features.view") * layout.visits + column("features.visit", "visits")
    return Batch(
        index=index,
        mask=index >= 0,
        patient=padded(histories.patient[chosen], layout.slots, dtype=np.uint32),
        code=column("tokens.code"),
        slot=slots("tokens"),
        visit=column("tokens.visit", "visits"),
        repeats=column("tokens.repeats", fill=1, dtype=np.float32),
        group=column("tokens.group", "groups"),
        member=column("tokens.class", "classes", layout.classes),
        recency=column("visits.recency"),
        visit_slot=slots("visits"),
        features=edges("features", column("features.id"), feature_visit),
        group_size=column("groups.size", dtype=np.float32),
        class_slot=slots("classes"),
        adjacency=edges("edges", column("edges.sender", "groups"), column("edges.receiver", "groups")),
        similarity=edges("pairs", column("pairs.class", "classes"), column("pairs.group", "groups")),
        target=column("targets.code"),
        target_slot=slots("targets"),
    )


def blank(layout: Layout) -> Batch:
    """A row that is all padding."""
    nothing = np.zeros(0, int)
    return pack(Histories({}, np.zeros((0, len(TABLES)), int), nothing), nothing, nothing, layout)


def stack(batches: Sequence[Any]) -> Any:
    """Batches of one layout, under a new leading axis."""
    if isinstance(batches[0], tuple):
        return type(batches[0])(*map(stack, zip(*batches, strict=True)))
    return batches[0][None] if len(batches) == 1 else np.stack(batches)
