"""The rows that a predictor is asked about, and their histories. No row is lost, whether it has a history or not."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from mpvaa_jax.batching.cuts import Cuts, at_moments, check_word, every_cut_at_moments, has_code, patients_of
from mpvaa_jax.embedding import Model
from mpvaa_jax.embedding.asking import Request
from mpvaa_jax.errors import InputError
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.moments import MomentTable, check_times, patients_of_moments, warn_of_instants
from mpvaa_jax.records.tables import dates
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.views.timeline import Timeline, encode

_MEDS_LABEL = "boolean_value"
_PLAIN_INTEGER = r"-?[1-9]\d{0,17}|0"
"""An id that fits in 64 bits, and reads the same once it is a number."""


class Queries(NamedTuple):
    """Some rows to predict.

    Attributes:
        moments: What `MomentTable.read` gives. With only patient_id, each history is whole.
        keys: The same rows as the user names them, which lead the predictions.
    """

    moments: pd.DataFrame
    keys: pd.DataFrame


def subject_ids(patient_ids: pd.Series) -> Shaped[np.ndarray, " cases"]:
    """Gives the ids as integers, as MEDS has them, unless that would change one."""
    if patient_ids.str.fullmatch(_PLAIN_INTEGER).all():
        return patient_ids.to_numpy(np.int64)
    return patient_ids.to_numpy(object)


def read_queries(cohort: Cohort, at: TableLike) -> Queries:
    """Lists the rows that a user asks for. A MEDS table keeps its boolean_value, which meds-evaluation needs."""
    if not isinstance(cohort, Cohort):
        raise InputError(f"Expected a Cohort, not {type(cohort).__name__}. Use mpvaa.read or Cohort.from_frames.")
    check_word(at)
    if isinstance(at, str) and at in ("patients", "visits"):
        moments = _every_visit(cohort) if at == "visits" else pd.DataFrame({"patient_id": cohort.patient_ids})
        return Queries(moments, moments.astype(str))

    table = MomentTable(at, cohort, "times")
    labels = [_MEDS_LABEL] if _MEDS_LABEL in table.header else []
    text_ids: set[str] = set()

    def convert(chunk: Chunk) -> dict[str, object]:
        text_ids.update(key for key, name in table.key_names.items() if chunk.stores_text(name))
        return {name: chunk.flags(name) for name in labels}

    moments = table.read(labels, convert)
    keys = moments[list(table.key_names)].copy()
    if "time" in keys and cohort.dated:
        keys["time"] = dates.timestamps(keys.time.to_numpy())
    for key in {"patient_id", "visit_id"}.intersection(keys):
        # An id goes back as the number that it came as, and MEDS has only numbers.
        if (key not in text_ids or table.key_names[key] == "subject_id") and keys[key].notna().all():
            keys[key] = subject_ids(keys[key])
    if labels and moments[_MEDS_LABEL].notna().any():
        keys[_MEDS_LABEL] = moments[_MEDS_LABEL].astype("boolean" if moments[_MEDS_LABEL].hasnans else bool)
    return Queries(moments, keys.rename(columns=table.key_names))


def _every_visit(cohort: Cohort) -> pd.DataFrame:
    by_shard = [
        shard.visits[["patient_id", "visit_id"]].set_axis(patients[shard.visit_patient])
        for patients, shard in cohort.shards("Listing visits")
    ]
    return pd.concat(by_shard).sort_index(kind="stable").reset_index(drop=True)


def readable_cuts(model: Model, timeline: Timeline, moments: pd.DataFrame) -> tuple[Cuts, Int[np.ndarray, " cuts"]]:
    """Cuts the histories of which a model can read anything, and gives each one's row in `moments`."""
    cohort = timeline.cohort
    if "time" not in moments and "visit_id" not in moments:
        cuts, ids = model.cuts_at(timeline, "patients")
        place = ids.get_indexer(moments.patient_id)
        return cuts[place[place >= 0]], np.flatnonzero(place >= 0)
    is_readable: Bool[np.ndarray, " rows"]
    if model.recipe.needs_codes:
        cuts = at_moments(cohort, moments)
        is_readable = has_code(cohort, cuts)
    else:
        cuts = every_cut_at_moments(timeline, moments)
        patient = patients_of(cohort, cuts)
        stream = timeline.stream
        is_readable = (patient >= 0) & (stream.stops(patient, cuts.time, cuts.visit) > stream.first[patient])
    return cuts[is_readable], np.flatnonzero(is_readable)


def requests(model: Model, cohort: Cohort, moments: pd.DataFrame) -> Iterator[Request]:
    """Yields each shard's readable histories, and then warns about what the model could not use."""
    if model.recipe.needs_codes:
        cohort = cohort.whole()
    patient = patients_of_moments(moments, cohort)
    if not (patient >= 0).any():
        raise InputError(f"None of the {len(moments):,} rows is of a patient or a visit in the records. Check the ids.")
    keys = Counter[str]()
    instants = 0
    for patients, shard in cohort.shards():
        rows = np.flatnonzero(np.isin(patient, patients))
        if not len(rows):
            continue
        timeline = encode(shard, model.vocabulary, model.config.views)
        if model.recipe.needs_codes:
            model.recipe.warn_about_gaps(timeline)
        else:
            keys.update(timeline.stream.key_counts())
        instants += check_times(moments.iloc[rows], shard)
        cuts, readable = readable_cuts(model, timeline, moments.iloc[rows])
        model.recipe.warn_about_long(timeline, cuts)
        yield Request(timeline, cuts, pd.Index(rows[readable]), rows[readable])
    if keys:
        model.recipe.warn_about_keys(keys, dated=cohort.dated)
    warn_of_instants(instants, len(moments), "times")
