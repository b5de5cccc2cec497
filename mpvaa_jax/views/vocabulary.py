"""What is fitted on training patients: the codes, the views' features, the bins and the note dictionary."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.config import VIEWS, ViewsConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.codes.keys import split_keys
from mpvaa_jax.records.codes.maps import look_up, read_groups
from mpvaa_jax.records.notes import titles
from mpvaa_jax.records.notes.words import Matcher
from mpvaa_jax.views import demographics, labs, notes

UNKNOWN = "unknown//"
"""The key of code 0, which stands for all of a visit's codes that the vocabulary lacks."""
Groups = dict[str, list[str | None]]


@dataclass(frozen=True)
class Vocabulary:
    codes: list[str]
    """Keys, `kind/system/code`. Their order is the canonical order of codes inside a visit."""
    names: list[str]
    patients: list[int]
    """How many training patients have each code."""
    features: dict[str, dict[str, int]]
    """For each view, its features in order, each with its number of training patients."""
    lab_edges: dict[str, list[float]]
    dictionary: dict[str, list[int]]
    """Phrases to look for in notes, each with the codes that it names."""
    annotated: bool
    """Whether note terms come from a lexicon or annotations, and not from `dictionary` and plain words."""
    icd_stems: bool
    groups: Groups
    """The user's map, as the columns kind, system, code and group."""

    @property
    def feature_counts(self) -> tuple[int, ...]:
        return tuple(len(self.features[view]) for view in VIEWS)

    def inconsistency(self) -> str:
        """Says how the fields contradict each other, as those of a damaged file may. Empty if they do not."""
        if self.codes[:1] != [UNKNOWN] or any(key.count("/") < 2 for key in self.codes):
            return f"codes must be keys of the form kind/system/code, and start with {UNKNOWN}"
        if not len(set(self.codes)) == len(self.codes) == len(self.names) == len(self.patients):
            return "each code must be listed once, with one name and one count of patients"
        if set(self.features) != set(VIEWS):
            return f"features must have the views {', '.join(VIEWS)}"
        if any(not 0 <= code < len(self.codes) for codes in self.dictionary.values() for code in codes):
            return "the dictionary names a code that is not listed"
        columns, lengths = set(self.groups), set(map(len, self.groups.values()))
        if self.groups and (columns != {"kind", "system", "code", "group"} or len(lengths) > 1):
            return "groups must have the columns kind, system, code and group, all of one length"
        return ""

    def grouped(self, keys: pd.Index | list[str]) -> pd.Index:
        """Each key, or the key of its group."""
        parts = split_keys(keys)
        grouped = pd.Series(list(keys), dtype="string")
        if self.icd_stems:
            icd9 = parts.system == "ICD9"
            stem = parts.code.str[:3].mask(icd9 & parts.code.str.startswith("E"), parts.code.str[:4])
            grouped = grouped.mask(icd9 | (parts.system == "ICD10"), parts.kind + "/" + parts.system + "/" + stem)
        if self.groups:
            table = pd.DataFrame(self.groups, dtype="string")
            row = look_up(keys, table)
            grouped = grouped.mask(row >= 0, parts.kind + "/GROUP/" + table.group.to_numpy(object)[row])
        return pd.Index(grouped, dtype=object)

    def find(self, keys: pd.Index | list[str]) -> Int[np.ndarray, " keys"]:
        """Each key's code, or 0."""
        return np.maximum(pd.Index(self.codes, dtype=object).get_indexer(self.grouped(keys)), 0)


def fit_vocabulary(
    cohort: Cohort, training: Bool[np.ndarray, " patients"], config: ViewsConfig, groups: Groups | None = None
) -> Vocabulary:
    """`groups` is another vocabulary's map, to use in place of reading `views.grouping`."""
    visits = training[cohort.visit_patient]
    rows = cohort.codes[visits[cohort.codes.visit.to_numpy()]]
    if rows.empty:
        raise InputError(
            f"None of the {len(cohort):,} patients is in the training part. Change split.fractions or split.seed."
        )
    blank = Vocabulary([UNKNOWN], [""], [0], {}, {}, {}, len(cohort.spans) > 0, config.grouping == "icd3", {})
    names = dict(cohort.names)
    keys = cohort.codes.code.cat.categories
    if groups or (config.grouping and not blank.icd_stems):
        table = pd.DataFrame(groups | {"name": None}, dtype="string") if groups else read_groups(config.grouping)
        listed = look_up(keys, table)
        if (listed < 0).all():
            raise InputError(f"views.grouping: {config.grouping} lists none of the cohort's codes.")
        if (listed < 0).any():
            warn(f"views.grouping does not list {(listed < 0).sum():,} of {len(keys):,} codes, which stay ungrouped.")
        columns = table[["kind", "system", "code", "group"]].astype(object)
        blank = dataclasses.replace(blank, groups=columns.where(columns.notna(), None).to_dict("list"))
        titled = table["name"].fillna(table.group).to_numpy(object)[listed[listed >= 0]]
        names |= dict(zip(blank.grouped(keys[listed >= 0]), titled, strict=True))

    group = blank.grouped(keys).to_numpy()[rows.code.array.codes]
    pairs = pd.DataFrame({"code": group, "patient": cohort.visit_patient[rows.visit.to_numpy()]})
    counts = pairs.drop_duplicates().code.value_counts().sort_index()
    counts = counts[counts >= config.min_count]
    if counts.empty:
        raise InputError(f"No code occurs in {config.min_count} training patients. Lower views.min_count.")
    vocabulary = dataclasses.replace(
        blank,
        codes=[UNKNOWN, *counts.index],
        names=["", *(names.get(key, "") for key in counts.index)],
        patients=[0, *counts.tolist()],
    )
    lab_features, lab_edges = labs.fit(cohort, visits, config)
    seen = [*rows.code.unique(), *(f"lab/{item}" for item in lab_edges)]
    dictionary = _dictionary(vocabulary, {key: names[key] for key in seen if key in names}) if len(cohort.notes) else {}
    features = {
        "dem": dict.fromkeys(demographics.feature_names(config), int(training.sum())),
        "lab": lab_features,
        "notes": notes.fit(cohort, visits, list(dictionary), config),
    }
    return dataclasses.replace(vocabulary, features=features, lab_edges=lab_edges, dictionary=dictionary)


def _dictionary(vocabulary: Vocabulary, names: dict[str, str]) -> dict[str, list[int]]:
    keys = [key for key in names if not key.startswith("lab/")]
    code = dict(zip(keys, vocabulary.find(keys).tolist(), strict=True))
    pairs = sorted(
        (phrase, code.get(key, 0)) for key, name in names.items() for phrase in titles.phrases(name, key.split("/")[0])
    )
    named: dict[str, set[int]] = defaultdict(set)
    for (_, number), first in zip(pairs, Matcher([phrase for phrase, _ in pairs]).same_as, strict=True):
        named[pairs[first][0]].add(number)
    return {phrase: sorted(numbers - {0}) for phrase, numbers in named.items()}
