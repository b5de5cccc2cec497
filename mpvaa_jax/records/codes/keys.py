"""One spelling for each code. A code's key is `kind/system/code`, such as `diagnosis/ICD9/4280`."""

import pandas as pd

KINDS = ("diagnosis", "procedure", "medication")

_ICD_SYSTEMS = ["ICD9", "ICD10"]
_INTEGER_SYSTEMS = ["NDC", "OMOP", "SNOMED", "RXNORM"]
"""The systems whose codes are whole numbers, so that a final .0 can only come from a float."""
_ICD9_PROCEDURE_STEM_DIGITS = 2
_ICD9_DIAGNOSIS_STEM_DIGITS = 3


def system_names(systems: pd.Series) -> pd.Series:
    """Gives each coding system one name.

    Args:
        systems: The names as they were written.

    Returns:
        The names in upper case, with hyphens for slashes, and empty where missing. ICD-9-CM, icd9 and ICD9Proc
        are all ICD9, and ICD-10's variants are all ICD10.
    """
    names = systems.fillna("").str.upper().str.replace("/", "-")
    unpunctuated = names.str.replace(r"[-_ .]", "", regex=True)
    names = names.mask(unpunctuated.str.fullmatch("ICD9(?:CM|PROC|PCS)?"), "ICD9")
    return names.mask(unpunctuated.str.fullmatch("ICD10(?:CM|PCS)?"), "ICD10")


def code_keys(kinds: pd.Series, systems: pd.Series, codes: pd.Series) -> pd.Series:
    """Makes the keys of codes, and undoes what spreadsheets do to them where that is certain.

    Args:
        kinds: Each code's kind, one of `KINDS`. All three arguments are strings with the same index.
        systems: Its coding system, in any spelling, or missing.
        codes: The code as it was written.

    Returns:
        The keys, missing where the kind or the code is. An ICD code has no dot, and has its leading zeros.

    Examples:
        >>> rows = pd.DataFrame({"kind": "diagnosis", "system": "ICD-9-CM", "code": ["428.0", "38.9"]}, dtype="string")
        >>> code_keys(rows.kind, rows.system, rows.code).tolist()
        ['diagnosis/ICD9/4280', 'diagnosis/ICD9/0389']
    """
    systems = system_names(systems)
    as_icd = _icd_spellings(kinds, systems, codes)
    as_integer = codes.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    codes = codes.mask(systems.isin(_INTEGER_SYSTEMS), as_integer)
    codes = codes.mask(systems.isin(_ICD_SYSTEMS), as_icd)
    return kinds + "/" + systems + "/" + codes


def _icd_spellings(kinds: pd.Series, systems: pd.Series, codes: pd.Series) -> pd.Series:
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
    may_have_lost_zeros = (systems == "ICD9") & stem.str.isdecimal().fillna(False)
    stem = stem.mask(may_have_lost_zeros, procedure_stem.where(is_procedure, diagnosis_stem))
    return stem + rest


def split_keys(keys: pd.Index | pd.Series | list[str]) -> pd.DataFrame:
    """Takes keys apart.

    Args:
        keys: Keys such as `diagnosis/ICD9/4280`. Only the code may hold a slash of its own.

    Returns:
        The columns `kind`, `system` and `code`, with a row for each key, numbered from 0.
    """
    rows = [key.split("/", maxsplit=2) for key in keys]
    return pd.DataFrame(rows, columns=["kind", "system", "code"], dtype="string")
