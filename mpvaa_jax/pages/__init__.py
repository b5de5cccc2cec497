"""Offline HTML pages: templates in which all text is escaped, and figures inlined as data."""

import base64
import io
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from etils import epath
from matplotlib.figure import Figure

__all__: list[str] = []

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    # A name from the data may hold dollar signs.
    "text.parse_math": False,
}
_DOTS_PER_INCH = 150
_SIGNATURE = b"Made by mpvaa-jax, for research."
"""The words that base.html puts at the foot of every page."""


def style() -> AbstractContextManager[None]:
    """Gives figures the look that all pages share."""
    return matplotlib.rc_context(_STYLE)


def picture(figure: Figure, format: str) -> bytes:
    """Saves a figure to memory, and fixes its layout as it is."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, dpi=_DOTS_PER_INCH)
    figure.set_layout_engine("none")  # The layout is settled, and working it out again is slow.
    return buffer.getvalue()


def shortened(name: str, most: int = 32) -> str:
    """Fits a name from the data on one line of a figure.

    Examples:
        >>> shortened("congestive heart failure", 12)
        'congestive…'
    """
    line = " ".join(name.split())
    return line if len(line) <= most else line[: most - 1].rstrip() + "…"


def data_address(png: bytes) -> str:
    """Makes an address that holds a picture itself, so that a page needs no other file.

    Examples:
        >>> data_address(b"PNG")
        'data:image/png;base64,UE5H'
    """
    return "data:image/png;base64," + base64.b64encode(png).decode()


def is_own_page(path: Path | epath.Path) -> bool:
    """Says whether a file is a page that `render` made."""
    return path.exists() and _SIGNATURE in path.read_bytes()


def render(template: str, **values: Any) -> str:
    """Fills in a template. All text is escaped, and the filter `number` writes 1234 as 1,234."""
    loader = jinja2.PackageLoader(__name__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = "{:,}".format
    return environment.get_template(template).render(**values)
