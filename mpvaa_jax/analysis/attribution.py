"""Which codes, visits and views drive a score. Each of the three tables adds up to it.

A code's contribution is its Shapley value, estimated by adding the history's codes one at a time in
random orders. Every partial history is embedded for real, with graphs of its own. The views need no
estimate, since the patient vector is a sum over them (eq. 18). A view's encoder reads the codes too, so
a view is credited only with what changes when its own features are taken away.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.batching.histories import select_tokens
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike
from mpvaa_jax.records import Cohort

_LONGEST_WALK = 192
"""A longer history's codes are added several at a time, and share the change."""
Vector = Float[np.ndarray, " width"]


@dataclass(frozen=True, eq=False)
class Explanation:
    subject: str
    score: float
    baseline: float
    """The score of an empty history: a probe's intercept, and otherwise 0."""
    codes: pd.DataFrame
    """visit_id, code, name and contribution, the largest first. The index is the code's place in the history."""
    visits: pd.Series
    views: pd.Series
    _model: Model = field(repr=False)
    _batches: Batches = field(repr=False)

    def to_html(self, path: PathLike) -> None:
        """Writes one offline page: the timeline, the views' graphs and the attention. It holds patient data."""
        from mpvaa_jax.analysis.page import write_page

        write_page(path, self, self._model, self._batches)


def _linear(probe: Any, width: int) -> tuple[Vector, float]:
    """The weights and intercept of a weight vector, or of a fitted linear estimator or pipeline."""
    decide: Callable[[Any], Any] | None = getattr(probe, "decision_function", getattr(probe, "predict", None))
    if decide is None:
        if np.shape(probe) != (width,):
            raise InputError(
                f"A probe is a fitted linear model or {width} weights, not an array of shape {np.shape(probe)}."
            )
        return np.asarray(probe, float), 0.0
    checks = np.random.default_rng(0).normal(size=(16, width))
    points = np.vstack([np.zeros(width), np.eye(width), checks])
    names = getattr(probe, "feature_names_in_", None)
    values = np.asarray(decide(points if names is None else pd.DataFrame(points, columns=names)), float).squeeze()
    weights = values[1 : width + 1] - values[0]
    tolerance = 1e-4 * (1 + np.abs(weights).sum())
    if values.ndim != 1 or not np.allclose(checks @ weights + values[0], values[width + 1 :], atol=tolerance):
        raise InputError(
            "The probe must give one score that is linear in the vector, as a binary logistic regression does."
        )
    return weights, float(values[0])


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
    """Explains the length of the patient's vector, its cosine similarity to `other`'s, or a linear `probe`'s score."""
    if (other is not None and probe is not None) or orders < 1:
        raise InputError("Give `other` or `probe`, not both, and at least one order.")
    batches = model.batches(cohort.select([str(patient)]))
    parts = _parts(model, batches)
    vector, baseline = parts.sum(axis=0), 0.0
    length = max(float(np.linalg.norm(vector)), 1e-12)
    if probe is not None:
        subject, (direction, baseline) = (
            f"The probe's score for patient {patient}",
            _linear(probe, model.width),
        )
    elif other is not None:
        theirs = model.embed(cohort.select([str(other)])).to_numpy(float)[0]
        subject, direction = (
            f"The similarity of patient {patient} to patient {other}",
            theirs / np.linalg.norm(theirs) / length,
        )
    else:
        subject, direction = f"The length of patient {patient}'s vector", vector / length

    timeline = batches.timeline
    _, visit, row = select_tokens(timeline, batches.cuts)
    code = timeline.tokens.value[row]
    codes = pd.DataFrame(
        {
            "visit_id": timeline.cohort.visits.visit_id.to_numpy(object)[visit],
            "code": np.array(model.vocabulary.codes, object)[code],
            "name": np.where(
                code > 0, np.array(model.vocabulary.names, object)[code], "codes that the model does not know"
            ),
            "contribution": _shapley(model, batches, row, direction, orders, seed),
        }
    )
    return Explanation(
        subject=subject,
        score=float(vector @ direction + baseline),
        baseline=baseline,
        codes=codes.sort_values("contribution", ascending=False, kind="stable"),
        visits=codes.groupby("visit_id", sort=False).contribution.sum(),
        views=_view_contributions(model, batches, parts, direction),
        _model=model,
        _batches=batches,
    )


def _parts(model: Model, batches: Batches) -> Float[np.ndarray, "terms width"]:
    return model.collect(batches, lambda batch: model.compiled(model.params, batch, key=None).parts)[0].astype(float)


def _view_contributions(
    model: Model, batches: Batches, parts: Float[np.ndarray, "terms width"], direction: Vector
) -> pd.Series:
    """What each view's features add, then what the encoders make of the codes alone, then the other terms."""
    views = model.config.model.views
    codes_alone = model.batches_at(batches.timeline.without_features(), batches.cuts)
    from_codes = _parts(model, codes_alone)[: len(views)]
    terms = dict(zip(views, parts[: len(views)] - from_codes, strict=True)) | {"encoded codes": from_codes.sum(axis=0)}
    for name, part in zip(model.recipe.part_names[len(views) :], parts[len(views) :], strict=True):
        if part.any():
            terms[name] = part
    contributions = pd.Series({name: term @ direction for name, term in terms.items()}, name="contribution")
    return contributions.rename_axis("view")


def _shapley(
    model: Model, batches: Batches, row: np.ndarray, direction: Vector, orders: int, seed: int
) -> Float[np.ndarray, " tokens"]:
    rng, steps = np.random.default_rng(seed), min(len(row), _LONGEST_WALK)
    # Each order is followed by its reverse, which lowers the variance.
    ranks = [rng.permutation(len(row)) for _ in range((orders + 1) // 2)]
    joins = np.array([r for rank in ranks for r in (rank, len(row) - 1 - rank)][:orders]) * steps // len(row)
    joined_at = np.full((orders, len(batches.timeline.tokens.value)), steps)
    joined_at[:, row] = joins
    partial = model.recipe.batches(
        batches.timeline,
        batches.cuts[np.zeros(orders * steps, int)],
        pd.RangeIndex(orders * steps),
        keep=lambda cut, token: joined_at[cut // steps, token] <= cut % steps,
    )
    gains = np.diff((model.vectors(partial) @ direction).reshape(orders, steps), axis=1, prepend=0)
    # Whichever code comes first gains what any history would. All share that, or luck would decide who gets it.
    common = gains[:, 0].mean()
    gains[:, 0] -= common
    own = [gain[step] / np.bincount(step)[step] for gain, step in zip(gains, joins, strict=True)]
    return np.mean(own, axis=0) + common / len(row)
