"""Scores patient vectors on tasks, beside floors and baselines, and writes the report (§3).

`run.py` is the place to start. `tasks/` turns a cohort into cases, `labels/` says how those are scored, and `kinds/`
has the probe and the metrics of each kind of label. `scoring.py` scores one method on one task, `comparison.py` does
so for all of them, and `summary.py` and `report.py` present the scores.
"""

__all__: list[str] = []
