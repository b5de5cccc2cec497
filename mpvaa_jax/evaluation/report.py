"""The files of an evaluation, and the writing of report.html, with its figures as PNG and PDF and its tables as CSV."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mpvaa_jax import pages
from mpvaa_jax.embedding.vector_files import spreadsheet_csv
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.baselines import BASELINES
from mpvaa_jax.evaluation.methods import ABLATIONS
from mpvaa_jax.evaluation.scoring import FEW_SHOT_NOTE
from mpvaa_jax.evaluation.summary import ScoresByTask
from mpvaa_jax.files import OutputFolder
from mpvaa_jax.tasks.built_in import RESERVED_NAMES
from mpvaa_jax.tasks.kinds.ranking import NDCG_METRICS
from mpvaa_jax.tasks.task import Task

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
_FIGURE_FORMATS = ("png", "pdf")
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
    """One of the paper's figures of results, which the report draws again.

    Attributes:
        number: Its number in the paper.
        title: Its title in the report.
        task: The task that it shows.
        metrics: The metric of each panel.
        rivals: The methods that the run is compared with.
    """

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
    figures = ["training"]
    figures += [f"task_{task}" for task in methods]
    figures += [figure.name for figure in _PAPER_FIGURES if figure.can_be_drawn(methods)]

    names = [METRICS_FILE, REPORT_FILE]
    names += [f"tables/{table}.csv" for table in _TABLES]
    for figure in figures:
        names += [f"figures/{figure}.{suffix}" for suffix in _FIGURE_FORMATS]
    names += [f"predictions/{task}.parquet" for task in methods if task not in RESERVED_NAMES]
    return names


class _FigureFiles:
    """The `figures/` folder of one evaluation."""

    def __init__(self, output: OutputFolder) -> None:
        self._output = output
        self._written: set[str] = set()

    def save(self, name: str, figure: Figure) -> str:
        """Writes a figure in every format, and returns an address that holds its PNG."""
        pictures = {suffix: pages.picture(figure, suffix) for suffix in _FIGURE_FORMATS}
        for suffix, picture in pictures.items():
            file = f"figures/{name}.{suffix}"
            self._output.write(file, picture)
            self._written.add(file)
        return pages.data_address(pictures["png"])

    def remove_earlier(self) -> None:
        """Deletes the figures of an earlier evaluation, which would no longer match metrics.json."""
        self._output.remove_others("figures", self._written)


def _draw_paper_figure(paper_figure: _PaperFigure, metrics: figures.Metrics) -> Figure:
    wanted = ("mpvaa", *paper_figure.rivals, "history", "counts", "summaries", "forecast")
    scored = [method for method in wanted if method in metrics]
    return figures.intervals(metrics, scored, paper_figure.metrics)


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
) -> None:
    """Writes the figures, the tables and the page."""
    metrics = results["tasks"]
    files = _FigureFiles(output)
    task_images = {}
    paper_images = []
    with pages.style():
        for task in tasks:
            figure = figures.of_task(task.kind, metrics[task.name], scores[task.name])
            task_images[task.name] = files.save(f"task_{task.name}", figure)
        for paper_figure in _PAPER_FIGURES:
            if paper_figure.can_be_drawn(metrics):
                figure = _draw_paper_figure(paper_figure, metrics[paper_figure.task])
                paper_images.append((paper_figure, files.save(paper_figure.name, figure)))
        training_image = files.save("training", figures.training(log, patient_map))
    files.remove_earlier()
    _write_tables(output, results)
    page = pages.render(
        "report.html",
        results=results,
        kinds={task.name: task.kind for task in tasks},
        few_shot_note=FEW_SHOT_NOTE,
        task_images=task_images,
        paper_images=paper_images,
        training_image=training_image,
        paper_cohort=_PAPER_COHORT,
    )
    output.write(REPORT_FILE, page)
