"""Turns scores into the contents of metrics.json: intervals, paired differences and verdicts."""

from typing import Any

import numpy as np

from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.people import describe_people
from mpvaa_jax.evaluation.scoring import Score, Scorer
from mpvaa_jax.splits import PARTS
from mpvaa_jax.tasks.metrics import DECIMALS, Interval, interval

ScoresByTask = dict[str, dict[str, list[Score]]]
"""By task and method, one for each seed."""
_NamedReplicates = dict[str, np.ndarray]
"""One method's bootstrap replicates, by metric or by group. The first replicate is the sample itself."""
_SECTIONS = ("tasks", "differences", "against_mpvaa", "verdicts", "groups", "seeds", "probes", "cases")
_ERRORS = ("brier", "log_loss", "mae", "rmse")
_BEST_AT_ONE = ("calibration_slope", "observed_to_expected")


def verdict(difference: dict[str, Any]) -> str:
    """Puts a difference into words. It is better or worse only if its interval leaves out 0.

    Examples:
        >>> verdict({"value": 0.02, "low": -0.01, "high": 0.05})
        'level with'
    """
    if difference["low"] > 0:
        return "better than"
    if difference["high"] < 0:
        return "worse than"
    return "level with"


def _mean_over_seeds(seeds: list[Score], section: str) -> _NamedReplicates:
    """Averages the "metrics" or the "groups" of one method's scores."""
    means = {}
    for name in seeds[0][section]:
        means[name] = np.mean([score[section][name] for score in seeds], axis=0)
    return means


def _intervals(replicates: _NamedReplicates) -> dict[str, Interval]:
    return {metric: interval(values) for metric, values in replicates.items()}


def _merit(metric: str, value: float) -> float:
    """Turns a metric's value into a number that is higher for a better one."""
    if metric.startswith(_BEST_AT_ONE):
        return -abs(value - 1)
    return -value if metric.startswith(_ERRORS) else value


def _best_floor(replicates: dict[str, _NamedReplicates], metric: str) -> str:
    """Picks the best floor on the test cases themselves, which can only count against a method."""
    values = {method: replicates[method][metric][0] for method in replicates if method in FLOORS}
    return max(values, key=lambda floor: _merit(metric, values[floor]))


def _against_best_floor(replicates: dict[str, _NamedReplicates]) -> dict[str, dict[str, Any]]:
    """Subtracts the best floor in each metric from every method that is not a floor."""
    differences: dict[str, dict[str, Any]] = {method: {} for method in replicates if method not in FLOORS}
    for metric in replicates["mpvaa"]:
        floor = _best_floor(replicates, metric)
        for method in differences:
            difference = replicates[method][metric] - replicates[floor][metric]
            differences[method][metric] = {**interval(difference), "floor": floor}
    return differences


def _against_mpvaa(replicates: dict[str, _NamedReplicates]) -> dict[str, dict[str, Interval]]:
    """Subtracts the run from every other method."""
    run = replicates["mpvaa"]
    differences = {}
    for method, by_metric in replicates.items():
        if method != "mpvaa":
            differences[method] = {metric: interval(values - run[metric]) for metric, values in by_metric.items()}
    return differences


def _by_group(scorer: Scorer, scores: dict[str, list[Score]]) -> dict[str, dict[str, Any]]:
    """Gives each sex and age group's size, and every method's primary metric in it."""
    replicates = {method: _mean_over_seeds(seeds, "groups") for method, seeds in scores.items()}
    groups = {}
    for group, members in scorer.groups.items():
        intervals = {method: interval(by_group[group]) for method, by_group in replicates.items()}
        groups[group] = {"cases": int(members.sum()), "methods": intervals}
    return groups


def _by_seed(seeds: list[Score], metric: str) -> list[float]:
    """Gives a metric's value on the sample itself at each seed."""
    replicates_by_seed = [score["metrics"][metric] for score in seeds]
    return [round(replicates[0], DECIMALS) for replicates in replicates_by_seed]


def _describe_cases(scorer: Scorer) -> dict[str, Any]:
    task = scorer.task
    cases: dict[str, Any] = {"question": task.question, "flow": task.flow, "people": describe_people(scorer.people)}
    cases["outcomes"] = {part: task.kind.outcome_in_words(task.truth_of(part)) for part in PARTS}
    for part in PARTS:
        cases[part] = len(task.rows(part))
    return cases | task.kind.case_counts(task.truth_of("test"))


def _summarise_task(scorer: Scorer, scores: dict[str, list[Score]]) -> dict[str, Any]:
    """Gives one task's entry in each of the sections."""
    primary = scorer.task.kind.primary_metric
    replicates = {method: _mean_over_seeds(seeds, "metrics") for method, seeds in scores.items()}
    differences = _against_best_floor(replicates)
    run_difference = differences["mpvaa"][primary]
    return {
        "tasks": {method: _intervals(by_metric) for method, by_metric in replicates.items()},
        "differences": differences,
        "against_mpvaa": _against_mpvaa(replicates),
        "verdicts": {"metric": primary, "verdict": verdict(run_difference), **run_difference},
        "groups": _by_group(scorer, scores),
        "seeds": {method: _by_seed(seeds, primary) for method, seeds in scores.items()},
        "probes": {method: seeds[0]["probe"] for method, seeds in scores.items()},
        "cases": _describe_cases(scorer),
    }


def summarise(scorers: dict[str, Scorer], scores: ScoresByTask) -> dict[str, Any]:
    """Makes the sections of metrics.json that go by task. With several seeds, each replicate is their mean."""
    results: dict[str, Any] = {section: {} for section in _SECTIONS}
    for task, scorer in scorers.items():
        for section, content in _summarise_task(scorer, scores[task]).items():
            results[section][task] = content
    return results
