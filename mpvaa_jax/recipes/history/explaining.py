"""One history as the history network reads it. `Explainer` documents each method."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int
from typing_extensions import override

from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.explaining import ENCODED_CODES, AttentionMap, CodeEdges, Explainer, Items, PartsOf, Wording
from mpvaa_jax.recipes.history.histories import build_histories
from mpvaa_jax.recipes.protocol import Recipe
from mpvaa_jax.views.visit_tokens import select_tokens


@dataclass(frozen=True, eq=False)
class HistoryExplainer(Explainer):
    """An item is one code of one visit.

    The patient vector is a sum over the views (eq. 18). A view's encoder reads the codes too, so a view is credited
    only with what changes when its own features are taken away.

    Attributes:
        recipe: The history network's recipe.
        history: Batches of the history alone.
        views: `model.views`.
    """

    recipe: Recipe
    history: Batches
    views: tuple[View, ...]

    wording: ClassVar[Wording] = Wording(
        item="code",
        place="code",
        items_note="A visit's demographics, labs and notes enter with its codes, and are shared among them.",
        views_note="A view is credited with what changes in its term of the vector when its own features are taken "
        "away. What the encoders make of the codes alone is under encoded codes.",
        attention_note="Each encoder's last layer, averaged over its heads.",
    )

    @override
    def items(self) -> Items:
        encoded = self.history.encoded
        vocabulary = encoded.vocabulary
        _, visit, rows = select_tokens(encoded, self.history.cuts)
        codes = encoded.tokens.value[rows]
        return Items(
            visit=visit,
            keys=[vocabulary.codes[code] for code in codes],
            names=[vocabulary.names[code] if code else "codes that the model does not know" for code in codes],
            rows=rows,
            row_item=np.arange(len(rows)),
            row_time=encoded.tokens.time[rows],
            row_value=np.full(len(rows), np.nan),
            row_typical=np.full(len(rows), np.nan),
        )

    @override
    def view_terms(self, parts_of: PartsOf) -> dict[str, Float[np.ndarray, " width"]]:
        history = self.history
        view_count = len(self.views)
        (parts,) = parts_of(history)
        (bare_parts,) = parts_of(self.recipe.batches(history.encoded.without_features(), history.cuts, history.ids))
        # The two passes can round differently, which must not be credited to a view that has nothing to take away.
        from_codes = np.where(self._has_features()[:, None], bare_parts[:view_count], parts[:view_count])

        terms: dict[str, np.ndarray] = dict(zip(self.views, parts[:view_count] - from_codes, strict=True))
        terms[ENCODED_CODES] = from_codes.sum(axis=0)
        for name, part in zip(self.recipe.part_names[view_count:], parts[view_count:], strict=True):
            if part.any():
                terms[name] = part
        return terms

    def _has_features(self) -> Bool[np.ndarray, " views"]:
        """Says of each of `views` whether the history has any of its features."""
        tables = build_histories(self.history.encoded, self.history.cuts, graphs=False)
        numbers = [VIEWS.index(view) for view in self.views]
        return np.isin(numbers, tables.columns["features.view"])

    @override
    def attention(self, params: Params) -> AttentionMap:
        weights = self.recipe.attention(params, self.history.encoded, self.history.cuts)
        visit = self.items().visit
        relative_weights = dict(zip(self.views, weights * len(visit), strict=True))
        return AttentionMap(relative_weights, visit_starts=np.flatnonzero(np.diff(visit, prepend=-1)))

    @override
    def graph_edges(self, items: Int[np.ndarray, " nodes"]) -> CodeEdges:
        columns = build_histories(self.history.encoded, self.history.cuts).columns
        node_group = columns["tokens.group"][items]
        node_class = columns["tokens.class"][items]
        group_sizes = columns["groups.size"]
        group_count = len(group_sizes)

        groups_linked = np.zeros((group_count, group_count), bool)
        groups_linked[columns["edges.receiver"], columns["edges.sender"]] = True
        nodes_linked = groups_linked[np.ix_(node_group, node_group)]
        first, second = np.nonzero(np.triu(nodes_linked, 1))

        # A history holds only each group's summed similarity to each class. So an edge gets the mean over one end's
        # group, taken in both directions.
        summed_dice = columns["pairs.weight"].reshape(group_count, -1, len(VIEWS))
        mean_dice = summed_dice / group_sizes[:, None, None]
        forward = mean_dice[node_group[first], node_class[second]]
        backward = mean_dice[node_group[second], node_class[first]]
        return CodeEdges(first, second, (forward + backward) / 2)
