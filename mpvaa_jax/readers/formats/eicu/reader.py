"""Reads eICU's tables of events. The APACHE tables are never read: they hold outcomes, and sum up a whole day."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.formats.eicu.stays import MINUTE, UNIT_STAY, people_of, read_stays
from mpvaa_jax.readers.results import Results, read_results
from mpvaa_jax.readers.tables.chunks import Chunk, When
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort

_OWN_SYSTEM = "EICU"
_ICD_FORMS = {"ICD9": r"(?:\d{3}|V\d\d|E\d{3})(?:\.\d+)?", "ICD10": r"[A-UW-Z]\d[A-Z\d](?:\.[A-Z\d]+)?"}
"""A cell lists both versions, as in `401.9, I10`. Its codes with a V are of ICD-9."""
_DRUG_TABLES = {
    "medication": ("drugstartoffset", "drugorderoffset"),
    "admissiondrug": ("drugoffset", "drugenteredoffset"),
    "infusiondrug": ("infusionoffset", ""),
}
"""The offsets at which each table's rows happened, and were entered."""
_FACT_TABLES = {
    "admissiondx": ("admitdxpath", "admitdxenteredoffset", ""),
    "pasthistory": ("pasthistorypath", "pasthistoryoffset", "pasthistoryenteredoffset"),
    "allergy": ("allergyname", "allergyoffset", "allergyenteredoffset"),
}
"""The column that says what was noted, and the same two offsets."""
_LAB_TABLES = {
    "lab": (
        "labname",
        "labresult",
        "labresulttext",
        "labmeasurenamesystem",
        "labresultoffset",
        "labresultrevisedoffset",
    ),
    "customlab": ("labothername", "labotherresult", "labothervaluetext", "", "labotheroffset", ""),
}
"""The columns of the item, the number, the text and the unit, and the same two offsets."""
_PRESSURES = {
    "systemicsystolic": "arterial systolic pressure",
    "systemicdiastolic": "arterial diastolic pressure",
    "systemicmean": "arterial mean pressure",
    "pasystolic": "pulmonary systolic pressure",
    "padiastolic": "pulmonary diastolic pressure",
    "pamean": "pulmonary mean pressure",
    "cvp": "central venous pressure",
    "icp": "intracranial pressure",
    "etco2": "end-tidal co2",
}
_CUFF_PRESSURES = {f"noninvasive{name}": f"non-invasive {name} pressure" for name in ("systolic", "diastolic", "mean")}
_VITAL_TABLES = {
    "vitalperiodic": {
        "heartrate": ("heart rate", "/min"),
        "respiration": ("respiratory rate", "/min"),
        "sao2": ("oxygen saturation", "%"),
        "temperature": ("temperature", "degC"),
        **{column: (item, "mmHg") for column, item in _PRESSURES.items()},
    },
    "vitalaperiodic": {
        "paop": ("pulmonary occlusion pressure", "mmHg"),
        "cardiacoutput": ("cardiac output", "L/min"),
        **{column: (item, "mmHg") for column, item in _CUFF_PRESSURES.items()},
    },
}
"""The item and the unit of each column."""
_NO_CODE_LAB_OR_NOTE = "neither a code, a lab nor a note"


class _Reader:
    """Places each table's rows by their unit stay."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        visits, self._units = read_stays(folder.require("patient"))
        self.builder = Builder(folder.reading, "patient", visits, people_of(visits))

    def _chunks(self, name: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
        table = self._folder.find(name)
        for chunk in table.chunks([UNIT_STAY, *filter(None, required)], optional) if table else ():
            yield chunk.drop(self._unit_rows(chunk) < 0, "unknown unit stay, or one that was left out")

    def _unit_rows(self, chunk: Chunk) -> np.ndarray:
        ids = chunk.ids(UNIT_STAY)
        return categories.per_row(ids, self._units.index.get_indexer(ids.categories), -1)

    def _events(self, chunk: Chunk, happened: str = "", entered: str = "") -> SourceRows:
        """Without an offset, the rows are of the unit's admission."""
        row = self._unit_rows(chunk)
        never = np.zeros(len(chunk), bool)

        def when(column: str) -> When:
            minutes = chunk.numbers(column) if column else 0
            return When(self._units.time.to_numpy()[row] + minutes * MINUTE, never, never)

        used, place = np.unique(row, return_inverse=True)
        ids = (categories.categorical(place, self._units[name].iloc[used]) for name in ("visit_id", "patient_id"))
        visit_id, patient_id = ids
        return SourceRows(chunk.table, visit_id, patient_id, when(happened), when(entered) if entered else None)

    def _add_facts(self, events: SourceRows, prefix: str, code: pd.Categorical) -> None:
        nothing = categories.constant(None, len(code))
        results = Results(np.full(len(code), np.nan), nothing, nothing)
        reason = categories.constant(_NO_CODE_LAB_OR_NOTE, len(code))
        self.builder.results.add_other_events(events, f"event/{_OWN_SYSTEM}/{prefix}/", code, results, reason)

    def add_admissions(self) -> None:
        """Adds the type of each unit, and the weight and the height on entering it."""
        measures = {"weight_kg": ("admissionweight", "kg"), "height_cm": ("admissionheight", "cm")}
        counted = self._folder.reading.rows["patient"]
        table = self._folder.require("patient")
        for chunk in table.chunks([UNIT_STAY], ["unittype", *(column for column, _ in measures.values())]):
            chunk = chunk.where(self._unit_rows(chunk) >= 0)
            typed = chunk.where(~chunk.text("unittype").isna())
            self._add_facts(self._events(typed), "unit", typed.text("unittype"))
            for measure, (column, unit) in measures.items():
                rows = chunk.where(~np.isnan(chunk.numbers(column)))
                units = categories.constant(unit, len(rows))
                self.builder.measures.add(self._events(rows), measure, rows.numbers(column), units)
        self._folder.reading.rows["patient"] = counted  # This is the table's second reading.

    def add_diagnoses(self) -> None:
        """Adds a row's ICD codes, or eICU's own words for it if it has none."""
        for chunk in self._chunks("diagnosis", ["diagnosisoffset", "diagnosisstring", "icd9code"]):
            events = self._events(chunk, "diagnosisoffset")
            words = chunk.text("diagnosisstring")
            name = categories.relabel(words, _name_of_path)
            cells = chunk.text("icd9code")
            listed = categories.labels(cells).str.split(r"\s*,\s*", regex=True).explode().astype("string")
            by_cell = pd.DataFrame({"row": np.arange(len(chunk)), "cell": cells.codes})
            has_icd = np.zeros(len(chunk), bool)
            for system, form in _ICD_FORMS.items():
                codes = by_cell.merge(
                    listed[listed.str.fullmatch(form)].rename("code"), left_on="cell", right_index=True
                )
                row = codes.row.to_numpy()
                is_alone = ~codes.row.duplicated(keep=False).to_numpy()
                own_name = categories.choose(is_alone, name[row], categories.constant(None, len(row)))
                code = categories.categorical(np.arange(len(row)), codes.code)
                self.builder.add_codes(events.take(row), "diagnosis", system, code, name=own_name)
                has_icd[row] = True
            row = np.flatnonzero(~has_icd)
            self.builder.add_codes(events.take(row), "diagnosis", _OWN_SYSTEM, words[row], name=name[row])

    def add_treatments(self) -> None:
        for chunk in self._chunks("treatment", ["treatmentoffset", "treatmentstring"]):
            words = chunk.text("treatmentstring")
            name = categories.relabel(words, _name_of_path)
            self.builder.add_codes(self._events(chunk, "treatmentoffset"), "procedure", _OWN_SYSTEM, words, name=name)

    def add_drugs(self) -> None:
        """A drug is its ingredient's HICL number, or else its name without the unit of its rate."""
        for table, offsets in _DRUG_TABLES.items():
            for chunk in self._chunks(table, [*offsets, "drugname"], ["drughiclseqno", "drugordercancelled"]):
                chunk = chunk.drop(
                    categories.matches(chunk.text("drugordercancelled"), "^yes$"), "not a standing order"
                )
                name = categories.relabel(chunk.text("drugname"), _without_rate_unit)
                number = chunk.ids("drughiclseqno")
                system = categories.categorical(number.isna().astype(int), ["HICL", _OWN_SYSTEM])
                code = categories.choose(number.isna(), name, number)
                self.builder.add_codes(self._events(chunk, *offsets), "medication", system, code, name=name)

    def add_history(self) -> None:
        """Adds what staff noted on admission. It is known once entered, where a diagnosis would wait for discharge."""
        for table, (column, *offsets) in _FACT_TABLES.items():
            for chunk in self._chunks(table, [column, *offsets]):
                self._add_facts(self._events(chunk, *offsets), table, chunk.text(column))

    def _add_labs(self, events: SourceRows, item: pd.Categorical, results: Results) -> None:
        self.builder.results.add_labs(events, item, results)
        self.builder.add_names("lab/" + categories.labels(item), categories.labels(item))

    def add_labs(self) -> None:
        for table, (item, number, text, unit, happened, entered) in _LAB_TABLES.items():
            for chunk in self._chunks(table, [item, number, happened, entered], [text, unit] if unit else [text]):
                results = read_results(chunk, chunk.numbers(number), text, chunk.text(unit))
                self._add_labs(self._events(chunk, happened, entered), chunk.text(item), results)

    def add_vital_signs(self) -> None:
        for table, columns in _VITAL_TABLES.items():
            for chunk in self._chunks(table, ["observationoffset"], list(columns)):
                values = np.stack([chunk.numbers(column) for column in columns], axis=1)
                is_empty = np.isnan(values).all(axis=1)
                events = self._events(chunk.drop(is_empty, "not a vital sign that is read"), "observationoffset")
                values = values[~is_empty]
                row, column = np.nonzero(~np.isnan(values))
                item, unit = (categories.categorical(column, names) for names in zip(*columns.values(), strict=True))
                results = Results(values[row, column], categories.constant(None, len(row)), unit)
                self._add_labs(events.take(row), item, results)


def _name_of_path(paths: pd.Series) -> pd.Series:
    """Names `renal|disorder of kidney|acute renal failure|due to sepsis` by its end, without its organ and group."""
    return paths.str.replace(r"^(?:[^|]*\|){1,2}", "", regex=True).str.replace("|", ", ")


def _without_rate_unit(names: pd.Series) -> pd.Series:
    return names.str.replace(r"\s*\((?:[^()]*/[^()]*|Unknown)?\)$", "", regex=True).str.lower().replace("", None)


def read_folder(folder: Folder) -> Cohort:
    """Reads eICU. Only its patient table is required."""
    reader = _Reader(folder)
    reader.add_admissions()
    reader.add_diagnoses()
    reader.add_treatments()
    reader.add_drugs()
    reader.add_history()
    reader.add_labs()
    reader.add_vital_signs()
    return reader.builder.finish("eicu")
