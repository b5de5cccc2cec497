"""Predictors: a model with a calibrated head for one label.

`fitting.py` makes one from `embedded_cases.py`, and `finetuning.py` trains its network too. `predictor.py` answers the
rows of `queries.py`, while `coverage.py` counts what the model knew of them. `folder.py` stores a predictor, and
`prediction_files.py` its predictions.
"""

__all__: list[str] = []
