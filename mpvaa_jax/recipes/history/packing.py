"""Packs histories end to end into rows of a fixed shape."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mpvaa_jax.recipes.batches import fill_rows
from mpvaa_jax.recipes.history.histories import TABLES, Histories
from mpvaa_jax.recipes.history.padding import PaddedTables, pad
from mpvaa_jax.views.batch import Batch, Edges


class Layout(NamedTuple):
    """The shape of a row: how many histories it holds, and how many entries of each of their `TABLES`.

    Attributes:
        slots: The most histories.
        tokens: The most tokens. Like the limits below, it is for all the row's histories together.
        visits: The most visits.
        features: The most pairs of a visit and a feature.
        groups: The most groups of codes.
        classes: The most classes of codes.
        edges: The most edges between groups.
        pairs: The most pairs of a group and a class.
        targets: The most codes of next visits.
    """

    slots: int
    tokens: int
    visits: int
    features: int
    groups: int
    classes: int
    edges: int
    pairs: int
    targets: int


def layout_sizes(histories: Histories) -> Int[np.ndarray, "histories limits"]:
    """Measures histories against a Layout's limits."""
    slots = np.ones(len(histories), int)
    return np.column_stack([slots, histories.sizes])


def first_fit(sizes: Int[np.ndarray, "histories limits"], layout: Layout) -> list[Int[np.ndarray, " _chosen"]]:
    """Fills one row at a time with the longest histories that still fit. `widen` sees to it that each fits a row.

    Examples:
        Histories of 3, 7, 5 and 4 tokens go in rows of 10. No other limit is reached here.

        >>> sizes = np.ones((4, len(Layout._fields)), int)
        >>> sizes[:, Layout._fields.index("tokens")] = [3, 7, 5, 4]
        >>> first_fit(sizes, Layout(10, 10, 10, 10, 10, 10, 10, 10, 10))
        [array([0, 1]), array([2, 3])]
    """
    order = np.argsort(-sizes[:, Layout._fields.index("tokens")], kind="stable")
    return [np.sort(order[row]) for row in fill_rows(sizes[order], layout)]


def pack(
    histories: Histories,
    chosen: Int[np.ndarray, " chosen"],
    index: Int[np.ndarray, " chosen"],
    layout: Layout,
) -> Batch:
    """Packs the `chosen` histories, which together must fit the layout, into the slots of one row."""
    tables = PaddedTables(histories, chosen, layout._asdict())
    slot_index = pad(index, layout.slots, fill=-1)

    feature_id = tables.column("features.id")
    feature_view = tables.column("features.view")
    feature_visit = tables.column("features.visit", points_to="visits")
    sending_group = tables.column("edges.sender", points_to="groups")
    receiving_group = tables.column("edges.receiver", points_to="groups")
    pair_class = tables.column("pairs.class", points_to="classes")
    pair_group = tables.column("pairs.group", points_to="groups")
    return Batch(
        index=slot_index,
        mask=slot_index >= 0,
        patient=pad(histories.patient[chosen], layout.slots, dtype=np.uint32),
        code=tables.column("tokens.code"),
        slot=tables.slots("tokens"),
        visit=tables.column("tokens.visit", points_to="visits"),
        repeats=tables.column("tokens.repeats", fill=1, dtype=np.float32),
        group=tables.column("tokens.group", points_to="groups"),
        member=tables.column("tokens.class", points_to="classes", fill=layout.classes),
        recency=tables.column("visits.recency"),
        visit_slot=tables.slots("visits"),
        features=_edges(tables, "features", feature_id, feature_view * layout.visits + feature_visit),
        group_size=tables.column("groups.size", dtype=np.float32),
        class_slot=tables.slots("classes"),
        adjacency=_edges(tables, "edges", sending_group, receiving_group),
        similarity=_edges(tables, "pairs", pair_class, pair_group),
        target=tables.column("targets.code"),
        target_slot=tables.slots("targets"),
    )


def _edges(
    tables: PaddedTables, table: str, senders: Int[np.ndarray, " edges"], receivers: Int[np.ndarray, " edges"]
) -> Edges:
    """Completes a list of edges with the weights of a table."""
    weights = tables.column(f"{table}.weight", dtype=np.float32)
    return Edges(senders, receivers, weights.reshape(len(senders), -1), tables.used(table))


def blank(layout: Layout) -> Batch:
    """Makes a row that holds no history."""
    no_histories = Histories(columns={}, sizes=np.zeros((0, len(TABLES)), int), patient=np.zeros(0, np.uint32))
    none_chosen = np.zeros(0, int)
    return pack(no_histories, none_chosen, none_chosen, layout)
