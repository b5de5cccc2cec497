"""Says where a process's time goes, from the package's reports of progress and JAX's of compiling."""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

from mpvaa_jax.progress import Advance, Reporter

TICK = 0.01


class Stages(Reporter):
    def __init__(self) -> None:
        self.started = time.time()
        self.spans: list[tuple[str, float, float]] = []
        jax.monitoring.register_event_time_span_listener(self.compiled)

    def compiled(self, event: str, start: float, end: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            self.spans.append(("Tracing and compiling", start, end))

    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[Advance]:
        start = time.time()
        yield lambda done, status: None
        self.spans.append((title, start, time.time()))

    def seconds(self) -> pd.Series:
        """Gives each instant so far to the innermost stage that it lies in."""
        ticks = np.arange(self.started, time.time(), TICK)
        stage = np.full(len(ticks), "Other", object)
        for title, start, end in reversed(self.spans):
            stage[slice(*np.searchsorted(ticks, [start, end]))] = title
        return (pd.Series(stage).value_counts() * TICK).rename("seconds")
