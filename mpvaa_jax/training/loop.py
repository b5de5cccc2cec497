"""The loop: steps, validation and checkpoints. A step depends only on the seed and its number."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from mpvaa_jax.config import Config
from mpvaa_jax.errors import Interrupted
from mpvaa_jax.progress import reporter
from mpvaa_jax.training.feed import Feeder, Sampler, Work, ahead
from mpvaa_jax.training.journal import Journal, not_finite
from mpvaa_jax.training.phases import Phase
from mpvaa_jax.training.step import State, replicate, to_host
from mpvaa_jax.views.cuts import Cuts

_LOG_EVERY = 50
_PROFILE_AFTER = 2


@dataclass(frozen=True)
class Loop:
    config: Config
    sampler: Sampler
    feeder: Feeder
    validation: Cuts
    journal: Journal
    stop_request: Callable[[], int]
    profile_dir: str

    def run(self, phase: Phase, state: State, first: int) -> State:
        """Trains from step `first` to the end of the phase."""
        state, base, runtime = replicate(state), phase.steps.start, self.config.runtime
        tally, steps = phase.stepper.empty(state.params), range(first, phase.steps.stop)

        def work_of(step: int) -> Work:
            return self.feeder.work(self.sampler.step(step - base), self.feeder.hidden_codes(step))

        works = ahead(work_of, steps, runtime.prefetch)
        losses, tokens, since, status = [], 0.0, time.perf_counter(), ""
        title = "Training" if phase.name == "model" else "Graph autoencoder"
        with reporter().task(title, len(phase.steps)) as advance, contextlib.ExitStack() as trace:
            for step, work in zip(steps, works, strict=True):
                if runtime.profile_steps and phase.name == "model":
                    if step == first + _PROFILE_AFTER:
                        trace.enter_context(jax.profiler.trace(self.profile_dir))
                    elif step == first + _PROFILE_AFTER + runtime.profile_steps:
                        trace.close()
                state, tally, report = phase.stepper.step(state, tally, work, step, step - base, self.stop_request())
                *parts, signal = to_host(report)
                done = step + 1
                if not np.isfinite(parts).all():
                    self.journal.flush()
                    raise not_finite(done)
                losses.append(parts)
                tokens += float(work.totals[0])

                epoch_ends = phase.name == "model" and (done - base) % self.sampler.steps == 0
                saves = epoch_ends or done == steps.stop or done % self.config.train.checkpoint_every == 0
                if saves or signal or done % _LOG_EVERY == 0:
                    values = _named(np.mean(losses, axis=0), "")
                    values["tokens_per_second"] = round(tokens / (time.perf_counter() - since))
                    if epoch_ends:
                        values |= {"epoch": (done - base) // self.sampler.steps} | self._validate(phase, state, done)
                        status = f", validation {values['validation_loss']:.3f}" if len(self.validation) else ""
                    self.journal.log(done, phase.name, **values)
                    if saves or signal:
                        self.journal.checkpoint(done, state)
                    losses, tokens, since = [], 0.0, time.perf_counter()
                advance(done - base, f"loss {sum(parts):.3f}{status}")
                if signal:
                    raise Interrupted(f"Stopped at step {done}, which is saved. The same command resumes.", int(signal))
        return to_host(state)

    def _validate(self, phase: Phase, state: State, step: int) -> dict[str, float]:
        params, values = (state.average or state.params) | state.frozen, {}
        if len(self.validation):
            values = _named(phase.stepper.score(params, self.feeder.sweep(self.validation)), "validation_")
            if not np.isfinite(values["validation_loss"]):
                raise not_finite(step)
        self.journal.offer(step, params, values.get("validation_loss"))
        return values


def _named(parts: np.ndarray, prefix: str) -> dict[str, float]:
    named = {"loss": parts.sum()} | ({"reconstruction": parts[0], "next_visit": parts[1]} if parts[1] else {})
    return {prefix + name: float(value) for name, value in named.items()}
