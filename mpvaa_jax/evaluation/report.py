"""The files of an evaluation, and the writing of report.html, with its figures as PNG and PDF and its tables as CSV."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mpvaa_jax import pages
from mpvaa_jax.embedding.risk_tables import amount_and_unit, duration_in_words
from mpvaa_jax.embedding.vector_files import spreadsheet_csv
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.baselines import BASELINES
from mpvaa_jax.evaluation.curve_figures import of_predictions
from mpvaa_jax.evaluation.methods import ABLATIONS
from mpvaa_jax.evaluation.summary import ScoresByTask
from mpvaa_jax.files import OutputFolder
from mpvaa_jax.tasks.built_in import RESERVED_NAMES
from mpvaa_jax.tasks.kinds.base import Kind
from mpvaa_jax.tasks.kinds.ranking import NDCG_METRICS
from mpvaa_jax.tasks.task import Task
from mpvaa_jax.views.events import DEATH

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
_FIGURE_FORMATS = ("png", "pdf")
_RISKS_DRAWN = 3
_TABLES = ("metrics", "against_best_floor", "against_mpvaa", "groups", "cohort")
_HEART_METRICS = ("auroc", "accuracy", "auprc")

_PAPER_COHORT = {
    "patients": 7499,
    "visits": 19_911,
    "visits a patient": 2.66,
    "diagnoses a visit": 13.1,
    "most diagnoses in a visit": 39,
    "distinct codes": 11_135,
    "distinct diagnosis codes": 4894,
    "distinct procedure codes": 2032,
    "distinct medication codes": 4209,
}
"""The paper's Tables 1 and 2."""
_INTERVAL_COLUMNS = ("value", "low", "high")


@dataclass(frozen=True)
class _PaperFigure:
    """One of the paper's figures of results, with a panel for each metric, which the report draws again."""

    number: int
    title: str
    task: str
    metrics: tuple[str, ...]
    rivals: tuple[str, ...]

    @property
    def name(self) -> str:
        """The name of its files, without a suffix."""
        return f"figure{self.number}"

    def can_be_drawn(self, methods: Mapping[str, Iterable[str]]) -> bool:
        """Says whether any of its rivals is scored on its task."""
        return any(method in self.rivals for method in methods.get(self.task, ()))


_PAPER_FIGURES = (
    _PaperFigure(2, "Heart failure, against the baselines", "heart_failure_paper", _HEART_METRICS, tuple(BASELINES)),
    _PaperFigure(3, "Next diagnoses, against the baselines", "next_diagnoses", NDCG_METRICS, tuple(BASELINES)),
    _PaperFigure(4, "Heart failure, against the ablations", "heart_failure_paper", _HEART_METRICS, ABLATIONS),
    _PaperFigure(5, "Next diagnoses, against the ablations", "next_diagnoses", NDCG_METRICS, ABLATIONS),
)


def output_names(methods: Mapping[str, Iterable[str]]) -> list[str]:
    """Lists the files that an evaluation may write, given each task's methods."""
    figures = ["training", *(f"risk_{number + 1}" for number in range(_RISKS_DRAWN))]
    figures += [f"task_{task}" for task in methods]
    figures += [figure.name for figure in _PAPER_FIGURES if figure.can_be_drawn(methods)]

    names = [METRICS_FILE, REPORT_FILE]
    names += [f"tables/{table}.csv" for table in _TABLES]
    for figure in figures:
        names += [f"figures/{figure}.{suffix}" for suffix in _FIGURE_FORMATS]
    names += [f"predictions/{task}.parquet" for task in methods if task not in RESERVED_NAMES]
    return names


class Results(dict[str, Any]):
    """What metrics.json holds. In a notebook it shows the report, and `figures` has the report's plots by name."""

    def __init__(self, results: dict[str, Any], plots: dict[str, pages.Plot], render: Callable[..., str]) -> None:
        super().__init__(results)
        self.figures = plots
        self._render = render

    def _repr_html_(self) -> str:
        return self._render(inline=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _draw_paper_figure(paper_figure: _PaperFigure, kind: Kind, metrics: figures.Metrics) -> pages.Plot:
    wanted = ("mpvaa", *paper_figure.rivals, "history", "counts", "summaries", "forecast")
    return figures.intervals(kind, metrics, [method for method in wanted if method in metrics], paper_figure.metrics)


def _drawn_risks(risks: dict[str, Any]) -> list[dict[str, Any]]:
    """Picks death, and the events that most patients had."""
    questions = risks.get("questions", {})
    order = sorted(questions, key=lambda event: (event != DEATH, -questions[event]["events"]))
    return [questions[event] for event in order[:_RISKS_DRAWN]]


def _metrics_table(section: dict[str, Any], *extra_columns: str) -> pd.DataFrame:
    """Flattens a section of metrics.json to a row for each task, method and metric."""
    rows = []
    for task, by_method in section.items():
        for method, by_metric in by_method.items():
            for metric, interval in by_metric.items():
                rows.append({"task": task, "method": method, "metric": metric, **interval})
    return pd.DataFrame(rows, columns=["task", "method", "metric", *_INTERVAL_COLUMNS, *extra_columns])


def _groups_table(section: dict[str, Any]) -> pd.DataFrame:
    """Flattens the `groups` section to a row for each task, group and method."""
    rows = []
    for task, by_group in section.items():
        for name, group in by_group.items():
            for method, interval in group["methods"].items():
                rows.append({"task": task, "group": name, "cases": group["cases"], "method": method, **interval})
    return pd.DataFrame(rows, columns=["task", "group", "cases", "method", *_INTERVAL_COLUMNS])


def _cohort_table(returning: dict[str, Any]) -> pd.DataFrame:
    rows = [(statistic, returning[statistic], in_paper) for statistic, in_paper in _PAPER_COHORT.items()]
    return pd.DataFrame(rows, columns=["statistic", "this cohort", "the paper"], dtype=object)


def _write_tables(output: OutputFolder, results: dict[str, Any]) -> None:
    tables = {
        "metrics": _metrics_table(results["tasks"]),
        "against_best_floor": _metrics_table(results["differences"], "floor"),
        "against_mpvaa": _metrics_table(results["against_mpvaa"]),
        "groups": _groups_table(results["groups"]),
        "cohort": _cohort_table(results["cohort"]["returning"]),
    }
    for name, table in tables.items():
        output.write(f"tables/{name}.csv", spreadsheet_csv(table))


def write_report(
    output: OutputFolder,
    results: dict[str, Any],
    tasks: list[Task],
    scores: ScoresByTask,
    log: list[dict[str, Any]],
    patient_map: pd.DataFrame,
) -> Results:
    """Writes the figures, the tables and the page, and deletes the figures of an earlier evaluation."""
    metrics = results["tasks"]
    kinds = {task.name: task.kind for task in tasks}
    paper_figures = [figure for figure in _PAPER_FIGURES if figure.can_be_drawn(metrics)]
    risks = _drawn_risks(results["risks"])
    amount, unit = amount_and_unit(results["risks"]["within"]) if risks else (0, "")
    within = f"within {duration_in_words(amount, unit)}"
    with pages.style():
        plots = {"training": figures.training(log, patient_map)}
        for task, kind in kinds.items():
            plots[f"task_{task}"] = figures.of_task(
                kind, metrics[task], scores[task], results["verdicts"][task]["floor"]
            )
        for figure in paper_figures:
            plots[figure.name] = _draw_paper_figure(figure, kinds[figure.task], metrics[figure.task])
        for number, risk in enumerate(risks, 1):
            plots[f"risk_{number}"] = of_predictions({within: risk["curves"]}, unit)
    pictures = pages.pictures_of(plots)
    files = {f"figures/{name}.png": picture for name, picture in pictures.items()}
    files |= {f"figures/{name}.pdf": plot.picture("pdf") for name, plot in plots.items()}
    for name, content in files.items():
        output.write(name, content)
    output.remove_others("figures", set(files))
    _write_tables(output, results)
    values: dict[str, Any] = {"kinds": kinds, "paper_figures": paper_figures, "paper_cohort": _PAPER_COHORT}
    render = functools.partial(
        pages.render, "report.html", pictures, results=results, risks=risks, within=within, **values
    )
    output.write(REPORT_FILE, render())
    return Results(results, plots, render)
