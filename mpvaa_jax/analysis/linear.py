"""Reads a probe or a predictor as one score that is linear in the patient vector."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.tasks.predictors.predictor import Predictor

Vector = Float[np.ndarray, " width"]

_LINEARITY_CHECKS = 16
"""At how many random vectors a probe must agree with the weights that were read off it."""
_LINEARITY_TOLERANCE = 1e-4


def predictor_score(predictor: Predictor, vector: Vector, class_name: str | None) -> tuple[Vector, float, str, str]:
    """Gives the weights, intercept and name of a predictor's score, and its prediction as a sentence.

    Without a `class_name`, the score is that of its only output, or of its likeliest class.
    """
    kind, weights, bias = predictor.head
    (expected,) = kind.expected(predictor.head.scores(vector[None]))
    output = int(expected.argmax()) if kind.class_names else 0
    if class_name is not None:
        if str(class_name) not in kind.class_names:
            raise unknown("class", str(class_name), kind.class_names)
        output = kind.class_names.index(str(class_name))
    usual = kind.in_words(np.array(predictor.description.base_rate), output)
    sentence = f"It predicts {kind.in_words(expected, output)}. The cases that it was fitted on average {usual}."
    name = f"{kind.score_name} of {kind.class_names[output]} as a class" if kind.class_names else kind.score_name
    contrast = kind.contrast(output)
    return weights @ contrast, float(bias @ contrast), name, sentence


def weights_and_intercept(probe: Any, width: int) -> tuple[Vector, float]:
    """Reads a weight vector, or a fitted linear estimator or pipeline."""
    predict = getattr(probe, "predict", None)
    score = getattr(probe, "decision_function", predict)
    if score is not None:
        return _measure_estimator(score, getattr(probe, "feature_names_in_", None), width)
    if np.shape(probe) != (width,):
        raise InputError(
            f"A probe is a fitted linear model or {width} weights, not an array of shape {np.shape(probe)}."
        )
    return np.asarray(probe, float), 0.0


def _measure_estimator(score: Callable[[Any], Any], feature_names: Any, width: int) -> tuple[Vector, float]:
    """Finds the intercept at the origin and the weights along the axes, which works for a whole pipeline too."""
    random_points = np.random.default_rng(0).normal(size=(_LINEARITY_CHECKS, width))
    points: Any = np.vstack([np.zeros(width), np.eye(width), random_points])
    if feature_names is not None:
        points = pd.DataFrame(points, columns=feature_names)
    scores = np.asarray(score(points), float).squeeze()
    intercept = scores[0]
    weights = scores[1 : width + 1] - intercept
    random_scores = scores[width + 1 :]

    tolerance = _LINEARITY_TOLERANCE * (1 + np.abs(weights).sum())
    if scores.ndim != 1 or not np.allclose(random_points @ weights + intercept, random_scores, atol=tolerance):
        raise InputError(
            "The probe must give one score that is linear in the vector, as a binary logistic regression does."
        )
    return weights, float(intercept)
