"""Where an evaluation's files go, and what they are called."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mpvaa_jax.baselines import BASELINES
from mpvaa_jax.evaluation.kinds.ranking import NDCG_METRICS
from mpvaa_jax.evaluation.methods import ABLATIONS
from mpvaa_jax.evaluation.tasks import TASKS
from mpvaa_jax.evaluation.tasks.stays import STAY_TASKS

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
FIGURE_FORMATS = ("png", "pdf")
_TABLES = ("metrics", "against_best_floor", "against_mpvaa", "groups", "cohort")
_HEART_METRICS = ("auroc", "accuracy", "auprc")


@dataclass(frozen=True)
class PaperFigure:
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


PAPER_FIGURES = (
    PaperFigure(2, "Heart failure, against the baselines", "heart_failure_paper", _HEART_METRICS, tuple(BASELINES)),
    PaperFigure(3, "Next diagnoses, against the baselines", "next_diagnoses", NDCG_METRICS, tuple(BASELINES)),
    PaperFigure(4, "Heart failure, against the ablations", "heart_failure_paper", _HEART_METRICS, ABLATIONS),
    PaperFigure(5, "Next diagnoses, against the ablations", "next_diagnoses", NDCG_METRICS, ABLATIONS),
)


def output_names(methods: Mapping[str, Iterable[str]]) -> list[str]:
    """Lists the files that an evaluation may write."""
    figures = ["training"]
    figures += [f"task_{task}" for task in methods]
    figures += [figure.name for figure in PAPER_FIGURES if figure.can_be_drawn(methods)]

    names = [METRICS_FILE, REPORT_FILE]
    names += [f"tables/{table}.csv" for table in _TABLES]
    for figure in figures:
        names += [f"figures/{figure}.{suffix}" for suffix in FIGURE_FORMATS]
    names += [f"predictions/{task}.parquet" for task in methods if task not in TASKS or task in STAY_TASKS]
    return names
