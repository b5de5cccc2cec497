"""What any vectors must beat.

`frequency` and `history` have no vectors, so each kind of label predicts them itself. `counts.py` counts a history's
codes. `summaries.py` and `forecast.py` see every event that the model sees, through `event_index.py`. A floor whose
name ends in -gbm has gradient boosting as its probe.
"""

__all__: list[str] = []

FLOORS = ("frequency", "history", "counts", "counts-gbm", "summaries", "summaries-gbm", "forecast")
