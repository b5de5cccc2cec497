"""What is fitted on training patients: the codes, the views' features, the bins and the note dictionary."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.config import VIEWS, ViewsConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.migrations import vocabularies
from mpvaa_jax.readers.codes.keys import split_keys
from mpvaa_jax.readers.codes.maps import find_group_rows, read_groups
from mpvaa_jax.readers.item_units import without_unit
from mpvaa_jax.readers.notes import titles
from mpvaa_jax.readers.notes.words import Matcher
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.schema import CODE_PREFIXES, KINDS
from mpvaa_jax.views import demographics, labs, notes
from mpvaa_jax.views.events import EventVocabulary
from mpvaa_jax.views.note_terms import NoteReading
from mpvaa_jax.views.projections import Projection, fit_projections

UNKNOWN = "unknown//"
"""The key of code 0, which stands for all of a visit's codes that the vocabulary lacks."""
Groups = dict[str, list[str | None]]
"""A map from codes to groups, as columns of one length: kind, system, code and group."""
_GROUP_COLUMNS = ["kind", "system", "code", "group"]


@dataclass(frozen=True)
class Vocabulary:
    """The codes and features that a model knows. A trained model has one as `model.vocabulary`.

    A run stores it as `vocabulary.json`, with the fields in this order. A code's number is its place in `codes`,
    and a feature's number within its view is its place in `features[view]`.

    Attributes:
        codes: Each code's key, `kind/system/code`, such as `diagnosis/ICD9/4280`. Code 0 is `unknown//`, which
            stands for every code that is not listed, and the rest are sorted. This is also the order of the
            codes inside a visit. Where codes are grouped, these are the keys of the groups.
        names: Each code's name in the records or in the map of groups, or "" if it has none.
        patients: How many training patients have each code. It is 0 for the unknown code.
        features: For each of the views `dem`, `lab` and `notes`, the names of its features in order, such as
            `age=2`, `sodium=high` or `concept:heart failure`, each with a number of training patients. That is
            those who have it for a note term or a lab result in words, those who have any number for the item
            for other lab features, and all of them for a demographic feature.
        lab_edges: For each lab item, the rising edges of the bins for its numbers that have no reference range.
        dictionary: The phrases to look for in notes, which come from the names of codes and lab items, each
            with the numbers of the codes that it names. It is empty if the cohort had no notes.
        annotated: Whether note terms come from a lexicon or annotations, and not from `dictionary` and plain words.
        icd_stems: Whether ICD codes are cut to their three-character category, as `views.grouping = "icd3"` asks.
        groups: The map that `views.grouping` named, as the columns `kind`, `system`, `code` and `group`, or an
            empty dict. A row whose kind or system is None applies to any.
        events: What the timeline network knows besides the codes. For the history network it is None.
        units: The unit of each item that had one in training, by the key of its events. It is None in a model of
            format 1 or 2, which did not record them.
        reads_patients: Whether ages and genders come from `Cohort.patients` too. Formats 1 and 2 read only a visit's.
        notes_in_context: Whether note terms are qualified, paired and read with numbers. Formats 1 and 2, and the
            history network, read single terms.
        projections: For each view of vectors, how they become measures.
    """

    codes: list[str]
    names: list[str]
    patients: list[int]
    features: dict[str, dict[str, int]]
    lab_edges: dict[str, list[float]]
    dictionary: dict[str, list[int]]
    annotated: bool
    icd_stems: bool
    groups: Groups
    events: EventVocabulary | None = None
    units: dict[str, str] | None = None
    reads_patients: bool = False
    notes_in_context: bool = False
    projections: dict[str, Projection] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def note_reading(self) -> NoteReading:
        """How notes become terms."""
        return NoteReading(tuple(self.dictionary), self.annotated, self.notes_in_context)

    @property
    def feature_counts(self) -> tuple[int, ...]:
        """How many features each view has, in the order `dem`, `lab`, `notes`."""
        return tuple(len(self.features[view]) for view in VIEWS)

    @functools.cached_property
    def code_set(self) -> frozenset[str]:
        """The keys of the codes, to look up."""
        return frozenset(self.codes)

    @functools.cached_property
    def named_codes(self) -> dict[str, dict[str, str]]:
        """For each kind, the name of each code that has one, the commonest code first."""
        rows = sorted(zip(self.codes, self.names, self.patients, strict=True), key=lambda row: -row[2])
        return {kind: {key: name for key, name, _ in rows if name and key.startswith(kind)} for kind in KINDS}

    def inconsistency(self) -> str:
        """Checks whether the fields contradict each other, as those of a damaged file may."""
        if self.codes[:1] != [UNKNOWN] or any(key.count("/") < 2 for key in self.codes):
            return f"codes must be keys of the form kind/system/code, and start with {UNKNOWN}"
        if not len(set(self.codes)) == len(self.codes) == len(self.names) == len(self.patients):
            return "each code must be listed once, with one name and one count of patients"
        if set(self.features) != set(VIEWS):
            return f"features must have the views {', '.join(VIEWS)}"
        named_codes = itertools.chain.from_iterable(self.dictionary.values())
        if not all(0 <= code < len(self.codes) for code in named_codes):
            return "the dictionary names a code that is not listed"
        column_lengths = {len(column) for column in self.groups.values()}
        if self.groups and (set(self.groups) != set(_GROUP_COLUMNS) or len(column_lengths) > 1):
            return "groups must have the columns kind, system, code and group, all of one length"
        return self.events.inconsistency(self.codes) if self.events else ""

    def own_items(self, units: Mapping[str, str]) -> dict[str, str]:
        """Gives the key that the model reads each of a cohort's items under. One in another unit becomes unknown."""
        by_unit = self._by_unit
        with_unit = {item for item, _ in by_unit}
        items = dict(self._stored_items)
        for key, unit in units.items():
            item = without_unit(key, units)
            item = self._stored_items.get(item, item)
            # A model that recorded no units was trained on all of an item's units as one.
            otherwise = f"{item} [{unit}]" if item in with_unit else item if self.units is None else key
            items[key] = by_unit.get((item, unit), otherwise)
        return items

    @functools.cached_property
    def _stored_items(self) -> dict[str, str]:
        return vocabularies.respelled_items(self.lab_edges) if self.units is None else {}

    @functools.cached_property
    def _by_unit(self) -> dict[tuple[str, str], str]:
        """The key of each item in each unit."""
        if self.units is None:
            return vocabularies.items_by_unit(self.lab_edges)
        return {(without_unit(key, self.units), unit): key for key, unit in self.units.items()}

    @functools.cached_property
    def stored_spellings(self) -> dict[str, str]:
        """The codes that an earlier format spelled otherwise, by today's key."""
        return vocabularies.respelled_codes(self.codes[1:], self.patients[1:]) if self.units is None else {}

    def grouped(self, keys: pd.Index | list[str]) -> pd.Index:
        """Applies the vocabulary's grouping to some keys, whether it lists them or not."""
        if self.stored_spellings:
            keys = [self.stored_spellings.get(key, key) for key in keys]
        if not self.icd_stems and not self.groups:
            return pd.Index(keys, dtype=object)
        parts = split_keys(keys)
        grouped = pd.Series(list(keys), dtype="string")
        if self.icd_stems:
            is_icd = (parts.system == "ICD9") | (parts.system == "ICD10")
            grouped = grouped.mask(is_icd, parts.kind + "/" + parts.system + "/" + _icd_stems(parts))
        if self.groups:
            table = pd.DataFrame(self.groups, dtype="string")
            row = find_group_rows(keys, table)
            group = table.group.to_numpy(object)[row]
            grouped = grouped.mask(row >= 0, parts.kind + "/GROUP/" + group)
        return pd.Index(grouped, dtype=object)

    def find(self, keys: pd.Index | list[str]) -> Int[np.ndarray, " keys"]:
        """Looks up the numbers of some codes, after grouping them.

        Args:
            keys: Keys of the form `kind/system/code`, as a cohort has them.

        Returns:
            Each key's place in `codes`, or 0 if the vocabulary lacks it, [keys].

        Examples:
            >>> cohort = mpvaa.read("data/records")
            >>> everyone = np.ones(len(cohort.patient_ids), bool)
            >>> vocabulary = fit_vocabulary(cohort, everyone, ViewsConfig(grouping="icd3"))
            >>> numbers = vocabulary.find(["diagnosis/ICD9/42833", "diagnosis/ICD9/9999"])
            >>> [vocabulary.codes[number] for number in numbers]
            ['diagnosis/ICD9/428', 'unknown//']
        """
        place = pd.Index(self.codes, dtype=object).get_indexer(self.grouped(keys))
        return np.maximum(place, 0)


def _icd_stems(parts: pd.DataFrame) -> pd.Series:
    """Cuts codes to three characters, or to four for ICD-9's external causes, such as E880."""
    is_external_cause = (parts.system == "ICD9") & parts.code.str.startswith("E")
    return parts.code.str[:3].mask(is_external_cause, parts.code.str[:4])


def fit_vocabulary(
    cohort: Cohort,
    training: Bool[np.ndarray, " patients"],
    config: ViewsConfig,
    groups: Groups | None = None,
    *,
    for_timeline: bool = False,
) -> Vocabulary:
    """Fits a vocabulary on the training patients' records."""
    if not training.any():
        raise InputError(
            f"None of the {len(cohort):,} patients is in the training part. Change split.fractions or split.seed."
        )

    # The fields are filled in turn: counting codes needs the grouping, and the dictionary needs the codes.
    annotated = cohort.sizes["spans"] > 0
    vocabulary = empty_vocabulary(annotated=annotated, icd_stems=config.grouping == "icd3")
    names = dict(cohort.names)
    if groups or (config.grouping and not vocabulary.icd_stems):
        found = {key for _, shard in cohort.shards("Listing codes") for key in shard.events.code.cat.categories}
        keys = sorted(key for key in found if key.startswith(CODE_PREFIXES))
        vocabulary, group_names = _with_groups(vocabulary, pd.Index(keys, dtype="string"), config.grouping, groups)
        names |= group_names

    patient_counts = Counter[str]()
    training_keys: set[str] = set()
    lab_tally = labs.LabTally()
    for patients, shard in cohort.shards("Counting codes and labs"):
        training_visits = training[patients][shard.visit_patient]
        training_codes = shard.codes[training_visits[shard.codes.visit.to_numpy()]]
        training_keys.update(training_codes.code.unique())
        patient_counts.update(_count_patients(vocabulary, shard, training_codes))
        lab_tally.add(shard, training_visits)
    if patient_counts:
        vocabulary = _with_codes(vocabulary, patient_counts, names, config.min_count)

    lab_features, lab_edges = lab_tally.fit(config)
    dictionary: dict[str, list[int]] = {}
    terms: dict[str, int] = {}
    if cohort.sizes["notes"]:
        seen_keys = [*sorted(training_keys), *(f"lab/{item}" for item in lab_edges)]
        dictionary = _dictionary(vocabulary, {key: names[key] for key in seen_keys if key in names})
        terms = notes.fit(cohort, training, NoteReading(tuple(dictionary), annotated, for_timeline), config)
    demographic_features = dict.fromkeys(demographics.feature_names(config), int(training.sum()))
    features = {"dem": demographic_features, "lab": lab_features, "notes": terms}
    units = {key: unit for key, unit in cohort.units.items() if key.removeprefix("lab//") in lab_edges}
    return dataclasses.replace(
        vocabulary,
        features=features,
        lab_edges=lab_edges,
        dictionary=dictionary,
        units=units,
        notes_in_context=for_timeline,
        projections=fit_projections(cohort, training, config.vector_components) if for_timeline else {},
    )


def empty_vocabulary(*, annotated: bool = False, icd_stems: bool = False) -> Vocabulary:
    """Makes a vocabulary that has only the unknown code."""
    return Vocabulary(
        codes=[UNKNOWN],
        names=[""],
        patients=[0],
        features={},
        lab_edges={},
        dictionary={},
        annotated=annotated,
        icd_stems=icd_stems,
        groups={},
        units={},
        reads_patients=True,
    )


def _with_groups(
    vocabulary: Vocabulary, keys: pd.Index, grouping: str, inherited: Groups | None
) -> tuple[Vocabulary, dict[str, str]]:
    """Adds the inherited map, or else the one in the files `grouping`. Also names the groups of `keys`, by key."""
    table = pd.DataFrame(inherited | {"name": None}, dtype="string") if inherited else read_groups(grouping)
    row = find_group_rows(keys, table)
    is_listed = row >= 0
    if not is_listed.any():
        raise InputError(f"views.grouping: {grouping} lists none of the cohort's codes.")
    if not is_listed.all():
        warn(f"views.grouping does not list {(~is_listed).sum():,} of {len(keys):,} codes, which stay ungrouped.")

    columns = table[_GROUP_COLUMNS].astype(object)
    columns = columns.where(columns.notna(), None)
    vocabulary = dataclasses.replace(vocabulary, groups=columns.to_dict("list"))
    row_names = table["name"].fillna(table.group).to_numpy(object)
    group_keys = vocabulary.grouped(keys[is_listed])
    return vocabulary, dict(zip(group_keys, row_names[row[is_listed]], strict=True))


def _count_patients(vocabulary: Vocabulary, cohort: Cohort, codes: pd.DataFrame) -> dict[str, int]:
    """Counts the patients who have each code, once grouped, in some rows of `cohort.codes`."""
    if codes.empty:
        return {}
    group, keys = pd.factorize(vocabulary.grouped(codes.code.cat.categories))
    pairs = pd.unique(pair_keys(group[codes.code.array.codes], cohort.visit_patient[codes.visit.to_numpy()]))
    counts = np.bincount(split_pair_keys(pairs)[0], minlength=len(keys))
    return dict(zip(keys[counts > 0], counts[counts > 0].tolist(), strict=True))


def _with_codes(vocabulary: Vocabulary, counts: Counter[str], names: dict[str, str], min_count: int) -> Vocabulary:
    """Adds the codes that at least `min_count` training patients have."""
    keys = sorted(key for key, patients in counts.items() if patients >= min_count)
    if not keys:
        raise InputError(f"No code occurs in {min_count} training patients. Lower views.min_count.")
    return dataclasses.replace(
        vocabulary,
        codes=[UNKNOWN, *keys],
        names=["", *(names.get(key, "") for key in keys)],
        patients=[0, *(counts[key] for key in keys)],
    )


def _dictionary(vocabulary: Vocabulary, names: dict[str, str]) -> dict[str, list[int]]:
    """Turns the names of codes and lab items, by key, into phrases, each with the codes that it names."""
    code_keys = [key for key in names if not key.startswith("lab/")]
    code_of_key = dict(zip(code_keys, vocabulary.find(code_keys).tolist(), strict=True))
    phrase_codes: list[tuple[str, int]] = []
    for key, name in names.items():
        kind, _, _ = key.partition("/")
        phrase_codes.extend((phrase, code_of_key.get(key, 0)) for phrase in titles.phrases(name, kind))
    phrase_codes.sort()

    # Phrases that the matcher cannot tell apart, such as a singular and its plural, share the first one's entry.
    phrases = [phrase for phrase, _ in phrase_codes]
    codes_of_phrase: dict[str, set[int]] = defaultdict(set)
    for (_, code), first_alike in zip(phrase_codes, Matcher(phrases).same_as, strict=True):
        codes_of_phrase[phrases[first_alike]].add(code)
    # A lab item or a rare code has the number 0. Its phrase stays a concept, but names no code.
    return {phrase: sorted(codes - {0}) for phrase, codes in codes_of_phrase.items()}
