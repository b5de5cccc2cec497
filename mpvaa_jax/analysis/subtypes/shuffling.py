"""Records in which nothing goes with anything else, to show what vectors look like when there are no subtypes."""

import dataclasses

import numpy as np
import pandas as pd

from mpvaa_jax.records import Cohort


def _dealt(table: pd.DataFrame, columns: list[str], groups: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Deals what some columns hold among the rows of each group."""
    donor = np.empty(len(table), int)
    donor[np.argsort(groups, kind="stable")] = np.lexsort((rng.random(len(table)), groups))
    return table.assign(**{name: table[name].array.take(donor) for name in columns})


def _kinds(keys: pd.Series) -> np.ndarray:
    """Numbers each row by the kind of its key."""
    kind, _ = pd.factorize(np.array([key.partition("/")[0] for key in keys.cat.categories], object))
    return kind[keys.array.codes]


def shuffled_records(cohort: Cohort, rng: np.random.Generator) -> Cohort:
    """Deals every code, lab result, note and other event to a random place of its kind.

    Each patient keeps their demographics, their visits, and the number and the times of their events.
    """
    return dataclasses.replace(
        cohort,
        codes=_dealt(cohort.codes, ["code"], _kinds(cohort.codes.code), rng),
        labs=_dealt(cohort.labs, ["item", "value", "text", "level"], np.zeros(len(cohort.labs)), rng),
        events=_dealt(cohort.events, ["key", "value", "source"], _kinds(cohort.events.key), rng),
        notes=_dealt(cohort.notes, ["text"], np.zeros(len(cohort.notes)), rng),
        other_notes=_dealt(cohort.other_notes, ["text"], np.zeros(len(cohort.other_notes)), rng),
        spans=cohort.spans.iloc[:0],
        other_spans=cohort.other_spans.iloc[:0],
    )
