"""The loop: steps, validation and checkpoints. A step depends only on the seed and its number."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from mpvaa_jax.config import Config
from mpvaa_jax.errors import Interrupted
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.protocol import Feed, Losses, Phase, Work
from mpvaa_jax.training import hardware
from mpvaa_jax.training.journal import OWES_VALIDATION, Journal, not_finite
from mpvaa_jax.training.prefetch import Packers, packers
from mpvaa_jax.training.shares import with_other_hosts
from mpvaa_jax.training.state import State, replicate, to_host
from mpvaa_jax.training.step import Stepper, StepReport

_LOG_EVERY = 50
_STEPS_AHEAD = 2
"""How many steps the host may start beyond the last one whose loss it has seen."""
_STEPS_BEFORE_PROFILE = 2
"""The first steps compile, and would fill a trace with that."""


def _log_values(losses: Losses, prefix: str = "") -> dict[str, float]:
    """Names the total `loss`, and lists its terms too if more than one counts."""
    values = {"loss": sum(losses.values())}
    if np.count_nonzero(list(losses.values())) > 1:
        values |= losses
    return {prefix + name: float(value) for name, value in values.items()}


def _stopped(step: int, signal: int) -> Interrupted:
    return Interrupted(f"Stopped at step {step}, which is saved. The same command resumes.", signal)


class _Started(NamedTuple):
    """A step that the devices have been given. Its report is fetched later, so that they never wait for the host."""

    done: int
    report: StepReport
    tokens: int


@dataclass
class _RecentSteps:
    """The steps since the log's last line."""

    losses: list[Losses] = field(default_factory=list)
    tokens: int = 0
    since: float = field(default_factory=time.perf_counter)
    status: str = ""

    def add(self, losses: Losses, tokens: int) -> None:
        self.losses.append(losses)
        self.tokens += tokens
        self.status = f"loss {sum(losses.values()):.3f}"

    def log_values(self, loss_names: tuple[str, ...]) -> dict[str, float]:
        means = {name: sum(losses[name] for losses in self.losses) / len(self.losses) for name in loss_names}
        return _log_values(means) | {"tokens_per_second": round(self.tokens / (time.perf_counter() - self.since))}


@dataclass(frozen=True)
class Loop:
    """Trains the phases of one run.

    Attributes:
        config: The settings of the run.
        feed: The source of each step's work.
        journal: Where checkpoints and losses go.
        stop_request: Gives the number of a signal that has asked the run to stop, or 0.
        profile_dir: Where a trace goes, if `runtime.profile_steps` asks for one.
    """

    config: Config
    feed: Feed
    journal: Journal
    stop_request: Callable[[], int]
    profile_dir: str

    def run(self, phase: Phase, state: State, first_step: int, *, is_last: bool, owes_validation: bool) -> State:
        """Trains to the end of a phase. `owes_validation` says that a signal cut short the end of the last epoch."""
        reporter().say(f"Compiling the step of the {phase.name} phase, which can take a minute or more.")
        stepper = Stepper(phase, self.config.seed)
        state = replicate(state)
        accumulator = stepper.empty_accumulator(state)
        steps = range(first_step, phase.steps.stop)

        recent = _RecentSteps()
        under_way: collections.deque[_Started] = collections.deque()
        validation_status = ""
        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(reporter().task(phase.title, len(phase.steps)))
            trace = stack.enter_context(contextlib.ExitStack())
            pack = stack.enter_context(packers(self.feed, self.config.runtime))
            if owes_validation:
                state, _ = self._end_epoch(phase, stepper, pack, state, first_step, {})
            shares = pack(lambda step, run: self.feed.training_work(step, step - phase.steps.start, run), steps)
            for step, work in zip(steps, with_other_hosts(shares), strict=True):
                if is_last:
                    self._switch_trace(trace, step - first_step)
                state, accumulator, report = stepper.step(state, accumulator, work, step, self.stop_request())
                done = step + 1
                under_way.append(_Started(done, report, work.tokens))
                signal = self._catch_up(under_way, recent, _STEPS_AHEAD)

                ends_epoch = is_last and (done - phase.steps.start) % self.feed.epoch_steps == 0
                is_due = done == steps.stop or done % self.config.train.checkpoint_every == 0
                if ends_epoch or is_due or signal or done % _LOG_EVERY == 0:
                    signal = max(signal, self._catch_up(under_way, recent, 0))
                    values = recent.log_values(phase.loss_names)
                    if ends_epoch:
                        state, validation_status = self._end_epoch(phase, stepper, pack, state, done, values)
                    else:
                        self.journal.log(done, phase.name, **values)
                        if is_due or signal:
                            self.journal.checkpoint(done, state)
                    recent = _RecentSteps(status=recent.status)
                advance(done - phase.steps.start, recent.status + validation_status)
                if signal:
                    raise _stopped(done, signal)
        return to_host(state)

    def _catch_up(self, under_way: collections.deque[_Started], recent: _RecentSteps, leave: int) -> int:
        """Fetches the reports of all but the latest `leave` steps, and gives the signal that any of them passed on."""
        signal = 0
        while len(under_way) > leave:
            done, report, tokens = under_way.popleft()
            losses, its_signal = to_host(report)
            if not np.isfinite(list(losses.values())).all():
                self.journal.flush()
                raise not_finite(done)
            recent.add(losses, tokens)
            signal = max(signal, int(its_signal))
        return signal

    def _switch_trace(self, trace: contextlib.ExitStack, steps_run: int) -> None:
        """Starts or ends the profiler's trace, if this is the step to do so."""
        profile_steps = self.config.runtime.profile_steps
        if profile_steps and steps_run == _STEPS_BEFORE_PROFILE:
            trace.enter_context(jax.profiler.trace(self.profile_dir))
        elif steps_run == _STEPS_BEFORE_PROFILE + profile_steps:
            trace.close()

    def _refitted(self, state: State) -> State:
        """Brings the frozen parameters that follow the trained ones up to date."""
        fitted = self.feed.refit(to_host((state.average or state.params) | state.frozen))
        if not fitted:
            return state
        return state._replace(frozen=state.frozen | replicate(hardware.from_first_host(fitted)))

    def _end_epoch(
        self, phase: Phase, stepper: Stepper, pack: Packers, state: State, step: int, values: dict[str, float]
    ) -> tuple[State, str]:
        """Refits, validates and saves. A signal to any host saves at once, and leaves the rest to the next start."""

        def stop_if_asked() -> None:
            if signal := max(hardware.from_every_host(self.stop_request())):
                self.journal.log(step, phase.name, **values, **{OWES_VALIDATION: 1})
                self.journal.checkpoint(step, state)
                raise _stopped(step, signal)

        def validation_works() -> Iterator[Work]:
            for work in with_other_hosts(pack(self.feed.validation_work, range(self.feed.validation_parts))):
                stop_if_asked()
                yield work

        stop_if_asked()
        state = self._refitted(state)
        params = (state.average or state.params) | state.frozen
        scores = {}
        if self.feed.validation_patients:
            scores = _log_values(stepper.score(params, validation_works()), "validation_")
            if not np.isfinite(scores["validation_loss"]):
                raise not_finite(step)
        self.journal.save_if_best(step, params, scores.get("validation_loss"))
        epoch = (step - phase.steps.start) // self.feed.epoch_steps
        self.journal.log(step, phase.name, **values, epoch=epoch, **scores)
        self.journal.checkpoint(step, state)
        return state, f", validation {scores['validation_loss']:.3f}" if scores else ""
