"""Scores methods on tasks, and keeps each finished score so that an interrupted comparison goes on."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.scoring import Score, Scorer
from mpvaa_jax.files import write_atomically
from mpvaa_jax.progress import reporter
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.digests import digest
from mpvaa_jax.tasks.probes.search import Vectors
from mpvaa_jax.tasks.study import Method, Study
from mpvaa_jax.tasks.task import Task
from mpvaa_jax.views.cuts import Cuts, patients_of

_SCORING_VERSION = 10
"""Raise it when a probe, a metric or a baseline changes, so that kept scores are computed again."""
_KEPT_DECIMALS = 7


@dataclass(frozen=True)
class Entry:
    """One method at one seed.

    Attributes:
        name: What metrics.json calls the method.
        method: What makes its vectors. It is None for the floors that fit nothing.
        seed: The seed that the method trains with.
        identity: What its vectors depend on besides the data and the seed. If that is unknown it is None, and the
            scores are never kept.
        boosted: Whether its probe is gradient boosting.
    """

    name: str
    method: Method | None
    seed: int = 0
    identity: Any = ()
    boosted: bool = False

    def applies_to(self, task: Task) -> bool:
        """Says whether the entry can be scored on a task."""
        return task.kind.supports_boosting or not self.boosted


def _distinct_cuts(cohort: Cohort, tasks: list[Task]) -> tuple[Cuts, list[np.ndarray]]:
    """Lists each cut of these tasks once, by patient, visit and time, and finds each task's cases in that list."""
    keys = [np.column_stack([patients_of(cohort, task.cuts), task.cuts.visit, task.cuts.time]) for task in tasks]
    distinct_keys, rows = np.unique(np.concatenate(keys), axis=0, return_inverse=True)
    patient, visit, time = distinct_keys.T
    task_ends = np.cumsum([len(task.cuts) for task in tasks])
    return Cuts(visit.astype(int), time, patient.astype(int)), np.split(rows.ravel(), task_ends[:-1])


class Comparison:
    """Scores entries on a fixed set of tasks, with one of `scorers` for each."""

    def __init__(self, study: Study, tasks: list[Task], folder: epath.Path) -> None:
        self._study = study
        self._folder = folder
        self.scorers = {task.name: Scorer(study, task) for task in tasks}
        config = study.config
        self._conditions = digest(
            _SCORING_VERSION,
            study.cohort.fingerprint,
            study.parts.astype(str),
            study.needs_codes,
            config.split.seed,
            config.eval.bootstraps,
            config.eval.shots,
            config.eval.draws,
        )

    def _path(self, entry: Entry, task: Task) -> epath.Path:
        """Names a score's file after everything that the score depends on."""
        # Runs that group or cut their codes differently still have the same floors.
        views = self._study.views if entry.name in FLOORS else self._study.config.views
        key = digest(
            self._conditions,
            views,
            entry.name,
            entry.seed,
            entry.identity,
            task.name,
            patients_of(self._study.cohort, task.cuts),
            task.cuts.visit,
            task.cuts.time,
            task.kind,
            task.truth.tobytes(),
        )
        return self._folder / f"{key}.json"

    def kept(self, entry: Entry) -> dict[str, Score]:
        """Reads an entry's scores from an earlier evaluation, by task. A damaged file counts as missing."""
        if entry.identity is None:
            return {}
        scores = {}
        for name, scorer in self.scorers.items():
            try:
                scores[name] = json.loads(self._path(entry, scorer.task).read_bytes())
            except (FileNotFoundError, ValueError):
                continue
        return scores

    def score(self, entry: Entry) -> dict[str, Score]:
        """Scores an entry on every task that it applies to. The method is trained only if some score is not kept."""
        scores = self.kept(entry)
        tasks = [scorer.task for scorer in self.scorers.values()]
        waiting = [task for task in tasks if task.name not in scores and entry.applies_to(task)]
        if not waiting:
            return scores
        cuts, rows_by_task = _distinct_cuts(self._study.cohort, waiting)
        vectors = self._embed(entry, cuts)
        with reporter().task(f"Scoring {entry.name}", len(waiting)) as advance:
            for done, (task, rows) in enumerate(zip(waiting, rows_by_task, strict=True), start=1):
                scorer = self.scorers[task.name]
                if entry.method is None:
                    score = scorer.unfitted(entry.name)
                else:
                    score = scorer.vectors(vectors[rows], boosted=entry.boosted)
                scores[task.name] = self._keep(entry, task, score)
                advance(done, task.name)
        return scores

    def _embed(self, entry: Entry, cuts: Cuts) -> Vectors:
        """Trains the entry's method at its seed, and gives a vector for each cut, or None if it has no method."""
        if entry.method is None:
            return None
        config = dataclasses.replace(self._study.config, seed=entry.seed)
        embed = entry.method(dataclasses.replace(self._study, config=config))
        return embed(cuts)

    def _keep(self, entry: Entry, task: Task, score: Score) -> Score:
        """Stores a score, and returns it as it will be read back, so that fresh and kept scores are the same."""
        text = json.dumps(score, default=lambda array: np.round(array, _KEPT_DECIMALS).tolist())
        if entry.identity is not None:
            write_atomically(self._path(entry, task), text)
        return json.loads(text)
