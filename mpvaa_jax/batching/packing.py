"""Packs histories end to end into rows of a fixed shape."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from mpvaa_jax.batching.histories import TABLES, Histories
from mpvaa_jax.batching.padding import PaddedTables, pad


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


class Edges(NamedTuple):
    """A sparse matrix as a padded list of edges. Multiplying by it adds `weight * sender` to each receiver.

    Attributes:
        senders: The column of each entry, which is the node that is read, [edges].
        receivers: The row of each entry, which is the node that is added to, [edges].
        weights: The entries, [edges, views], or [edges, 1] if the views share them.
        used: How many edges, from the first, are real, as a scalar. Only those cost time; the rest have weight 0.
    """

    senders: Int[Any, "*rows edges"]
    receivers: Int[Any, "*rows edges"]
    weights: Float[Any, "*rows edges views"]
    used: Int[Any, "*rows"]


class Batch(NamedTuple):
    """One row of histories, end to end, in arrays of a fixed shape. Get them from `Model.batches`.

    Each history fills one *slot*, and a *token* is one code in one of its visits. In its graph, the codes that occur
    in the same visits form a *group*, and those of a group that have the same features form a *class*. Visits,
    groups and classes are numbered across the row. A model without a graph for each patient has only padding in
    the fields for groups and classes.

    Padding comes last in every array. In a field that holds slots it points one past the last slot, and elsewhere
    it is 0 unless noted. Rows that are stacked, as for several devices, have more axes before those shown.

    Attributes:
        index: Which history fills each slot, as a place in `batches.ids`, or -1 if none does, [slots].
        mask: Whether a history fills each slot, [slots].
        patient: A hash of the patient's id, from which λ is drawn, [slots].
        code: Each token's code, as a place in `vocabulary.codes`, [tokens]. A history's tokens are in the order of
            its visits, and within a visit in the vocabulary's order.
        slot: Each token's slot, [tokens].
        visit: Each token's visit, [tokens].
        repeats: How often the token's code occurs in its history, [tokens]. Padding is 1.
        group: Each token's group, [tokens].
        member: Each token's class, [tokens]. Padding points one past the last class.
        recency: How many visits of its history come after each visit, so that the latest has 0, [visits].
        visit_slot: Each visit's slot, [visits].
        features: Edges from a feature to `view * visits + visit`. Features are numbered through `dem`, `lab` and
            `notes` in turn. Each of a visit's n features in a view has the weight 1 / √n.
        group_size: How many distinct codes each group has, [groups].
        class_slot: Each class's slot, [classes].
        adjacency: Edges from group to group, whose weights are the entries of Â in eq. 3.
        similarity: Edges from class to group. Each view's weight is the Dice similarity (eq. 2) of one code of the
            class, summed over the codes of the group.
        target: The codes of the histories' next visits, [targets]. They are padding unless those were asked for,
            as they are in training.
        target_slot: The slot of the history that each target follows, [targets].
    """

    index: Int[Any, "*rows slots"]  # type: ignore[assignment]
    mask: Bool[Any, "*rows slots"]
    patient: UInt32[Any, "*rows slots"]
    code: Int[Any, "*rows tokens"]
    slot: Int[Any, "*rows tokens"]
    visit: Int[Any, "*rows tokens"]
    repeats: Float[Any, "*rows tokens"]
    group: Int[Any, "*rows tokens"]
    member: Int[Any, "*rows tokens"]
    recency: Int[Any, "*rows visits"]
    visit_slot: Int[Any, "*rows visits"]
    features: Edges
    group_size: Float[Any, "*rows groups"]
    class_slot: Int[Any, "*rows classes"]
    adjacency: Edges
    similarity: Edges
    target: Int[Any, "*rows targets"]
    target_slot: Int[Any, "*rows targets"]

    def arrays(self) -> dict[str, Any]:
        """Flattens the batch, for an exported function or `numpy.savez`.

        Returns:
            Each field under its name. A field that holds Edges gives four, such as `features.senders`.

        Examples:
            >>> flat = blank(Layout(2, 8, 8, 16, 8, 8, 16, 16, 8)).arrays()
            >>> flat["similarity.weights"].shape
            (16, 3)
            >>> Batch.from_arrays(flat).index.tolist()
            [-1, -1]
        """
        flat: dict[str, Any] = {}
        for name, value in self._asdict().items():
            if isinstance(value, Edges):
                flat |= {f"{name}.{part}": array for part, array in value._asdict().items()}
            else:
                flat[name] = value
        return flat

    @classmethod
    def from_arrays(cls, flat: Mapping[str, Any]) -> "Batch":
        """Undoes `arrays`.

        Args:
            flat: The arrays by name, as `arrays` or `numpy.load` gives them.

        Returns:
            The batch.

        Raises:
            KeyError: An array is missing.
        """
        fields: list[Any] = []
        for name in cls._fields:
            if name in flat:
                fields.append(flat[name])
            else:
                parts = [flat[f"{name}.{part}"] for part in Edges._fields]
                fields.append(Edges(*parts))
        return cls(*fields)


def layout_sizes(histories: Histories) -> Int[np.ndarray, "histories limits"]:
    """Measures histories against a Layout's limits."""
    slots = np.ones(len(histories), int)
    return np.column_stack([slots, histories.sizes])


def first_fit(sizes: Int[np.ndarray, "histories limits"], layout: Layout) -> list[Int[np.ndarray, " _chosen"]]:
    """Shares histories out among rows, filling one row at a time with the longest that still fit.

    `sizes` is what `layout_sizes` gives, [histories, limits]. Every history must fit a row, which `widen` sees to.

    Examples:
        Histories of 3, 7, 5 and 4 tokens go in rows of 10. No other limit is reached here.

        >>> sizes = np.ones((4, len(Layout._fields)), int)
        >>> sizes[:, Layout._fields.index("tokens")] = [3, 7, 5, 4]
        >>> first_fit(sizes, Layout(10, 10, 10, 10, 10, 10, 10, 10, 10))
        [array([0, 1]), array([2, 3])]
    """
    return fill_rows(sizes, layout, length=sizes[:, Layout._fields.index("tokens")])


def fill_rows(
    sizes: Int[np.ndarray, "histories limits"], limits: tuple[int, ...], length: Int[np.ndarray, " histories"]
) -> list[Int[np.ndarray, " _chosen"]]:
    """Does what `first_fit` does, for rows with any limits.

    `sizes` says how much of each limit each history takes, [histories, limits]. Every history must fit a row.
    """
    waiting = np.argsort(-length, kind="stable")
    rows = []
    while len(waiting):
        row = _fill_row(sizes, waiting, limits)
        rows.append(row)
        waiting = waiting[~np.isin(waiting, row)]
    return rows


def _fill_row(
    sizes: Int[np.ndarray, "histories limits"], candidates: Int[np.ndarray, " candidates"], limits: tuple[int, ...]
) -> Int[np.ndarray, " chosen"]:
    """Takes each candidate in turn if there is still room for it. It takes a whole run of them at a time."""
    room = np.array(limits)
    runs: list[np.ndarray] = []
    while True:
        fits_alone = (sizes[candidates] <= room).all(axis=1)
        candidates = candidates[fits_alone]
        if not len(candidates):
            return np.sort(np.concatenate(runs))
        fits_with_earlier = (np.cumsum(sizes[candidates], axis=0) <= room).all(axis=1)
        run_length = np.count_nonzero(fits_with_earlier)
        run = candidates[:run_length]
        runs.append(run)
        room = room - sizes[run].sum(axis=0)
        candidates = candidates[run_length:]


def pack(
    histories: Histories,
    chosen: Int[np.ndarray, " chosen"],
    index: Int[np.ndarray, " chosen"],
    layout: Layout,
) -> Batch:
    """Packs some histories into one row.

    `chosen` is the numbers of those to pack, slot by slot, [chosen]. Together they must fit the layout.
    """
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


def stack(batches: Sequence[Any]) -> Any:
    """Stacks batches of one layout, field by field.

    Returns one of the same type, whose arrays have a new first axis. A single batch is not copied.
    """
    first = batches[0]
    if isinstance(first, tuple):
        fields = [stack(same_field) for same_field in zip(*batches, strict=True)]
        return type(first)(*fields)
    if len(batches) == 1:
        return first[None]
    return np.stack(batches)
