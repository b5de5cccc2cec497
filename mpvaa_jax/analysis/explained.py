"""What `explain` explains: a score that is linear in some measure of a history, and the plain answer behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.embedding.risk_tables import HOURS_IN, amount_and_unit, duration_in_words
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.tasks.kinds.survival import Survival
from mpvaa_jax.tasks.predictors.predictor import Predictor

Vector = Float[np.ndarray, " width"]
Measures = Float[np.ndarray, "histories width"]

_HORIZON_STEPS = 40
_RATIOS = {"log odds": "odds", "log hazard ratio": "rate at which it happens"}
_LINEARITY_CHECKS = 16
"""At how many random vectors a probe must agree with the weights that were read off it."""
_LINEARITY_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Explained:
    """A score, which is `measure(histories) @ direction + intercept`. The measure of an empty history is zero."""

    model: Model
    title: str
    subject: str
    measure: Callable[[Batches], Measures]
    direction: Vector
    intercept: float = 0.0
    scale: str = ""
    """What the score is: "chance", one of `_RATIOS`, or anything else."""
    prediction: str = ""
    answer_name: str = "The score"
    to_answer: Callable[[Measures], Float[np.ndarray, " histories"]] | None = None
    """Gives the answer in plain units, if the score is not in them."""
    typical: float = np.nan
    """The answer for a typical patient."""
    is_chance: bool = False
    by_horizon: Callable[[], pd.DataFrame] | None = None
    """Gives the chances of the `patient` and of a `typical` one, by a duration that is named after its unit."""

    def answer(self, measures: Measures) -> Float[np.ndarray, " histories"]:
        """Gives some histories' answers."""
        return self.to_answer(measures) if self.to_answer else measures @ self.direction + self.intercept

    def effect(self, contribution: float) -> str:
        """Writes a contribution as a clinician would read it."""
        if self.scale in _RATIOS:
            return f"×{np.exp(contribution):.2f}"
        return f"{100 * contribution:+.1f} points" if self.scale == "chance" else f"{contribution:+.3g}"

    @property
    def effect_note(self) -> str:
        """What `effect` means, as a sentence."""
        if self.scale in _RATIOS:
            return f"An effect multiplies the {_RATIOS[self.scale]}."
        return "Effects are in percentage points." if self.scale == "chance" else "Effects add up."


def of_risk(model: Model, history: Batches, event: str, within: str) -> Explained:
    """Explains one of a model's own risks."""
    cohort = history.encoded.cohort
    patient = cohort.patient_ids[0]
    blank = model.recipe.blank_batch()
    questions = model.questions(event, within)
    typical = float(model.compiled_risk(model.params, blank, questions)[0, 0, 0])
    amount, unit = amount_and_unit(within)
    name = f"The chance of {cohort.names.get(event) or event} within {duration_in_words(amount, unit)}"

    def measure(batches: Batches) -> Measures:
        return model.collect(batches, lambda batch: model.compiled_risk(model.params, batch, questions)[:, 0]) - typical

    def by_horizon() -> pd.DataFrame:
        longest = min(2 * amount * HOURS_IN[unit], model.profile.clock.bin_hours[-1])
        hours = np.linspace(0, longest, _HORIZON_STEPS)
        asked = model.recipe.questions(model.params, [event], hours[1:].tolist())
        risks = {"patient": model.risks(history, asked), "typical": model.compiled_risk(model.params, blank, asked)}
        chances = {whose: np.append(0, np.asarray(own)[0, 0]) for whose, own in risks.items()}
        return pd.DataFrame(chances, pd.Index(hours / HOURS_IN[unit], name=unit))

    return Explained(
        model=model,
        title=f"Patient {patient}: {cohort.names.get(event) or event}",
        subject=f"The risk of {event} within {within} for patient {patient}",
        measure=measure,
        direction=np.ones(1),
        intercept=typical,
        scale="chance",
        prediction=f"{name} is {typical + measure(history).item():.1%}. For a typical patient it is {typical:.1%}.",
        answer_name=name,
        typical=typical,
        is_chance=True,
        by_horizon=by_horizon,
    )


def of_predictor(predictor: Predictor, history: Batches, class_name: str | None) -> Explained:
    """Explains a predictor's only output, one of its classes, or else its likeliest class."""
    patient = history.encoded.cohort.patient_ids[0]
    label = predictor.description.label
    typical = np.array(predictor.description.base_rate)
    kind, weights, bias = predictor.head
    (expected,) = kind.expected(predictor.head.scores(predictor.inputs.of(history)))
    output = int(expected.argmax()) if kind.class_names else 0
    if class_name is not None:
        if str(class_name) not in kind.class_names:
            raise unknown("class", str(class_name), kind.class_names)
        output = kind.class_names.index(str(class_name))
    score = f"{kind.score_name} of {kind.class_names[output]} as a class" if kind.class_names else kind.score_name
    column = output if kind.class_names else len(expected) - 1

    def by_horizon() -> pd.DataFrame:
        assert isinstance(kind, Survival)
        chances = {"patient": [0, *expected[1:]], "typical": [0, *typical[1:]]}
        return pd.DataFrame(chances, pd.Index([0, *kind.horizons], name=kind.unit or "time"))

    return Explained(
        model=predictor.model,
        title=f"Patient {patient}: {label}",
        subject=f"The {score} of {label} for patient {patient}",
        measure=predictor.inputs.of,
        direction=weights @ kind.contrast(output),
        intercept=float(bias @ kind.contrast(output)),
        scale=kind.score_name,
        prediction=f"The model gives {label} {kind.in_words(expected, output)}. "
        f"A typical patient has {kind.in_words(typical, output)}.",
        answer_name=f"{label}: {kind.title_of(column)}",
        to_answer=lambda measures: kind.expected(predictor.head.scores(measures))[:, column],
        typical=typical[column],
        is_chance=kind.gives_chances,
        by_horizon=by_horizon if isinstance(kind, Survival) else None,
    )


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
