"""What a user checks before training. `mpvaa inspect` prints it, and loads no JAX to do so."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort, categories
from mpvaa_jax.records.schema import KINDS
from mpvaa_jax.views.encoded import EncodedCohort, encode
from mpvaa_jax.views.vocabulary import empty_vocabulary, fit_vocabulary

_COMMONEST_PER_KIND = 5
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "most": 1}
_SHARE_DECIMALS = 4


def _quantiles(counts: Int[np.ndarray, " owners"]) -> dict[str, int]:
    """Summarises the counts that are above zero."""
    if not counts.any():
        return dict.fromkeys(_QUANTILES, 0)
    values = np.quantile(counts[counts > 0], list(_QUANTILES.values()), method="inverted_cdf")
    return {name: int(value) for name, value in zip(_QUANTILES, values, strict=True)}


def _events(cohort: Cohort, config: ViewsConfig) -> pd.DataFrame:
    """Lists the events that the timeline network is given, with their patient, visit, key and kind."""
    stream = encode(cohort, empty_vocabulary(), config).stream
    kinds = [key.partition("/")[0] for key in stream.keys]
    key, kind = (categories.categorical(stream.key, names) for names in (stream.keys, kinds))
    return pd.DataFrame({"patient": stream.patient, "visit": stream.visit, "key": key, "kind": kind})


def _covered(cohort: Cohort, labs: pd.DataFrame) -> dict[str, int]:
    """Counts the patients and the visits that have each thing that the views are made from."""
    return {
        "patients_with_labs": labs.patient.nunique(),
        "visits_with_labs": labs.visit[labs.visit >= 0].nunique(),
        "patients_with_notes": cohort.documents.patient_id.nunique(),
        "visits_with_notes": cohort.documents.hindsight_visit_id.nunique(),
        **{f"visits_with_{name}": cohort.visits[name].count() for name in ("age", "gender", "weight_kg", "height_cm")},
        **{f"patients_with_{name}": cohort.patients[name].count() for name in ("birth", "death", "observed_until")},
    }


def _notable(cohort: Cohort, config: ViewsConfig) -> dict[str, int]:
    """Counts the records that are kept, but that a user may not expect."""
    end = cohort.visits.end
    latest_earlier_end = end.groupby(cohort.visit_patient).cummax().groupby(cohort.visit_patient).shift()
    code_visit = cohort.codes.visit.to_numpy()
    lab_visit = cohort.labs.visit.to_numpy()
    masks = {
        "patients_without_a_visit": cohort.visit_counts == 0,
        "visits_that_are_open": cohort.open,
        "visits_without_a_code": ~cohort.coded,
        "visits_that_overlap_an_earlier_one": cohort.visits.start < latest_earlier_end,
        "codes_known_after_discharge": cohort.codes.time > end.to_numpy()[code_visit],
        "labs_known_after_discharge": cohort.labs.time > end.to_numpy()[lab_visit],
        "labs_of_visits_without_a_code": ~cohort.coded[lab_visit],
        "histories_longer_than_max_tokens": np.bincount(cohort.visit_patient[code_visit]) > config.max_tokens,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def _mentioned_share(encoded: EncodedCohort) -> float:
    """Gives the share of the codes of visits with a note that have a mention, with some context, in it."""
    mentioned = 0
    with_note = 0
    for _, shard in encoded.shards("Finding codes in notes"):
        has_note = np.isin(shard.tokens.owner, shard.cohort.notes.visit)
        mentioned += int((np.diff(shard.contexts.first)[has_note] > 0).sum())
        with_note += int(has_note.sum())
    return mentioned / max(with_note, 1)


class _Totals:
    """What `describe` reports, added up a shard at a time."""

    def __init__(self, cohort: Cohort, config: ViewsConfig) -> None:
        self.kinds = Counter[str]()
        self.code_events = Counter[str]()
        self.code_visits = Counter[str]()
        self.covered = Counter[str]()
        self.notable = Counter[str]()
        self.codes_a_visit: list[Int[np.ndarray, " _visits"]] = []
        self.codes_a_patient: list[Int[np.ndarray, " _patients"]] = []
        for _, shard in cohort.shards():
            events = _events(shard, config)
            codes = events[events.kind.isin(KINDS)]
            in_visits = codes[codes.visit >= 0]
            self.kinds.update(events.kind.value_counts().to_dict())
            self.code_events += Counter(codes.key.value_counts().to_dict())
            self.code_visits.update(in_visits.groupby("key", observed=True).visit.nunique().to_dict())
            self.covered.update(_covered(shard, events[events.kind == "lab"]))
            self.notable.update(_notable(shard, config))
            self.codes_a_visit.append(np.bincount(in_visits.visit))
            self.codes_a_patient.append(np.bincount(codes.patient))

    def codes_of(self, kind: str) -> list[str]:
        """Lists the codes of one kind, the commonest first."""
        keys = [key for key in self.code_events if key.startswith(f"{kind}/")]
        return sorted(keys, key=lambda key: (-self.code_events[key], key))


def _coverage(cohort: Cohort, config: ViewsConfig, totals: _Totals) -> dict[str, float]:
    wholes = {"patients": len(cohort), "visits": cohort.sizes["visits"]}
    shares = {name: count / max(wholes[name.partition("_")[0]], 1) for name, count in totals.covered.items()}
    shares["codes_with_a_name"] = len(totals.code_events.keys() & cohort.names) / max(len(totals.code_events), 1)
    if totals.covered["visits_with_notes"] and totals.code_visits:
        vocabulary = fit_vocabulary(cohort, np.ones(len(cohort), bool), config)
        shares["codes_mentioned_in_their_notes"] = _mentioned_share(encode(cohort, vocabulary, config))
    return {name: round(float(share), _SHARE_DECIMALS) for name, share in shares.items()}


def _commonest(cohort: Cohort, totals: _Totals) -> list[dict[str, Any]]:
    return [
        {
            "code": key,
            "events": totals.code_events[key],
            "visits": totals.code_visits[key],
            "name": cohort.names.get(key, ""),
        }
        for kind in KINDS
        for key in totals.codes_of(kind)[:_COMMONEST_PER_KIND]
    ]


def describe(cohort: Cohort, config: ViewsConfig) -> dict[str, Any]:
    """Summarises a cohort, so that mistakes in reading it show before any training.

    Returns what `mpvaa inspect --json` prints. Its sizes count all that the timeline network is given. It also has:

    - `lengths`: quantiles of the visits of a patient, and of the codes of a visit and of a patient.
    - `coverage`: the shares of patients and visits that have labs, notes and demographics, and of codes that
      have a name or a mention in their visit's notes.
    - `commonest`: the commonest codes of each kind.
    - `notable`: counts of records that are kept, but that a user may not expect.
    - `rows` and `dropped`: how many rows each table had, and how many were left out for each reason.
    - `timeline_only`: how many rows the timeline network reads and `paper` and `sketch` do not, for each reason.
    - `unread`: the files that look like tables and were not read.
    - `doubts`: the warnings of the reading, each with the setting that settles it.

    Examples:
        >>> summary = describe(mpvaa.read("data/records"), ViewsConfig())
        >>> summary["patients"]
        300
        >>> summary["lengths"]["visits_a_patient"]["most"]
        4
    """
    totals = _Totals(cohort, config)
    return {
        "format": cohort.format,
        "synthetic": cohort.synthetic,
        "dated": cohort.dated,
        "patients": len(cohort),
        "returning_patients": int((cohort.visit_counts > 1).sum()),
        "visits": cohort.sizes["visits"],
        "codes": {kind: totals.kinds[kind] for kind in KINDS},
        "distinct_codes": {kind: len(totals.codes_of(kind)) for kind in KINDS},
        "labs": totals.kinds["lab"],
        "other_events": totals.kinds["event"] + totals.kinds["view"],
        "notes": cohort.sizes["notes"],
        "vectors": cohort.sizes["vectors"],
        "lengths": {
            "visits_a_patient": _quantiles(cohort.visit_counts),
            "codes_a_visit": _quantiles(np.concatenate(totals.codes_a_visit)),
            "codes_a_patient": _quantiles(np.concatenate(totals.codes_a_patient)),
        },
        "coverage": _coverage(cohort, config, totals),
        "commonest": _commonest(cohort, totals),
        "notable": dict(totals.notable),
        "rows": cohort.rows,
        "dropped": cohort.dropped,
        "timeline_only": cohort.timeline_only,
        "unread": list(cohort.unread),
        "doubts": list(cohort.doubts),
    }
