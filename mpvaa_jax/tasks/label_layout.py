"""Finds out which columns of a table hold its labels, and which kind of label they are."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from mpvaa_jax.embedding.risk_tables import HOURS_IN
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.queries import QueryTable
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.numbers import parse_flags, parse_numbers
from mpvaa_jax.records import categories

SURVIVAL_COLUMNS = ("duration", "event")
UNIT_COLUMN = "duration_unit"
INDICATOR_PREFIX = "label_"
MOST_CLASSES = 200
_KINDS_OF_COLUMN = {
    "label": ("binary", "multiclass", "multilabel", "regression"),
    "boolean_value": ("binary",),
    "integer_value": ("binary", "multiclass", "regression"),
    "float_value": ("regression",),
    "categorical_value": ("multiclass", "multilabel"),
}
"""The columns that hold a whole label, with the kinds that each may hold."""
LABEL_COLUMNS = (*_KINDS_OF_COLUMN, *SURVIVAL_COLUMNS, UNIT_COLUMN)
_SUPPORTED = "The supported kinds are binary, multiclass, multilabel, regression and survival."
_MOST_NUMBERED_CLASSES = 10
"""Whole numbers with more distinct values than this are amounts."""
_FEWEST_OF_A_CLASS = 3
_STRAY_SHARES = (0.01, 0.1)
"""Among yes and no, other values are slips if they are under the first share, or under the second and form no class."""
_LONGEST_CLASS = 200
_LIST = r"[|;]|^\[.*\]$"
_LIST_MEMBER = r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)"""
_SURELY_A_LIST = r"\|$|^\[.*\]$"
_AMOUNT = r"[^\w\s]{0,2} ?\d[\d.,' ]*\D{0,10}"
_CHANGES_MEANING = (
    r".*censor.*|event|event_(?:observed|occurred|indicator|flag)|duration|.*follow_?up.*|time_to_.*|survival_.*"
    r"|units?|(?:sample|survey)_weights?"
)


class LabelLayout(NamedTuple):
    """Where a table's labels are.

    Attributes:
        kind: "binary", "multiclass", "multilabel", "regression" or "survival".
        columns: The columns that hold them.
        unit: The unit of any durations, if the table gives it.
    """

    kind: str
    columns: tuple[str, ...]
    unit: str = ""


def _value_counts(queries: QueryTable, column: str) -> pd.Series:
    """Counts the rows that have each value, and leaves out the missing ones."""
    values = queries.table.frame(lambda chunk: {column: chunk.text(column)}, [column], [*queries.key_names.values()])
    return categories.without_missing(values[column]).value_counts()


def without_currency(values: pd.Series) -> pd.Series:
    """Takes the sign off amounts of money, if all have the same. In dollars and pounds, a comma parts thousands.

    Examples:
        >>> without_currency(pd.Series(["$1,111", "-$2.50", "low"], dtype="string")).tolist()
        ['1111', '-2.50', 'low']
    """
    sign = values.str.extract("([$£€¥])", expand=False)
    if sign.nunique() != 1:
        return values
    values = values.mask(sign.isin(["$", "£"]), values.str.replace(r",(\d{3})", r"\1", regex=True))
    return values.str.replace(r"\s*[$£€¥]\s*", "", regex=True)


def _check_lists(counts: pd.Series, where: str) -> None:
    """Refuses cells that may be lists or single classes. Lists are common, or one names classes that others name."""
    values = counts.index.to_series().astype("string")
    lists = [members_of(value.casefold()) for value in values]
    cells_with = Counter(name for names in lists for name in set(names))
    is_shared = [len(names) > 1 and all(cells_with[name] > 1 for name in names) for names in lists]
    are_common = counts[values.str.contains(r"\||;\S").to_numpy(bool)].sum() >= _STRAY_SHARES[1] * counts.sum()
    if not (any(is_shared) or are_common or values.str.contains(_SURELY_A_LIST).any()):
        example = values[values.str.contains(_LIST)].iloc[0]
        raise InputError(
            f"{where} has the value {example[:40]!r}, which may be one class or a list of them. "
            "Set eval.label_kind to multiclass or multilabel."
        )


def _kind_of_values(counts: pd.Series, column: str, where: str) -> str:
    """Tells the kind from a column's distinct values, or refuses a kind that is not supported."""
    values = counts.index.to_series().astype("string")
    is_flag = ~np.isnan(parse_flags(values))
    others = counts[~is_flag]
    stray_share = _STRAY_SHARES[0] if (others >= _FEWEST_OF_A_CLASS).any() else _STRAY_SHARES[1]
    if "binary" in _KINDS_OF_COLUMN[column] and others.sum() <= stray_share * counts.sum():
        return "binary"
    if values.str.match(dates.ANY_DATE).all():
        raise InputError(
            f"{where} holds dates, which are not a supported kind of label. For the time to an event, give the "
            f"columns duration and event. {_SUPPORTED}"
        )
    if values.str.contains(_LIST).any():
        _check_lists(counts, where)
        return "multilabel"
    numbers = parse_numbers(without_currency(values), settle=lambda value: ".")
    numbers = numbers[~np.isnan(numbers)]
    are_amounts = len(numbers) > _MOST_NUMBERED_CLASSES or (numbers != np.round(numbers)).any()
    if "regression" in _KINDS_OF_COLUMN[column] and are_amounts and 2 * len(numbers) > len(values):
        return "regression"
    is_amount = values.str.fullmatch(_AMOUNT) & np.isnan(parse_numbers(values, settle=lambda value: "."))
    if is_amount.sum() > max(_MOST_NUMBERED_CLASSES, len(values) / 2):
        raise InputError(
            f"{where} seems to hold amounts with a sign or a unit, such as {values[is_amount].iloc[0]!r}. "
            "Give plain numbers, or set eval.label_kind=multiclass if they are classes."
        )
    if len(values) > MOST_CLASSES or values.str.len().max() > _LONGEST_CLASS:
        raise InputError(
            f"{where} holds free text ({len(values):,} distinct values), which is not a supported kind of label. "
            f"A label has at most {MOST_CLASSES} classes. {_SUPPORTED}"
        )
    return "multiclass"


def find_layout(queries: QueryTable, kind: str) -> LabelLayout:
    """Finds a table's labels."""
    where = queries.table.open(queries.table.parts[0], LABEL_COLUMNS).label
    layout = _layout(queries, kind, where)
    # Whoever names the kind has chosen between two whole labels.
    is_choice = kind != "auto" and set(SURVIVAL_COLUMNS) <= set(queries.header)
    if layout.kind == "survival" or is_choice:
        return layout
    suspects = [name for name in queries.header if re.fullmatch(_CHANGES_MEANING, name)]
    if kind == "auto" and layout.columns == ("boolean_value",) and "float_value" in queries.header:
        suspects.append("float_value")
    for name in suspects:
        if name not in layout.columns and len(_value_counts(queries, name)) > 1:
            raise InputError(
                f"{where} has a column {name}, which may change what {layout.columns[0]} means. For the time to an "
                "event, give only the columns duration and event, which is 0 where a case is censored. Otherwise "
                f"leave {name} out, or set data.columns=labels.{name}="
            )
    return layout


def _unit(queries: QueryTable, where: str) -> str:
    """Reads the one unit that all durations have, which may be shortened, as in "d" or "Year"."""
    given = _value_counts(queries, UNIT_COLUMN).index.str.lower() if UNIT_COLUMN in queries.header else []
    units = {next((unit for unit in HOURS_IN if unit.startswith(text) and text != "m"), "") for text in given}
    if len(units) > 1 or "" in units:
        raise InputError(
            f"{where}: {UNIT_COLUMN} has {', '.join(repr(text[:40]) for text in given[:3])}. "
            f"Give the same unit in every row, which is one of {', '.join(HOURS_IN)}."
        )
    return "".join(units)


def _layout(queries: QueryTable, kind: str, where: str) -> LabelLayout:
    suitable = [name for name, kinds in _KINDS_OF_COLUMN.items() if kind in (*kinds, "auto")]
    counts = {name: _value_counts(queries, name) for name in suitable if name in queries.header}
    filled = [name for name in counts if len(counts[name])]
    if len(filled) > 1 and filled[0] not in ("label", "boolean_value"):
        raise InputError(f"{where} has labels in both {filled[0]} and {filled[1]}. Keep one, or set eval.label_kind.")
    if filled:
        column = filled[0]
        kinds = _KINDS_OF_COLUMN[column] if kind == "auto" else (kind,)
        found = kinds[0] if len(kinds) == 1 else _kind_of_values(counts[column], column, f"{where}: {column}")
        return LabelLayout(found, (column,))

    if kind in ("auto", "survival") and set(SURVIVAL_COLUMNS) <= set(queries.header):
        return LabelLayout("survival", SURVIVAL_COLUMNS, _unit(queries, where))
    indicators = tuple(name for name in queries.header if name.startswith(INDICATOR_PREFIX))
    if kind in ("auto", "multilabel") and indicators:
        return LabelLayout("multilabel", indicators)
    if counts:
        column = next(iter(counts))
        return LabelLayout(_KINDS_OF_COLUMN[column][0] if kind == "auto" else kind, (column,))
    wanted = ["duration with event"] if kind == "survival" else suitable
    if kind == "auto":
        wanted += ["duration with event", f"{INDICATOR_PREFIX}NAME for each of several labels"]
    what = "labels" if kind == "auto" else f"{kind} labels"
    raise InputError(f"{where} has no column {' or '.join(wanted)}, so it holds no {what}. {_SUPPORTED}")


def members_of(value: str) -> list[str]:
    """Splits the text of a multi-label cell.

    Examples:
        >>> members_of("sepsis|shock"), members_of("['a', 'b, c']"), members_of("[1, 5]"), members_of("[]")
        (['sepsis', 'shock'], ['a', 'b, c'], ['1', '5'], [])
    """
    if value.startswith("[") and value.endswith("]"):
        names = [single or double or bare for single, double, bare in re.findall(_LIST_MEMBER, value[1:-1])]
    else:
        names = re.split("[|;]", value)
    return [name.strip() for name in names if name.strip()]
