"""Numbers as people write them: decimal commas, thousands separators, typographic signs, and yes or no."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float

# These two are templates: {mark} stands for the decimal mark, and {group} for the separator of thousands.
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:\{group}\d{{3}})+(?:\{mark}\d*)?"
_PLAIN = r"[-+]?(?:\d+\{mark}?\d*|\{mark}\d+)(?:[eE][-+]?\d+)?"
_SPACED_THOUSANDS = r"(\d)[ '’\xa0" + "\N{NARROW NO-BREAK SPACE}" + r"](\d{3})"
"""Digits that a space or an apostrophe parts, as in 1 234 and 1'234."""
_FLAG_WORDS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)


def cast_numbers(column: pa.Array) -> Float[np.ndarray, " rows"] | None:
    """Reads numbers as programs write them, the fast way. Gives None if any value needs `parse_numbers`."""
    try:
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return np.where(np.isfinite(values), values, np.nan)


def parse_numbers(text: pd.Series, settle: Callable[[str], str]) -> Float[np.ndarray, " values"]:
    """Reads numbers that may have either decimal mark, and gives NaN for other text.

    Only if the mark matters is `settle` asked for it, with the first value such as 1,234.

    Examples:
        >>> text = pd.Series(["1,250", "2.5", "1 000", "high"], dtype="string")
        >>> parse_numbers(text, settle=lambda value: ",").tolist()
        [1.25, 2.5, 1000.0, nan]
    """
    with_point = _read(text, mark=".")
    with_comma = _read(text, mark=",")
    ambiguous = ~np.isnan(with_point) & ~np.isnan(with_comma) & (with_point != with_comma)
    if ambiguous.any() and settle(text[ambiguous].iloc[0]) == ",":
        return np.where(np.isnan(with_comma), with_point, with_comma)
    return np.where(np.isnan(with_point), with_comma, with_point)


def without_comparison(text: pd.Series) -> pd.Series:
    """Takes the sign off bounds such as <0.5 and 90+."""
    return text.str.replace(r"^(?:[<>]=?|[≤≥]) ?|(\d) ?\+$", r"\1", regex=True)


def decimal_marks(text: pd.Series) -> set[str]:
    """Finds the decimal marks that some values prove to be in use."""
    text = without_comparison(text)
    with_point = ~np.isnan(_read(text, mark="."))
    with_comma = ~np.isnan(_read(text, mark=","))
    reads_only_with = {".": with_point & ~with_comma, ",": with_comma & ~with_point}
    return {mark for mark, proofs in reads_only_with.items() if proofs.any()}


def parse_flags(text: pd.Series) -> Float[np.ndarray, " values"]:
    """Reads values such as 1, true, N and no, in any letter case, as 1 or 0, and anything else as NaN."""
    number = _read(text.str.replace(",", "."), mark=".")
    return np.where(np.isin(number, (0, 1)), number, text.str.lower().map(_FLAG_WORDS).to_numpy(float))


def _read(text: pd.Series, mark: str) -> Float[np.ndarray, " values"]:
    """Reads each value on the assumption that `mark` is the decimal mark. It is NaN if it is then no number."""
    group = "," if mark == "." else "."
    text = text.str.normalize("NFKC")
    text = text.str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(_SPACED_THOUSANDS, r"\1\2", regex=True)
    number_pattern = f"(?:{_GROUPED}|{_PLAIN})".format(group=group, mark=mark)
    text = text.where(text.str.fullmatch(number_pattern))
    text = text.str.replace(group, "").str.replace(mark, ".")
    return pd.to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan)
