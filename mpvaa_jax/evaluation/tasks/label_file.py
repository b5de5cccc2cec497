"""A task made from a user's own table of labels."""

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import at_moments, every_cut_at_moments, has_code, patients_of
from mpvaa_jax.errors import warn
from mpvaa_jax.evaluation.kinds import kind_of
from mpvaa_jax.evaluation.tasks.task import Cases, Task
from mpvaa_jax.records.labels.table import LabelTable, read_labels
from mpvaa_jax.records.moments import check_times, warn_of_instants
from mpvaa_jax.records.tables.table import TableLike


def label_task(study: Study, name: str, source: TableLike) -> Task:
    """Makes a task of a user's labels, and warns if some labelled rows are no cases."""
    table = read_labels(source, study.cohort, study.config.eval.label_kind)
    warn_of_instants(check_times(table.moments, study.cohort), len(table.moments), "labels")
    flow = {"rows read": len(table.moments), "with a label": int(table.has_label.sum())}
    task = table_task(study, name, f"Your own {table.kind} label.", table, flow)
    if len(task.cuts) < flow["with a label"]:
        warn(
            f"Only {len(task.cuts):,} of the {flow['with a label']:,} labels of {name} are cases, so the others are "
            "in neither its metrics nor its predictions. The report says why. `mpvaa predict` gives every row."
        )
    return task


def table_task(study: Study, name: str, question: str, table: LabelTable, flow: dict[str, int]) -> Task:
    """Makes a case of each row that has a label and a known patient, and a code by then if the run needs codes.

    Returns the task. Its `history` floor is the number of visits so far.
    """
    moments = table.moments
    cuts = at_moments(study.cohort, moments) if study.needs_codes else every_cut_at_moments(study.timeline, moments)
    cases = Cases(study, cuts, flow)
    if study.needs_codes:
        is_usable = table.has_label & has_code(study.cohort, cuts)
        cases.keep("of a known patient or visit, with a code known by then", is_usable)
    else:
        is_usable = table.has_label & (patients_of(study.cohort, cuts) >= 0)
        cases.keep("of a known patient or visit", is_usable)
    truth = table.truth[is_usable][cases.keep_living()]
    truth = truth[cases.thin()]

    kind = kind_of(table, truth[cases.part == "train"], study.config.eval)
    return cases.task(name, question, kind, truth, history=cases.visits_so_far)
