"""The report's figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from mpvaa_jax.evaluation.curve_figures import draw_calibration, draw_decisions, of_predictions
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.scoring import Score
from mpvaa_jax.pages import Plot
from mpvaa_jax.tasks.kinds.base import Kind
from mpvaa_jax.tasks.metrics import Interval

COLOURS = {
    "mpvaa": "#0b62a4",
    "counts": "#d9730d",
    "counts-gbm": "#8a4fa3",
    "summaries": "#b8a000",
    "summaries-gbm": "#c2185b",
    "forecast": "#17a5b8",
    "history": "#2e8b57",
    "frequency": "#8c8c8c",
}
"""The colours of the run and the floors. Other methods are dark grey."""
PALE_GREY = "#bbbbbb"
_DARK_GREY = "#333333"
_PANEL_WIDTH = 3.3
_LOSS_CURVES = (("loss", "training", COLOURS["mpvaa"]), ("validation_loss", "validation", COLOURS["counts"]))
"""Each curve's key in the log, its label and its colour."""
_PHASES = {"graph": "Graph autoencoder loss", "model": "Model loss"}

Metrics = dict[str, dict[str, Interval]]
"""One task's intervals, by method and metric."""


def panels(count: int, height: float = 3.1, *, sharey: bool = False) -> tuple[Plot, list[Axes]]:
    """Starts a figure with one row of panels."""
    figure = Plot((_PANEL_WIDTH * count, height))
    grid = figure.subplots(1, count, squeeze=False, sharey=sharey)
    return figure, list(grid.flat)


def intervals(kind: Kind, metrics: Metrics, methods: Sequence[str], names: Sequence[str]) -> Plot:
    """Draws one panel for each metric, with each method's value and interval, and a line at the run's value."""
    figure, axes = panels(len(names), height=0.9 + 0.23 * len(methods), sharey=True)
    for axis, name in zip(axes, names, strict=True):
        _draw_intervals(axis, metrics, methods, name)
        axis.set(xlabel=kind.metric_in_words(name))
    return figure


def _draw_intervals(axis: Axes, metrics: Metrics, methods: Sequence[str], name: str) -> None:
    """Draws one panel of `intervals`."""
    axis.axvline(metrics["mpvaa"][name]["value"], color=COLOURS["mpvaa"], linewidth=0.6, linestyle=":")
    for place, method in enumerate(methods):
        interval = metrics[method][name]
        colour = COLOURS.get(method, _DARK_GREY)
        marker = "s" if method in FLOORS else "o"
        axis.plot([interval["low"], interval["high"]], [place, place], color=colour)
        axis.plot(interval["value"], place, marker, color=colour, markersize=4)
    axis.set(ylim=(len(methods) - 0.5, -0.5))
    axis.set_yticks(range(len(methods)), methods)


def _draw_few_shot(axis: Axes, metrics: Metrics) -> None:
    """Draws AUROC against the number of labels, which ends with all of them."""
    few_shot_names = [name for name in metrics["mpvaa"] if name.startswith("auroc@")]
    names = [*few_shot_names, "auroc"]
    places = range(len(names))
    for method, colour in COLOURS.items():
        intervals = [metrics[method][name] for name in names]
        values = [interval["value"] for interval in intervals]
        lows = [interval["low"] for interval in intervals]
        highs = [interval["high"] for interval in intervals]
        axis.plot(values, "o-", color=colour, markersize=3)
        axis.fill_between(places, lows, highs, color=colour, alpha=0.12, linewidth=0)
    axis.set(title="With few labels", xlabel="positives in training", ylabel="AUROC")
    sizes = [name.removeprefix("auroc@") for name in few_shot_names]
    axis.set_xticks(places, [*sizes, "all"])


def _binary_task(metrics: Metrics, scores: dict[str, list[Score]], best_floor: str) -> Plot:
    """Draws the run beside every floor, and its calibration and net benefit beside the best one's."""
    figure = Plot((10.5, 6.6))
    roc, precision, few_shot, calibration, decision, key = figure.subplots(2, 3).flat
    for method, colour in COLOURS.items():
        curves = scores[method][0]["curves"]
        roc.plot(*curves["roc"], color=colour, label=method)
        precision.plot(*curves["precision_recall"], color=colour)
    key.legend(*roc.get_legend_handles_labels(), loc="center")
    key.set_axis_off()
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    _draw_few_shot(few_shot, metrics)
    shown = {
        COLOURS[method]: curves
        for method in (best_floor, "mpvaa")
        for curves in scores[method][0]["curves"]["predictions"].values()
    }
    draw_calibration(calibration, shown, "Calibration")
    draw_decisions(decision, shown, "Decision curve")
    return figure


def of_task(kind: Kind, metrics: Metrics, scores: dict[str, list[Score]], best_floor: str) -> Plot:
    """Draws whatever curves a task's kind of label has, or else the run's metrics beside the floors'."""
    curves = scores["mpvaa"][0]["curves"]
    if "roc" in curves:
        return _binary_task(metrics, scores, best_floor)
    if curves.get("predictions"):
        return of_predictions(curves["predictions"], getattr(kind, "unit", ""))
    return intervals(kind, metrics, [method for method in metrics if method in ("mpvaa", *FLOORS)], kind.figure_metrics)


def _draw_losses(axis: Axes, records: list[dict[str, Any]], title: str) -> None:
    for key, label, colour in _LOSS_CURVES:
        points = [(record["step"], record[key]) for record in records if key in record]
        if points:
            steps, losses = np.transpose(points)
            axis.plot(steps, losses, "o-", markersize=2, label=label, color=colour)
    axis.set(title=title, xlabel="step")
    axis.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)


def _draw_map(figure: Plot, axis: Axes, patients: pd.DataFrame, colour_by: str) -> None:
    values = patients[colour_by]
    if values.notna().any():
        # A few extreme patients would otherwise use up the colour scale.
        highest = values.quantile(0.98)
        dots = axis.scatter(patients.x, patients.y, s=5, linewidths=0, c=values, plotnonfinite=True, vmax=highest)
        dots.set_cmap(dots.get_cmap().with_extremes(bad=PALE_GREY))
        figure.colorbar(dots, ax=axis)
    else:
        axis.scatter(patients.x, patients.y, s=5, linewidths=0)
    axis.set(title=f"Patients, by {colour_by}", xlabel="component 1", ylabel="component 2")
    axis.xaxis.set_major_locator(NullLocator())
    axis.yaxis.set_major_locator(NullLocator())


def training(log: list[dict[str, Any]], patients: pd.DataFrame) -> Plot:
    """Draws the loss of each phase that logged a curve, and the map of patients by age and by number of visits."""
    by_title = {title: [record for record in log if record["phase"] == phase] for phase, title in _PHASES.items()}
    curves = {title: records for title, records in by_title.items() if len({row["step"] for row in records}) > 1}
    figure, (*losses, by_age, by_visits) = panels(len(curves) + 2)
    for axis, (title, records) in zip(losses, curves.items(), strict=True):
        _draw_losses(axis, records, title)
    _draw_map(figure, by_age, patients, "age")
    _draw_map(figure, by_visits, patients, "visits")
    return figure
