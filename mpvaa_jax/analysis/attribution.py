"""Which codes, visits and views drive a score. Each of the three tables adds up to it.

Every score is linear in the patient vector: its dot product with a direction, plus a baseline. A code's contribution
is its Shapley value, which `shapley.py` estimates. The views need no estimate, since the patient vector is a sum over
them (eq. 18). A view's encoder reads the codes too, so a view is credited only with what changes when its own features
are taken away.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.analysis.shapley import shapley_values
from mpvaa_jax.batching.histories import select_tokens
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike
from mpvaa_jax.records import Cohort

Vector = Float[np.ndarray, " width"]
Parts = Float[np.ndarray, "parts width"]

_SHORTEST_LENGTH = 1e-12
"""Stands in for the length of a zero vector, to divide by."""
_LINEARITY_CHECKS = 16
"""At how many random vectors a probe must agree with the weights that were read off it."""
_LINEARITY_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Explanation:
    """A patient's score, split three ways: among the codes, among the visits, and among the views.

    Get one from `explain`. In each of the three tables, the contributions and `baseline` add up to `score`. They
    describe the model, and are not causes.

    Attributes:
        subject: What the score is, in words.
        score: The number that is explained.
        baseline: The score of an empty history: a probe's intercept, and otherwise 0.
        codes: A row for each code of each visit, with the columns `visit_id`, `code`, `name` and `contribution`, the
            largest contribution first. The index is the code's place in the history. A visit's demographics, labs and
            notes enter with its codes, and so are shared among them.
        visits: The sum of each visit's codes, in order of time, indexed by `visit_id`.
        views: What each view's features add, indexed by `view`. Then comes `encoded codes`, which is what the views'
            encoders make of the codes alone, and then any other terms of the model's vector.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> explanation = mpvaa.explain(model, cohort, "pt0003x")
        >>> list(explanation.codes.columns)
        ['visit_id', 'code', 'name', 'contribution']
        >>> list(explanation.views.index)
        ['dem', 'lab', 'notes', 'encoded codes', ...]
        >>> total = explanation.baseline + explanation.visits.sum()
        >>> bool(np.isclose(total, explanation.score, atol=1e-3))
        True
        >>> explanation.to_html("explanation.html")
    """

    subject: str
    score: float
    baseline: float
    codes: pd.DataFrame
    visits: pd.Series
    views: pd.Series
    _model: Model = field(repr=False)
    _batches: Batches = field(repr=False)

    def to_html(self, path: PathLike) -> None:
        """Writes one offline page with the tables, the timeline, the views' graphs and the attention.

        The page holds patient data: ids, dates and codes.

        Args:
            path: The file to write. One that exists is replaced.
        """
        # Imported here, because it loads matplotlib.
        from mpvaa_jax.analysis.page import write_page

        write_page(
            path,
            self._model,
            self._batches,
            subject=self.subject,
            score=self.score,
            baseline=self.baseline,
            codes=self.codes,
            visits=self.visits,
            views=self.views,
        )


def explain(
    model: Model,
    cohort: Cohort,
    patient: str,
    *,
    other: str | None = None,
    probe: Any = None,
    orders: int = 16,
    seed: int = 0,
) -> Explanation:
    """Says which codes, visits and views drive a patient's score.

    The score is a linear `probe`'s, or the cosine similarity to the `other` patient. With neither it is the length of
    the patient's vector. The history is read up to the patient's latest discharge.

    A code's contribution is its Shapley value, estimated by adding the history's codes one at a time in random orders
    and embedding each partial history. That takes up to 192 embeddings for each order. The views' contributions are
    exact.

    Args:
        model: A trained model.
        cohort: Records that hold the patient, and `other` if it is given.
        patient: The patient's id.
        other: The id of a patient to be compared with. That patient's vector is held fixed.
        probe: Weights, [width], or a fitted estimator or pipeline that gives one score that is linear in the vector.
            Its `decision_function` is used if it has one, so a logistic regression's score is in log-odds. Otherwise
            its `predict` is used.
        orders: How many random orders to average over. More give a steadier estimate, and take longer.
        seed: The seed of those orders.

    Returns:
        The score, and the contributions of the codes, of the visits and of the views.

    Raises:
        InputError: Both `other` and `probe` are given, `orders` is below 1, a patient is not in the cohort or has no
            code, or the probe has the wrong shape or is not linear.

    Examples:
        Explain why two patients are alike:

        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> mpvaa.explain(model, cohort, "pt0003x", other="pt0004x").subject
        'The similarity of patient pt0003x to patient pt0004x'

        Explain a classifier's score, and list the three codes that raise it most:

        >>> from sklearn.linear_model import LogisticRegression
        >>> vectors = model.embed(cohort)
        >>> ages = cohort.visits.groupby("patient_id").age.max()
        >>> probe = LogisticRegression().fit(vectors, ages[vectors.index] > 65)
        >>> explanation = mpvaa.explain(model, cohort, "pt0003x", probe=probe)
        >>> explanation.codes.head(3).shape
        (3, 4)
    """
    if (other is not None and probe is not None) or orders < 1:
        raise InputError("Give `other` or `probe`, not both, and at least one order.")
    history = model.batches(cohort.select([str(patient)]))
    parts = _vector_parts(model, history)
    vector = parts.sum(axis=0)
    length = max(float(np.linalg.norm(vector)), _SHORTEST_LENGTH)

    baseline = 0.0
    if probe is not None:
        subject = f"The probe's score for patient {patient}"
        direction, baseline = _weights_and_intercept(probe, model.width)
    elif other is not None:
        subject = f"The similarity of patient {patient} to patient {other}"
        (other_vector,) = model.embed(cohort.select([str(other)])).to_numpy(float)
        direction = other_vector / np.linalg.norm(other_vector) / length
    else:
        subject = f"The length of patient {patient}'s vector"
        direction = vector / length

    codes = _code_contributions(model, history, direction, orders, seed)
    return Explanation(
        subject=subject,
        score=float(vector @ direction + baseline),
        baseline=baseline,
        codes=codes.sort_values("contribution", ascending=False, kind="stable"),
        visits=codes.groupby("visit_id", sort=False).contribution.sum(),
        views=_view_contributions(model, history, parts, direction),
        _model=model,
        _batches=history,
    )


def _weights_and_intercept(probe: Any, width: int) -> tuple[Vector, float]:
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


def _vector_parts(model: Model, history: Batches) -> Parts:
    """Gives the terms that add up to one history's vector, in the order of `model.recipe.part_names`."""
    (parts,) = model.collect(history, lambda batch: model.compiled(model.params, batch, key=None).parts)
    return parts.astype(float)


def _code_contributions(model: Model, history: Batches, direction: Vector, orders: int, seed: int) -> pd.DataFrame:
    """Lists the tokens that the model reads, in the history's order, each with its Shapley value."""
    timeline = history.timeline
    _, token_visits, token_rows = select_tokens(timeline, history.cuts)
    codes = timeline.tokens.value[token_rows]
    names = np.array(model.vocabulary.names, object)[codes]
    is_known = codes > 0
    return pd.DataFrame(
        {
            "visit_id": timeline.cohort.visits.visit_id.to_numpy(object)[token_visits],
            "code": np.array(model.vocabulary.codes, object)[codes],
            "name": np.where(is_known, names, "codes that the model does not know"),
            "contribution": shapley_values(model, history, token_rows, direction, orders, seed),
        }
    )


def _view_contributions(model: Model, history: Batches, parts: Parts, direction: Vector) -> pd.Series:
    """Lists what each view's features add, then what the encoders make of the codes alone, then the other terms."""
    views = model.config.model.views
    view_count = len(views)
    without_features = model.batches_at(history.timeline.without_features(), history.cuts)
    from_codes = _vector_parts(model, without_features)[:view_count]
    from_features = parts[:view_count] - from_codes

    terms: dict[str, Vector] = dict(zip(views, from_features, strict=True))
    terms["encoded codes"] = from_codes.sum(axis=0)
    for name, part in zip(model.recipe.part_names[view_count:], parts[view_count:], strict=True):
        if part.any():
            terms[name] = part
    contributions = {name: term @ direction for name, term in terms.items()}
    return pd.Series(contributions, name="contribution").rename_axis("view")
