"""Records in which nothing goes with anything else, to show what vectors look like when there are no subtypes."""

import dataclasses

import numpy as np
import pandas as pd

from mpvaa_jax.records import Cohort
from mpvaa_jax.records.schema import IN_VIEW


def _dealt(table: pd.DataFrame, columns: list[str], groups: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Deals what some columns hold among the rows of each group."""
    donor = np.empty(len(table), int)
    donor[np.argsort(groups, kind="stable")] = np.lexsort((rng.random(len(table)), groups))
    return table.assign(**{name: table[name].array.take(donor) for name in columns})


def _kinds(events: pd.DataFrame) -> np.ndarray:
    """Numbers each event by the kind or the view of its code, and by whether it lies in a visit."""
    kind, _ = pd.factorize(events.code.cat.categories.str.extract(rf"^((?:{IN_VIEW})?[^/]*)", expand=False))
    return 2 * kind[events.code.array.codes] + events.hindsight_visit_id.isna().to_numpy()


def shuffled_records(cohort: Cohort, rng: np.random.Generator) -> Cohort:
    """Deals every code, lab result, note, vector and other event to a random place of its kind.

    Each patient keeps their demographics, their visits, and the number and the times of their events.
    """
    return dataclasses.replace(
        cohort,
        events=_dealt(cohort.events, ["code", "value", "level", "source"], _kinds(cohort.events), rng),
        documents=_dealt(cohort.documents, ["text"], cohort.documents.hindsight_visit_id.isna().to_numpy(), rng),
        vectors=_dealt(cohort.vectors, ["vector"], cohort.vectors.view.array.codes, rng),
        spans=cohort.spans.iloc[:0],
    )
