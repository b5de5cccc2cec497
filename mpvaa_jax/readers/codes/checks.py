"""Finds cells that hold several codes, and ICD codes that cannot be real."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.records import categories

_CODE = r"[a-z]?\d[a-z\d.]{1,10}(?<=[a-z\d.]{3})"
_SEPARATOR = r"\s*[,;|]\s*"
_LIST = re.compile(rf"{_CODE}(?:{_SEPARATOR}{_CODE})+[,;|]?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[a-z]\d\w,\d\w*", re.IGNORECASE)
"""One ICD-10 code such as S72,001, which would otherwise pass for two."""
_ICD_KEY = r"^(?:diagnosis|procedure)/ICD(?:9|10)/"
_WELL_FORMED = (
    r"^(?:diagnosis/ICD9/(?:\d{3,5}|V\d{2,4}|E\d{3,4})|procedure/ICD9/\d{2,4}"
    r"|diagnosis/ICD10/[A-Z](?:\d|[A-Z]\d)[A-Z\d]{0,5}|procedure/ICD10/[A-HJ-NP-Z\d]{3,7})$"
)


def split_code_lists(code: pd.Categorical) -> tuple[Int[np.ndarray, " codes"], pd.Categorical] | None:
    """Lists each code of cells such as `401.9, 428.0` with the row that it came from, or gives None if none is a list.

    Examples:
        >>> rows, codes = split_code_lists(pd.Categorical(["401.9, 428.0", "428,0"]))
        >>> rows.tolist(), list(codes)
        ([0, 0, 1], ['401.9', '428.0', '428,0'])
    """
    cells = categories.labels(code)
    lists = {}
    for cell in cells[cells.str.contains("[,;|]")]:
        if _LIST.fullmatch(cell) and not _DECIMAL_COMMA.fullmatch(cell):
            lists[cell] = re.split(_SEPARATOR, cell.rstrip(",;|"))
    if not lists:
        return None
    codes = pd.Series([lists.get(cell, cell) for cell in code], dtype=object).explode()
    return codes.index.to_numpy(), categories.categorical(np.arange(len(codes)), codes)


def is_malformed(keys: pd.Categorical) -> Bool[np.ndarray, " rows"]:
    """Checks the form of ICD codes, and not whether the classification lists them.

    Examples:
        >>> is_malformed(pd.Categorical(["diagnosis/ICD9/I509", "diagnosis/ICD10/I509", "diagnosis//?"]))
        array([ True, False, False])
    """
    return categories.matches(keys, _ICD_KEY) & ~categories.matches(keys, _WELL_FORMED)
