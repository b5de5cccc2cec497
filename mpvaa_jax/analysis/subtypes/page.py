"""Writes subtypes as CSV tables, a JSON summary, and one offline page with a map."""

import json
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.ticker import NullLocator

from mpvaa_jax import pages
from mpvaa_jax.embedding.vector_files import spreadsheet_csv
from mpvaa_jax.files import OutputFolder, PathLike
from mpvaa_jax.runs.folder import RunFolder

_INDEXED_TABLES = ("assignments", "clusters")
_OTHER_TABLES = ("traits", "outcomes")
_SUMMARY_FILE = "clusters.json"
_PAGE_FILE = "clusters.html"
_BADGE = {"boxstyle": "circle", "facecolor": "white", "linewidth": 1.5}


class PatientMap(NamedTuple):
    """The patients whom the page draws, on the first four components."""

    places: Float[np.ndarray, "patients 4"]
    cluster: Int[np.ndarray, " patients"]
    synthetic: bool


def check_outputs(out: PathLike) -> OutputFolder:
    """Checks that the files can be written without harm."""
    output = OutputFolder(RunFolder(out).path)
    output.check([_SUMMARY_FILE, _PAGE_FILE, *(f"{name}.csv" for name in (*_INDEXED_TABLES, *_OTHER_TABLES))])
    return output


def _colour(cluster: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab10"]((cluster - 1) % 10))


@pages.style()
def draw_map(patients: PatientMap) -> pages.Plot:
    """Draws patients, with each cluster's number at its centre."""
    places, cluster, _ = patients
    figure = pages.Plot((11, 4.6))
    colours = [_colour(number) for number in cluster]
    area = float(np.clip(20_000 / len(cluster), 5, 24))
    for panel, first in zip(figure.subplots(1, 2), (0, 2), strict=True):
        x, y = places[:, first : first + 2].T
        panel.scatter(x, y, area, colours, alpha=0.6, linewidths=0)
        for number in np.unique(cluster):
            centre = (x[cluster == number].mean(), y[cluster == number].mean())
            panel.annotate(str(number), centre, ha="center", va="center", bbox=_BADGE | {"edgecolor": _colour(number)})
        panel.set(xlabel=f"component {first + 1}", ylabel=f"component {first + 2}")
        panel.xaxis.set_major_locator(NullLocator())
        panel.yaxis.set_major_locator(NullLocator())
    return figure


def render_page(subtypes: Any, patients: PatientMap, *, inline: bool) -> str:
    """Fills in the page of some `Subtypes`."""
    values = vars(subtypes) | {"drawn": len(patients.cluster), "colour": _colour, "synthetic": patients.synthetic}
    return pages.render("clusters.html", pages.pictures_of(subtypes.figures), inline=inline, **values)


def write_outputs(output: OutputFolder, subtypes: Any, patients: PatientMap) -> None:
    """Writes all the files."""
    for name in (*_INDEXED_TABLES, *_OTHER_TABLES):
        table: pd.DataFrame = getattr(subtypes, name)
        output.write(f"{name}.csv", spreadsheet_csv(table.reset_index(drop=name in _OTHER_TABLES)))
    summary = {"stable": subtypes.stable, "verdict": subtypes.verdict, "k": len(subtypes.clusters)}
    summary |= {name: getattr(subtypes, name).reset_index().to_dict("records") for name in ("clusters", "candidates")}
    output.write(_SUMMARY_FILE, json.dumps(summary, indent=1, allow_nan=False) + "\n")
    output.write(_PAGE_FILE, render_page(subtypes, patients, inline=False))
