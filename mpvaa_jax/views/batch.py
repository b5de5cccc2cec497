"""The arrays that `paper` and `sketch` read: a row of histories, and the sparse matrices in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int, UInt32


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
            >>> batch = next(iter(mpvaa.restore("runs/sketch").batches(mpvaa.read("data/records"), batch_size=2)))
            >>> flat = batch.arrays()
            >>> flat["similarity.weights"].shape[1]
            3
            >>> Batch.from_arrays(flat).index.tolist()
            [0, 1]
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
