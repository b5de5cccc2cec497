"""The options and the running counts that the tables of one data set share."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.findings import Findings

_MOST_VALUES_SHOWN = 5
LONGEST_SHOWN_VALUE = 40


@dataclass
class Reading:
    """What the tables of one data set share while it is read.

    Attributes:
        options: The user's `data` settings.
        dropped: How many rows were left out, under keys such as "labs: blank row".
        rows: How many rows of each table were read, with those that were then left out.
        date_orders: The orders of day and month, `dmy` or `mdy`, that the files read so far prove to be in use.
        opened: The files that have been read.
        sought: The names of the tables that the reader has looked for.
        findings: What the warnings are worded from in the end.
    """

    options: DataConfig = field(default_factory=DataConfig)
    dropped: Counter[str] = field(default_factory=Counter)
    rows: Counter[str] = field(default_factory=Counter)
    date_orders: set[str] = field(default_factory=set)
    opened: set[Path] = field(default_factory=set)
    sought: set[str] = field(default_factory=set)
    findings: Findings = field(default_factory=Findings)

    def note_odd(self, message: str, values: pd.Categorical | pd.Series) -> None:
        """Counts values that were not understood, for one warning in the end. They must not be from a note."""
        if len(values):
            counts = pd.Series(values).value_counts()
            self.findings.odd_values.setdefault(message, Counter()).update(counts[counts > 0].to_dict())

    def rules(self, setting: str, example: str) -> dict[str, str]:
        """Parses a setting's items of the form `written=meant`, in lower case."""
        rules = {}
        for item in getattr(self.options, setting):
            written, sign, meant = item.lower().rpartition("=")
            if not sign:
                raise InputError(f"data.{setting} takes items such as {example}, not {item!r}.")
            rules[written.strip()] = meant.strip()
        return rules


def commonest(counts: Mapping[str, int]) -> str:
    """Lists the commonest of some values for a message.

    Examples:
        >>> commonest({"oz": 2, "stones": 1200})
        "'stones' (1,200), 'oz' (2)"
    """
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    shown = [f"{value[:LONGEST_SHOWN_VALUE]!r} ({count:,})" for value, count in ranked[:_MOST_VALUES_SHOWN]]
    if len(ranked) > len(shown):
        shown.append(f"and {len(ranked) - len(shown):,} more")
    return ", ".join(shown)


def count_dropped(reading: Reading, table: str, reason: str, mask: Bool[np.ndarray, " rows"] | pd.Series) -> None:
    """Adds some rows to `reading.dropped`. A reason that applies to no row is not listed."""
    if mask.any():
        reading.dropped[f"{table}: {reason}"] += int(mask.sum())
