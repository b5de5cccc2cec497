"""The report's figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.scoring import Score

COLOURS = {
    "mpvaa": "#0b62a4",
    "counts": "#d9730d",
    "counts-gbm": "#8a4fa3",
    "history": "#2e8b57",
    "frequency": "#8c8c8c",
}
Metrics = dict[str, dict[str, dict[str, float]]]
"""By method and metric."""


def _panels(count: int, height: float = 3.1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((3.3 * count, height), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False, **options)[0]


def binary_task(metrics: Metrics, scores: dict[str, list[Score]]) -> Figure:
    """ROC, precision-recall, calibration and few-shot curves of the run and the floors."""
    figure, (roc, precision, calibration, shots) = _panels(4)
    sizes = [name for name in metrics["mpvaa"] if name.startswith("auroc@")] + ["auroc"]
    for method, colour in COLOURS.items():
        curves = scores[method][0]["curves"]
        roc.plot(*curves["roc"], color=colour, label=method)
        precision.plot(*curves["precision_recall"], color=colour)
        if "calibration" in curves:
            calibration.plot(*curves["calibration"], "o-", color=colour, markersize=3)
        value, low, high = ([metrics[method][size][key] for size in sizes] for key in ("value", "low", "high"))
        shots.plot(value, "o-", color=colour, markersize=3)
        shots.fill_between(range(len(sizes)), low, high, color=colour, alpha=0.12, linewidth=0)
    calibration.axline((0, 0), slope=1, color="#bbbbbb", linestyle=":")
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    calibration.set(title="Calibration", xlabel="predicted", ylabel="observed")
    shots.set(title="With few labels", xlabel="positives in training", ylabel="AUROC")
    shots.set_xticks(range(len(sizes)), [size.partition("@")[2] or "all" for size in sizes])
    roc.legend(loc="lower right")
    return figure


def intervals(metrics: Metrics, methods: Sequence[str], names: Sequence[str]) -> Figure:
    """One panel a metric, with each method's value and interval."""
    figure, axes = _panels(len(names), 0.9 + 0.23 * len(methods), sharey=True)
    for axis, name in zip(axes, names, strict=True):
        axis.axvline(metrics["mpvaa"][name]["value"], color=COLOURS["mpvaa"], linewidth=0.6, linestyle=":")
        for place, method in enumerate(methods):
            found, colour = metrics[method][name], COLOURS.get(method, "#333333")
            axis.plot([found["low"], found["high"]], [place, place], color=colour)
            axis.plot(found["value"], place, "s" if method in FLOORS else "o", color=colour, markersize=4)
        axis.set(xlabel=name.upper() if name != "accuracy" else name)
    axes[0].set_yticks(range(len(methods)), methods)
    axes[0].invert_yaxis()
    return figure


def training(log: list[dict[str, Any]], patients: pd.DataFrame) -> Figure:
    """The loss curves, and a map of patients."""
    figure, (graph, model, *maps) = _panels(4)
    for axis, phase, title in ((graph, "graph", "Graph autoencoder loss"), (model, "model", "Model loss")):
        for name, label, colour in (
            ("loss", "training", COLOURS["mpvaa"]),
            ("validation_loss", "validation", COLOURS["counts"]),
        ):
            points = [(record["step"], record[name]) for record in log if record["phase"] == phase and name in record]
            if points:
                axis.plot(*np.transpose(points), "o-", markersize=2, label=label, color=colour)
        axis.set(title=title, xlabel="step")
        if axis.lines:
            axis.legend()
        else:
            axis.text(0.5, 0.5, "not logged", ha="center", transform=axis.transAxes)
    for axis, name in zip(maps, ("age", "visits"), strict=True):
        known = patients[name].notna().any()
        shade = {"c": patients[name], "plotnonfinite": True, "vmax": patients[name].quantile(0.98)} if known else {}
        dots = axis.scatter(patients.x, patients.y, s=5, linewidths=0, **shade)
        if known:
            dots.set_cmap(dots.get_cmap().with_extremes(bad="#bbbbbb"))
            figure.colorbar(dots, ax=axis)
        axis.set(title=f"Patients, by {name}", xlabel="component 1", ylabel="component 2")
        axis.xaxis.set_major_locator(NullLocator())
        axis.yaxis.set_major_locator(NullLocator())
    return figure
