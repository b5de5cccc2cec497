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


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def picture(figure: Figure, format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, dpi=150)
    figure.set_layout_engine("none")  # The layout is settled, and working it out again is slow.
    return buffer.getvalue()


def data_address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def is_own_page(path: Path | epath.Path) -> bool:
    """Whether a file is a page that `render` made."""
    return path.exists() and b"Made by mpvaa-jax, for research." in path.read_bytes()


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["number"] = "{:,}".format
    return environment.get_template(template).render(**values)
