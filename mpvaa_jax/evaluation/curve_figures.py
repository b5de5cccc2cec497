"""Draws the curves of `tasks/curves.py`. Each panel takes one or more predictions' curves, by their colour."""

from collections.abc import Mapping

import matplotlib
import pandas as pd
from matplotlib.axes import Axes

from mpvaa_jax.pages import GREY, Plot, shortened
from mpvaa_jax.tasks.curves import Curves

_COLOURS = ("#0b62a4", "#d9730d", "#2e8b57", "#8a4fa3", "#c2185b", "#17a5b8", "#b8a000", "#333333")


def _in_percent(*axes: matplotlib.axis.Axis) -> None:
    for axis in axes:
        axis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        axis.get_major_locator().set_params(nbins=5)  # type: ignore[call-arg]


def draw_calibration(panel: Axes, by_colour: Mapping[str, Curves], title: str) -> None:
    """Draws what was observed against what was predicted, with 95% intervals."""
    for colour, curves in by_colour.items():
        points = pd.DataFrame(curves["calibration"], columns=["predicted", "value", "low", "high"])
        panel.vlines(points.predicted, points.low, points.high, color=colour, linewidth=0.8)
        panel.plot(points.predicted, points.value, "o-", color=colour, markersize=3)
    low, _ = panel.get_xlim()
    panel.axline((low, low), slope=1, color=GREY, linestyle=":")
    panel.set(title=title, xlabel="predicted", ylabel="observed")
    if all("decision" in curves for curves in by_colour.values()):
        _in_percent(panel.xaxis, panel.yaxis)


def draw_decisions(panel: Axes, by_colour: Mapping[str, Curves], title: str) -> None:
    """Draws the net benefit of acting above each threshold, beside that of acting for everyone and for no one."""
    highest = 1e-3
    for colour, curves in by_colour.items():
        points = pd.DataFrame(curves["decision"], columns=["threshold", "model", "all"])
        (own,) = panel.plot(points.threshold, points.model, color=colour)
        (everyone,) = panel.plot(points.threshold, points["all"], color=colour, linestyle="--", linewidth=0.8)
        highest = max([highest, *points.model])
    nobody = panel.axhline(0, color=GREY, linestyle=":")
    panel.legend([own, everyone, nobody], ["act above the threshold", "act for everyone", "act for no one"], fontsize=8)
    panel.set(title=title, xlabel="threshold of risk", ylabel="net benefit", ylim=(-0.15 * highest, 1.35 * highest))
    _in_percent(panel.xaxis)


def _draw_groups(panel: Axes, curves: Curves, title: str, unit: str) -> None:
    groups = curves["groups"]
    for number, group in reversed(list(enumerate(groups, 1))):
        colour = matplotlib.colormaps["OrRd"](0.2 + 0.8 * number / len(groups))
        panel.plot(group["times"], group["observed"], color=colour, label=f"{group['predicted']:.1%}")
    panel.legend(title=f"predicted {title}", fontsize=8, title_fontsize=8, alignment="left")
    panel.set(title="Observed, by group of risk", xlabel=unit or "time", ylabel="had the event")
    _in_percent(panel.yaxis)


def of_predictions(predictions: Mapping[str, Curves], unit: str) -> Plot:
    """Draws some predictions' calibration, any decision curves, and the groups of the one with the last horizon."""
    last_title, last = list(predictions.items())[-1]
    by_colour = dict(zip(_COLOURS, predictions.values(), strict=False))
    figure = Plot((3.8 * len(last), 3.8))
    (panels,) = figure.subplots(1, len(last), squeeze=False)
    horizon = f", {last_title}" if "groups" in last and len(predictions) == 1 else ""
    draw_calibration(panels[0], by_colour, f"Calibration{horizon}")
    if len(predictions) > 1:
        figure.legend(panels[0].lines[:-1], map(shortened, predictions), loc="outside lower center", ncols=4)
    if "decision" in last:
        draw_decisions(panels[1], by_colour, f"Decision curve{horizon}")
    if "groups" in last:
        _draw_groups(panels[2], last, last_title, unit)
    return figure
