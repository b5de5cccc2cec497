"""Labels that are the time to an event, which some cases are not followed to."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from typing_extensions import override

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.embedding.risk_tables import duration_in_words
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.tasks.calibration import LEAST_SLOPE, spread
from mpvaa_jax.tasks.censoring import concordance, cumulative_hazard, kaplan_meier, outcome_weights
from mpvaa_jax.tasks.curves import Outcomes
from mpvaa_jax.tasks.kinds.base import Calibration, Examples, Expected, FileKind, Scores, Truth
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, mean, ranking_quality
from mpvaa_jax.tasks.probes.boosting import boosted_probe
from mpvaa_jax.tasks.probes.linear import cox_probe, cox_weights
from mpvaa_jax.tasks.probes.search import Probe, as_column, judge_by

_SLOPE_PENALTY = 1.0
"""It keeps the slope finite where a few cases happen to be in perfect order."""
_HIGHEST_RISK = 30.0


def _unpack(truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """Gives the durations, and which ended in the event."""
    return truth[:, 0], truth[:, 1] == 1


@dataclass(frozen=True)
class Survival(FileKind):
    """A duration for each case, and whether the event ended it. The probe is Cox regression.

    Boosting fits the rate of events, with each case weighed by the hazard that it was exposed to.

    Attributes:
        horizons: The durations by which the event's probability is given, rising.
        hazards: The cumulative hazard by each, of a case whose risk is 0. Calibration estimates it.
        unit: The unit of the durations, such as "days", if the labels gave one.
    """

    horizons: tuple[float, ...]
    hazards: tuple[float, ...] = ()
    unit: str = ""

    name = "survival"
    primary_metric = "c_index"
    metrics_note = (
        "The C-index is Harrell's. The other metrics are of the event by a horizon, allowing for censoring. A lower "
        "Brier score is better. The ratio of observed to expected events is best at 1."
    )
    score_name = "log hazard ratio"

    @classmethod
    @override
    def of(cls, classes: tuple[str, ...], training: Truth, config: EvalConfig) -> Self:
        durations, events = _unpack(training)
        if config.horizons and len(durations) and max(config.horizons) > durations.max():
            raise InputError(
                f"eval.horizons has {max(config.horizons):g}, and no training case is followed beyond "
                f"{durations.max():g}, so that risk cannot be known. Give horizons in the unit of duration."
            )
        if config.horizons or not events.any():
            return cls(tuple(sorted(set(config.horizons))))
        quartiles = np.quantile(durations[events], [0.25, 0.5, 0.75], method="lower")
        return cls(tuple(sorted({float(f"{quartile:.2g}") for quartile in quartiles})))

    @property
    @override
    def prediction_names(self) -> list[str]:
        return ["risk", *(f"probability_by_{horizon:.10g}" for horizon in self.horizons)]

    @property
    @override
    def observable(self) -> range:
        return range(1, 1 + len(self.horizons))

    @override
    def shortage(self, truth: Truth, fewest: int, part: str) -> str:
        durations, events = _unpack(truth)
        if events.sum() >= fewest and (durations[events].min() < durations.max() or not events.all()):
            return ""
        return f"{events.sum()} events among {len(truth)} {part} cases; it needs {fewest}, and a case that outlasts one"

    @override
    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        return truth[:, 1].astype(int)

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        judge = judge_by(
            lambda risk, weights: concordance(*_unpack(validation.truth), risk, weights), validation.vectors
        )
        if not boosted:
            return as_column(cox_probe(train.vectors, *_unpack(train.truth), judge))
        exposure, events = self.loss_targets(train.truth, np.zeros((len(train.truth), 1))).T
        is_exposed = exposure > 0
        rates = events[is_exposed] / exposure[is_exposed]
        return as_column(boosted_probe(train.vectors[is_exposed], rates, judge, "poisson", exposure[is_exposed]))

    @override
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        risk = scores[:, 0]
        scale = spread(risk)
        (slope,) = cox_weights((scores - risk.mean()) / scale, *_unpack(truth), _SLOPE_PENALTY, np.zeros(1))
        slope = max(slope, LEAST_SLOPE) / scale
        hazards = cumulative_hazard(*_unpack(truth), slope * (risk - risk.mean()), np.array(self.horizons, float))
        calibrated = dataclasses.replace(self, hazards=tuple(hazards.tolist()))
        return Calibration(calibrated, np.array([slope]), np.array([-slope * risk.mean()]))

    @override
    def expected(self, scores: Scores) -> Expected:
        return np.hstack([scores, -np.expm1(-np.exp(scores.clip(max=_HIGHEST_RISK)) * self.hazards)])

    @override
    def average(self, truth: Truth) -> Float[np.ndarray, " predictions"]:
        return np.append(0.0, 1 - kaplan_meier(*_unpack(truth), np.array(self.horizons, float)))

    @override
    def loss_targets(self, truth: Truth, scores: Scores) -> Float[np.ndarray, "cases targets"]:
        """With the baseline hazard held fixed, Cox's loss is a sum over cases, each with its exposure and its event."""
        durations, events = _unpack(truth)
        return np.column_stack([cumulative_hazard(durations, events, scores[:, 0], durations), events])

    @override
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        exposure, event = targets.T
        risk = scores[:, 0].clip(max=_HIGHEST_RISK)
        return jnp.exp(risk) * exposure - event * (risk + jnp.log(jnp.where(event > 0, exposure, 1)))

    @override
    def primary(self, truth: Truth, expected: Expected, weights: Bootstrap) -> Replicates:
        return concordance(*_unpack(truth), expected[:, 0], weights)

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        """A horizon is left out unless some case has the event by then, and some case is followed beyond it."""
        durations, events = _unpack(truth)
        metrics = super().metrics(truth, expected, weights)
        for horizon, chance in zip(self.horizons, expected[:, 1:].T, strict=True):
            has_event = events & (durations <= horizon)
            if not has_event.any() or durations.max() <= horizon:
                lack = "is followed beyond it" if has_event.any() else "has the event by then"
                warn(f"The horizon {horizon:g} has no metrics, as no scored case {lack}.")
                continue
            known = outcome_weights(durations, events, horizon)
            suffix = f"by_{horizon:.10g}"
            metrics[f"auroc_{suffix}"], _ = ranking_quality(has_event, expected[:, 0], weights * known[:, None])
            metrics[f"brier_{suffix}"] = mean(known * (chance - has_event) ** 2, weights)
            observed = mean(known * has_event, weights)
            metrics[f"observed_to_expected_{suffix}"] = observed / mean(chance, weights).clip(1e-12)
        return metrics

    @override
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        return dict(zip(("duration", "event"), _unpack(truth), strict=True))

    @override
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        chances = [f"{expected[column]:.1%} {self.title_of(column)}" for column in self.observable]
        return f"a chance of {', '.join(chances)}"

    @override
    def outcomes(self, truth: Truth, column: int) -> Outcomes:
        return Outcomes(truth[:, 1], *_unpack(truth), self.horizons[column - 1])

    @override
    def title_of(self, column: int) -> str:
        return f"within {duration_in_words(self.horizons[column - 1], self.unit)}"

    @override
    def metric_in_words(self, metric: str) -> str:
        name, _, horizon = metric.partition("_by_")
        return super().metric_in_words(name) + (horizon and f" within {duration_in_words(float(horizon), self.unit)}")

    @override
    def outcome_in_words(self, truth: Truth) -> str:
        durations, events = _unpack(truth)
        followed = duration_in_words(float(f"{np.median(durations):.3g}"), self.unit)
        return f"{events.sum():,} ({events.mean():.1%}) had the event, and the median time followed was {followed}"
