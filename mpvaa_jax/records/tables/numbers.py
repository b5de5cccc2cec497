"""Numbers as people write them: decimal commas, thousands separators, typographic signs."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float

_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:\{group}\d{{3}})+(?:\{mark}\d*)?"
_PLAIN = r"[-+]?(?:\d+\{mark}?\d*|\{mark}\d+)(?:[eE][-+]?\d+)?"


def _read(text: pd.Series, mark: str) -> Float[np.ndarray, " values"]:
    group = "," if mark == "." else "."
    text = (
        text.str.normalize("NFKC")
        .str.replace("\u2212", "-")
        .str.replace(r"(\d)[ '’\xa0" + "\u202f" + r"](\d{3})", r"\1\2", regex=True)
    )
    valid = text.str.fullmatch(f"(?:{_GROUPED}|{_PLAIN})".format(group=group, mark=mark))
    plain = text.where(valid).str.replace(group, "").str.replace(mark, ".")
    return pd.to_numeric(plain, errors="coerce").to_numpy(np.float64, na_value=np.nan)


def decimal_marks(text: pd.Series) -> set[str]:
    """The decimal marks that some value here proves to be in use."""
    point, comma = np.isnan(_read(text, ".")), np.isnan(_read(text, ","))
    return {mark for mark, proof in ((".", comma & ~point), (",", point & ~comma)) if proof.any()}


def parse_numbers(text: pd.Series, settle: Callable[[str], str]) -> Float[np.ndarray, " values"]:
    """NaN where a value is no number. `settle` gives the decimal mark for a value such as 1,234."""
    point, comma = _read(text, "."), _read(text, ",")
    ambiguous = ~np.isnan(point) & ~np.isnan(comma) & (point != comma)
    if ambiguous.any() and settle(text[ambiguous].iloc[0]) == ",":
        point, comma = comma, point
    return np.where(np.isnan(point), comma, point)
