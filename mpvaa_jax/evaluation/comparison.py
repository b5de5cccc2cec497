"""Scores methods on tasks, and keeps each finished score so that an interrupted comparison goes on."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath
from scipy import sparse

from mpvaa_jax.baselines.study import Method, Study, Vectors
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.evaluation.floors import boosted_probe
from mpvaa_jax.evaluation.methods import digest
from mpvaa_jax.evaluation.probes import logistic_probe
from mpvaa_jax.evaluation.scoring import Score, Scorer
from mpvaa_jax.evaluation.tasks import Task
from mpvaa_jax.files import write_atomically
from mpvaa_jax.progress import reporter

_SCORING_VERSION = 3
"""Raise it when a probe, a metric or a baseline changes, so that kept scores are computed again."""


@dataclass(frozen=True)
class Entry:
    """One method at one seed."""

    name: str
    method: Method | None
    """None for the floors that fit nothing."""
    seed: int = 0
    identity: Any = ()
    """What its vectors depend on besides the data and the seed. None if that is unknown: it is never kept."""


class Comparison:
    def __init__(self, study: Study, tasks: list[Task], folder: epath.Path) -> None:
        self._study, self._folder = study, folder
        self.scorers = {task.name: Scorer(study, task) for task in tasks}
        config = study.config
        self._setting = digest(
            _SCORING_VERSION, study.cohort.fingerprint, study.parts.astype(str), config.views, config.split.seed,
            config.eval.bootstraps, config.eval.shots, config.eval.draws,
        )  # fmt: skip

    def _path(self, entry: Entry, task: Task) -> epath.Path:
        labels = task.labels.indices if sparse.issparse(task.labels) else task.labels  # type: ignore[union-attr]
        key = digest(
            self._setting,
            entry.name,
            entry.seed,
            entry.identity,
            task.name,
            task.cuts.visit,
            task.cuts.time,
            labels,
        )
        return self._folder / f"{key}.json"

    def kept(self, entry: Entry) -> dict[str, Score]:
        scores = {}
        for name, scorer in self.scorers.items() if entry.identity is not None else ():
            try:
                scores[name] = json.loads(self._path(entry, scorer.task).read_bytes())
            except (FileNotFoundError, ValueError):
                continue
        return scores

    def score(self, entry: Entry) -> dict[str, Score]:
        scores = self.kept(entry)
        boosted = entry.name == "counts-gbm"
        waiting = [s for name, s in self.scorers.items() if name not in scores and (s.task.binary or not boosted)]
        if not waiting:
            return scores
        vectors, rows = self._embed(entry, [scorer.task.cuts for scorer in waiting])
        with reporter().task(f"Scoring {entry.name}", len(waiting)) as advance:
            for done, (scorer, own) in enumerate(zip(waiting, rows, strict=True), 1):
                if entry.method is None:
                    score = scorer.unfitted(history=entry.name == "history")
                else:
                    score = scorer.vectors(vectors[own], boosted_probe if boosted else logistic_probe)
                text = json.dumps(score, default=lambda array: np.round(array, 7).tolist())
                if entry.identity is not None:
                    write_atomically(self._path(entry, scorer.task), text)
                scores[scorer.task.name] = json.loads(text)
                advance(done, scorer.task.name)
        return scores

    def _embed(self, entry: Entry, cuts: list[Cuts]) -> tuple[Vectors, list[np.ndarray]]:
        """Vectors for each distinct cut, and each task's rows among them."""
        distinct, place = np.unique(np.concatenate([c.visit + 1j * c.time for c in cuts]), return_inverse=True)
        rows = np.split(place, np.cumsum([len(c) for c in cuts])[:-1])
        if entry.method is None:
            return None, rows
        study = dataclasses.replace(self._study, config=dataclasses.replace(self._study.config, seed=entry.seed))
        return entry.method(study)(Cuts(distinct.real.astype(np.int64), distinct.imag)), rows
