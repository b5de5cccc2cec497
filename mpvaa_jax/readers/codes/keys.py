"""One spelling for each code. A code's key is `kind/system/code`, such as `diagnosis/ICD9/4280`."""

import re

import pandas as pd

from mpvaa_jax.readers.results import item_names
from mpvaa_jax.records.schema import KINDS

_ICD_SYSTEMS = ["ICD9", "ICD10"]
_SYSTEM_NAMES = {
    "ICD9": "ICD9(?:CM|PROC|PCS)?",
    "ICD10": "ICD10(?:CM|PCS)?",
    "CPT4": "CPT4?",
    "OPCS4": "OPCS4?",
    "REVENUECODE": "REVENUECODES?",
}
"""The names that one system goes by, without their punctuation."""
_DIGITS = {"CPT4|HCPCS.*": 5, "APC|REVENUECODE": 4, ".*DRG.*|HCFA|APR|CCS": 3, "MDC": 2}
"""The billing systems whose numbers have a fixed length, with leading zeros."""
_INTEGER_SYSTEMS = "|".join(["NDC|OMOP|SNOMED|RXNORM", *_DIGITS])
"""The systems whose codes can be whole numbers, so that a final .0 can only come from a float."""
_PUNCTUATED_SYSTEMS = r"ICD.*|CIM10.*|KCD\d|OPCS4|OPS|CCAM|ACHI|CCI"
"""The billing systems in which dots, hyphens and spaces only make a code easier to read."""
_OTHER_BILLING_SYSTEMS = "CDT|CCSR|EDI|UB04.*"
_ICD10_SYSTEMS = r"ICD10.*|CIM10.*|KCD\d"
_ICD9_PROCEDURE_STEM_DIGITS = 2
_ICD9_DIAGNOSIS_STEM_DIGITS = 3


def system_names(systems: pd.Series) -> pd.Series:
    """Gives each coding system one name.

    Returns the names in upper case, with hyphens for slashes, and empty where missing. ICD-9-CM, icd9 and ICD9Proc are
    all ICD9, and ICD-10's variants are all ICD10.
    """
    names = systems.fillna("").str.upper().str.replace("/", "-")
    unpunctuated = names.str.replace(r"[-_ .]", "", regex=True)
    names = names.mask(unpunctuated.str.fullmatch("|".join([_PUNCTUATED_SYSTEMS, *_DIGITS])), unpunctuated)
    for name, spellings in _SYSTEM_NAMES.items():
        names = names.mask(unpunctuated.str.fullmatch(spellings), name)
    return names


def code_keys(kinds: pd.Series, systems: pd.Series, codes: pd.Series) -> pd.Series:
    """Makes the keys of codes, and undoes what spreadsheets do to them where that is certain.

    `kinds` is each code's kind, one of `KINDS`. All three arguments are strings with the same index. Returns the keys,
    missing where the kind or the code is. A billing code has its leading zeros, and no dot or filler. An NDC has eleven
    digits.

    Examples:
        >>> rows = pd.DataFrame({"kind": "diagnosis", "system": "ICD-9-CM", "code": ["428.0", "38.9"]}, dtype="string")
        >>> code_keys(rows.kind, rows.system, rows.code).tolist()
        ['diagnosis/ICD9/4280', 'diagnosis/ICD9/0389']
    """
    systems = system_names(systems)
    codes = codes.copy()
    for system in systems.unique():
        rows = systems == system
        codes[rows] = _spellings(kinds[rows], system, codes[rows])
    return kinds + "/" + systems + "/" + codes


def _spellings(kinds: pd.Series, system: str, codes: pd.Series) -> pd.Series:
    """Gives the one spelling of each of a system's codes."""
    if re.fullmatch(_INTEGER_SYSTEMS, system):
        codes = codes.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    if system == "NDC":
        return _ndc_spellings(codes)
    if re.fullmatch("|".join([_PUNCTUATED_SYSTEMS, _OTHER_BILLING_SYSTEMS, *_DIGITS]), system):
        codes = codes.str.upper()
    for systems, digits in _DIGITS.items():
        if re.fullmatch(systems, system):
            codes = codes.mask(codes.str.isdecimal().fillna(False), codes.str.zfill(digits))
    if system in _ICD_SYSTEMS:
        codes = _icd_spellings(kinds, system, codes)
    if re.fullmatch(_PUNCTUATED_SYSTEMS, system):
        codes = codes.str.replace(r"[-. ]|[+*!†]$", "", regex=True)
    if system == "ICD9" or re.fullmatch(_ICD10_SYSTEMS, system):
        # X fills the places after a category that has no subdivisions.
        codes = codes.mask(kinds == "diagnosis", codes.str.replace(r"^([A-Z\d]\d\d)X+$", r"\1", regex=True))
    return codes


def _ndc_spellings(codes: pd.Series) -> pd.Series:
    """Pads the three parts to 5, 4 and 2 digits. Ten bare digits show which part is short only if they start with 0."""
    parts = codes.str.replace("*", "0").str.extract(r"^(\d{4,5})[- ](\d{3,4})[- ](\d{1,2})$")
    padded = parts[0].str.zfill(5) + parts[1].str.zfill(4) + parts[2].str.zfill(2)
    lacks_zeros = codes.str.fullmatch(r"\d{7,9}|0\d{9}").fillna(False)
    return padded.fillna(codes.mask(lacks_zeros, codes.str.zfill(11)))


def _icd_spellings(kinds: pd.Series, system: str, codes: pd.Series) -> pd.Series:
    """Spells each code as an ICD code: its stem, which is the part before the dot, and then the rest."""
    is_procedure = kinds == "procedure"
    codes = codes.str.upper().str.replace(" ", "").str.replace(",", ".")
    # Four digits before the dot are no stem, so 4280.0 is 4280 saved as a float. For a procedure, three are none.
    codes = codes.str.replace(r"^(\d{4,})\.0+$", r"\1", regex=True)
    codes = codes.mask(is_procedure, codes.str.replace(r"^(\d{3})\.0$", r"\1", regex=True))

    stem = codes.str.replace(r"\..*", "", regex=True)
    rest = codes.str.replace(r"^[^.]*\.?", "", regex=True)
    procedure_stem = stem.str.zfill(_ICD9_PROCEDURE_STEM_DIGITS)
    diagnosis_stem = stem.str.zfill(_ICD9_DIAGNOSIS_STEM_DIGITS)
    may_have_lost_zeros = stem.str.isdecimal().fillna(False) & (system == "ICD9")
    stem = stem.mask(may_have_lost_zeros, procedure_stem.where(is_procedure, diagnosis_stem))
    return stem + rest


def spelled_key(text: str) -> str:
    """Gives the key that the readers would have made of one that a user typed."""
    kind, _, rest = text.partition("/")
    kind = kind.strip().lower()
    if kind in ("view", "vector"):
        return f"{kind}/{rest.strip()}"
    if kind not in KINDS:
        name = rest.removeprefix("/").strip()
        return f"{kind}//{item_names(pd.Series([name], dtype='string'))[0] if kind == 'lab' else name}"
    system, _, code = rest.partition("/") if "/" in rest else ("", "", rest)
    (key,) = code_keys(*(pd.Series([part.strip()], dtype="string") for part in (kind, system, code.removesuffix("*"))))
    return text if pd.isna(key) else key


def split_keys(keys: pd.Index | pd.Series | list[str]) -> pd.DataFrame:
    """Takes keys apart.

    A key looks like `diagnosis/ICD9/4280`. Only the code may hold a slash of its own. Returns the columns `kind`,
    `system` and `code`, with a row for each key, numbered from 0.
    """
    rows = [key.split("/", maxsplit=2) for key in keys]
    return pd.DataFrame(rows, columns=["kind", "system", "code"], dtype="string")
