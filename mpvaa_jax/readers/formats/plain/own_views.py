"""Reads the columns of the tables `events` and `vectors`, whose rows name their view."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int
from pandas.api.extensions import ExtensionArray

from mpvaa_jax.config.bounds import VIEW_NAME, VIEW_NAME_RULE
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records import categories

_MOST_NUMBERS = 16_384
_WIDTH_OF = "the width of the vectors of "


def read_views(chunk: Chunk) -> pd.Categorical:
    """Reads the names of views, in lower case, with composed accents and with _ for a space."""
    view = categories.relabel(
        chunk.codes("view"), lambda names: names.str.normalize("NFKC").str.lower().str.replace(r"\s+", "_", regex=True)
    )
    is_name = categories.per_row(view, np.array([bool(VIEW_NAME.fullmatch(name)) for name in view.categories]), False)
    if not is_name.all():
        chunk.fail("view", is_name == 0, f"is no name of a view. {VIEW_NAME_RULE}")
    return view


def vector_columns(table: Table) -> list[str]:
    """Lists the columns that hold the numbers: `vector`, or else v0, v1 and so on, which may also start at v1."""
    known = ["patient_id", "time", "view", "vector"]
    names = {name for header in table.headers(known) for name in header}
    numbered = sorted((name for name in names if re.fullmatch(r"v\d+", name)), key=lambda name: int(name[1:]))
    if ("vector" in names) == bool(numbered):
        raise InputError("The vectors table needs either a column vector, of lists, or the columns v0, v1 and so on.")
    first = int(bool(numbered) and int(numbered[0][1:]) > 0)
    for number, name in enumerate(numbered, first):
        if int(name[1:]) != number:
            raise InputError(f"The vectors table has the column {name} where v{number} should come.")
    return numbered or ["vector"]


def _from_columns(chunk: Chunk, columns: list[str]) -> pa.Array:
    """Makes lists of each row's numbers. A narrower view leaves its last columns blank."""
    with np.errstate(over="ignore"):
        numbers = np.stack([chunk.numbers(name) for name in columns], axis=1, dtype=np.float32)
    is_inside = np.logical_or.accumulate(~np.isnan(numbers[:, ::-1]), axis=1)[:, ::-1]
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(is_inside.sum(axis=1))), numbers[is_inside])


def _width_of(view: str, widths: Int[np.ndarray, " rows"], findings: Findings) -> int:
    """Gives the width that a view has had so far, in any shard, or else the commonest of these."""
    start = f"{_WIDTH_OF}{view}: "
    earlier = [int(fact.removeprefix(start)) for fact in findings.facts if fact.startswith(start)]
    width = earlier[0] if earlier else int(pd.Series(widths).mode().max())
    findings.facts.add(f"{start}{width}")
    return width


def read_vectors(chunk: Chunk, columns: list[str], view: pd.Categorical, findings: Findings) -> ExtensionArray:
    """Reads vectors, and refuses the first that has a gap, or another length than the others of its view."""
    lists = chunk.number_lists("vector") if columns == ["vector"] else _from_columns(chunk, columns)
    widths = lists.value_lengths().fill_null(0).to_numpy()

    def refuse(rows: np.ndarray, number: int, problem: str) -> None:
        chunk.fail(columns[min(number, len(columns) - 1)], rows, problem)

    if not widths.all():
        refuse(widths == 0, 0, "holds no number. Leave out the row of a patient who lacks a view.")
    if (widths > _MOST_NUMBERS).any():
        refuse(widths > _MOST_NUMBERS, 0, f"has more than {_MOST_NUMBERS:,} numbers. Reduce the vectors first.")
    is_finite = np.isfinite(lists.flatten().to_numpy(zero_copy_only=False))
    if not is_finite.all():
        ends = np.cumsum(widths)
        place = is_finite.argmin()
        row = np.searchsorted(ends, place, side="right")
        number = place - ends[row] + widths[row]
        refuse(ends > place, number, f"is refused, since the vector's number {number} is missing, NaN or infinite.")
    for name in view.unique():
        width = _width_of(name, widths[view == name], findings)
        is_wrong = (view == name) & (widths != width)
        if is_wrong.any():
            own = widths[is_wrong.argmax()]
            problem = f"is refused, since the vector has {own:,} numbers, and others of the view {name} have {width:,}."
            refuse(is_wrong, min(own, width), problem)
    return pd.arrays.ArrowExtensionArray(lists)
