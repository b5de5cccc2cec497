"""Reads tables about codes: a user's groups, the CCS hierarchy, and lists of outcome codes."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.codes.keys import code_keys, split_keys, system_names
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Table

_CCS_CODE = "icd_9_cm_code"
_CCS_LEVELS = [f"ccs_lvl_{level}" for level in range(1, 5)]
_LONGEST = {"ICD9": 5, "ICD10": 7}
_SCOPE = ["kind", "system"]


def _columns(table: Table, required: list[str], optional: list[str]) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        return {name: chunk.codes(name) for name in required + optional}

    return table.frame(convert, required, optional).apply(lambda column: column.str.strip("' ").replace("", None))


def read_groups(paths: str) -> pd.DataFrame:
    """Columns kind, system, code, group, name and ancestors, from files joined by `os.pathsep`.

    A file has `code` and `group` (and optionally `kind`, `system`, `name`), or is a multi-level CCS file.
    """
    frames = []
    for path in paths.split(os.pathsep):
        table = Table.of(path, "code groups")
        header = table.columns([_CCS_CODE, "code", "group"])
        if _CCS_CODE not in header:
            rows = _columns(table, ["code", "group"], [*_SCOPE, "name"]).dropna(subset=["code", "group"])
            frames.append(rows.assign(ancestors=[[group] for group in rows.group]))
            continue
        labels = [f"{level}_label" for level in _CCS_LEVELS]
        rows = _columns(table, [_CCS_CODE], _CCS_LEVELS + labels)
        # A level's label ends in the number of its single-level category, such as [108.].
        category = rows[labels].fillna("").agg("|".join, axis=1).str.extract(r"([^|]*?) *\[(\d+)\.\]")
        columns = {
            "kind": "diagnosis" if _CCS_LEVELS[-1] in header else "procedure",
            "system": "ICD9",
            "code": rows[_CCS_CODE],
            "group": "CCS " + category[1].fillna(rows[_CCS_LEVELS].ffill(axis=1).iloc[:, -1]),
            "name": category[0],
            "ancestors": [[f"CCS {v}" for v in row if pd.notna(v)] for row in rows[_CCS_LEVELS].to_numpy()],
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def look_up(keys: pd.Index | list[str], table: pd.DataFrame) -> np.ndarray:
    """The row of `table` that lists each key, or -1. A row without a kind or a system applies to any."""
    parts, found = split_keys(keys), np.full(len(keys), -1)
    for (kind, system), codes in parts.groupby(_SCOPE):
        rows = table[_applies(table, kind, system)]
        listed = pd.Series(rows.index, _spelled(rows.code, kind, system))
        listed = listed[~listed.index.duplicated()]
        found[codes.index] = listed.reindex(codes.code.str.replace(".", ""), fill_value=-1)
    return found


def _applies(table: pd.DataFrame, kind: str, system: str) -> pd.Series:
    systems = system_names(table.system.astype("string"))
    return (table.kind.astype("string").str.lower().fillna(kind) == kind) & (systems.isin(["", system]) | (not system))


def _spelled(codes: pd.Series, kind: str, system: str) -> pd.Series:
    same = pd.Series("", codes.index, dtype="string")
    keys = code_keys(same + kind, same + system, codes.astype("string"))
    return keys.str.replace(r"^[^/]*/[^/]*/|\.", "", regex=True)


def read_code_list(source: str) -> pd.DataFrame:
    """Columns kind, system and code: from a table, or from codes typed with commas or one a line."""
    if Path(source).is_file():
        table = Table.of(source, "outcome codes")
        if "code" in table.columns(["code"]):
            rows = _columns(table, ["code"], _SCOPE).dropna(subset="code")
            return rows.assign(kind=rows.kind.fillna("diagnosis"))
        source = Path(source).read_text(encoding="utf-8-sig", errors="replace")
    elif source.lower().endswith((".csv", ".tsv", ".txt")):
        raise InputError(f"The outcome code list {source} does not exist.")
    pairs = [entry.rpartition(":")[::2] for entry in source.replace(",", " ").split()]
    return pd.DataFrame(pairs, columns=["system", "code"], dtype="string").assign(kind="diagnosis")


def in_code_list(keys: pd.Index | list[str], listed: pd.DataFrame) -> Bool[np.ndarray, " keys"]:
    """Which keys the list names. Dots and letter case do not count, and a final * matches any ending."""
    parts, found = split_keys(keys), np.zeros(len(keys), bool)
    for (kind, system), codes in parts.groupby(_SCOPE):
        rows = listed[_applies(listed, kind, system)]
        # A source value has no system, but is never one of OMOP's own concept ids.
        rows = rows if system else rows[rows.system.fillna("") != "OMOP"]
        own = codes.code.str.replace(".", "").str.upper()
        open_ended = rows.code.str.endswith("*").to_numpy(bool)
        found[codes.index] = own.isin(_spelled(rows.code[~open_ended], kind, system).str.upper())
        stems = rows.code[open_ended].str.rstrip("*")
        stems = stems.mask(stems.str.contains(".", regex=False), _spelled(stems, kind, system)).str.upper()
        for stem, listed_system in zip(stems, system_names(rows.system[open_ended].astype("string")), strict=True):
            # SNOMED's 428251008 is no ICD-9 428.
            short = own.str.len() <= _LONGEST.get(listed_system, np.inf)
            found[codes.index] |= (own.str.startswith(stem) & short).to_numpy(bool)
    return found
