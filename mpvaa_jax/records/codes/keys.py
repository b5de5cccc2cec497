"""One spelling for each code. A code's key is `kind/system/code`, such as `diagnosis/ICD9/4280`."""

import pandas as pd

KINDS = ("diagnosis", "procedure", "medication")


def system_names(systems: pd.Series) -> pd.Series:
    """ICD-9-CM, icd9 and ICD9Proc are all ICD9."""
    upper = systems.fillna("").str.upper().str.replace("/", "-")
    tight = upper.str.replace(r"[-_ .]", "", regex=True)
    return upper.mask(tight.str.fullmatch("ICD9(?:CM|PROC|PCS)?"), "ICD9").mask(
        tight.str.fullmatch("ICD10(?:CM|PCS)?"), "ICD10"
    )


def code_keys(kinds: pd.Series, systems: pd.Series, codes: pd.Series) -> pd.Series:
    systems = system_names(systems)
    # Four digits before the dot are no stem, so 4280.0 is 4280 saved as a float.
    icd = codes.str.upper().str.replace(" ", "").str.replace(",", ".")
    icd = icd.str.replace(r"^(\d{4,})\.0+$", r"\1", regex=True)
    procedure = kinds == "procedure"
    icd = icd.mask(procedure, icd.str.replace(r"^(\d{3})\.0$", r"\1", regex=True))
    stem, rest = icd.str.replace(r"\..*", "", regex=True), icd.str.replace(r"^[^.]*\.?", "", regex=True)
    padded = stem.str.zfill(2).where(procedure, stem.str.zfill(3))
    stem = stem.mask((systems == "ICD9") & stem.str.isdecimal().fillna(False), padded)
    whole = codes.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    codes = codes.mask(systems.isin(["NDC", "OMOP", "SNOMED", "RXNORM"]), whole)
    return kinds + "/" + systems + "/" + codes.mask(systems.isin(["ICD9", "ICD10"]), stem + rest)


def split_keys(keys: pd.Index | pd.Series | list[str]) -> pd.DataFrame:
    """Columns `kind`, `system` and `code`."""
    return pd.DataFrame([key.split("/", 2) for key in keys], columns=["kind", "system", "code"], dtype="string")
