"""Samples the targets that a row is trained on, and finds how long after each query each of them next occurred."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import spans
from mpvaa_jax.recipes.timeline.events import NO_TOKEN, EventTokens
from mpvaa_jax.recipes.timeline.moments import Queries
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.events import RUNGS
from mpvaa_jax.views.follow_up import AT_DEATH_HOURS

_UNIONS = 32
_UNION_SIZES = (2, 2, 2, 3, 4)
_MEASURE_WEIGHT = 8.0
"""A measure's thresholds are much alike, so together they count for at most this many targets."""
_NEAR_SIDE_WEIGHT = 0.2
"""A rung that most values lie beyond is sampled this much less often."""


class Outcomes(NamedTuple):
    """What followed a training row's queries.

    Attributes:
        target: The sampled targets, [sampled].
        weight: How many targets each stands for, [sampled].
        wait: The hours from each query until each next occurred, or infinity if it was not seen to, [slots, sampled].
        followed: The hours for which the patient was followed after each query, [slots].
        unions: Some unions, as places in `target`. A union that has fewer members repeats one, [unions, members].
    """

    target: Any
    weight: Any
    wait: Any
    followed: Any
    unions: Any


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

    def blank(self, slots: int) -> Outcomes:
        """Makes the outcomes of a row that is all padding."""
        sampled = self.token_count + len(self.thresholds)
        wait = np.full((slots, sampled), np.inf, np.float32)
        unions = np.zeros(self.unions.shape, np.int32)
        return Outcomes(
            np.zeros(sampled, np.int32), np.zeros(sampled, np.float32), wait, np.zeros(slots, np.float32), unions
        )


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


def _sample_tokens(
    syllabus: Syllabus, present: Int[np.ndarray, " occurrences"], rng: np.random.Generator
) -> tuple[Int[np.ndarray, " sampled"], Float[np.ndarray, " sampled"]]:
    """Prefers the tokens that the row has, so that a rare one learns from every time that it occurs."""
    share = syllabus.token_share
    scores = (share * syllabus.token_count / 2 / share.sum()).clip(max=1)
    scores[present] = (share[present] > 0) * syllabus.token_weight[present]
    scores[syllabus.unions[syllabus.unions < len(share)]] = np.inf
    scores[-1] = np.inf
    return _priority_sample(scores, syllabus.token_count, rng)


def _threshold_weights(syllabus: Syllabus) -> Float[np.ndarray, " thresholds"]:
    _, measure, sampled = np.unique(syllabus.token, return_inverse=True, return_counts=True)
    return np.minimum(2, _MEASURE_WEIGHT / sampled)[measure]


def _fill_waits(
    wait: Float[np.ndarray, "queries sampled"],
    events: EventTokens,
    queries: Queries,
    event: Int[np.ndarray, " occurrences"],
    column: Int[np.ndarray, " occurrences"],
) -> None:
    """Walks back through each patient's queries, and keeps the hour at which each target next occurs."""
    order = np.argsort(event, kind="stable")
    event = event[order]
    column = column[order]
    hours = events.hours[event]
    is_last = np.diff(queries.stretch, append=-1) != 0
    next_stop = np.where(is_last, events.first[queries.stretch + 1], np.roll(queries.stop, -1))
    firsts, stops = np.searchsorted(event, [queries.stop, next_stop]).tolist()
    upcoming = np.empty(wait.shape[1])
    for query in reversed(range(len(wait))):
        if is_last[query]:
            upcoming[:] = np.inf
        between = slice(firsts[query], stops[query])
        np.minimum.at(upcoming, column[between], hours[between])
        wait[query] = upcoming - queries.hours[query]


def find_outcomes(
    events: EventTokens,
    queries: Queries,
    followed: Float[np.ndarray, " queries"],
    dies: Bool[np.ndarray, " queries"],
    syllabus: Syllabus,
    slots: int,
    row_seed: int,
) -> Outcomes:
    """Gives the outcomes of a row's queries, which are in the order of their patients and times."""
    patients = np.unique(queries.stretch)
    _, event = spans(events.first[patients], events.first[patients + 1])
    event_tokens = events.key_tokens[events.key[event]]
    which_event, which_token = np.nonzero(event_tokens != NO_TOKEN)
    token = event_tokens[which_event, which_token]
    event = event[which_event]
    tokens, weights = _sample_tokens(syllabus, token, np.random.default_rng([syllabus.seed, row_seed]))
    target = np.concatenate([tokens, syllabus.thresholds])

    column = np.searchsorted(tokens, token)
    is_sampled = tokens[column] == token
    result, threshold = spans(np.searchsorted(syllabus.token, token), np.searchsorted(syllabus.token, token, "right"))
    is_beyond = syllabus.side[threshold] * (events.value[event[result]] - syllabus.value[threshold]) > 0
    column = np.concatenate([column[is_sampled], len(tokens) + threshold[is_beyond]])
    event = np.concatenate([event[is_sampled], event[result[is_beyond]]])

    outcomes = syllabus.blank(slots)
    wait = outcomes.wait[: len(followed)]
    _fill_waits(wait, events, queries, event, column)
    outcomes.followed[: len(wait)] = followed
    np.putmask(wait, wait > (followed + AT_DEATH_HOURS * dies).astype(np.float32)[:, None], np.inf)
    wait[dies] = np.where(wait[dies] < np.inf, np.minimum(wait[dies], followed[dies, None]), np.inf)
    wait[dies, len(tokens) - 1] = followed[dies]
    outcomes.target[:] = target
    outcomes.weight[:] = np.append(weights * syllabus.token_weight[tokens], _threshold_weights(syllabus))
    order = np.argsort(target)
    outcomes.unions[:] = order[np.searchsorted(target, syllabus.unions, sorter=order)]
    return outcomes
