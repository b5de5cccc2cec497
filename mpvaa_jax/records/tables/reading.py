"""The options and the running counts that the tables of one data set share."""

from collections import Counter
from dataclasses import dataclass, field

from mpvaa_jax.config import DataConfig


@dataclass
class Reading:
    """What the tables of one data set share while it is read.

    Attributes:
        options: The user's `data` settings.
        dropped: How many rows were left out, under keys such as "labs: blank row".
        rows: How many rows of each table were read, with those that were then left out.
        date_orders: The orders of day and month, `dmy` or `mdy`, that the files read so far prove to be in use.
        zones: The kinds of time seen so far: `local` for one with no zone, and `offset` for one in a zone other
            than UTC.
    """

    options: DataConfig = field(default_factory=DataConfig)
    dropped: Counter[str] = field(default_factory=Counter)
    rows: Counter[str] = field(default_factory=Counter)
    date_orders: set[str] = field(default_factory=set)
    zones: set[str] = field(default_factory=set)
