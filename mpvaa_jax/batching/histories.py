"""Timeline and cuts -> histories: the ragged tables that a batch is packed from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, UInt32
from scipy import sparse

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.batching.graphs import build_graphs
from mpvaa_jax.config import VIEWS
from mpvaa_jax.errors import warn
from mpvaa_jax.views import demographics
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.timeline import Timeline

TABLES = ("tokens", "visits", "features", "groups", "classes", "edges", "pairs", "targets")
TokenFilter = Callable[[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]], Bool[np.ndarray, " tokens"]]
"""Given each token's cut and its row in `timeline.tokens`, says which to keep."""


@dataclass(frozen=True)
class Histories:
    columns: dict[str, np.ndarray]
    """Keyed `table.column`. A table's rows are in the order of the histories, and numbered across them."""
    sizes: Int[np.ndarray, "histories tables"]
    patient: UInt32[np.ndarray, " histories"]

    def __len__(self) -> int:
        return len(self.sizes)


def visits_of(timeline: Timeline, cuts: Cuts) -> tuple[Int[np.ndarray, " visits"], Int[np.ndarray, " visits"]]:
    """Each history's visits: the cut's number, and the row in `cohort.visits`."""
    return spans(timeline.first_visit[cuts.visit], cuts.visit + 1)


def count_matrix(timeline: Timeline, cuts: Cuts, facts: Facts, columns: int, fade: float = 1.0) -> sparse.csr_array:
    """In how many visits each history has each of the facts' values, a visit counting `fade` times the one after it."""
    cut, visit = visits_of(timeline, cuts)
    asked, row = facts.known(visit, cuts.time[cut])
    weight = np.maximum(fade ** (cuts.visit[cut] - visit), 1e-6)[asked]
    return sparse.csr_array((weight, (cut[asked], facts.value[row])), shape=(len(cuts), columns))


def token_bounds(timeline: Timeline, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
    """Each history's length, before tokens that were not yet known are taken out."""
    return timeline.tokens.first[cuts.visit + 1] - timeline.tokens.first[timeline.first_visit[cuts.visit]]


def warn_about_long(timeline: Timeline, cuts: Cuts) -> None:
    lengths, limit = token_bounds(timeline, cuts), timeline.config.max_tokens
    if (lengths > limit).any():
        warn(
            f"{(lengths > limit).sum():,} of {len(cuts):,} histories are longer than views.max_tokens ({limit:,}), "
            f"and keep only their latest visits. The longest has {lengths.max():,} codes."
        )


def select_tokens(
    timeline: Timeline, cuts: Cuts, keep: TokenFilter | None = None
) -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]]:
    """The cut, visit and `timeline.tokens` row of each token that the model reads.

    A history keeps the latest visits that fit in `max_tokens`; a latest visit that alone is longer keeps
    its first codes.
    """
    cut, visit = visits_of(timeline, cuts)
    owner, row = timeline.tokens.known(visit, cuts.time[cut])
    if keep is not None:
        kept = keep(cut[owner], row)
        owner, row = owner[kept], row[kept]
    first = offsets(np.bincount(owner, minlength=len(visit)))
    end = offsets(np.bincount(cut[owner], minlength=len(cuts)))[1:][cut[owner]]
    limit = timeline.config.max_tokens
    fits = (end - first[owner] <= limit) | ((first[owner + 1] == end) & (np.arange(len(row)) - first[owner] < limit))
    return cut[owner][fits], visit[owner][fits], row[fits]


def _distinct_in_order(*keys: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " distinct"]:
    """One row for each combination of the keys, sorted by the first key, then by the second, and so on."""
    order = np.lexsort(keys[::-1])
    differs = np.diff(np.stack(keys)[:, order], prepend=-1).any(axis=0)
    return order[differs]


def build_histories(
    timeline: Timeline,
    cuts: Cuts,
    *,
    graphs: bool = True,
    following: Int[np.ndarray, " visits"] | None = None,
    keep: TokenFilter | None = None,
    hidden: Bool[np.ndarray, " codes"] | None = None,
) -> Histories:
    """Every cut must have a code. With `following`, each visit's next, the next visit's codes come along.

    The `hidden` codes are read as if the vocabulary lacked them.
    """
    if hidden is None:
        hidden = np.zeros(len(timeline.vocabulary.codes), bool)
    token_history, source_visit, row = select_tokens(timeline, cuts, keep)
    code = timeline.tokens.value[row]
    if hidden[code].any():
        code = np.where(hidden[code], 0, code)
        kept = _distinct_in_order(token_history, source_visit, code)
        token_history, source_visit, row, code = (column[kept] for column in (token_history, source_visit, row, code))
    token_visit, keys = pd.factorize((token_history << 32) | source_visit)
    visit_history, visit_row = keys >> 32, keys & 0xFFFFFFFF
    visit_counts = np.bincount(visit_history, minlength=len(cuts))
    concept = pd.factorize((token_history << 32) | code)[0]
    repeats = np.bincount(concept)[concept]
    columns = {
        "tokens.code": code,
        "tokens.visit": token_visit,
        "tokens.repeats": repeats,
        "visits.recency": offsets(visit_counts)[1:][visit_history] - 1 - np.arange(len(keys)),
    }
    owners = {"tokens": token_history, "visits": visit_history}

    found = []
    for view in VIEWS:
        visit, fact = timeline.features[view].known(visit_row, cuts.time[visit_history])
        found.append((visit, timeline.features[view].value[fact]))
    visit = np.concatenate([visit for visit, _ in found])
    order = np.argsort(visit_history[visit], kind="stable")
    first_feature = offsets(np.array(timeline.vocabulary.feature_counts))
    owners["features"] = visit_history[visit]
    columns |= {
        "features.visit": visit[order],
        "features.view": np.repeat(np.arange(len(VIEWS)), [len(visit) for visit, _ in found])[order],
        "features.id": np.concatenate([ids + first_feature[n] for n, (_, ids) in enumerate(found)])[order],
        "features.weight": np.concatenate([np.bincount(visit)[visit] ** -0.5 for visit, _ in found])[order],
    }

    if graphs:
        published = found[0][1] < demographics.dice_features(timeline.config)
        token, fact = timeline.contexts.known(row, cuts.time[token_history])
        named = code[token] > 0  # No note can mention the unknown code.
        dem, contexts = (
            (found[0][0][published], found[0][1][published]),
            (token[named], timeline.contexts.value[fact[named]]),
        )
        graph = build_graphs(visit_history, token_visit, concept, dem, found[1], contexts)
        owners |= {
            "groups": graph.group_history,
            "classes": graph.class_history,
            "edges": graph.group_history[graph.edges[0]],
            "pairs": graph.group_history[graph.pairs[0]],
        }
        columns |= {
            "tokens.group": graph.token_group,
            "tokens.class": graph.token_class,
            "groups.size": graph.group_size,
            "edges.receiver": graph.edges[0],
            "edges.sender": graph.edges[1],
            "edges.weight": graph.edge_weight,
            "pairs.group": graph.pairs[0],
            "pairs.class": graph.pairs[1],
            "pairs.weight": graph.similarity,
        }
    if following is not None:
        ahead = np.flatnonzero(following[cuts.visit] >= 0)
        asked, fact = timeline.tokens.known(following[cuts.visit[ahead]], np.full(len(ahead), np.inf))
        target = timeline.tokens.value[fact]
        owners["targets"], columns["targets.code"] = ahead[asked], np.where(hidden[target], 0, target)

    sizes = [np.bincount(owners.get(table, np.zeros(0, int)), minlength=len(cuts)) for table in TABLES]
    return Histories(columns, np.stack(sizes, axis=1), timeline.patient_hash[timeline.cohort.visit_patient[cuts.visit]])
