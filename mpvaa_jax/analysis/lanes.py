"""Draws an explanation on a time axis, with a lane for each of the kinds of event that matter most."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib import dates as axis_dates
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mpvaa_jax.pages import Plot, shortened
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.naming import event_name

_RAISING_COLOUR = "#b3261e"
_LOWERING_COLOUR = "#0b62a4"
_VISIT_COLOUR = "#edf0f3"
_LINE_COLOUR = "#59636e"
_MOST_LANES = 10
_MOST_LABELS = 4
_LABEL_ROOM = 0.06
"""The share of the time axis that a label needs."""
_AREAS = (6, 260)
"""The areas of a point that adds nothing, and of the strongest."""


def colours_of(contributions: pd.Series) -> np.ndarray:
    """Colours contributions by their sign."""
    return np.where(contributions >= 0, _RAISING_COLOUR, _LOWERING_COLOUR)


def lanes_of(events: pd.DataFrame, cohort: Cohort) -> list[tuple[str, pd.DataFrame]]:
    """Gives the name and events of each key that adds most either way, strongest first, and a lane of all others."""
    strongest = events.groupby("code").contribution.sum().abs().nlargest(_MOST_LANES).index
    lanes = []
    for key in strongest:
        rows = events[events.code == key]
        own_name = rows["name"].iloc[0] if rows.value.isna().all() else ""
        typical = f" (typical {rows.typical.max():.4g})" if rows.typical.notna().any() else ""
        lanes.append((shortened(own_name or event_name(key, cohort.names), 44) + typical, rows))
    others = events[~events.code.isin(strongest)]
    return [*lanes, (f"{len(others):,} more", others)] if len(others) else lanes


def on_axis(times: np.ndarray, *, dated: bool) -> np.ndarray:
    """Puts times of the cohort's clock on the axis."""
    return axis_dates.date2num(dates.timestamps(times)) if dated else times


def set_time_axis(panel: Axes, *, dated: bool) -> None:
    """Labels the axis with dates, or with the numbers that order the visits."""
    if dated:
        locator = axis_dates.AutoDateLocator()
        panel.xaxis.set(major_locator=locator, major_formatter=axis_dates.ConciseDateFormatter(locator))
    else:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.set_xlabel("the visits' order")


def _label_points(panel: Axes, lane: int, rows: pd.DataFrame, room: float) -> None:
    """Labels a lane's strongest points with their values, as far as the labels stay apart."""
    taken: list[float] = []
    for row in rows.loc[rows.contribution.abs().sort_values(ascending=False).index].itertuples():
        if len(taken) < _MOST_LABELS and all(abs(row.position - other) >= room for other in taken):
            panel.text(row.position, lane - 0.24, f"{row.value:.4g}", ha="center", va="bottom", fontsize=8)
            taken.append(row.position)


def _draw_time_axis(panel: Axes, cohort: Cohort, cut: float, first: float) -> float:
    """Shades the visits up to the cut, marks the cut, and gives the axis's length."""
    visits = cohort.visits[cohort.visits.start <= cut]
    starts = on_axis(visits.start.to_numpy(), dated=cohort.dated)
    ends = on_axis(visits.end.to_numpy().clip(max=cut), dated=cohort.dated)
    (last,) = on_axis(np.array([cut]), dated=cohort.dated)
    for start, end in zip(starts, ends, strict=True):
        panel.axvspan(start, end, color=_VISIT_COLOUR, zorder=0)
    panel.axvline(last, color=_LINE_COLOUR, linewidth=0.8, linestyle=":")
    first = starts.min(initial=first)
    margin = 0.04 * (last - first) or 1
    panel.set_xlim(first - margin, last + margin)
    set_time_axis(panel, dated=cohort.dated)
    return last - first + 2 * margin


def draw_lanes(
    lanes: list[tuple[str, pd.DataFrame]], cohort: Cohort, cut: float, effect: Callable[[float], str]
) -> Plot:
    """Draws each lane's events at their times, and beside them what the lane adds in all."""
    figure = Plot((11, 0.9 + 0.42 * len(lanes)))
    timeline, totals = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    tables = [rows.assign(position=axis_dates.date2num(rows.time) if cohort.dated else rows.time) for _, rows in lanes]
    everything = pd.concat(tables)
    length = _draw_time_axis(timeline, cohort, cut, everything.position.min())
    strongest = everything.contribution.abs().max() or 1
    for lane, rows in enumerate(tables):
        areas = np.interp(rows.contribution.abs(), (0, strongest), _AREAS)
        timeline.axhline(lane, color=_LINE_COLOUR, linewidth=0.3, zorder=1)
        timeline.scatter(rows.position, [lane] * len(rows), areas, colours_of(rows.contribution), alpha=0.75, lw=0)
        if lane < _MOST_LANES:
            _label_points(timeline, lane, rows.dropna(subset="value"), _LABEL_ROOM * length)
    timeline.set_yticks(range(len(lanes)), [name for name, _ in lanes])
    timeline.set_ylim(len(lanes) - 0.5, -0.75)

    sums = pd.Series([rows.contribution.sum() for rows in tables])
    bars = totals.barh(sums.index, sums, height=0.5, color=colours_of(sums))
    totals.bar_label(bars, fmt=effect, padding=2, fontsize=8)
    totals.axvline(0, color=_LINE_COLOUR, linewidth=0.6)
    totals.use_sticky_edges = False
    totals.margins(x=0.9)
    totals.set_title("in all")
    totals.set_axis_off()
    return figure
