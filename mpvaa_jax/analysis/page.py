"""An explanation as figures and as a page: the answer first, then what drove it, and the network's insides last."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mpvaa_jax import pages
from mpvaa_jax.analysis.explained import Explained
from mpvaa_jax.analysis.insides import draw_attention, draw_graphs, strongest_codes
from mpvaa_jax.analysis.lanes import colours_of, draw_lanes, lanes_of, on_axis, set_time_axis
from mpvaa_jax.embedding import Batches
from mpvaa_jax.readers.tables import dates

_MOST_MOMENTS = 60
_EVEN_STEPS = 30
_MOST_MOVES = 6
_LEAST_MOVE = 0.03
"""A move is named if it is this share of the answer's whole range."""
_JUST_BEFORE = 1e-3


def _clock_times(events: pd.DataFrame, history: Batches) -> pd.Series:
    return (events.time - pd.Timestamp(0)).dt.total_seconds() if history.encoded.cohort.dated else events.time


def course_of(explained: Explained, history: Batches, events: pd.DataFrame) -> pd.Series:
    """Gives the answer as it stood through the history, by time: just before and after the strongest events too."""
    cohort = history.encoded.cohort
    (cut,) = history.cuts.time
    strength = events.contribution.abs().groupby(_clock_times(events, history)).sum()
    moments = strength.nlargest(_MOST_MOMENTS).index.to_numpy()
    steps = np.linspace(strength.index.min(), cut, _EVEN_STEPS)
    times = np.unique(np.concatenate([moments, moments - _JUST_BEFORE, steps]))
    queries = pd.DataFrame({"patient_id": cohort.patient_ids[0], "time": times[times < cut]})
    answers = {}
    for encoded, cuts, _, places in explained.model.requests(cohort, queries).with_history():
        if len(cuts):
            batches = explained.model.batches_at(encoded, cuts)
            answers = dict(zip(times[places], explained.answer(explained.measure(batches)), strict=True))
    return pd.Series(answers | {cut: explained.answer(explained.measure(history))[0]}, dtype=float)


def moves_of(course: pd.Series, history: Batches, events: pd.DataFrame) -> pd.DataFrame:
    """Lists the largest jumps of the answer, each with the event of that time that did most in its direction."""
    times = _clock_times(events, history).round(3).to_numpy()
    jumps = course.diff()[np.diff(course.index, prepend=-np.inf) <= 2 * _JUST_BEFORE]
    jumps = jumps[(jumps.abs() > _LEAST_MOVE * np.ptp(course)) & np.isin(jumps.index.round(3), times)]
    moves = []
    for time in jumps.abs().nlargest(_MOST_MOVES).sort_index().index:
        together = events[times == round(time, 3)]
        # Demographics only come with some other event, and one word of a note says little.
        is_minor = together.code.str.startswith(("patient/", "note/"))
        named = together if is_minor.all() else together[~is_minor]
        name = named["name"][(named.contribution * jumps[time]).idxmax()]
        moves.append((time, name + (f", and {len(together) - 1:,} more" if len(together) > 1 else ""), jumps[time]))
    return pd.DataFrame(moves, columns=["time", "name", "jump"])


def _finish(panel: Axes, explained: Explained, title: str) -> None:
    panel.set(title=pages.shortened(title, 90))
    if explained.is_chance:
        panel.set_ylim(bottom=0)
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_course(explained: Explained, history: Batches, events: pd.DataFrame) -> pages.Plot:
    dated = history.encoded.cohort.dated
    course = course_of(explained, history, events)
    figure = pages.Plot((7, 3.9))
    panel = figure.subplots()
    position = on_axis(course.index.to_numpy(), dated=dated)
    panel.plot(position, course, "o-", color=pages.INK, markevery=[-1], label="this patient")
    if not np.isnan(explained.typical):
        panel.axhline(explained.typical, color=pages.GREY, linestyle="--", label="a typical patient")
    moves = moves_of(course, history, events)
    points = zip(on_axis(moves.time.to_numpy(float), dated=dated), course[moves.time], strict=True)
    for number, (point, name, colour) in enumerate(zip(points, moves["name"], colours_of(moves.jump), strict=True), 1):
        panel.plot(*point, "o", color=colour, markersize=12, label=f"{number}. {pages.shortened(name, 44)}")
        panel.annotate(str(number), point, color="white", ha="center", va="center_baseline", fontsize=8)
    set_time_axis(panel, dated=dated)
    panel.margins(y=0.1)
    _finish(panel, explained, f"{explained.answer_name}, as the record grew")
    figure.legend(loc="outside lower center", ncols=2, markerscale=0.6)
    return figure


def _draw_horizons(explained: Explained, chances: pd.DataFrame) -> pages.Plot:
    figure = pages.Plot((4, 3.9))
    panel = figure.subplots()
    marker = "o" if len(chances) < _EVEN_STEPS else ""
    panel.plot(chances.patient, color=pages.INK, marker=marker, label="this patient")
    panel.plot(chances.typical, color=pages.GREY, marker=marker, linestyle="--", label="a typical patient")
    panel.set(xlabel=f"{chances.index.name} ahead", xlim=(0, None))
    _finish(panel, explained, "The chance by then")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def draw_figures(
    explained: Explained, history: Batches, codes: pd.DataFrame, events: pd.DataFrame
) -> dict[str, pages.Plot]:
    """Draws `Explanation.figures`."""
    model = explained.model
    cohort = history.encoded.cohort
    explainer = model.recipe.explainer(history)
    nodes = strongest_codes(codes)
    graphs = explainer.graph_edges(nodes.index.to_numpy())
    with pages.style():
        figures = {"horizon": _draw_horizons(explained, explained.by_horizon())} if explained.by_horizon else {}
        figures["history"] = _draw_course(explained, history, events)
        figures["events"] = draw_lanes(lanes_of(events, cohort), cohort, history.cuts.time[0], explained.effect)
        if graphs is not None:
            figures["graphs"] = draw_graphs(nodes, graphs, model.config.model.views)
        figures["attention"] = draw_attention(explainer.attention(model.params), explainer.wording.place)
    return figures


def render_page(explanation: Any, explained: Explained, history: Batches, *, inline: bool) -> str:
    """Fills in the page of an `Explanation`."""
    cohort = history.encoded.cohort
    starts: Any = dates.timestamps(cohort.visits.start.to_numpy()).astype("datetime64[D]") if cohort.dated else []
    return pages.render(
        "explanation.html",
        pages.pictures_of(explanation.figures),
        inline=inline,
        found=explanation,
        explained=explained,
        cohort=cohort,
        cut=dates.timestamps(history.cuts.time).astype("datetime64[s]")[0].item() if cohort.dated else None,
        starts=dict(zip(cohort.visits.visit_id, starts, strict=False)),
        nodes=strongest_codes(explanation.codes),
        wording=explained.model.recipe.explainer(history).wording,
    )
