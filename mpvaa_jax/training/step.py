"""The training step, pmapped over all devices. This is the only file that knows about pmap."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mpvaa_jax.embedding.model import Params
from mpvaa_jax.training.feed import Round, Work
from mpvaa_jax.views import Batch

_DEVICES = "devices"
"""Every pmap names its axis alike: arrays from one that did not would compile the step a second time."""
_WIDE_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
"""XLA's CPU library is its fastest at matmuls, but slower than its own code at reductions."""
_WIDE_CPU_ROUNDS = 8
"""On a CPU each call gets fresh scratch memory, and touching it is a tenth of a round. So rounds share a call."""
Keys = tuple[PRNGKeyArray, PRNGKeyArray]
"""For λ, and for dropout."""
RowLoss = Callable[[Params, Batch, Keys | None], Float[Array, " 3"]]
"""A row's sums, in the order of `Work.totals`, by which they are divided: the loss is their total."""


class State(NamedTuple):
    params: Params
    """Those that this phase trains."""
    frozen: Params
    optimizer: Any
    average: Params | None


class Tally(NamedTuple):
    gradients: Params
    losses: Float[Array, " 3"]


def replicate(tree: Any) -> Any:
    """A copy on each of this host's devices."""
    count = jax.local_device_count()
    return jax.pmap(lambda x: x, _DEVICES)(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def to_host(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.array(x.addressable_shards[0].data).reshape(x.shape[1:]), tree)


def _compiled_with(mapped: Any, options: dict[str, str]) -> Any:
    """Falls back to the usual compilation on a JAX that does not know the options."""
    programs: dict[Any, Any] = {}

    def call(*args: Any) -> Any:
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(args))
        if shapes not in programs:
            try:
                programs[shapes] = mapped.lower(*args).compile(compiler_options=options)
            except jax.errors.JaxRuntimeError:
                programs[shapes] = mapped
        return programs[shapes](*args)

    return call


def _bundles(rounds: list[Round], size: int) -> Iterator[tuple[Round, int]]:
    """Rounds of one shape along a second axis of length `size`, and how many of those are to be run."""
    for _, group in itertools.groupby(rounds, lambda rows: jax.tree.map(np.shape, rows)):
        alike = list(group)
        for some in (alike[first : first + size] for first in range(0, len(alike), size)):
            yield jax.tree.map(lambda *x: np.stack(x, axis=1), *some, *some[:1] * (size - len(some))), len(some)


class Stepper:
    def __init__(
        self, loss: RowLoss, optimizer: optax.GradientTransformation, seed: int, average: float, *, wide: bool = False
    ) -> None:
        self._loss, self.optimizer, self._seed, self._average = loss, optimizer, seed, average
        self.accumulate = jax.pmap(self._accumulate, _DEVICES, donate_argnums=0)
        self._bundled = None
        if wide and jax.default_backend() == "cpu" and jax.process_count() == 1:
            mapped = jax.pmap(self._accumulate_bundle, _DEVICES, donate_argnums=0)
            self._bundled = _compiled_with(mapped, _WIDE_CPU_OPTIONS)
        self._update = jax.pmap(self._apply, _DEVICES, donate_argnums=(0, 1))
        self._score = jax.pmap(lambda params, rows: jax.lax.psum(self._sums(params, rows, None), _DEVICES), _DEVICES)
        self.empty = jax.pmap(lambda params: Tally(optax.tree.zeros_like(params), jnp.zeros(3)), _DEVICES)

    def _sums(self, params: Params, rows: Round, step: Int[Array, ""] | None) -> Float[Array, " 3"]:
        def one(batch: Batch, number: Array) -> Array:
            if step is None:
                return self._loss(params, batch, None)
            mix, dropout = jax.random.split(jax.random.fold_in(jax.random.key(self._seed), step))
            return self._loss(params, batch, (mix, jax.random.fold_in(dropout, number)))

        if len(rows.numbers) == 1:
            return one(*jax.tree.map(lambda x: x[0], rows))
        return jax.vmap(one)(rows.batch, jnp.asarray(rows.numbers)).sum(axis=0)

    def _accumulate(
        self, tally: Tally, params: Params, frozen: Params, rows: Round, totals: Array, step: Array
    ) -> Tally:
        # Devices hold unequal numbers of tokens, so each divides by the totals of the whole step.
        def objective(trained: Params) -> tuple[Array, Array]:
            losses = self._sums(trained | frozen, rows, step) / totals.clip(1)
            return losses.sum(), losses

        return optax.tree.add(tally, Tally(*jax.grad(objective, has_aux=True)(params)))

    def _accumulate_bundle(
        self, tally: Tally, params: Params, frozen: Params, bundle: Round, count: Array, totals: Array, step: Array
    ) -> Tally:
        def add(number: Array, so_far: Tally) -> Tally:
            return self._accumulate(so_far, params, frozen, jax.tree.map(lambda x: x[number], bundle), totals, step)

        return jax.lax.fori_loop(0, count, add, tally)

    def _apply(self, state: State, tally: Tally, count: Array, signal: Array) -> tuple[State, Tally, Array]:
        gradients, losses = jax.lax.psum(tally, _DEVICES)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        average: Any = state.average
        if average is not None:
            # Early on the average forgets faster, so that it is not dominated by the initial weights.
            average = optax.incremental_update(params, average, jnp.maximum(1 - self._average, 9 / (count + 10)))
        report = jnp.append(losses, jax.lax.pmax(signal, _DEVICES))
        return State(params, state.frozen, optimizer, average), optax.tree.zeros_like(tally), report

    def gather(self, tally: Tally, state: State, work: Work, step: int) -> Tally:
        shared = _each(work.totals), _each(np.int32(step))
        if self._bundled:
            for bundle, count in _bundles(work.rounds, _WIDE_CPU_ROUNDS):
                tally = self._bundled(tally, state.params, state.frozen, bundle, _each(np.int32(count)), *shared)
        else:
            for rows in work.rounds:
                tally = self.accumulate(tally, state.params, state.frozen, rows, *shared)
        return tally

    def step(
        self, state: State, tally: Tally, work: Work, step: int, count: int, signal: int = 0
    ) -> tuple[State, Tally, Array]:
        """One update, the `count`th of its phase. Its report is the three losses, and any host's `signal`."""
        tally = self.gather(tally, state, work, step)
        return self._update(state, tally, _each(np.float32(count)), _each(np.float32(signal)))

    def score(self, params: Params, works: Iterable[Work]) -> Float[np.ndarray, " 3"]:
        """The three losses with λ at 0.5 and no dropout."""
        sums, totals = np.zeros(3), np.zeros(3)
        for work in works:
            sums += np.sum(to_host([self._score(params, rows) for rows in work.rounds]), axis=0)
            totals += work.totals
        return sums / totals.clip(1)


def _each(value: Any) -> np.ndarray:
    return np.broadcast_to(value, (jax.local_device_count(), *np.shape(value)))
