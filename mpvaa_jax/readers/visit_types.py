"""Reads the many spellings of a visit's type as inpatient, emergency or outpatient."""

import pandas as pd

from mpvaa_jax.errors import unknown
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records import categories

OTHER = "other"
"""A setting that is understood and is none of the three, such as a nursing home or a pharmacy. It gives no type."""

# HL7's classes of encounter, PCORnet's types, and the codes of OMOP's Visit vocabulary.
_NAMES = {
    "inpatient": "inpatient ip imp acute nonac ss obsenc erip ei",
    "emergency": "emergency er ed emer",
    "outpatient": "outpatient op ambulatory amb av oa hh vr th fld prenc",
    OTHER: "other ltcp is",
}
# OMOP's concepts, as the National COVID Cohort Collaborative groups them, with home and remote visits as outpatient.
_CONCEPTS = {
    "inpatient": "262 8717 8913 8920 8971 9201 32037 32254 32760 581379 581383 581384 38004270 38004274 38004275 "
    "38004276 38004277 38004278 38004279 38004280 38004281 38004282 38004283 38004284 38004285 38004286 38004287 "
    "38004288 38004290 38004291 38004515",
    "emergency": "8870 9203 581381",
    "outpatient": "5083 5084 8584 8716 8756 8761 8782 8858 8883 8905 8940 8941 8947 8949 8960 8966 8968 8969 8974 8977 "
    "9202 32253 32261 32693 581380 581385 581476 581477 581479 722455 38003620 38003820 38003821 38004453 38004519 "
    "38004526 38004677 38004693 38004696 38004702 " + " ".join(map(str, range(38004207, 38004270))),
    OTHER: "8546 8668 8676 8827 8863 32036 581458 42898160",
}
# The places of service of the Centers for Medicare & Medicaid Services.
_PLACES = {
    "inpatient": "21 51 61",
    "emergency": "23",
    "outpatient": "02 03 05 06 07 08 10 11 12 15 17 18 19 20 22 24 27 49 50 52 53 57 58 60 62 65 66 71 72",
    OTHER: "01 04 09 13 14 16 25 26 31 32 33 34 41 42 54 55 56 81 99",
}


def _spelled(prefix: str, spellings: dict[str, str]) -> dict[str, str]:
    return {prefix + name: visit_type for visit_type, names in spellings.items() for name in names.split()}


_TYPES = _spelled("", _NAMES) | _spelled("visit/", _NAMES) | _spelled("", _CONCEPTS)
_TYPES |= _spelled("cms place of service/", _PLACES)


def visit_type_spellings(reading: Reading) -> dict[str, str | None]:
    """Gives the type of each spelling in lower case, or None if it has none. `data.visit_type_rules` come first."""
    rules = reading.rules("visit_type_rules", "8870=inpatient")
    for meant in rules.values():
        if meant not in _NAMES:
            raise unknown("type in data.visit_type_rules:", meant, _NAMES)
    return {written: None if meant == OTHER else meant for written, meant in (_TYPES | rules).items()}


def visit_types(written: pd.Categorical, reading: Reading) -> pd.Categorical:
    """Reads types, and notes those that are not understood for a warning.

    Examples:
        >>> list(visit_types(pd.Categorical(["Visit/IP", "8870", "CMS Place of Service/11"]), Reading()))
        ['inpatient', 'emergency', 'outpatient']
    """
    spellings = visit_type_spellings(reading)
    lower = categories.relabel(written, lambda names: names.str.lower())
    message = (
        "Visits of these types get none, and are no stays for readmission: {values}. "
        "Say what each is, as in data.visit_type_rules=TYPE=inpatient."
    )
    reading.note_odd(message, written[~lower.isin(list(spellings)) & ~lower.isna()])
    return categories.relabel(lower, lambda names: names.map(spellings))
