"""An explanation as one offline page: the timeline, any graphs of the patient's own (eq. 2) and the attention."""

import matplotlib
import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpvaa_jax import pages
from mpvaa_jax.analysis.lanes import colours_of, draw_lanes, lanes_of
from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.files import PathLike, write_atomically
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.recipes.explaining import AttentionMap, CodeEdges
from mpvaa_jax.records import Cohort

_VISIT_BORDER_COLOUR = "#d9730d"
_UNSEEN_COLOUR = "#cfcfcf"

_PANELS_INCHES = (11, 3.7)
_MOST_VISIT_BORDERS = 40
"""More lines than this would hide the attention that they divide, so then none is drawn."""
_MOST_NODES = 14
_CIRCLE_LIMITS = (-1.15, 1.15)
"""The extent of a graph's panel: the unit circle, and room for the nodes on it."""
_LISTED_EVENTS = 8
_LISTED_CODES = 25
"""How many codes the page shows before the rest are folded away."""


def _view_panels(views: tuple[View, ...]) -> tuple[Figure, list[Axes]]:
    """Makes a figure with a panel for each view, side by side."""
    figure = Figure(_PANELS_INCHES, layout="constrained")
    (panels,) = figure.subplots(1, len(views), squeeze=False)
    return figure, list(panels)


def _visit_table(cohort: Cohort, contributions: pd.Series) -> pd.DataFrame:
    """Gives each visit its `contribution`, and as `when` its date. Without a date, `when` is its id or its label."""
    ids = cohort.visits.visit_id
    starts = np.datetime_as_string(dates.timestamps(cohort.visits.start.to_numpy()), "D") if cohort.dated else ids
    start_of = dict(zip(ids, starts, strict=True))
    return contributions.to_frame("contribution").assign(when=[start_of.get(id, id) for id in contributions.index])


def _strongest_codes(codes: pd.DataFrame) -> pd.DataFrame:
    """Picks the graphs' nodes: the distinct codes that move the score most either way, in the history's order."""
    strongest_first = codes.contribution.abs().sort_values(ascending=False).index
    distinct = codes.loc[strongest_first].drop_duplicates("code")
    return distinct.head(_MOST_NODES).sort_index()


def _draw_graphs(nodes: pd.DataFrame, edges: CodeEdges, views: tuple[View, ...]) -> Figure:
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


def _visit_borders(attention: AttentionMap) -> Float[np.ndarray, " _borders"]:
    """Finds where to draw the lines between visits."""
    borders = attention.visit_starts[attention.visit_starts > attention.first_place] - 0.5
    return borders if len(borders) <= _MOST_VISIT_BORDERS else borders[:0]


def _draw_attention(attention: AttentionMap, place: str) -> Figure:
    """Draws each view's attention as a multiple of uniform attention, with lines between the visits."""
    every_view = np.stack(list(attention.weights.values()))
    lightest, darkest = np.nanquantile(every_view, [0.01, 0.99])
    colours = matplotlib.colormaps["Blues"].with_extremes(bad=_UNSEEN_COLOUR)
    start = attention.first_place - 0.5
    end = start + every_view.shape[1]

    figure, panels = _view_panels(tuple(attention.weights))
    for panel, (view, weights) in zip(panels, attention.weights.items(), strict=True):
        image = panel.imshow(weights, cmap=colours, vmin=lightest, vmax=darkest, extent=(start, end, end, start))
        for border in _visit_borders(attention):
            panel.axhline(border, color=_VISIT_BORDER_COLOUR, linewidth=0.6)
            panel.axvline(border, color=_VISIT_BORDER_COLOUR, linewidth=0.6)
        panel.set(title=view, xlabel=f"{place} attended to", ylabel=place)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=figure.axes, label="weight (1 is uniform)", shrink=0.8)
    return figure


def _inline(figure: Figure) -> str:
    """Gives an `<img>` source that holds the picture itself."""
    return pages.data_address(pages.picture(figure, "png"))


def write_page(
    path: PathLike,
    model: Model,
    batches: Batches,
    *,
    subject: str,
    score: float,
    baseline: float,
    codes: pd.DataFrame,
    visits: pd.Series,
    views: pd.Series,
    events: pd.DataFrame,
    prediction: str,
) -> None:
    """Draws an explanation, and writes it as one HTML file. The keyword arguments are an `Explanation`'s fields."""
    cohort = batches.encoded.cohort
    explainer = model.recipe.explainer(batches)
    wording = explainer.wording
    attention = explainer.attention(model.params)
    visit_table = _visit_table(cohort, visits)
    nodes = _strongest_codes(codes)
    graphs = explainer.graph_edges(nodes.index.to_numpy())
    (cut,) = batches.cuts.time
    with pages.style():
        timeline_image = _inline(draw_lanes(lanes_of(events, cohort), cohort, cut))
        graphs_image = "" if graphs is None else _inline(_draw_graphs(nodes, graphs, model.config.model.views))
        attention_image = _inline(_draw_attention(attention, wording.place))
    page = pages.render(
        "explanation.html",
        subject=subject,
        score=score,
        baseline=baseline,
        codes=codes,
        visits=visit_table,
        views=views,
        prediction=prediction,
        cut=dates.timestamps(batches.cuts.time).astype("datetime64[s]")[0].item() if cohort.dated else None,
        strongest=events.loc[events.contribution.abs().nlargest(_LISTED_EVENTS).index],
        event_count=len(events),
        nodes=nodes,
        timeline_image=timeline_image,
        graphs_image=graphs_image,
        attention_image=attention_image,
        hidden_places=attention.first_place,
        has_visit_borders=len(_visit_borders(attention)) > 0,
        wording=wording,
        listed_codes=_LISTED_CODES,
        synthetic=cohort.synthetic,
    )
    write_atomically(epath.Path(path), page)
