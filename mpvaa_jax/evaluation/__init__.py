"""Scores patient vectors on tasks, beside floors and baselines, and writes the report (§3).

`run.py` is the place to start. `methods.py` lists what is compared, `scoring.py` scores one method on one task, and
`comparison.py` does so for all of them. `summary.py` and `report.py` present the scores. `predictor_report.py` scores
a predictor as it is.
"""

__all__: list[str] = []
