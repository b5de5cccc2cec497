"""Where an evaluation's files go, and what they are called."""

import json
from collections.abc import Iterable, Mapping

from etils import epath

from mpvaa_jax.baselines import BASELINES
from mpvaa_jax.evaluation.methods import ABLATIONS
from mpvaa_jax.evaluation.tasks import TASKS
from mpvaa_jax.files import OutputFolder
from mpvaa_jax.pages import is_own_page

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
_TABLES = ("metrics", "against_best_floor", "against_mpvaa", "groups", "cohort")
BINARY_METRICS = ("auroc", "accuracy", "auprc")
RANKING_METRICS = ("ndcg@5", "ndcg@15", "ndcg@25")
PAPER_FIGURES = (
    (2, "Heart failure, against the baselines", "heart_failure_paper", BINARY_METRICS, tuple(BASELINES)),
    (3, "Next diagnoses, against the baselines", "next_diagnoses", RANKING_METRICS, tuple(BASELINES)),
    (4, "Heart failure, against the ablations", "heart_failure_paper", BINARY_METRICS, ABLATIONS),
    (5, "Next diagnoses, against the ablations", "next_diagnoses", RANKING_METRICS, ABLATIONS),
)


def output_names(methods: Mapping[str, Iterable[str]]) -> list[str]:
    """Lists the files that an evaluation may write, relative to its folder.

    Args:
        methods: The names of the methods that are scored, by task.
    """
    figures = ["training", *(f"task_{task}" for task in methods)]
    for number, _, task, _, rivals in PAPER_FIGURES:
        if set(rivals) & set(methods.get(task, ())):
            figures.append(f"figure{number}")
    return [
        METRICS_FILE,
        REPORT_FILE,
        *(f"tables/{table}.csv" for table in _TABLES),
        *(f"figures/{figure}.{suffix}" for figure in figures for suffix in ("png", "pdf")),
        *(f"predictions/{task}.parquet" for task in methods if task not in TASKS),
    ]


def _written_without_a_ledger(folder: epath.Path) -> list[str]:
    """The files that go with the folder's metrics.json, if an evaluation wrote that."""
    try:
        results = json.loads((folder / METRICS_FILE).read_bytes())
    except (OSError, ValueError):
        return []
    if not isinstance(results, dict) or not {"tasks", "against_mpvaa", "verdicts"} <= results.keys():
        return []
    names = output_names(results["tasks"])
    # Predictions for the labels of earlier evaluations stay in the folder, and are known by their last column.
    for file in (folder / "predictions").glob("*.parquet"):
        if b"predicted_boolean_probability" in file.read_bytes() and (folder / "scores").exists():
            names.append(f"predictions/{file.name}")
    return [name for name in names if name != REPORT_FILE or is_own_page(folder / name)]


def output_folder(path: epath.Path) -> OutputFolder:
    """Opens the folder that an evaluation writes to."""
    return OutputFolder(path, _written_without_a_ledger)
