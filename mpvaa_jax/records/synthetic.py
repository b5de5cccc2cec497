"""A seeded cohort in MIMIC-III's tables. Hidden chronic conditions drive its codes, labs and notes.

Every patient, code name and note in it is made up.
"""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import OutputFolder
from mpvaa_jax.records.sources import SYNTHETIC_MARKER
from mpvaa_jax.records.tables.dates import DAY, YEAR, timestamps

PAPER_PATIENTS = 7499
MOST_PATIENTS = 5_000_000
_MARKER_TEXT = "Synthetic records, of no real person: {} patients, seed {}.\n"
# For each kind: the paper's number of codes, and about how many draws make a visit.
_KINDS = {"diagnosis": (4894, 10.0), "procedure": (2032, 4.5), "medication": (4209, 43.0)}
_CONDITIONS = (
    ("4280", "Congestive heart failure"), ("4019", "Essential hypertension"), ("25000", "Diabetes mellitus"),
    ("42731", "Atrial fibrillation"), ("5859", "Chronic kidney disease"), ("496", "Chronic airway obstruction"),
    ("41401", "Coronary atherosclerosis"), ("5715", "Cirrhosis of liver"), ("2449", "Acquired hypothyroidism"),
    ("2859", "Anemia"), ("49390", "Asthma"), ("311", "Depressive disorder"),
)  # fmt: skip
_HEART_RISKS = [1, 2, 3, 4, 6]
_SYLLABLES = np.array([a + b for a in "bdfklmnprtvz" for b in "aeiou"], object)
_FILLER = np.array(["noted on admission", "followed closely", "reviewed today", "managed as before"], object)
_LAB_ITEMS = 36
_YEAR_2100 = 130 * YEAR


@dataclasses.dataclass(frozen=True)
class _Visits:
    table: pd.DataFrame
    """SUBJECT_ID, HADM_ID, start and end."""
    active: Bool[np.ndarray, "visits conditions"]
    looming: Bool[np.ndarray, "visits conditions"]
    """What the next visit will have, which labs and notes hint at before any code does."""

    def ids(self, rows: Int[np.ndarray, " rows"]) -> pd.DataFrame:
        return self.table[["SUBJECT_ID", "HADM_ID"]].iloc[rows].reset_index(drop=True)

    def during(self, rows: Int[np.ndarray, " rows"], rng: np.random.Generator) -> np.ndarray:
        return _stamps(rng.uniform(self.table.start.to_numpy()[rows], self.table.end.to_numpy()[rows]))


def _stamps(seconds: np.ndarray | pd.Series) -> np.ndarray:
    return timestamps(np.round(np.asarray(seconds))).astype("datetime64[s]")


def _words(numbers: Int[np.ndarray, " words"], ending: str) -> np.ndarray:
    count, mixed = len(_SYLLABLES), numbers * 7919 + 13
    return (
        _SYLLABLES[mixed % count] + _SYLLABLES[mixed // count % count] + _SYLLABLES[mixed // count**2 % count] + ending
    )


def _dictionary(kind: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes and their names. A number means the same at every seed and size."""
    number = np.arange(size)
    if kind == "medication":
        return np.array([f"{90_000_000_000 + n:011d}" for n in number], object), _words(number // 2, "mab")
    if kind == "procedure":
        return np.array([f"{100 + n * 37 % 9800:04d}" for n in number], object), _words(number, "plasty")
    codes = np.array([f"{50_000 + n * 37 % 49_000}" for n in number], object)
    names = _words(number, "osis") + np.where(number % 3, "", ", unspecified")
    codes[: len(_CONDITIONS)], names[: len(_CONDITIONS)] = zip(*_CONDITIONS, strict=True)
    return codes, names


def _histories(patients: int, rng: np.random.Generator) -> tuple[_Visits, pd.DataFrame]:
    # The paper's cohort has two or more visits each, and 2.66 on average.
    counts = np.minimum(2 + rng.negative_binomial(0.4, 0.4 / 1.06, patients), 14)
    patient, first = np.repeat(np.arange(patients), counts), offsets(counts)[:-1]
    age = np.clip(rng.normal(63, 16, patients), 18, 88)
    state = rng.random((patients, len(_CONDITIONS))) < (age[:, None] / 330)
    active, looming = (np.zeros((len(patient), len(_CONDITIONS)), bool) for _ in range(2))
    for step in range(counts.max()):
        rows = first[counts > step] + step
        risk = np.full(state.shape, 0.05)
        risk[:, 0] = 0.03 + 0.13 * state[:, _HEART_RISKS].sum(axis=1)
        active[rows] = state[counts > step]
        state = state | (rng.random(state.shape) < risk)
        looming[rows] = state[counts > step]

    stay = rng.lognormal(1.7, 0.6, len(patient)) * DAY
    gap = rng.lognormal(5.6 - 0.35 * active.sum(axis=1), 1.0) * DAY
    clock = np.cumsum(stay + gap) - (stay + gap)
    start = _YEAR_2100 + rng.uniform(0, 80 * YEAR, patients)[patient] + clock - clock[first][patient]
    ids = {"SUBJECT_ID": patient + 10_000, "HADM_ID": rng.permutation(len(patient)) + 100_000}
    people = {
        "SUBJECT_ID": np.arange(patients) + 10_000,
        "GENDER": rng.choice(["M", "F"], patients),
        "DOB": _stamps((start[first] - age * YEAR) // DAY * DAY),
    }
    return _Visits(pd.DataFrame(ids | {"start": start, "end": start + stay}), active, looming), pd.DataFrame(people)


def _draw_codes(visits: _Visits, kind: str, size: int, severity: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Long-tailed ranks. Half of the draws come from the codes that go with one of the visit's conditions."""
    conditions = len(_CONDITIONS)
    visit = np.repeat(np.arange(len(severity)), rng.poisson(_KINDS[kind][1] * severity))
    weights = 1 / np.arange(4, size - conditions + 4) ** 1.05
    rank = rng.choice(len(weights), len(visit), p=weights / weights.sum())
    condition = np.argmax(rng.random((len(visit), conditions)) * visits.active[visit], axis=1)
    specific = visits.active[visit, condition] & (rng.random(len(visit)) < 0.5)
    rank = np.where(specific, (rank // 4 * conditions + condition + 40) % len(weights), rank)
    rows = pd.DataFrame({"visit": visit, "number": rank + conditions})
    if kind == "diagnosis":
        chronic = np.nonzero(visits.active & (rng.random(visits.active.shape) < 0.8))
        everyone = np.arange(len(severity)), conditions + rng.integers(20, size=len(severity))
        rows = pd.concat([rows, *(pd.DataFrame({"visit": v, "number": n}) for v, n in (chronic, everyone))])
    return rows.drop_duplicates().sort_values("visit", kind="stable", ignore_index=True)


def _labs(visits: _Visits, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    visit, item = np.nonzero(rng.random((len(visits.table), _LAB_ITEMS)) < 0.6)
    condition = item % len(_CONDITIONS)
    value = np.round(
        10.0 * (1 + item) + (1 + item) * (rng.normal(size=len(item)) + 1.5 * visits.looming[visit, condition]),
        1,
    )
    columns = {
        "ITEMID": item + 50_800,
        "CHARTTIME": visits.during(visit, rng),
        "VALUE": value,
        "VALUENUM": value,
    }
    names = {"ITEMID": np.arange(_LAB_ITEMS) + 50_800, "LABEL": _words(np.arange(_LAB_ITEMS), "ase")}
    return {"LABEVENTS": visits.ids(visit).assign(**columns), "D_LABITEMS": pd.DataFrame(names)}


def _notes(visits: _Visits, named: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    named = named[rng.random(len(named)) < 0.35]
    lines = named["name"].str.replace(", unspecified", "") + " " + rng.choice(_FILLER, len(named)) + "."
    visit, condition = np.nonzero(rng.random(visits.looming.shape) < np.where(visits.looming, 0.6, 0.05))
    signs = pd.Series("Reports " + _words(condition, "algia") + ".")
    body = pd.concat([lines.set_axis(named.visit), signs.set_axis(visit)]).groupby(level=0).agg("\n".join)
    rows = np.arange(len(visits.table))
    return visits.ids(rows).assign(
        ROW_ID=rows + 1,
        CHARTDATE=_stamps(visits.table.end // DAY * DAY),
        CATEGORY="Discharge summary",
        ISERROR="",
        TEXT='Synthetic summary for [**Name**], "not a real patient".\n\n' + body.reindex(rows, fill_value=""),
    )


def _check_size(patients: int, seed: int) -> None:
    if not 1 <= patients <= MOST_PATIENTS or seed < 0:
        raise InputError(
            f"A synthetic cohort needs from 1 to {MOST_PATIENTS:,} patients and a seed of 0 or more, "
            f"not {patients:,} and {seed}."
        )


def synthetic_tables(patients: int, seed: int) -> dict[str, pd.DataFrame]:
    _check_size(patients, seed)
    rng = np.random.default_rng(seed)
    visits, people = _histories(patients, rng)
    rows, severity = np.arange(len(visits.table)), rng.lognormal(-0.06, 0.45, len(visits.table))
    times = {"ADMITTIME": _stamps(visits.table.start), "DISCHTIME": _stamps(visits.table.end)}
    tables = {"PATIENTS": people, "ADMISSIONS": visits.ids(rows).assign(**times, HOSPITAL_EXPIRE_FLAG=0)}

    named = []
    for kind, (most, _) in _KINDS.items():
        # A vocabulary grows about as the square root of its cohort.
        size = max(200, round(most * min(1, patients / PAPER_PATIENTS) ** 0.6))
        (codes, names), drawn = _dictionary(kind, size), _draw_codes(visits, kind, size, severity, rng)
        events, visit = visits.ids(drawn.visit.to_numpy()), drawn.visit.to_numpy()
        named.append(drawn.assign(name=names[drawn.number]))
        if kind == "medication":
            columns = {
                "STARTDATE": visits.during(visit, rng),
                "DRUG": names[drawn.number],
                "NDC": codes[drawn.number],
            }
            tables["PRESCRIPTIONS"] = events.assign(**columns)
        else:
            plural = "DIAGNOSES" if kind == "diagnosis" else "PROCEDURES"
            place = np.arange(len(visit)) - np.searchsorted(visit, visit)
            tables[f"{plural}_ICD"] = events.assign(SEQ_NUM=place + 1, ICD9_CODE=codes[drawn.number])
            tables[f"D_ICD_{plural}"] = pd.DataFrame({"ICD9_CODE": codes, "LONG_TITLE": names})

    weighed, _ = spans(rows, rows + (rng.random(len(rows)) < 0.9))
    weight = np.round(rng.normal(74, 12, patients)[visits.table.SUBJECT_ID - 10_000] + 14 * visits.active[:, 2], 1)
    charted = {
        "ITEMID": 226512,
        "CHARTTIME": visits.during(weighed, rng),
        "VALUENUM": weight[weighed],
        "ERROR": 0,
    }
    tables["CHARTEVENTS"] = visits.ids(weighed).assign(**charted)
    return tables | _labs(visits, rng) | {"NOTEEVENTS": _notes(visits, pd.concat(named, ignore_index=True), rng)}


def _file_names() -> list[str]:
    return [SYNTHETIC_MARKER, *(f"{name}.csv" for name in synthetic_tables(1, 0))]


def _written_without_a_ledger(folder: epath.Path) -> list[str]:
    """Users mark their own synthetic records with a file of the same name, so its text must be ours too."""
    marker = folder / SYNTHETIC_MARKER
    is_ours = marker.exists() and re.fullmatch(_MARKER_TEXT.format(r"\d+", r"\d+").encode(), marker.read_bytes())
    return _file_names() if is_ours else []


def write_synthetic(folder: Path, patients: int, seed: int) -> None:
    """Writes only into an empty folder, or over an earlier synthetic cohort that nobody has edited."""
    _check_size(patients, seed)
    is_marked = (folder / SYNTHETIC_MARKER).exists()
    if folder.exists() and not is_marked and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty, and holds no synthetic cohort to replace. Choose a new folder.")
    output = OutputFolder(epath.Path(folder), _written_without_a_ledger)
    output.check(_file_names())
    tables = synthetic_tables(patients, seed)
    output.write(SYNTHETIC_MARKER, _MARKER_TEXT.format(patients, seed))
    for name, table in tables.items():
        output.write(f"{name}.csv", table.to_csv(index=False))
