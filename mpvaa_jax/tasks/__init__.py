"""What is asked of patient vectors: labels, their cases, and the predictors that are fitted to them.

A file of labels becomes a `LabelTable` in `label_table.py`, and its rows become `Cases` in `cases.py`. Evaluation
scores a `Task`, which `task.py` makes from those, or `built_in/` from the records alone. `predictors/` fits a model to
the same cases. Both leave all that depends on the kind of label to `kinds/`, which draws on `probes/` and the metrics.
"""

__all__: list[str] = []
