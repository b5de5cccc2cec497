"""Works out how a file writes its numbers and dates, when a value such as 1,234 or 03/04/2020 could be read two ways.

Unless a setting decides, the whole file is read once more in search of values that can be read only one way. What
they prove is kept on the `Part`.
"""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.dates import date_orders
from mpvaa_jax.records.tables.numbers import decimal_marks, without_comparison
from mpvaa_jax.records.tables.parts import Part

_FREE_TEXT_ENDINGS = ("text", "value")
"""A date in a column whose name ends so says nothing of how the file's own dates are written."""


def possible_decimal_marks(part: Part, name: str, example: str) -> set[str]:
    """Finds the decimal marks that a column may be using."""
    if part.reading.options.decimal != "auto":
        return {part.reading.options.decimal}
    if name not in part.decimal_marks:
        marks: set[str] = set()
        for values in _distinct_values(part, [name]):
            marks |= decimal_marks(without_comparison(values))
        part.decimal_marks[name] = marks
    if part.decimal_marks[name]:
        return part.decimal_marks[name]
    # Semicolons part the fields where commas mark decimals, and there 1.234 may be over a thousand.
    if "," in example or part.delimiter == ";":
        return set()
    return {"."}


def possible_date_orders(part: Part, names: Iterable[str]) -> set[str]:
    """Finds the orders of day and month that a file may be using.

    A file that proves nothing itself follows the files of the data set that were searched before it.
    """
    reading = part.reading
    if reading.options.date_order != "auto":
        return {reading.options.date_order}
    if part.date_orders is None:
        searched = [name for name in names if not name.endswith(_FREE_TEXT_ENDINGS)]
        orders: set[str] = set()
        for values in _distinct_values(part, searched):
            orders |= date_orders(values)
        part.date_orders = orders
        reading.date_orders |= orders
    return part.date_orders or reading.date_orders


def _distinct_values(part: Part, names: Sequence[str]) -> Iterator[pd.Series]:
    """Yields the distinct values of each of these columns, batch by batch over the whole part."""
    for columns, _ in part.batches(names):
        for name in names:
            column = text.from_arrow(text.as_strings(columns[name]))
            yield text.labels(column)
