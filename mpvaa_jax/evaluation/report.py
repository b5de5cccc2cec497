"""report.html, with its figures as PNG and PDF and its tables as CSV."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mpvaa_jax import pages
from mpvaa_jax.embedding.tables import spreadsheet_csv
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.outputs import PAPER_FIGURES, RANKING_METRICS, REPORT_FILE
from mpvaa_jax.evaluation.summary import Scores
from mpvaa_jax.files import OutputFolder

PAPER_COHORT = {
    "patients": 7499, "visits": 19_911, "visits a patient": 2.66, "diagnoses a visit": 13.1,
    "most diagnoses in a visit": 39, "distinct codes": 11_135, "distinct diagnosis codes": 4894,
    "distinct procedure codes": 2032, "distinct medication codes": 4209,
}  # fmt: skip


def write_report(
    output: OutputFolder,
    results: dict[str, Any],
    scores: Scores,
    log: list[dict[str, Any]],
    patients: pd.DataFrame,
) -> None:
    written = set()

    def save(name: str, figure: Figure) -> str:
        png = pages.picture(figure, "png")
        for suffix, data in (("png", png), ("pdf", pages.picture(figure, "pdf"))):
            output.write(f"figures/{name}.{suffix}", data)
            written.add(f"figures/{name}.{suffix}")
        return pages.data_address(png)

    tasks, curves, comparisons = results["tasks"], {}, []
    with pages.style():
        for name, metrics in tasks.items():
            binary = "auroc" in metrics["mpvaa"]
            shown = [method for method in metrics if method == "mpvaa" or method in FLOORS]
            figure = (
                figures.binary_task(metrics, scores[name])
                if binary
                else figures.intervals(metrics, shown, RANKING_METRICS)
            )
            curves[name] = save(f"task_{name}", figure)
        for number, title, task, names, rivals in PAPER_FIGURES:
            present = tasks.get(task, {})
            if any(method in present for method in rivals):
                methods = [method for method in ("mpvaa", *rivals, "history", "counts") if method in present]
                comparisons.append((number, title, save(f"figure{number}", figures.intervals(present, methods, names))))
        training = save("training", figures.training(log, patients))
    # Figures of an earlier evaluation would no longer match metrics.json.
    output.remove_others("figures", written)
    for name, table in _tables(results).items():
        output.write(f"tables/{name}.csv", spreadsheet_csv(table))
    page = pages.render(
        "report.html",
        results=results,
        curves=curves,
        comparisons=comparisons,
        training=training,
        paper=PAPER_COHORT,
    )
    output.write(REPORT_FILE, page)


def _tables(results: dict[str, Any]) -> dict[str, pd.DataFrame]:
    def long(section: str, *extra: str) -> pd.DataFrame:
        rows = [
            {"task": task, "method": method, "metric": metric} | found
            for task, methods in results[section].items()
            for method, metrics in methods.items()
            for metric, found in metrics.items()
        ]
        return pd.DataFrame(rows, columns=["task", "method", "metric", "value", "low", "high", *extra])

    groups = [
        {"task": task, "group": group, "cases": own["cases"], "method": method} | found
        for task, by_group in results["groups"].items()
        for group, own in by_group.items()
        for method, found in own["methods"].items()
    ]
    cohort = [(name, results["cohort"]["returning"][name], value) for name, value in PAPER_COHORT.items()]
    return {
        "metrics": long("tasks"),
        "against_best_floor": long("differences", "floor"),
        "against_mpvaa": long("against_mpvaa"),
        "groups": pd.DataFrame(groups, columns=["task", "group", "cases", "method", "value", "low", "high"]),
        "cohort": pd.DataFrame(cohort, columns=["statistic", "this cohort", "the paper"], dtype=object),
    }
