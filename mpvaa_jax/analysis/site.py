"""How a trained model would read another site's records. `mpvaa inspect --model` prints it."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.embedding.coverage import COUNTED_KINDS, known_keys
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.schema import IN_WORDS, LAB
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.events import RUNGS, ancestors_of
from mpvaa_jax.views.histogram import Histogram, rows_by_key
from mpvaa_jax.views.matching import is_typical, lab_names, namesakes
from mpvaa_jax.views.naming import as_asked, event_name
from mpvaa_jax.views.vocabulary import Vocabulary

WAYS = ("known", "by_name", "by_icd_category", "unread")
_FEWEST_VALUES = 10


class _Site:
    """A cohort's clinical events, as a model's vocabulary spells them."""

    def __init__(self, cohort: Cohort, vocabulary: Vocabulary, config: ViewsConfig) -> None:
        self._cohort = cohort
        self._vocabulary = vocabulary
        self._quantiles = vocabulary.events.quantiles if vocabulary.events else {}
        self._known = known_keys(vocabulary)
        self._own_names = dict(zip(vocabulary.codes, vocabulary.names, strict=True))
        self._own_names |= (vocabulary.events and vocabulary.events.names) or {}
        encoded = encode(cohort, vocabulary, config)
        counts = Counter[str]()
        self._numbers: dict[str, Histogram] = defaultdict(Histogram)
        for _, shard in encoded.shards("Counting events"):
            stream = shard.stream
            counts.update(stream.key_counts())
            has_number = ~np.isnan(stream.value)
            values = stream.value[has_number]
            for key, rows in rows_by_key(stream.key[has_number]):
                self._numbers[stream.keys[key]].add(values[rows])
        self.events = {key: count for key, count in counts.most_common() if key.partition("/")[0] in COUNTED_KINDS}
        self._by_name = encoded.read_by_name(self.events)
        self._namesakes = namesakes(lab_names(cohort), vocabulary)

    def way(self, key: str) -> str:
        """Says which of `WAYS` a key is read in."""
        tests = (key in self._known, key in self._by_name, not self._known.isdisjoint(ancestors_of(key)), True)
        return WAYS[tests.index(True)]

    def row(self, key: str) -> dict[str, Any]:
        """Describes a key, and what it is read as by name."""
        shown = key.partition(IN_WORDS)[0]  # A result in words may be a patient's own.
        row = {"code": as_asked(shown), "name": event_name(shown, self._cohort.names), "events": self.events[key]}
        if key in self._by_name:
            match, likeness = self._by_name[key]
            row |= {"read_as": as_asked(match), "its_name": self._own_names[match], "likeness": round(likeness, 2)}
        return row

    def _counterpart(self, key: str) -> str | None:
        """Finds the model's lab of the same item, in any unit, or else of the same name."""
        if key in self._quantiles:
            return key
        same_item = (own for own in self._quantiles if own.partition(" [")[0] == key.partition(" [")[0])
        return next(same_item, self._namesakes[key].key if key in self._namesakes else None)

    def differing_labs(self) -> list[dict[str, Any]]:
        """Lists the labs that the model has too, but in another unit, an unknown unit, or another range."""
        items = self._vocabulary.own_items(self._cohort.units)
        units = {items[key]: unit for key, unit in self._cohort.units.items()}
        rows = []
        for key in self.events:
            numbers = self._numbers[key]
            own = self._counterpart(key) if key.startswith(LAB) and len(numbers) else None
            if own not in self._quantiles:
                continue
            median = float(numbers.sorted_at(np.array([len(numbers) // 2]))[0])
            unit = units.get(key, "")
            own_unit = (self._vocabulary.units or {}).get(own, "")
            if self.way(key) == "unread":
                problem = "unit" if unit and own_unit else "unit not known"
            elif len(numbers) >= _FEWEST_VALUES and not is_typical(median, self._quantiles[own]):
                problem = "range"
            else:
                continue
            own_median = float(np.mean(self._quantiles[own][RUNGS // 2 - 1 : RUNGS // 2 + 1]))
            rows.append(
                {"code": as_asked(key), "model_code": as_asked(own), "differs_in": problem, "unit": unit}
                | {"model_unit": own_unit, "median": median, "model_median": own_median}
            )
        return rows


def describe_site(cohort: Cohort, vocabulary: Vocabulary, config: ViewsConfig) -> dict[str, Any]:
    """Gives what `mpvaa inspect --model --json` prints under `model`.

    - `totals`: how many distinct codes and labs, and how many events, are read in each of `WAYS`.
    - `by_name` and `unread`: those codes and labs, the commonest first.
    - `matched`: the rows of `data.matches`, and whether the model knows each match.
    - `differing_labs`: the labs that differ from the model's in unit or in range.
    """
    site = _Site(cohort, vocabulary, config)
    keys: dict[str, list[str]] = {way: [] for way in WAYS}
    for key in site.events:
        keys[site.way(key)].append(key)
    return {
        "totals": {
            way: {"distinct": len(own), "events": sum(map(site.events.__getitem__, own))} for way, own in keys.items()
        },
        "by_name": [site.row(key) for key in keys["by_name"]],
        "unread": [site.row(key) for key in keys["unread"]],
        "matched": [
            {"code": as_asked(key), "match": as_asked(match), "known": site.way(match or key) == "known"}
            for key, match in cohort.matched.items()
        ],
        "differing_labs": site.differing_labs(),
    }
