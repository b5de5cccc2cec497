"""Predictors: a model with a calibrated head for one label.

`fitting.py` makes one from the labelled cases of `cases.py`, and `finetuning.py` trains its network on the steps of
`steps.py`. `predictor.py` uses one, `folder.py` stores it, and `scoring.py` scores it unchanged on other records.
"""

__all__: list[str] = []
