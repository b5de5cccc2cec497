"""Keeps the numbers of one item apart if they come in different units."""

import functools
import re
from collections import Counter
from collections.abc import Mapping

import pandas as pd

from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records import categories

# Each unit that has other spellings, other names of the same size, or an id among OMOP's concepts.
_SPELLINGS = {
    "%": "percent pct 8554",
    "/min": "bpm beats/min breaths/min insp/min {beats}/min {breaths}/min 8541",
    "10*3/ul": "k/ul k/mm3 10*3/mm3 10*9/l 8848",
    "10*6/ul": "m/ul 10*6/mm3 10*12/l 8815",
    "cm": "8582",
    "degc": "cel °c c celsius 586323",
    "degf": "[degf] °f f fahrenheit 9289",
    "fl": "8583",
    "g/dl": "gm/dl 8713",
    "g/l": "8636",
    "kg": "9529",
    "kg/m2": "9531",
    "meq/l": "9557",
    "mg/dl": "8840",
    "mg/g": "8723",
    "mg/l": "ug/ml 8751",
    "mmhg": "mm[hg] 8876",
    "mmol/l": "8753",
    "ng/ml": "ug/l 8748 8842",
    "pg": "8564",
    "pg/ml": "ng/l 8845",
    "ph": "[ph] 8482",
    "sec": "s second seconds 8555",
    "u/l": "iu/l [iu]/l units/l 8645 8923",
    "ug/dl": "8837",
    "uiu/ml": "uu/ml miu/l mu/l",
    "umol/l": "8749",
}
UNIT_NAMES = {other: name for name, others in _SPELLINGS.items() for other in (name, *others.split())}
_UNKNOWN = ("unk", "unknown", "none", "-", *categories.MISSING)
_REMEMBERED_UNITS = 1 << 12
_FACT = "an item in a unit: "


@functools.lru_cache(_REMEMBERED_UNITS)
def unit_name(unit: str) -> str | None:
    """Gives a unit its one name, in lower case, or None if the value says that the unit is not known.

    Examples:
        >>> [unit_name(unit) for unit in ("mm Hg", "UCUM/mm[Hg]", "x10^9/L", "mcg/dL", "UNK")]
        ['mmhg', 'mmhg', '10*3/ul', 'ug/dl', None]
    """
    unit = "".join(unit.lower().removeprefix("ucum/").split())
    unit = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]|mc(?=[gl])", "u", unit)
    unit = re.sub(r"^x?10[\^e*]", "10*", unit)
    return None if unit in _UNKNOWN else UNIT_NAMES.get(unit, unit)


def without_unit(key: str, units: Mapping[str, str]) -> str:
    """Takes the unit off an item's key."""
    return key.removesuffix(f" [{units.get(key)}]")


class ItemUnits:
    """Names each number's item with its unit while a data set is read, and in the end only where that is needed."""

    def __init__(self, reading: Reading) -> None:
        self._always = reading.options.split_units
        self._findings = reading.findings
        self._units: dict[str, str] = {}

    def keys(self, key: pd.Categorical, unit: pd.Categorical) -> pd.Categorical:
        """Names some results."""

        def join(keys: pd.Series, units: pd.Series) -> pd.Series:
            with_unit = keys + " [" + units + "]"
            self._units |= dict(zip(with_unit.dropna().tolist(), units[with_unit.notna()].tolist(), strict=True))
            return with_unit.fillna(keys)

        if unit.isna().all():
            return key
        return categories.combine([key, categories.relabel(unit, lambda units: units.map(unit_name))], join)

    def settle(self) -> dict[str, str]:
        """Gives the final key for each that `keys` gave with a unit: without it, if the item has only one unit."""
        items = {key: without_unit(key, self._units) for key in self._units}
        facts = self._findings.facts
        facts.update(f"{_FACT}{item}\t{self._units[key]}" for key, item in items.items())
        counts = Counter(fact.removeprefix(_FACT).rpartition("\t")[0] for fact in facts if fact.startswith(_FACT))
        return {
            key: key if self._always or self._findings.anywhere(f"several units of {item}", counts[item] > 1) else item
            for key, item in items.items()
        }

    def unit_of(self, key: str) -> str:
        """Looks up a unit."""
        return self._units[key]
