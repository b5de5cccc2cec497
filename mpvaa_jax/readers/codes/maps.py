"""Reads tables about codes: a user's groups, the CCS hierarchy, and lists of outcome codes."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.codes.keys import code_keys, split_keys, system_names
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.delimited import open_lines
from mpvaa_jax.readers.tables.table import Table

CCS_CODE = "icd_9_cm_code"
_CCS_LEVELS = [f"ccs_lvl_{level}" for level in range(1, 5)]
_CCS_LABELS = [f"{level}_label" for level in _CCS_LEVELS]
_CCS_CATEGORY = r"(?P<title>[^|]*?) *\[(?P<number>\d+)\.?\]"
"""A level's label that ends in the number of its single-level category, such as [108.]."""
_LONGEST_CODE = {"ICD9": 5, "ICD10": 7}
_SCOPE = ["kind", "system"]
"""The columns that say which codes a row is about. A row that leaves one empty is about any."""


def read_groups(paths: str) -> pd.DataFrame:
    """Reads the tables that put codes into groups.

    `paths` are files, joined by `os.pathsep`. Each has the columns `code` and `group`, and perhaps `kind`, `system` and
    `name`; or it is a multi-level file of the Clinical Classifications Software (CCS). Returns the columns `kind`,
    `system`, `code`, `group`, `name` (the group's) and `ancestors` (a list of the groups above the code, from the
    broadest), with the rows of all the files in order.
    """
    frames = []
    for path in paths.split(os.pathsep):
        table = Table.of(path, "code groups")
        header = table.columns([CCS_CODE, "code", "group"])
        if CCS_CODE in header:
            frames.append(_read_ccs_groups(table, header))
        else:
            frames.append(_read_flat_groups(table))
    return pd.concat(frames, ignore_index=True)


def _read_flat_groups(table: Table) -> pd.DataFrame:
    rows = _read_columns(table, ["code", "group"], [*_SCOPE, "name"])
    rows = rows.dropna(subset=["code", "group"])
    return rows.assign(ancestors=[[group] for group in rows.group])


def _read_ccs_groups(table: Table, header: list[str]) -> pd.DataFrame:
    """Groups each code by its single-level category, or else by its narrowest level."""
    rows = _read_columns(table, [CCS_CODE], _CCS_LEVELS + _CCS_LABELS)
    levels = rows[_CCS_LEVELS]
    joined_labels = rows[_CCS_LABELS].fillna("").agg("|".join, axis=1)
    category = joined_labels.str.extract(_CCS_CATEGORY)
    narrowest_level = levels.ffill(axis=1).iloc[:, -1]
    ancestors = []
    for code_levels in levels.to_numpy():
        ancestors.append([f"CCS {level}" for level in code_levels if pd.notna(level)])
    has_fourth_level = _CCS_LEVELS[-1] in header  # The file of procedures has only three.
    columns = {
        "kind": "diagnosis" if has_fourth_level else "procedure",
        "system": "ICD9",
        "code": rows[CCS_CODE],
        "group": "CCS " + category["number"].fillna(narrowest_level),
        "name": category["title"],
        "ancestors": ancestors,
    }
    return pd.DataFrame(columns)


def find_group_rows(keys: pd.Index | list[str], table: pd.DataFrame) -> Int[np.ndarray, " keys"]:
    """Finds codes in a table of groups.

    `table` is the columns `kind`, `system` and `code`, as `read_groups` gives them. A row without a kind or a system
    applies to any. Returns the first row of the table that lists each key, or -1, [keys].
    """
    row_of_key = np.full(len(keys), -1)
    for (kind, system), wanted in split_keys(keys).groupby(_SCOPE):
        rows = table[_applies(table, kind, system)]
        row_of_code = pd.Series(rows.index, index=_bare_codes(rows.code, kind, system))
        row_of_code = row_of_code[~row_of_code.index.duplicated()]
        row_of_key[wanted.index] = row_of_code.reindex(wanted.code.str.replace(".", ""), fill_value=-1)
    return row_of_key


def read_code_list(source: str) -> pd.DataFrame:
    """Reads a list of codes as `kind`, `system` and `code`. A code is a diagnosis unless a table says otherwise."""
    if not Path(source).is_file():
        if source.lower().endswith((".csv", ".tsv", ".txt")):
            raise InputError(f"The outcome code list {source} does not exist.")
        return _parse_typed_codes(source)
    table = Table.of(source, "outcome codes")
    if "code" not in table.columns(["code"]):
        with open_lines(Path(source), "") as lines:
            return _parse_typed_codes(lines.read())
    rows = _read_columns(table, ["code"], _SCOPE).dropna(subset="code")
    return rows.assign(kind=rows.kind.fillna("diagnosis"))


def _parse_typed_codes(typed: str) -> pd.DataFrame:
    rows = []
    for entry in typed.replace(",", " ").split():
        system, _, code = entry.rpartition(":")
        rows.append((system, code))
    return pd.DataFrame(rows, columns=["system", "code"], dtype="string").assign(kind="diagnosis")


def in_code_list(keys: pd.Index | list[str], listed: pd.DataFrame) -> Bool[np.ndarray, " keys"]:
    """Finds the codes that a list names. Dots and letter case do not count, and a final * matches any ending.

    Examples:
        >>> in_code_list(["diagnosis/ICD9/4280", "diagnosis/ICD9/4019"], read_code_list("ICD9:428*"))
        array([ True, False])
    """
    is_listed = np.zeros(len(keys), bool)
    for (kind, system), wanted in split_keys(keys).groupby(_SCOPE):
        rows = listed[_applies(listed, kind, system)]
        if not system:
            # A source value has no system, but is never one of OMOP's own concept ids.
            rows = rows[rows.system.fillna("") != "OMOP"]
        codes = wanted.code.str.replace(".", "").str.upper()
        is_prefix = rows.code.str.endswith("*").to_numpy(bool)
        whole_codes = _bare_codes(rows.code[~is_prefix], kind, system).str.upper()
        is_listed[wanted.index] = codes.isin(whole_codes)
        is_listed[wanted.index] |= _has_listed_prefix(codes, rows[is_prefix], kind, system)
    return is_listed


def _has_listed_prefix(codes: pd.Series, rows: pd.DataFrame, kind: str, system: str) -> Bool[np.ndarray, " codes"]:
    """Says which codes of one kind and system are matched by rows such as 428*."""
    prefixes = rows.code.str.rstrip("*")
    # Only a prefix with a dot has a whole stem, to which lost zeros can be given back.
    has_dot = prefixes.str.contains(".", regex=False)
    prefixes = prefixes.mask(has_dot, _bare_codes(prefixes, kind, system)).str.upper()
    listed_systems = system_names(rows.system.astype("string"))
    matched = np.zeros(len(codes), bool)
    for prefix, listed_system in zip(prefixes, listed_systems, strict=True):
        # SNOMED's 428251008 is no ICD-9 428.
        is_short_enough = codes.str.len() <= _LONGEST_CODE.get(listed_system, np.inf)
        matched |= (codes.str.startswith(prefix) & is_short_enough).to_numpy(bool)
    return matched


def _read_columns(table: Table, required: list[str], optional: list[str]) -> pd.DataFrame:
    """Reads columns as strings, without the single quotes and padding that CCS files put around each value."""

    def convert(chunk: Chunk) -> dict[str, object]:
        return {name: chunk.codes(name) for name in required + optional}

    def unquote(column: pd.Series) -> pd.Series:
        return column.str.strip("' ").replace("", None)

    return table.frame(convert, required, optional).apply(unquote)


def _applies(table: pd.DataFrame, kind: str, system: str) -> pd.Series:
    """Says which rows may be about codes of this kind and system. Codes with no system may be of any."""
    fits_kind = table.kind.astype("string").str.lower().fillna(kind) == kind
    if not system:
        return fits_kind
    fits_system = system_names(table.system.astype("string")).isin(["", system])
    return fits_kind & fits_system


def _bare_codes(codes: pd.Series, kind: str, system: str) -> pd.Series:
    """Spells codes as the last part of their keys would be under this kind and system, without dots."""
    kinds = pd.Series(kind, codes.index, dtype="string")
    systems = pd.Series(system, codes.index, dtype="string")
    keys = code_keys(kinds, systems, codes.astype("string"))
    dotted = keys.str.replace(r"^[^/]*/[^/]*/", "", regex=True)
    return dotted.str.replace(".", "")
