"""Offline HTML pages: templates in which all text is escaped, and figures inlined as data."""

import base64
import io
from collections.abc import Mapping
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
INK = "#1d2329"
GREY = "#8c8c8c"
_DOTS_PER_INCH = 150
_SIGNATURE = b"Made by mpvaa-jax, for research."
"""The words that base.html puts at the foot of every page."""


def style() -> Any:
    """Gives figures the look that all pages share. It is a context, or a decorator."""
    return matplotlib.rc_context(_STYLE)


class Plot(Figure):
    """A figure of a size in inches, which shows itself in a notebook whether or not pyplot is in use."""

    def __init__(self, inches: tuple[float, float]) -> None:
        super().__init__(inches, layout="constrained")

    def picture(self, format: str = "png") -> bytes:
        """Saves it to memory, and fixes its layout as it is."""
        buffer = io.BytesIO()
        with style():
            self.savefig(buffer, format=format, dpi=_DOTS_PER_INCH)
        self.set_layout_engine("none")  # The layout is settled, and working it out again is slow.
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.picture()


def shortened(name: str, most: int = 32) -> str:
    """Fits a name from the data on one line of a figure.

    Examples:
        >>> shortened("congestive heart failure", 12)
        'congestive…'
    """
    line = " ".join(name.split())
    return line if len(line) <= most else line[: most - 1].rstrip() + "…"


def is_own_page(path: Path | epath.Path) -> bool:
    """Says whether a file is a page that `render` made."""
    return path.exists() and _SIGNATURE in path.read_bytes()


def pictures_of(figures: Mapping[str, Plot]) -> dict[str, bytes]:
    """Saves some figures as PNG."""
    return {name: figure.picture() for name, figure in figures.items()}


def render(template: str, pictures: Mapping[str, bytes], *, inline: bool = False, **values: Any) -> str:
    """Fills in a template, as a whole page or to go `inline` in a notebook.

    All text is escaped, the filter `number` writes 1234 as 1,234, and `images` has an address that holds each PNG.
    """
    images = {name: f"data:image/png;base64,{base64.b64encode(png).decode()}" for name, png in pictures.items()}
    loader = jinja2.PackageLoader(__name__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = "{:,}".format
    return environment.get_template(template).render(images=images, inline=inline, **values)
