"""Checks a model's risks against what happened, beside floors that are fitted to each question with all its labels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.embedding import Model
from mpvaa_jax.embedding.risk_tables import HOURS_IN, amount_and_unit, hours_of
from mpvaa_jax.errors import InputError
from mpvaa_jax.evaluation.floors.summaries import summaries, summaries_for_boosting
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.recipes.questions import Condition
from mpvaa_jax.tasks.censoring import outcome_weights
from mpvaa_jax.tasks.curves import Outcomes, curves_of
from mpvaa_jax.tasks.metrics import bootstrap_weights, interval, mean, ranking_quality
from mpvaa_jax.tasks.probes.boosting import boosted_probe
from mpvaa_jax.tasks.probes.linear import logistic_probe
from mpvaa_jax.tasks.probes.search import judge_by, threads_for
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import FEWEST_TEST_CASES, Unsupported
from mpvaa_jax.views.cuts import cuts_at
from mpvaa_jax.views.events import DEATH
from mpvaa_jax.views.follow_up import AT_DEATH_HOURS, MEANINGS, FollowUp, recorded_spans
from mpvaa_jax.views.stream import Stream

RISKS = "risks"
"""The name under which `--tasks` asks for this check."""
_ROUND_DURATIONS = ("1h", "2h", "6h", "12h", "24h", "3d", "7d", "14d", "30d", "90d", "180d", "1y", "2y", "5y", "10y")
_FLOORS: dict[str, Any] = {
    "summaries": (summaries, logistic_probe),
    "summaries-gbm": (summaries_for_boosting, boosted_probe),
}


class _Answers(NamedTuple):
    """What happened in each case. One that had the event before, or whose outcome is not known, has no weight."""

    is_asked: Bool[np.ndarray, " cases"]
    happened: Bool[np.ndarray, " cases"]
    weight: Float[np.ndarray, " cases"]
    outcomes: Outcomes


def _meets(stream: Stream, condition: Condition) -> Bool[np.ndarray, " events"]:
    has_key = np.array([condition.matches(key) for key in stream.keys], bool)[stream.key]
    if not condition.side:
        return has_key
    return has_key & (stream.value > condition.value if condition.side == ">" else stream.value < condition.value)


class RiskCheck:
    """Some histories of a study's patients, at most one of each, that lie within follow-up.

    Without `queries` of `patient_id` and `time`, each patient is asked about where follow-up starts, if anything came
    before it. Otherwise it is at their first discharge, or half a duration in if few patients have a second visit.
    """

    def __init__(self, model: Model, study: Study, within: str, queries: pd.DataFrame | None = None) -> None:
        self._model = model
        self._study = study
        self._within = within
        self._seconds = hours_of(within) * HOUR
        self._encoded = encoded = model.encode_cohort(study.cohort)
        follow_up = FollowUp.of([recorded_spans(np.arange(len(study.cohort)), encoded)], model.profile.clock.follow_up)
        if queries is None:
            patient, first = np.unique(follow_up.patient, return_index=True)
            start = follow_up.start[first]
            has_history = start > encoded.stream.time[encoded.stream.first[patient]]
            later = start + self._seconds / 2
            if model.profile.clock.next_visit:
                later = study.cohort.visits.end.groupby(study.cohort.visit_patient).first().reindex(patient).to_numpy()
            time = np.where(has_history | np.isnan(later), start, later)
            queries = pd.DataFrame({"patient_id": study.cohort.patient_ids[patient], "time": time})
        cuts = cuts_at(encoded, queries, needs_codes=False)
        followed, dies = follow_up.after(np.asarray(cuts.patient), cuts.time)
        self._cuts = cuts[followed > 0]
        self._patient: Int[np.ndarray, " cases"] = np.asarray(self._cuts.patient)
        self._followed = followed[followed > 0]
        self._dies = dies[followed > 0]
        self._part = study.parts[self._patient]

    def _answers(self, event: str) -> _Answers:
        """Only a first occurrence counts, but for a visit's. Censored cases' weight goes to those who stayed."""
        stream = self._encoded.stream
        wait = np.full(len(self._patient), np.inf)
        is_asked = np.ones(len(wait), bool)
        for condition in self._model.recipe.conditions(self._model.params, event):
            if condition.key == DEATH:
                wait = np.where(self._dies, np.minimum(wait, self._followed), wait)
                continue
            keys = stream.time_keys[_meets(stream, condition)]
            later = np.searchsorted(keys, time_keys(self._patient, self._cuts.time), side="right")
            keys = np.append(keys, -1)
            wait = np.minimum(
                wait, np.where(keys[later].real == self._patient, keys[later].imag - self._cuts.time, np.inf)
            )
            is_asked &= (keys[later - 1].real != self._patient) | condition.key.startswith("visit/")

        is_seen = wait <= self._followed + AT_DEATH_HOURS * HOUR * self._dies
        ended = np.minimum(wait, self._followed)
        happened = is_seen & (ended <= self._seconds)
        ended = np.where(happened | (ended < self._seconds), ended, np.inf)
        _, unit = amount_and_unit(self._within)
        seconds_in_unit = HOURS_IN[unit] * HOUR
        outcomes = Outcomes(
            happened * 1.0, ended / seconds_in_unit, is_seen | self._dies, self._seconds / seconds_in_unit
        )
        weight = np.zeros(len(wait))
        weight[is_asked] = outcome_weights(ended[is_asked], outcomes.is_settled[is_asked], self._seconds)
        return _Answers(is_asked, happened, weight, outcomes)

    def _floor_scores(self, answers: _Answers, scored: Bool[np.ndarray, " cases"]) -> dict[str, np.ndarray]:
        train, validation = ((answers.weight > 0) & (self._part == part) for part in ("train", "validation"))
        if len(set(answers.happened[train])) < 2:
            return {}
        judged = validation if validation.any() else train
        scores = {}
        for name, (method, fit) in _FLOORS.items():
            vectors = method(self._study)(self._cuts)
            judge = judge_by(functools.partial(_auroc, answers.happened[judged]), vectors[judged])
            with threads_for(int(train.sum())):
                scores[name] = fit(vectors[train], answers.happened[train], judge).predict(vectors[scored])
        return scores

    def score(self, events: Sequence[str], part: str = "test", *, floors: bool = True) -> dict[str, dict[str, Any]]:
        """Scores the events that enough of a part's patients did and did not have."""
        is_in_part = self._part == part
        risks = np.full((len(is_in_part), len(events)), np.nan)
        if is_in_part.any():
            batches = self._model.batches_at(self._encoded, self._cuts[is_in_part])
            risks[is_in_part] = self._model.risks(batches, self._model.questions(events, self._within))[:, :, 0]
        config = self._study.config
        results = {}
        for event, risk in zip(events, risks.T, strict=True):
            answers = self._answers(event)
            scored = answers.is_asked & ~np.isnan(risk)
            happened = answers.happened[scored]
            weight = answers.weight[scored]
            if min(happened.sum(), np.count_nonzero(weight[~happened])) < FEWEST_TEST_CASES:
                continue
            reporter().say(f"Checking the risk of {event}.")
            draws = bootstrap_weights(self._patient[scored], config.eval.bootstraps, config.split.seed)
            weighted = draws * weight[:, None].astype(np.float32)
            observed = mean(happened, weighted)
            expected = mean(risk[scored], draws)
            scores = {"mpvaa": risk[scored]} | (self._floor_scores(answers, scored) if floors else {})
            outcomes = answers.outcomes.of(scored)
            results[event] = {
                "name": self._study.cohort.names.get(event) or event,
                "cases": len(happened),
                "events": int(happened.sum()),
                "observed": interval(observed),
                "expected": interval(expected),
                "observed_to_expected": interval(observed / expected),
                "auroc": {name: interval(_auroc(happened, own, weighted)) for name, own in scores.items()},
                "curves": curves_of(risk[scored], outcomes, draws),
            }
        return results


def _auroc(
    happened: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"], weights: np.ndarray
) -> np.ndarray:
    return ranking_quality(happened, scores, weights)[0]


def check_risks(model: Model, study: Study) -> dict[str, Any]:
    """Scores a model's commonest questions, within about half of its longest duration."""
    try:
        events = model.recipe.common_events(model.params)
    except InputError as reason:
        raise Unsupported(str(reason).rstrip(".")) from None
    clock = model.profile.clock
    durations = [duration for duration in _ROUND_DURATIONS if hours_of(duration) <= clock.bin_hours[-1] / 2]
    questions = {}
    if events and durations and study.cohort.dated:
        questions = RiskCheck(model, study, durations[-1]).score(events)
    if not questions:
        raise Unsupported(f"no common event has {FEWEST_TEST_CASES} test patients with it and as many without")
    return {"within": durations[-1], "follow_up": MEANINGS[clock.follow_up], "questions": questions}
