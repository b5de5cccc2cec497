"""What the commands print on standard output."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from mpvaa_jax.cli.console import print_table, printable

if TYPE_CHECKING:  # They import JAX, which `inspect` does without.
    from mpvaa_jax.analysis.attribution import Explanation
    from mpvaa_jax.analysis.subtypes.finding import Subtypes
    from mpvaa_jax.embedding.model import Model
    from mpvaa_jax.tasks.predictors.predictor import Predictor

_MOST_SITE_ROWS = 30
_MOST_LIST_ITEMS = 5
"""How many items of a list a table's cell shows."""
_SYNTHETIC = "These results are on synthetic records, and say nothing about real patients."
_FURTHER_METRICS = ("auprc", "auroc@32", "brier", "mae", "ndcg@5", "ndcg@25")
"""Printed beside a task's primary metric, where it has them. metrics.json has the rest."""


def print_trained(model: "Model", folder: str, out: str | None, *, synthetic: bool) -> None:
    """Says where a trained model is, and which command comes next."""
    outcome = "Trained on synthetic records" if synthetic else "Trained"
    print(f"{outcome}: {folder} holds {model!r} and the patients' vectors.")
    print(f"Next: mpvaa eval {out or folder}")


def print_evaluation(metrics: dict[str, Any], folder: str, *, synthetic: bool) -> None:
    """Prints a table for each task, what was skipped, and where the files are."""
    if synthetic:
        print(_SYNTHETIC)
    for task, methods in metrics["tasks"].items():
        title = _task_title(task, metrics["cases"][task]["test"], metrics["verdicts"][task])
        printed = (metrics["verdicts"][task]["metric"], *_FURTHER_METRICS)
        names = [name for name in methods["mpvaa"] if name in printed]
        rows = []
        for method, scores in methods.items():
            intervals = [_with_interval(scores[name]) for name in names]
            rows.append([method, *intervals])
        print_table(title, ["method", *names], rows)
    if metrics["risks"]:
        _print_risks(metrics["risks"])
    print_table("Skipped", ["name", "reason"], metrics["skipped"].items())
    print(f"\nResults: {folder}/metrics.json\nReport:  {folder}/report.html")


def _print_risks(risks: dict[str, Any]) -> None:
    floors = ("summaries", "summaries-gbm")
    rows = []
    for event, scores in risks["questions"].items():
        auroc = scores["auroc"]
        own = [_with_interval(scores["observed_to_expected"]), _with_interval(auroc["mpvaa"])]
        of_floors = [f"{auroc[floor]['value']:.3f}" if floor in auroc else "" for floor in floors]
        rows.append([event, f"{scores['events']:,} of {scores['cases']:,}", *own, *of_floors])
    title = f"Risks within {risks['within']}, with no labels, beside the AUROC of floors that had them all"
    print_table(title, ["event", "test patients", "observed/expected", "auroc", *floors], rows)


def _task_title(task: str, test_cases: int, verdict: dict[str, Any]) -> str:
    """Says how the model did beside the best floor."""
    difference = "{metric} {value:+.3f}, {low:+.3f} to {high:+.3f}".format(**verdict)
    return (
        f"{task} ({test_cases:,} test cases): mpvaa is {verdict['verdict']} the best floor, "
        f"{verdict['floor']} ({difference})"
    )


def _with_interval(score: dict[str, float]) -> str:
    return "{value:.3f} ({low:.3f}-{high:.3f})".format(**score)


def print_fitted(predictor: "Predictor", folder: str) -> None:
    """Says where a predictor is, how it did on test patients, and which command comes next."""
    description = predictor.description
    print(f"{folder} holds {predictor!r}.")
    if description.synthetic:
        print(_SYNTHETIC)
    if description.finetuning:
        print(f"Fine-tuning kept step {description.kept_step:,} of {description.finetuning[-1]['step']:,.0f}.")
    rows = [(name, _with_interval(score)) for name, score in description.test.items()]
    print_table(f"On {description.cases['test']:,} test cases", ["metric", "value"], rows)
    if not rows:
        print(f"Its {description.cases['test']:,} test cases are too few to score it.")
    print(f"\nNext: mpvaa predict {folder} --data DIR --at FILE --out predictions.parquet")


def print_predictor_scores(metrics: dict[str, Any], folder: str, *, synthetic: bool) -> None:
    """Prints how a predictor did on each table of labels, how much its model knew, and where the files are."""
    if synthetic:
        print(_SYNTHETIC)
    for task, methods in metrics["tasks"].items():
        cases = metrics["cases"][task]
        rows = [(name, *(_with_interval(scores[name]) for scores in methods.values())) for name in methods["mpvaa"]]
        title = f"{task} ({cases['test']:,} cases, {cases['without_history']:,} of them with no history)"
        print_table(title, ["metric", "the predictor", "its base rate"], rows)
        coverage = metrics["coverage"][task]
        rows = [(kind, *counts.values()) for kind, counts in coverage["kinds"].items()]
        title = f"The model knew {coverage['known_share']:.1%} of the events in those histories"
        print_table(title, ["kind", "events", "known", "distinct", "known"], rows)
    print(f"\nResults: {folder}/metrics.json\nReport:  {folder}/report.html")


def print_subtypes(subtypes: "Subtypes", folder: str) -> None:
    """Prints whether there are stable clusters, what sets each apart, and where the files are."""
    print(subtypes.verdict)
    print_frame("Clusters" if subtypes.stable else "The division that was tried", subtypes.clusters)
    if len(subtypes.outcomes):
        print_frame("Outcomes", subtypes.outcomes.set_index("label"))
    print(f"\nTable: {folder}/assignments.csv\nPage:  {folder}/clusters.html")


def print_description(description: dict[str, Any]) -> None:
    """Prints what was read from a folder of records, as a line of totals and several tables."""
    data_format = description["format"]
    if description["synthetic"]:
        data_format += " (synthetic)"
    print(
        f"{data_format}: {description['patients']:,} patients, "
        f"{description['returning_patients']:,} of them with 2 or more visits, "
        f"and {description['visits']:,} visits"
    )

    codes = [(kind, pairs, description["distinct_codes"][kind]) for kind, pairs in description["codes"].items()]
    others = [(_in_words(name), description[name], "") for name in ("labs", "other_events", "notes", "vectors")]
    print_table("Events", ["kind", "count", "distinct codes"], codes + others)

    lengths = [(_in_words(name), *quantiles.values()) for name, quantiles in description["lengths"].items()]
    print_table("Lengths", ["", "median", "90%", "99%", "most"], lengths)

    coverage = [(_in_words(name), f"{share:.1%}") for name, share in description["coverage"].items()]
    print_table("Coverage", ["share of", "value"], coverage)

    commonest = [code.values() for code in description["commonest"]]
    print_table("Commonest codes", ["code", "events", "visits", "name"], commonest)

    notable = [(_in_words(name), count) for name, count in description["notable"].items() if count]
    print_table("Kept, but worth knowing", ["what", "count"], notable)

    print_table("Rows read", ["table", "rows"], description["rows"].items())
    print_table("Rows left out", ["reason", "rows"], description["dropped"].items())
    print_table("Rows that only the timeline network reads", ["reason", "rows"], description["timeline_only"].items())
    print_table("Files not read", ["file"], [[path] for path in description["unread"]])
    if description["doubts"]:
        print("\nDoubts")
    for doubt in description["doubts"]:
        print(printable(f"- {doubt}"))


def print_site(site: dict[str, Any]) -> None:
    """Prints how a model would read some records. Of long lists, it prints the commonest."""
    totals = [(_in_words(way), *counts.values()) for way, counts in site["totals"].items()]
    print_table("How the model reads these records", ["codes and labs", "distinct", "events"], totals)
    titles = {
        "by_name": "Read by name",
        "unread": "What the model cannot read",
        "matched": "Your matches",
        "differing_labs": "Labs that differ in unit or range",
    }
    for name, title in titles.items():
        rows = site[name]
        if name in site["totals"] and len(rows) > _MOST_SITE_ROWS:
            title += f" (the commonest {_MOST_SITE_ROWS} of {len(rows):,}; --json gives all)"
            rows = rows[:_MOST_SITE_ROWS]
        if rows:
            print_table(title, list(map(_in_words, rows[0])), [row.values() for row in rows])


def _in_words(key: str) -> str:
    return key.replace("_", " ")


def print_explanation(explanation: "Explanation", top: int) -> None:
    """Prints a score, and what each view, visit and code adds to it."""
    summary = (
        f"{explanation.subject}: {explanation.score:.3f}, "
        f"which is {explanation.baseline:.3f} plus the contributions in any one table"
    )
    if explanation.prediction:
        print(printable(explanation.prediction))
    print(printable(summary))
    events = explanation.events
    strongest = events.loc[events.contribution.abs().nlargest(top).index, ["time", "name", "contribution"]]
    print_frame(f"The strongest {len(strongest)} of {len(events)} events", strongest.set_index("time"))
    print_frame("Views", explanation.views.to_frame())
    print_frame("Visits", explanation.visits.to_frame())
    top_codes = explanation.codes.head(top).set_index("visit_id")
    print_frame(f"The top {len(top_codes)} of {len(explanation.codes)} codes", top_codes)


def print_frame(title: str, frame: pd.DataFrame) -> None:
    """Prints a DataFrame as a table, with its index as the first columns."""
    table = frame.reset_index()
    rows = [map(_shortened, row) for row in table.astype(object).to_numpy()]
    print_table(title, list(table.columns), rows)


def _shortened(cell: object) -> object:
    """Writes a list as its first few items, and leaves any other value as it is."""
    if not isinstance(cell, list):
        return cell
    text = ", ".join(cell[:_MOST_LIST_ITEMS])
    if len(cell) > _MOST_LIST_ITEMS:
        text += f" and {len(cell) - _MOST_LIST_ITEMS} more"
    return text


def print_plan(plan: dict[str, Any]) -> None:
    """Prints what a run would cost, and what to change."""
    shape = ", ".join(f"{size:,} {name}" for name, size in plan["row_shape"].items())
    lines = {
        "Devices": f"{plan['devices']} on {plan['hosts']} host(s)",
        "Parameters": f"{plan['parameters']:,}, of which {plan['trained_parameters']:,} are trained",
        "Steps": f"{plan['steps']:,}, {plan['steps_an_epoch']:,} an epoch of {plan['training_patients']:,} patients",
        "A step": f"{plan['events_a_step']:,} events in {plan['rounds_a_step']:.2f} rounds, on average",
        "A row": f"{shape}; {plan['fill']:.0%} full",
        "A host's feed": f"{plan['feed_events_per_second']:,} events a second here, on {plan['feed_workers']} core(s)",
        "Operations": f"{plan['flops_a_step'] / 1e9:,.1f} GFLOP a chip a step, {plan['useful_share']:.0%} useful",
        "Scalar moves": f"{plan['scalar_moves_a_step']:,} gathered or scattered one by one, a chip a step",
        "Memory a chip": f"{plan['device_memory_bytes'] / 1e9:.2f} GB, as compiled for {plan.get('topology', 'a CPU')}",
        "At the chips' peak": f"{plan['fastest_step_seconds'] * 1000:.2f} ms a step, which no run reaches",
    }
    if "topology" in plan:
        lines |= {
            "Compiler's estimate": f"at least {plan['estimated_step_seconds'] * 1000:.2f} ms a step, and "
            f"{plan['estimated_run_seconds'] / 60:,.1f} minutes for all steps",
        }
    _print_lines(lines)
    print("", *(plan["advice"] or ["Nothing here would keep the devices waiting."]), sep="\n")


def print_self_test(found: dict[str, Any]) -> None:
    """Prints what a machine did, in lines that can go into a bug report."""
    on_device = f", and {found['device_memory_bytes'] / 1e9:.2f} GB on a device" if found["device_memory_bytes"] else ""
    lines = {
        "Devices": f"{found['devices']} of {found['device']} on {found['hosts']} host(s), in {found['dtype']}",
        "Versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "Validation loss": ", then ".join(f"{loss:.3f}" for loss in found["validation_losses"]),
        "Off the CPU's by": ", ".join(f"{error:.1e} for {name}" for name, error in found["errors"].items()),
        "Training": f"{found['events_per_second']:,} events a second, in rows that are {found['fill']:.0%} full",
        "Useful operations": f"{found['useful_share_of_matmul_rate']:.1%} of a device's measured matmul rate, which is "
        f"{found['matmul_flops_per_second'] / 1e9:,.0f} GFLOP a second",
        "Peak memory": f"{found['host_memory_bytes'] / 1e9:.2f} GB on this host{on_device}",
    }
    _print_lines(lines)
    print("\nThe self-test passed.")


def _print_lines(lines: dict[str, str]) -> None:
    for name, text in lines.items():
        print(f"{name + ':':<21}{text}")
