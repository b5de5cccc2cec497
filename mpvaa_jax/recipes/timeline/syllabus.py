"""Samples the targets that a step and each of its rows are trained on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.events import RUNGS

_UNIONS = 32
_UNION_SIZES = (2, 2, 2, 3, 4)
_MEASURE_WEIGHT = 8.0
"""A measure's thresholds are much alike, so together they count for at most this many targets."""
_NEAR_SIDE_WEIGHT = 0.2
"""A rung that most values lie beyond is sampled this much less often."""


class Syllabus(NamedTuple):
    """What all rows of a step are trained on. It is drawn without any patient's events.

    Attributes:
        token_count: How many tokens a row samples, death among them.
        token_share: How much each token counts for when a row samples among those that it lacks, [tokens + 1].
        token_weight: What each token counts for in the loss, [tokens + 1].
        thresholds: The sampled thresholds, in the order of their tokens, [thresholds].
        token: Each one's token, [thresholds].
        side: 1 for being above its value, and -1 for being below, [thresholds].
        value: Its value, [thresholds].
        unions: The sampled unions' targets, [unions, members].
        seed: The seed of the rows' own draws.
    """

    token_count: int
    token_share: Float[np.ndarray, " tokens_and_death"]
    token_weight: Float[np.ndarray, " tokens_and_death"]
    thresholds: Int[np.ndarray, " thresholds"]
    token: Int[np.ndarray, " thresholds"]
    side: Int[np.ndarray, " thresholds"]
    value: Float[np.ndarray, " thresholds"]
    unions: Int[np.ndarray, "unions members"]
    seed: int

    @classmethod
    def draw(
        cls, targets: Targets, most: int, hidden: Bool[np.ndarray, " tokens"] | None, rng: np.random.Generator
    ) -> "Syllabus":
        """Draws up to half of `most` thresholds, and some unions. A row's tokens make up the rest."""
        patients = targets.tokens.patients if hidden is None else np.where(hidden, 0, targets.tokens.patients)
        token_weight = np.append(targets.tokens.weight, 1)
        share = (token_weight * np.sqrt(np.append(patients, patients.max()))).astype(np.float32)
        candidates = np.arange(targets.death + 1, len(targets))
        is_far_side = (targets.rung[candidates] >= RUNGS // 2) == (targets.side[candidates] > 0)
        weights = share[targets.token[candidates]] * np.where(is_far_side, 1, _NEAR_SIDE_WEIGHT)
        thresholds = candidates[_priority_sample(weights, most // 2, rng)[0]]
        thresholds = thresholds[np.argsort(targets.token[thresholds], kind="stable")]
        token_count = min(len(share), most - len(thresholds))

        members = np.concatenate([np.arange(len(share)), thresholds])
        odds = share[targets.token[members]].astype(float) ** 2
        odds[len(share) :] *= min(1, odds[: len(share)].sum() / max(1, odds[len(share) :].sum()))
        size = max(_UNION_SIZES)
        unions = rng.choice(members, (min(_UNIONS, most // (4 * size)), size), p=odds / odds.sum())
        unions = np.where(np.arange(size) < rng.choice(_UNION_SIZES, (len(unions), 1)), unions, unions[:, :1])
        about = (targets.token[thresholds], targets.side[thresholds], targets.value[thresholds])
        return cls(token_count, share, token_weight, thresholds, *about, unions, int(rng.integers(2**31)))

    def of_row(
        self, present: Int[np.ndarray, " occurrences"], row_seed: int
    ) -> tuple[Int[np.ndarray, " sampled"], Float[np.ndarray, " sampled"]]:
        """Gives a row's targets and their weights. It prefers the tokens `present`, so a rare one learns every time."""
        share = self.token_share
        scores = (share * self.token_count / 2 / share.sum()).clip(max=1)
        scores[present] = (share[present] > 0) * self.token_weight[present]
        scores[self.unions[self.unions < len(share)]] = np.inf
        scores[-1] = np.inf
        tokens, weights = _priority_sample(scores, self.token_count, np.random.default_rng([self.seed, row_seed]))
        _, measure, sampled = np.unique(self.token, return_inverse=True, return_counts=True)
        threshold_weights = np.minimum(2, _MEASURE_WEIGHT / sampled)[measure]
        return np.append(tokens, self.thresholds), np.append(weights * self.token_weight[tokens], threshold_weights)


def _priority_sample(
    scores: Float[np.ndarray, " all"], count: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " _sampled"], Float[np.ndarray, " _sampled"]]:
    """Samples about in proportion to scores, with weights that leave any sum unbiased (Duffield et al. 2007)."""
    if count >= len(scores):
        return np.arange(len(scores)), (scores > 0).astype(float)
    priority = scores / (1 - rng.random(len(scores)))
    order = np.argpartition(-priority, count)
    sampled = np.sort(order[:count])
    weights = np.maximum(1, priority[order[count]] / scores[sampled].clip(1e-30))
    return sampled, np.where(scores[sampled] > 0, weights, 0)
