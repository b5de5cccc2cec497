"""A task made from a user's own table of labels."""

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import at_moments, every_cut_at_moments, has_code
from mpvaa_jax.evaluation.cases import find_cases, warn_of_lost_rows
from mpvaa_jax.evaluation.kinds import kind_of
from mpvaa_jax.evaluation.tasks.task import Candidates, Task
from mpvaa_jax.records.labels.table import LabelTable, read_labels
from mpvaa_jax.records.moments import check_times, warn_of_instants
from mpvaa_jax.records.tables.table import TableLike


def label_task(study: Study, name: str, source: TableLike) -> Task:
    """Makes a task of a user's labels, and warns if some rows are no cases."""
    table = read_labels(source, study.cohort, study.config.eval.label_kind)
    warn_of_instants(check_times(table.moments, study.cohort), len(table.moments), "labels")
    task = table_task(study, name, f"Your own {table.kind} label.", table)
    warn_of_lost_rows(task.flow, name)
    return task


def table_task(study: Study, name: str, question: str, table: LabelTable, flow: dict[str, int] | None = None) -> Task:
    """Makes a task of a table's cases, whose `history` floor is the number of visits so far."""
    cohort = study.cohort
    cases = find_cases(table, cohort, flow)
    if study.needs_codes:
        cases = cases.keep("with a code known by then", has_code(cohort, at_moments(cohort, cases.moments)))
        cuts = at_moments(cohort, cases.moments)
    else:
        cuts = every_cut_at_moments(study.timeline, cases.moments)
    candidates = Candidates(study, cuts, cases.flow)
    truth = cases.truth[candidates.thin()]
    kind = kind_of(table, truth[candidates.part == "train"], study.config.eval)
    return candidates.task(name, question, kind, truth, history=candidates.visits_so_far)
