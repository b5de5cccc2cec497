"""What a user checks before training. `mpvaa inspect` prints it, and loads no JAX to do so."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.tables import text
from mpvaa_jax.views.timeline import encode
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
    key, kind = (text.categorical(stream.key, names) for names in (stream.keys, kinds))
    return pd.DataFrame({"patient": stream.patient, "visit": stream.visit, "key": key, "kind": kind})


def _lengths(cohort: Cohort, codes: pd.DataFrame) -> dict[str, dict[str, int]]:
    return {
        "visits_a_patient": _quantiles(cohort.visit_counts),
        "codes_a_visit": _quantiles(np.bincount(codes.visit[codes.visit >= 0])),
        "codes_a_patient": _quantiles(np.bincount(codes.patient)),
    }


def _mentioned_share(cohort: Cohort, config: ViewsConfig) -> float:
    """Gives the share of the codes of visits with a note that have a mention, with some context, in it."""
    everyone = np.ones(len(cohort.patient_ids), bool)
    vocabulary = fit_vocabulary(cohort, everyone, config)
    timeline = encode(cohort, vocabulary, config)
    has_note = np.isin(timeline.tokens.owner, cohort.notes.visit)
    has_context = np.diff(timeline.contexts.first) > 0
    return int(has_context[has_note].sum()) / max(int(has_note.sum()), 1)


def _share(mask: Bool[np.ndarray, " rows"]) -> float:
    return int(mask.sum()) / max(len(mask), 1)


def _coverage(cohort: Cohort, config: ViewsConfig, labs: pd.DataFrame, keys: pd.Index) -> dict[str, float]:
    """Says what share of the patients, the visits and the codes has each thing that the views are made from."""
    noted = np.append(cohort.visit_patient[cohort.notes.visit.to_numpy()], cohort.other_notes.patient)
    shares = {}
    for name, patients, visits in (("labs", labs.patient, labs.visit), ("notes", noted, cohort.notes.visit)):
        shares[f"patients_with_{name}"] = _share(np.isin(np.arange(len(cohort)), patients))
        shares[f"visits_with_{name}"] = _share(np.isin(np.arange(len(cohort.visits)), visits))
    for name in ("age", "gender", "weight_kg", "height_cm"):
        shares[f"visits_with_{name}"] = _share(cohort.visits[name].notna().to_numpy())
    shares["codes_with_a_name"] = _share(keys.isin(list(cohort.names)))
    if len(cohort.notes) and len(cohort.codes):
        shares["codes_mentioned_in_their_notes"] = _mentioned_share(cohort, config)
    return {name: round(share, _SHARE_DECIMALS) for name, share in shares.items()}


def _known_after_discharge(cohort: Cohort, table: pd.DataFrame) -> Bool[np.ndarray, " rows"]:
    discharge_times = cohort.visits.end.to_numpy()
    return table.time.to_numpy() > discharge_times[table.visit.to_numpy()]


def _notable(cohort: Cohort, config: ViewsConfig) -> dict[str, int]:
    """Counts the records that are kept, but that a user may not expect."""
    latest_end = cohort.visits.end.groupby(cohort.visit_patient).cummax()
    latest_earlier_end = latest_end.groupby(cohort.visit_patient).shift()
    masks = {
        "patients_without_a_visit": np.ones(len(cohort.other_patients), bool),
        "visits_that_are_open": cohort.open,
        "visits_without_a_code": ~cohort.coded,
        "visits_that_overlap_an_earlier_one": cohort.visits.start < latest_earlier_end,
        "codes_known_after_discharge": _known_after_discharge(cohort, cohort.codes),
        "labs_known_after_discharge": _known_after_discharge(cohort, cohort.labs),
        "labs_of_visits_without_a_code": ~cohort.coded[cohort.labs.visit.to_numpy()],
        "histories_longer_than_max_tokens": np.bincount(cohort.visit_patient[cohort.codes.visit.to_numpy()])
        > config.max_tokens,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def _commonest(cohort: Cohort, codes: pd.DataFrame, counts_by_kind: dict[str, pd.Series]) -> list[dict[str, Any]]:
    rows = []
    for counts in counts_by_kind.values():
        for key, count in counts.head(_COMMONEST_PER_KIND).items():
            visits = codes.visit[(codes.key == key) & (codes.visit >= 0)].nunique()
            rows.append({"code": key, "events": int(count), "visits": visits, "name": cohort.names.get(key, "")})
    return rows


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
    events = _events(cohort, config)
    codes = events[events.kind.isin(KINDS)]
    labs = events[events.kind == "lab"]
    code_counts = codes.key.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    code_counts = code_counts[code_counts > 0].rename(index=str)
    counts_by_kind: dict[str, pd.Series] = {kind: code_counts.filter(regex=f"^{kind}/") for kind in KINDS}
    return {
        "format": cohort.format,
        "synthetic": cohort.synthetic,
        "dated": cohort.dated,
        "patients": len(cohort),
        "returning_patients": int((cohort.visit_counts > 1).sum()),
        "visits": len(cohort.visits),
        "codes": {kind: int(counts.sum()) for kind, counts in counts_by_kind.items()},
        "distinct_codes": {kind: int((counts > 0).sum()) for kind, counts in counts_by_kind.items()},
        "labs": len(labs),
        "other_events": int((events.kind == "event").sum()),
        "notes": len(cohort.notes) + len(cohort.other_notes),
        "lengths": _lengths(cohort, codes),
        "coverage": _coverage(cohort, config, labs, code_counts.index),
        "commonest": _commonest(cohort, codes, counts_by_kind),
        "notable": _notable(cohort, config),
        "rows": cohort.rows,
        "dropped": cohort.dropped,
        "timeline_only": cohort.timeline_only,
        "unread": list(cohort.unread),
        "doubts": list(cohort.doubts),
    }
