"""Draws the codes, weights, labs and notes of made-up visits, as MIMIC-III's tables.

All draws come from one generator, so their order is part of what a seed means.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.synthetic.histories import (
    DIABETES,
    FIRST_PATIENT_ID,
    MadeUpVisits,
    draw_histories,
    to_timestamps,
)
from mpvaa_jax.readers.synthetic.names import CONDITIONS, dictionary, made_up_words
from mpvaa_jax.readers.tables.dates import DAY

PAPER_PATIENTS = 7499
"""The size of the paper's cohort, at which the synthetic one has the paper's number of codes."""
MOST_PATIENTS = 5_000_000

_PAPER_CODES = {"diagnosis": 4894, "procedure": 2032, "medication": 4209}
_FEWEST_CODES = 200
_DRAWS_A_VISIT = {"diagnosis": 10.0, "procedure": 4.5, "medication": 43.0}
_ICD_TABLES = {"diagnosis": "DIAGNOSES", "procedure": "PROCEDURES"}
_GENERAL_CODES = 40
"""The codes that go with a condition start after this many of the commonest."""
_FALLBACK_DIAGNOSES = 20
"""Every visit gets one of this many common diagnoses, so that none is empty."""
_LAB_ITEMS = 36
_FIRST_LAB_ITEM = 50_800
_WEIGHT_ITEM = 226512
_FILLER = np.array(["noted on admission", "followed closely", "reviewed today", "managed as before"], object)
_NOTE_HEADING = 'Synthetic summary for [**Name**], "not a real patient".\n\n'

_SPECIFIC_CHANCE = 0.5
"""That a drawn code goes with one of the visit's conditions."""
_CODED_CHANCE = 0.8
"""That a visit has the diagnosis of a condition that its patient has."""
_WEIGHED_CHANCE = 0.9
"""That a visit has a weight."""
_TESTED_CHANCE = 0.6
"""That a visit has a result for a lab item."""
_MENTIONED_CHANCE = 0.35
"""That a visit's note names one of its codes."""
_SYMPTOM_CHANCE = 0.6
"""That a note reports the symptom of a looming condition."""
_STRAY_SYMPTOM_CHANCE = 0.05
"""That it reports the symptom of any other."""


def check_size(patients: int, seed: int, subtypes: int | None = None) -> None:
    """Checks that a synthetic cohort can be drawn."""
    if subtypes is not None and not 1 <= subtypes <= len(CONDITIONS):
        raise InputError(f"A synthetic cohort can have from 1 to {len(CONDITIONS)} subtypes, not {subtypes}.")
    if not 1 <= patients <= MOST_PATIENTS or seed < 0:
        raise InputError(
            f"A synthetic cohort needs from 1 to {MOST_PATIENTS:,} patients and a seed of 0 or more, "
            f"not {patients:,} and {seed}."
        )


def synthetic_tables(patients: int, seed: int, subtypes: int | None = None) -> dict[str, pd.DataFrame]:
    """Draws a synthetic cohort.

    The same arguments give the same tables. With `subtypes`, the patients take turns at having exactly one of this many
    conditions. Otherwise each has any number of the 12, independently. Returns the tables, under MIMIC-III's names.

    Examples:
        >>> synthetic_tables(3, seed=0)["PATIENTS"].SUBJECT_ID.tolist()
        [10000, 10001, 10002]
    """
    check_size(patients, seed, subtypes)
    rng = np.random.default_rng(seed)
    visits, people = draw_histories(patients, rng, subtypes)
    tables = {"PATIENTS": people, "ADMISSIONS": _admissions(visits)}

    severity = rng.lognormal(-0.06, 0.45, len(visits))  # It scales a visit's number of codes.
    named_codes = []
    for kind in _PAPER_CODES:
        codes, names = dictionary(kind, _dictionary_size(kind, patients))
        drawn = _draw_codes(visits, kind, len(codes), severity, rng)
        named_codes.append(drawn.assign(name=names[drawn.number]))
        if kind == "medication":
            tables["PRESCRIPTIONS"] = _prescriptions(visits, drawn, codes, names, rng)
        else:
            tables[f"{_ICD_TABLES[kind]}_ICD"] = _icd_codes(visits, drawn, codes)
            tables[f"D_ICD_{_ICD_TABLES[kind]}"] = pd.DataFrame({"ICD9_CODE": codes, "LONG_TITLE": names})

    tables["CHARTEVENTS"] = _weights(visits, patients, rng)
    tables["LABEVENTS"] = _labs(visits, rng)
    tables["D_LABITEMS"] = _lab_items()
    tables["NOTEEVENTS"] = _notes(visits, pd.concat(named_codes, ignore_index=True), rng)
    return tables


def _admissions(visits: MadeUpVisits) -> pd.DataFrame:
    return visits.ids(np.arange(len(visits))).assign(
        ADMITTIME=to_timestamps(visits.table.start),
        DISCHTIME=to_timestamps(visits.table.end),
        HOSPITAL_EXPIRE_FLAG=0,
    )


def _dictionary_size(kind: str, patients: int) -> int:
    """A vocabulary grows about as the square root of its cohort."""
    share = min(1, patients / PAPER_PATIENTS) ** 0.6
    return max(_FEWEST_CODES, round(_PAPER_CODES[kind] * share))


def _draw_codes(
    visits: MadeUpVisits, kind: str, size: int, severity: Float[np.ndarray, " visits"], rng: np.random.Generator
) -> pd.DataFrame:
    """Gives visit and number, a place in the dictionary, with long-tailed frequencies and sorted by visit."""
    conditions = len(CONDITIONS)
    visit = np.repeat(np.arange(len(visits)), rng.poisson(_DRAWS_A_VISIT[kind] * severity))
    # A rank counts from the first code after the conditions' own, and its weight follows Zipf's law.
    ranks = size - conditions
    weights = 1 / np.arange(4, ranks + 4) ** 1.05
    rank = rng.choice(ranks, len(visit), p=weights / weights.sum())

    # The largest of the draws picks one of the visit's conditions evenly, if it has any.
    condition = np.argmax(rng.random((len(visit), conditions)) * visits.active[visit], axis=1)
    is_specific = visits.active[visit, condition] & (rng.random(len(visit)) < _SPECIFIC_CHANCE)
    # The conditions take turns along the ranks, so each has a long tail of codes that go with it.
    rank = np.where(is_specific, (rank // 4 * conditions + condition + _GENERAL_CODES) % ranks, rank)

    drawn = pd.DataFrame({"visit": visit, "number": rank + conditions})
    if kind == "diagnosis":
        drawn = pd.concat([drawn, _chronic_diagnoses(visits, rng), _fallback_diagnoses(visits, rng)])
    return drawn.drop_duplicates().sort_values("visit", kind="stable", ignore_index=True)


def _chronic_diagnoses(visits: MadeUpVisits, rng: np.random.Generator) -> pd.DataFrame:
    is_coded = visits.active & (rng.random(visits.active.shape) < _CODED_CHANCE)
    visit, condition = np.nonzero(is_coded)
    return pd.DataFrame({"visit": visit, "number": condition})


def _fallback_diagnoses(visits: MadeUpVisits, rng: np.random.Generator) -> pd.DataFrame:
    number = len(CONDITIONS) + rng.integers(_FALLBACK_DIAGNOSES, size=len(visits))
    return pd.DataFrame({"visit": np.arange(len(visits)), "number": number})


def _icd_codes(visits: MadeUpVisits, drawn: pd.DataFrame, codes: np.ndarray) -> pd.DataFrame:
    visit = drawn.visit.to_numpy()
    place_in_visit = np.arange(len(visit)) - np.searchsorted(visit, visit)
    return visits.ids(visit).assign(SEQ_NUM=place_in_visit + 1, ICD9_CODE=codes[drawn.number])


def _prescriptions(
    visits: MadeUpVisits, drawn: pd.DataFrame, codes: np.ndarray, names: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    visit = drawn.visit.to_numpy()
    return visits.ids(visit).assign(
        STARTDATE=visits.draw_times(visit, rng), DRUG=names[drawn.number], NDC=codes[drawn.number]
    )


def _weights(visits: MadeUpVisits, patients: int, rng: np.random.Generator) -> pd.DataFrame:
    """Each patient keeps one weight, and is 14 kg heavier with diabetes."""
    weighed = np.flatnonzero(rng.random(len(visits)) < _WEIGHED_CHANCE)
    usual_weight = rng.normal(74, 12, patients)
    patient = visits.table.SUBJECT_ID - FIRST_PATIENT_ID
    weight = np.round(usual_weight[patient] + np.where(visits.active[:, DIABETES], 14, 0), 1)
    return visits.ids(weighed).assign(
        ITEMID=_WEIGHT_ITEM, CHARTTIME=visits.draw_times(weighed, rng), VALUENUM=weight[weighed], ERROR=0
    )


def _labs(visits: MadeUpVisits, rng: np.random.Generator) -> pd.DataFrame:
    """Each item follows one condition, and is 1.5 standard deviations higher when that looms."""
    visit, item = np.nonzero(rng.random((len(visits), _LAB_ITEMS)) < _TESTED_CHANCE)
    condition = item % len(CONDITIONS)
    deviations = rng.normal(size=len(item)) + np.where(visits.looming[visit, condition], 1.5, 0.0)
    spread = 1 + item
    value = np.round(10.0 * spread + spread * deviations, 1)
    return visits.ids(visit).assign(
        ITEMID=item + _FIRST_LAB_ITEM, CHARTTIME=visits.draw_times(visit, rng), VALUE=value, VALUENUM=value
    )


def _lab_items() -> pd.DataFrame:
    items = np.arange(_LAB_ITEMS)
    return pd.DataFrame({"ITEMID": items + _FIRST_LAB_ITEM, "LABEL": made_up_words(items, "ase")})


def _notes(visits: MadeUpVisits, named_codes: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Writes one discharge summary for each visit, which names some of its codes and then some symptoms."""
    named_codes = named_codes[rng.random(len(named_codes)) < _MENTIONED_CHANCE]
    names = named_codes["name"].str.replace(", unspecified", "")
    code_lines = names + " " + rng.choice(_FILLER, len(named_codes)) + "."

    symptom_chance = np.where(visits.looming, _SYMPTOM_CHANCE, _STRAY_SYMPTOM_CHANCE)
    visit, condition = np.nonzero(rng.random(visits.looming.shape) < symptom_chance)
    symptom_lines = pd.Series("Reports " + made_up_words(condition, "algia") + ".")

    lines_by_visit = pd.concat([code_lines.set_axis(named_codes.visit), symptom_lines.set_axis(visit)])
    bodies = lines_by_visit.groupby(level=0).agg("\n".join)
    every_visit = np.arange(len(visits))
    return visits.ids(every_visit).assign(
        ROW_ID=every_visit + 1,
        CHARTDATE=to_timestamps(visits.table.end // DAY * DAY),
        CATEGORY="Discharge summary",
        ISERROR="",
        TEXT=_NOTE_HEADING + bodies.reindex(every_visit, fill_value=""),
    )
