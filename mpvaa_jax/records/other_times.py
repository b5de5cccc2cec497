"""Refuses a table of moments whose times are in a column that would not be read."""

import contextlib
import re
from collections.abc import Sequence

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.table import Table

_NAMES_A_MOMENT = (
    r"(?:index|pred(?:ict(?:ion)?)?|anchor|cut_?off|landmark|query|as_?of|ref(?:erence)?|label)_?"
    r"(?:date|time|timestamp|datetime|hours?|days?|offset|at|dt)"
    r"|date|time|timestamp|datetime|hours?|cut_?off|as_?of|t0?|landmark|offset"
)
_OF_AN_END = r"(?:^|_)(?:end|stop)|disch|outtime"
_OF_A_START = r"start|admi|intime|regtime"
_OF_A_LIFE = r"birth|death|^do[bd]$"


def check_no_other_times(table: Table, header: Sequence[str], unread: Sequence[str]) -> None:
    """Checks a table whose histories run to the end of a visit or of a record.

    Its columns may describe the visit or the patient, as those of a table of visits do.
    """
    has_end = any(re.search(_OF_AN_END, name) for name in header)
    harmless = "|".join([_OF_AN_END, _OF_A_LIFE, *[_OF_A_START] * has_end])
    names = [name for name in unread if name and not re.search(harmless, name)]
    suspects = [name for name in names if re.fullmatch(_NAMES_A_MOMENT, name)] or _with_dates(table, names)
    if suspects:
        name = suspects[0]
        raise InputError(
            f"The {table.name} table has a column {name}, and none named time. Without one, each history runs to its "
            f"very end. To cut them at {name}, name it time and give patient_id. Otherwise leave it out, or set "
            f"data.columns={table.name}.{name}="
        )


def _with_dates(table: Table, names: list[str]) -> list[str]:
    """Finds the columns whose first rows hold dates. One that cannot be read, such as a column of lists, holds none."""
    with contextlib.suppress(InputError), contextlib.closing(table.chunks([], names)) as chunks:
        for chunk in chunks if names else ():
            values = {name: text.without_missing(text.labels(chunk.text(name))).dropna() for name in names}
            return [name for name in names if len(values[name]) and values[name].str.match(dates.ANY_DATE).all()]
    return []
