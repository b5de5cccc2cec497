"""Draws what goes on inside a network for one patient: any graphs of their own (eq. 2), and the attention."""

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from mpvaa_jax.analysis.lanes import colours_of
from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.pages import Plot
from mpvaa_jax.recipes.explaining import AttentionMap, CodeEdges

_VISIT_BORDER_COLOUR = "#d9730d"
_UNSEEN_COLOUR = "#cfcfcf"

_PANELS_INCHES = (11, 3.7)
_MOST_VISIT_BORDERS = 40
"""More lines than this would hide the attention that they divide, so then none is drawn."""
_MOST_NODES = 14
_CIRCLE_LIMITS = (-1.15, 1.15)
"""The extent of a graph's panel: the unit circle, and room for the nodes on it."""


def _view_panels(views: tuple[View, ...]) -> tuple[Plot, list[Axes]]:
    """Makes a figure with a panel for each view, side by side."""
    figure = Plot(_PANELS_INCHES)
    (panels,) = figure.subplots(1, len(views), squeeze=False)
    return figure, list(panels)


def strongest_codes(codes: pd.DataFrame) -> pd.DataFrame:
    """Picks the graphs' nodes: the distinct codes that move the score most either way, in the history's order."""
    strongest_first = codes.contribution.abs().sort_values(ascending=False).index
    distinct = codes.loc[strongest_first].drop_duplicates("code")
    return distinct.head(_MOST_NODES).sort_index()


def draw_graphs(nodes: pd.DataFrame, edges: CodeEdges, views: tuple[View, ...]) -> Plot:
    """Draws some codes on a circle for each view. An edge's shade is its codes' Dice similarity in that view."""
    angles = np.arange(len(nodes)) * 2 * np.pi / len(nodes)
    points = np.column_stack([np.sin(angles), np.cos(angles)])
    first, second, dice = edges
    segments = list(np.stack([points[first], points[second]], axis=1))

    figure, panels = _view_panels(views)
    for panel, view in zip(panels, views, strict=True):
        shades = dice[:, VIEWS.index(view)]
        lines = LineCollection(segments, array=shades, cmap="viridis_r", clim=(0, 1), linewidths=0.9)
        panel.add_collection(lines)
        panel.scatter(points[:, 0], points[:, 1], s=230, c=colours_of(nodes.contribution), zorder=2)
        for number, (x, y) in enumerate(points, 1):
            panel.text(x, y, str(number), color="white", ha="center", va="center", fontsize=8)
        panel.set(title=view, aspect="equal", xlim=_CIRCLE_LIMITS, ylim=_CIRCLE_LIMITS)
        panel.set_axis_off()
    figure.colorbar(lines, ax=figure.axes, label="Dice similarity", shrink=0.8)
    return figure


def draw_attention(attention: AttentionMap, place: str) -> Plot:
    """Draws each view's attention as a multiple of uniform attention, with lines between the visits."""
    every_view = np.stack(list(attention.weights.values()))
    lightest, darkest = np.nanquantile(every_view, [0.01, 0.99])
    colours = matplotlib.colormaps["Blues"].with_extremes(bad=_UNSEEN_COLOUR)
    start = attention.first_place - 0.5
    end = start + every_view.shape[1]
    borders = attention.visit_starts[attention.visit_starts > attention.first_place] - 0.5

    figure, panels = _view_panels(tuple(attention.weights))
    for panel, (view, weights) in zip(panels, attention.weights.items(), strict=True):
        image = panel.imshow(weights, cmap=colours, vmin=lightest, vmax=darkest, extent=(start, end, end, start))
        for border in borders if len(borders) <= _MOST_VISIT_BORDERS else []:
            panel.axhline(border, color=_VISIT_BORDER_COLOUR, linewidth=0.6)
            panel.axvline(border, color=_VISIT_BORDER_COLOUR, linewidth=0.6)
        panel.set(title=view, xlabel=f"{place} attended to", ylabel=place)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=figure.axes, label="weight (1 is uniform)", shrink=0.8)
    return figure
