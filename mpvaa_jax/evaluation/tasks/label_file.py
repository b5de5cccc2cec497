"""A task made from a user's own table of labels."""

import numpy as np

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import at_moments, every_cut_at_moments, has_code, patients_of
from mpvaa_jax.evaluation.labels.binary import BinaryLabels
from mpvaa_jax.evaluation.tasks.task import Cases, Task
from mpvaa_jax.records.moments import read_moments
from mpvaa_jax.records.tables.table import TableLike


def label_task(study: Study, name: str, source: TableLike) -> Task:
    """Makes a case of each row that has a label and a known patient, and a code by then if the run needs codes.

    Args:
        study: The cohort and its split.
        name: What metrics.json calls the task.
        source: A file or a DataFrame, with `label` and either `visit_id`, or `patient_id` and `time`.

    Returns:
        The task. Its `history` floor is the number of visits so far.

    Raises:
        InputError: The table cannot be read, or lists a visit under another patient.
        Unsupported: There are too few cases.
    """
    moments = read_moments(source, study.cohort, labelled=True)
    cuts = at_moments(study.cohort, moments) if study.needs_codes else every_cut_at_moments(study.timeline, moments)
    label = moments.label.to_numpy()
    has_label = ~np.isnan(label)
    cases = Cases(study, cuts, {"rows read": len(cuts), "with a label": int(has_label.sum())})
    if study.needs_codes:
        is_usable = has_label & has_code(study.cohort, cuts)
        cases.keep("of a known patient or visit, with a code known by then", is_usable)
    else:
        is_usable = has_label & (patients_of(study.cohort, cuts) >= 0)
        cases.keep("of a known patient or visit", is_usable)
    label = label[is_usable][cases.keep_living()]
    label = label[cases.thin()]
    labels = BinaryLabels(truth=label == 1, history=cases.visits_so_far)
    return cases.task(name, "Your own label.", labels)
