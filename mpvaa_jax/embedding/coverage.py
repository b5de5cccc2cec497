"""How much of some records a model knows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.arrays import spans
from mpvaa_jax.embedding.requests import Request
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.vital_signs import VITAL_SIGNS
from mpvaa_jax.records.schema import KINDS, LAB
from mpvaa_jax.views.cuts import patients_of
from mpvaa_jax.views.naming import event_name
from mpvaa_jax.views.vocabulary import Vocabulary

COUNTED_KINDS = (*KINDS, "lab", "event")
"""Words of notes are left out, since only those in the vocabulary are ever read."""
_VITAL_SIGNS = frozenset(LAB + VITAL_SIGNS.sign)
"""These outnumber all else, and a model that trained without any does not miss them."""
_LISTED = 10
_SHIFTED_SHARE = 0.2
_FEWEST_VALUES = 10
_LEAST_KNOWN_SHARE = 0.5


def known_keys(vocabulary: Vocabulary) -> set[str]:
    """Lists the keys of the events that a model of either network has."""
    if vocabulary.events is not None:
        return {*vocabulary.codes, *vocabulary.events.patients}
    results = vocabulary.features["lab"]
    labs = {name if "=text:" in name else name.rpartition("=")[0] for name in results}
    return {*vocabulary.codes, *(f"lab//{item}" for item in labs)}


class Coverage:
    """Counts the events in some histories, and those whose kind or size is new to a model."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._known = known_keys(vocabulary)
        self._quantiles = vocabulary.events.quantiles if vocabulary.events else {}
        self._events = Counter[str]()
        self._values = Counter[str]()
        self._outside = Counter[str]()
        self._names: dict[str, str] = {}

    def counting(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Counts each event once that is in any of some histories."""
        for request in requests:
            self._add(request)
            yield request

    def _add(self, request: Request) -> None:
        encoded, cuts, _, _ = request
        stream = encoded.stream
        patient = patients_of(encoded.cohort, cuts)
        stop = stream.first[:-1].copy()
        np.maximum.at(stop, patient, stream.stops(patient, cuts.time, cuts.visit))
        _, rows = spans(stream.first[:-1], stop)
        key = stream.key[rows]
        value = stream.value[rows]
        self._known |= encoded.by_name.keys()
        ranges = [self._quantiles.get(name, [np.nan]) for name in encoded.keys_as_read]
        lowest, highest = np.array([(quantiles[0], quantiles[-1]) for quantiles in ranges]).reshape(-1, 2)[key].T
        is_outside = (value < lowest) | (value > highest)
        for counter, counted in (
            (self._events, key),
            (self._values, key[~np.isnan(value)]),
            (self._outside, key[is_outside]),
        ):
            counter.update(
                dict(zip(stream.keys, np.bincount(counted, minlength=len(stream.keys)).tolist(), strict=True))
            )
        self._names |= encoded.cohort.names

    def summary(self) -> dict[str, Any]:
        """Gives the known share of all events and of each kind, and the keys that are `unknown` or have `shifted`."""
        table = pd.DataFrame({"key": list(self._events), "events": list(self._events.values())}).astype({"key": str})
        table = table.assign(kind=[key.partition("/")[0] for key in table.key], known=table.key.isin(self._known))
        if self._known.isdisjoint(_VITAL_SIGNS):
            table = table[~table.key.isin(_VITAL_SIGNS)]
        table = table[table.kind.isin(COUNTED_KINDS) & (table.events > 0)].sort_values("events", ascending=False)
        kinds = {}
        for kind, rows in table.groupby("kind"):
            kinds[kind] = {
                "events": int(rows.events.sum()),
                "known_events": int(rows.events[rows.known].sum()),
                "distinct": len(rows),
                "known_distinct": int(rows.known.sum()),
            }
        unknown = table[~table.known].head(_LISTED)
        shares = {key: self._outside[key] / count for key, count in self._values.items() if count >= _FEWEST_VALUES}
        return {
            "known_share": float(table.events[table.known].sum() / max(1, table.events.sum())),
            "kinds": kinds,
            "unknown": [self._named(key) | {"events": self._events[key]} for key in unknown.key],
            "shifted": [self._named(key) | {"share": share} for key, share in shares.items() if share > _SHIFTED_SHARE],
        }

    def check(self, *, allow_unknown: bool) -> None:
        """Warns of the items whose numbers are unlike training's."""
        summary = self.summary()
        if summary["unknown"] and summary["known_share"] < _LEAST_KNOWN_SHARE and not allow_unknown:
            raise InputError(
                f"The model knows only {summary['known_share']:.0%} of the codes, labs and other clinical events in "
                f"these histories, and not {summary['unknown'][0]['key'].partition('=text:')[0]}, so its predictions "
                "would mislead. Look at `mpvaa inspect DATA --model RUN`. To go on anyway, give --allow-unknown, or "
                "allow_unknown=True in Python."
            )
        for shifted in summary["shifted"]:
            warn(f"{shifted['share']:.0%} of the values of {shifted['name']} lie beyond training's. Check the unit.")

    def _named(self, key: str) -> dict[str, Any]:
        return {"key": key, "name": event_name(key, self._names)}
