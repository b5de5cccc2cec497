"""What OMOP's table of concepts says of them: their names, and which belong to a billing system."""

import dataclasses
import functools
from collections import Counter

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.readers.formats.omop.concepts import BILLING_CONCEPTS
from mpvaa_jax.readers.item_units import without_unit
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.timing import BILLING_SYSTEMS
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import IN_WORDS


class ConceptTable:
    """Looks concepts up."""

    def __init__(self, table: Table | None) -> None:
        self._table = table

    @functools.cached_property
    def _billing_ids(self) -> pd.Index:
        ids: list[str] = []
        if self._table is not None and "vocabulary_id" in self._table.columns(["concept_id", "vocabulary_id"]):
            for chunk in self._table.chunks(["concept_id", "vocabulary_id"]):
                is_billing = categories.matches(chunk.text("vocabulary_id"), f"^{BILLING_SYSTEMS}$")
                ids.extend(chunk.where(is_billing).ids("concept_id").categories)
            del self._table.reading.rows[self._table.name]  # They are counted when the names are read.
        return pd.Index(ids, dtype=object).unique()

    def is_billing(self, concept: pd.Categorical) -> Bool[np.ndarray, " rows"]:
        """Finds the concepts of a billing system, by their vocabulary or else by their number."""
        ids = categories.labels(concept)
        number = pd.to_numeric(ids, errors="coerce").to_numpy(float, na_value=np.nan)
        by_number = (number >= BILLING_CONCEPTS.start) & (number < BILLING_CONCEPTS.stop)
        return categories.per_row(concept, by_number | (self._billing_ids.get_indexer(ids.astype(object)) >= 0), False)

    def with_names(self, records: Cohort) -> Cohort:
        """Names the codes and the lab items that occur."""
        if self._table is None:
            return records
        keys = {key.partition(IN_WORDS)[0] for key in records.events.code.cat.categories.tolist()}
        items = {key: without_unit(key, records.units) for key in keys if "/OMOP/" in key or key.startswith("lab//")}
        concept_of = {key: item.split("/", 2)[2] for key, item in items.items()}
        name_of: dict[str, str] = {}
        for chunk in self._table.chunks(["concept_id", "concept_name"]):
            occurs = chunk.ids("concept_id").isin(list(concept_of.values()))
            chunk = chunk.where(occurs & ~chunk.text("concept_name").isna())
            name_of.update(zip(chunk.ids("concept_id"), chunk.text("concept_name"), strict=True))
        findings = self._table.reading.findings
        for key, concept in concept_of.items():
            if concept in name_of:
                name = name_of[concept] + key.removeprefix(items[key])
                findings.names[key.replace("lab//", "lab/")] = Counter([name])
        return dataclasses.replace(records, names=findings.commonest_names())
