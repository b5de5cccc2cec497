"""Reads a small table from an Excel workbook."""

import zipfile
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.tables.delimited import HEAD_LINES, column_name


def read_workbook(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Reads the sheet that has the table. A warning names the other sheets that hold anything.

    `expected` is column names. The header is the first of the sheets' top rows that has the most of them. Returns the
    rows below the header. A cell of text stays text.
    """
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, keep_default_na=False, na_values=[""], engine="openpyxl"
        )
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError):
        raise InputError(f"{path} is damaged, locked by a password, or no .xlsx workbook. Save it again.") from None
    sheets = {title: cells.dropna(how="all") for title, cells in sheets.items() if cells.notna().any(axis=None)}
    if not sheets:
        raise InputError(f"{path} is empty: it has no header row.")

    expected_names = {}
    for title, cells in sheets.items():
        for row, header in enumerate(cells[:HEAD_LINES].to_numpy()):
            expected_names[title, row] = len(set(map(column_name, header)) & set(expected))
    title, row = max(expected_names, key=expected_names.__getitem__)
    for (other, _), count in expected_names.items():
        if other != title and count == expected_names[title, row] > 1:
            raise InputError(f"{path} has the table's columns in both {title!r} and {other!r}. Keep one sheet.")
    others = [repr(other) for other in sheets if other != title]
    if others:
        warn(f"Of {path}, the sheet {title!r} was read, and not {', '.join(others)}. Give each table its own file.")
    cells = sheets[title]
    return cells[row + 1 :].set_axis(cells.iloc[row].fillna(""), axis="columns").infer_objects()
