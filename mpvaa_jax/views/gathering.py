"""Gathers a cohort's tables into one `Stream`."""

import numpy as np
import pandas as pd

from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables.dates import DAY
from mpvaa_jax.views.stream import VISIT_START, Stream
from mpvaa_jax.views.vocabulary import Vocabulary


def gather_events(cohort: Cohort, vocabulary: Vocabulary) -> Stream:
    """Lists every event of a cohort.

    Args:
        cohort: The records.
        vocabulary: It gives the grouping of codes, and the terms to look for in notes.

    Returns:
        The events.
    """
    visits = cohort.visits
    row = np.arange(len(visits))
    parts = []

    def add(visit, time, key, value=np.nan):
        parts.append(pd.DataFrame({"visit": visit, "time": np.asarray(time), "key": key, "value": value}))

    add(row, visits.start, VISIT_START)
    add(row, visits.start, ("visit//" + visits.type).to_numpy(object))
    add(row, visits.start, ("patient//" + visits.gender).to_numpy(object))
    add(row, visits.start, np.where(visits.age.notna(), "patient//age", None), visits.age.to_numpy())
    lasts = (visits.end > visits.start).to_numpy()
    add(row[lasts], visits.end[lasts], "visit//end")
    add(row[lasts], visits.end[lasts], "visit//days", (visits.end - visits.start).to_numpy()[lasts] / DAY)
    codes = cohort.codes
    grouped = vocabulary.grouped(codes.code.cat.categories).to_numpy()
    add(codes.visit.to_numpy(), codes.time, grouped[codes.code.array.codes])
    labs = cohort.labs
    words = ("=text:" + labs.text.astype("string")).fillna("")
    add(labs.visit.to_numpy(), labs.time, ("lab//" + labs.item.astype("string") + words).to_numpy(object), labs.value)
    table = pd.concat(parts).dropna(subset="key")
    key, keys = pd.factorize(table.key, sort=True)
    visit = table.visit.to_numpy(np.int32)
    time = table.time.to_numpy(float)
    value = table.value.to_numpy(np.float32)
    patient = cohort.visit_patient[visit].astype(np.int32)
    tie = np.where(visits.start.to_numpy()[visit] == time, visit, -1)
    order = np.lexsort((value, key, tie, time, patient))
    return Stream(
        list(keys),
        len(cohort.patient_ids),
        patient[order],
        time[order],
        key[order],
        value[order],
        visit[order],
        tie[order],
    )
