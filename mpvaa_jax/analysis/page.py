"""An explanation as one offline page: the timeline, the views' graphs and the attention."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import Float
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from mpvaa_jax import pages
from mpvaa_jax.batching.histories import build_histories
from mpvaa_jax.config import VIEWS
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.files import PathLike, write_atomically
from mpvaa_jax.records.tables import dates

if TYPE_CHECKING:
    from mpvaa_jax.analysis.attribution import Explanation

_RAISES, _LOWERS = "#0b62a4", "#b3261e"
_NODES = 14
_LISTED = 25


def _timeline(found: "Explanation", visits: pd.DataFrame) -> Figure:
    figure = Figure((11, 3), layout="constrained")
    axis, place = (
        figure.subplots(),
        found.codes.visit_id.map({visit: n for n, visit in enumerate(found.visits.index)}),
    )
    axis.bar(range(len(visits)), found.visits, color="#d8dde2", label="visit")
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(place))
    colours = np.where(found.codes.contribution >= 0, _RAISES, _LOWERS)
    axis.scatter(place + jitter, found.codes.contribution, s=9, c=colours, zorder=2, label="code")
    axis.axhline(0, color="#59636e", linewidth=0.6)
    every = len(visits) // 12 + 1
    axis.set_xticks(range(0, len(visits), every), visits.when[::every])
    axis.set(ylabel="contribution", xlabel="visits, in order")
    axis.legend()
    return figure


def _graphs(
    found: "Explanation", columns: dict[str, np.ndarray], views: tuple[str, ...]
) -> tuple[Figure, pd.DataFrame]:
    """The strongest codes on a circle. An edge joins codes of one visit, and its shade is their Dice similarity."""
    nodes = found.codes.loc[found.codes.contribution.abs().sort_values(ascending=False).index].drop_duplicates("code")
    nodes = nodes.head(_NODES).sort_index()
    group, member = columns["tokens.group"][nodes.index], columns["tokens.class"][nodes.index]
    groups, angle = len(columns["groups.size"]), np.arange(len(nodes)) * 2 * np.pi / len(nodes)
    points = np.column_stack([np.sin(angle), np.cos(angle)])
    linked = np.zeros((groups, groups), bool)
    linked[columns["edges.receiver"], columns["edges.sender"]] = True
    one, other = np.nonzero(np.triu(linked[np.ix_(group, group)], 1))
    dice = columns["pairs.weight"].reshape(groups, -1, len(VIEWS)) / columns["groups.size"][:, None, None]
    figure = Figure((11, 3.7), layout="constrained")
    for axis, view in zip(figure.subplots(1, len(views), squeeze=False)[0], views, strict=True):
        shade = (dice[group[one], member[other]] + dice[group[other], member[one]])[:, VIEWS.index(view)] / 2  # type: ignore[arg-type]
        edges = LineCollection(
            list(np.stack([points[one], points[other]], axis=1)),
            array=shade,
            cmap="viridis_r",
            clim=(0, 1),
            linewidths=0.9,
        )
        axis.add_collection(edges)
        axis.scatter(*points.T, s=230, c=np.where(nodes.contribution >= 0, _RAISES, _LOWERS), zorder=2)
        for number, point in enumerate(points, 1):
            axis.text(*point, str(number), color="white", ha="center", va="center", fontsize=8)
        axis.set(title=view, aspect="equal", xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
        axis.set_axis_off()
    figure.colorbar(edges, ax=figure.axes, label="Dice similarity", shrink=0.8)
    return figure, nodes


def _attention(weights: Float[np.ndarray, "views tokens tokens"], visit: np.ndarray, views: tuple[str, ...]) -> Figure:
    figure = Figure((11, 3.7), layout="constrained")
    relative = weights * len(visit)
    limits = np.quantile(relative, [0.01, 0.99])
    for axis, view, own in zip(figure.subplots(1, len(views), squeeze=False)[0], views, relative, strict=True):
        image = axis.imshow(own, cmap="Blues", vmin=limits[0], vmax=limits[1])
        for edge in np.flatnonzero(np.diff(visit)) + 0.5:
            axis.axhline(edge, color="#d9730d", linewidth=0.6)
            axis.axvline(edge, color="#d9730d", linewidth=0.6)
        axis.set(title=view, xlabel="code attended to", ylabel="code")
    figure.colorbar(image, ax=figure.axes, label="weight (1 is uniform)", shrink=0.8)
    return figure


def write_page(path: PathLike, found: "Explanation", model: Model, batches: Batches) -> None:
    cohort, views = batches.timeline.cohort, model.config.model.views
    histories = build_histories(batches.timeline, batches.cuts)
    weights = model.recipe.attention(model.params, batches.timeline, batches.cuts)
    visits = cohort.visits.set_index("visit_id").loc[found.visits.index]
    when = np.datetime_as_string(dates.timestamps(visits.start.to_numpy()), "D") if cohort.dated else visits.index
    visits = visits.assign(when=when, contribution=found.visits.to_numpy())
    with pages.style():
        graphs, nodes = _graphs(found, histories.columns, views)
        attention = _attention(weights, histories.columns["tokens.visit"], views)
        images = [
            pages.data_address(pages.picture(figure, "png")) for figure in (_timeline(found, visits), graphs, attention)
        ]
    page = pages.render(
        "explanation.html",
        found=found,
        visits=visits,
        nodes=nodes,
        images=images,
        listed=_LISTED,
        synthetic=cohort.synthetic,
    )
    write_atomically(epath.Path(path), page)
