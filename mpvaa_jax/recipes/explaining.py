"""What a recipe tells `explain` about one history."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.config import View
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.batches import Batches

ENCODED_CODES = "encoded codes"
"""The row of the views' table that stands for the codes."""
PartsOf = Callable[[Batches], Float[np.ndarray, "histories parts width"]]
"""Runs the model, and gives the `Encoding.parts` of each history."""


class Items(NamedTuple):
    """What a score is shared among, in the history's order. An *item* is all that one visit holds of one key.

    Attributes:
        visit: Each item's row of `cohort.visits`, or -1 if it is outside every visit, [items].
        keys: Each item's key.
        names: What each item is, in words.
        rows: Every row that the network reads, numbered as for the `keep` of `Recipe.batches`, [rows].
        row_item: The item that each of those rows belongs to, [rows].
        row_time: When each became known, on the cohort's clock, [rows].
        row_value: The number that each comes with, or NaN, [rows].
        row_typical: The number that each has where `keep` leaves it out, or NaN if it is then gone, [rows].
    """

    visit: Int[np.ndarray, " items"]
    keys: list[str]
    names: list[str]
    rows: Int[np.ndarray, " rows"]
    row_item: Int[np.ndarray, " rows"]
    row_time: Float[np.ndarray, " rows"]
    row_value: Float[np.ndarray, " rows"]
    row_typical: Float[np.ndarray, " rows"]


class AttentionMap(NamedTuple):
    """Where the encoders look in one history.

    Attributes:
        weights: For each view that has an encoder, the last layer's weights as multiples of uniform attention,
            [places, places]. They are NaN where a place cannot see another.
        visit_starts: The places at which a visit starts, rising, [starts].
        first_place: The number of the first place that is shown. It is above 0 if earlier ones are left out.
    """

    weights: dict[View, Float[np.ndarray, "places places"]]
    visit_starts: Int[np.ndarray, " starts"]
    first_place: int = 0


class Wording(NamedTuple):
    """How an explanation's page speaks of a network.

    Attributes:
        item: What an item is called.
        place: What attention runs over.
        items_note: The note above the table of items.
        views_note: The note below the table of views.
        attention_note: The note above the picture of attention.
    """

    item: str
    place: str
    items_note: str
    views_note: str
    attention_note: str


class CodeEdges(NamedTuple):
    """The pairs of some codes that share a visit, with their Dice similarity in each view."""

    first: Int[np.ndarray, " edges"]
    second: Int[np.ndarray, " edges"]
    dice: Float[np.ndarray, "edges views"]


class Explainer(Protocol):
    """One history, as a network reads it. Get one from `Recipe.explainer`."""

    wording: ClassVar[Wording]

    def items(self) -> Items:
        """Lists what the network reads. A history with none of it, and no measurement, has the vector zero."""

    def view_terms(self, parts_of: PartsOf) -> dict[str, Float[np.ndarray, " width"]]:
        """Splits the history's vector among the views.

        Returns terms by name: each of `model.views`, `ENCODED_CODES`, and any others. They add up to the vector, less
        that of the history that keeps no item. A view of which the history has no record is zero.
        """

    def attention(self, params: Params) -> AttentionMap:
        """Runs the encoders, and reads their attention."""

    def graph_edges(self, items: Int[np.ndarray, " nodes"]) -> CodeEdges | None:
        """Links some items as the history's own graphs do (eq. 2), or gives None if the network has no such graphs."""
