"""The training step of any phase of any recipe, pmapped over all devices."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.platforms import target_platform
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import AnyBatch, Keys, Losses, Phase, Round, Work
from mpvaa_jax.training.state import DEVICE_AXIS, State, for_each_device, to_host

_CPU_ROUNDS = 16
"""On a CPU each call gets fresh scratch memory, and touching it can take half of a round. So rounds share a call."""


class GradientAccumulator(NamedTuple):
    """The sums over the rounds of a step so far, on each device."""

    gradients: Params
    losses: Losses


class StepReport(NamedTuple):
    """What a step tells the loop. It is the same on every device of every host."""

    losses: Losses
    signal: Any
    """The largest signal number that any host passed to the step, or 0."""


def _bundles(rounds: list[Round], size: int) -> Iterator[tuple[Round, int]]:
    """Stacks rounds of one shape along a second axis of length `size`, and says how many of them are real."""
    for _, group in itertools.groupby(rounds, lambda rows: jax.tree.map(np.shape, rows)):
        alike = list(group)
        for first in range(0, len(alike), size):
            real = alike[first : first + size]
            filler = real[:1] * (size - len(real))
            yield jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *real, *filler), len(real)


class Stepper:
    """Runs the steps of one phase. This is the only class that knows about pmap.

    Every state and accumulator that it takes or gives has a leading axis of devices, as `replicate` makes it.
    """

    def __init__(self, phase: Phase, seed: int) -> None:
        self._phase = phase
        self._seed = seed
        self._mapped_add_round = jax.pmap(self._add_round, DEVICE_AXIS, donate_argnums=0)
        self._mapped_add_bundle = None
        if target_platform() == "cpu" and jax.process_count() == 1:
            self._mapped_add_bundle = jax.pmap(self._add_bundle, DEVICE_AXIS, donate_argnums=0)
        self._mapped_update = jax.pmap(self._update, DEVICE_AXIS, donate_argnums=(0, 1))
        self._mapped_score = jax.pmap(self._score, DEVICE_AXIS)
        self._mapped_zeros = jax.pmap(self._zeros, DEVICE_AXIS)

    def empty_accumulator(self, state: State) -> GradientAccumulator:
        """Makes the accumulator for a phase's first step. Each step hands on an empty one for the next."""
        return self._mapped_zeros(state.params)

    def accumulate(self, accumulator: GradientAccumulator, state: State, work: Work, step: int) -> GradientAccumulator:
        """Adds the gradients and losses of a step's rounds to `accumulator`, which cannot be read afterwards."""
        totals = for_each_device({name: np.float32(work.totals[name]) for name in self._phase.loss_names})
        steps = for_each_device(np.int32(step))
        if self._mapped_add_bundle is None:
            for rows in work.rounds:
                accumulator = self._mapped_add_round(accumulator, state.params, state.frozen, rows, totals, steps)
            return accumulator
        for bundle, count in _bundles(work.rounds, _CPU_ROUNDS):
            counts = for_each_device(np.int32(count))
            accumulator = self._mapped_add_bundle(
                accumulator, state.params, state.frozen, bundle, counts, totals, steps
            )
        return accumulator

    def step(
        self, state: State, accumulator: GradientAccumulator, work: Work, step: int, signal: int = 0
    ) -> tuple[State, GradientAccumulator, StepReport]:
        """Makes one update, and empties the accumulator. The `state` that was passed cannot be read afterwards."""
        accumulator = self.accumulate(accumulator, state, work, step)
        phase_step = for_each_device(np.float32(step - self._phase.steps.start))
        return self._mapped_update(state, accumulator, phase_step, for_each_device(np.float32(signal)))

    def score(self, params: Params, works: Iterable[Work]) -> dict[str, float]:
        """Computes each loss's mean with no keys, so with λ at 0.5 and without dropout."""
        sums = dict.fromkeys(self._phase.loss_names, 0.0)
        totals = dict.fromkeys(self._phase.loss_names, 0.0)
        for work in works:
            scored = to_host([self._mapped_score(params, rows) for rows in work.rounds])
            for name in sums:
                sums[name] += float(sum(losses[name] for losses in scored))
                totals[name] += work.totals[name]
        return {name: sums[name] / max(totals[name], 1) for name in sums}

    def traced(self, devices: Sequence[Any], state: State, rows: Round) -> tuple[Traced, Traced]:
        """Traces the program that adds a round and the one that ends a step, for devices that need not exist."""
        mesh = Mesh(np.array(devices), DEVICE_AXIS)
        spec = PartitionSpec(DEVICE_AXIS)

        def on_each(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(devices), *leaf.shape), leaf.dtype, sharding=NamedSharding(mesh, spec))

        def trace(function: Callable[..., Any], donated: tuple[int, ...], *args: Any) -> Traced:
            def on_one(*args: Any) -> Any:
                result = function(*jax.tree.map(lambda leaf: leaf[0], args))
                return jax.tree.map(lambda leaf: leaf[None], result)

            mapped = jax.shard_map(on_one, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
            return jax.jit(mapped, donate_argnums=donated).trace(*jax.tree.map(on_each, args))

        sums = jax.eval_shape(self._zeros, state.params)
        number = np.float32(0)
        totals = dict.fromkeys(self._phase.loss_names, number)
        add_round = trace(self._add_round, (0,), sums, state.params, state.frozen, rows, totals, np.int32(0))
        return add_round, trace(self._update, (0, 1), state, sums, number, number)

    # The methods below run under pmap, and so see one device's share.

    def _zeros(self, params: Params) -> GradientAccumulator:
        losses = {name: jnp.zeros(()) for name in self._phase.loss_names}
        return GradientAccumulator(optax.tree.zeros_like(params), losses)

    def _loss_sums(self, params: Params, rows: Round, step: Int[Array, ""] | None) -> Losses:
        def of_row(batch: AnyBatch, row_number: Array) -> Losses:
            if step is None:
                return self._phase.row_losses(params, batch, None)
            mix_key, dropout_key = jax.random.split(jax.random.fold_in(jax.random.key(self._seed), step))
            return self._phase.row_losses(params, batch, Keys(mix_key, jax.random.fold_in(dropout_key, row_number)))

        if len(rows.numbers) == 1:
            only_row = jax.tree.map(lambda leaf: leaf[0], rows)
            return of_row(only_row.batch, only_row.numbers)
        return jax.tree.map(jnp.sum, jax.vmap(of_row)(rows.batch, jnp.asarray(rows.numbers)))

    def _score(self, params: Params, rows: Round) -> Losses:
        return jax.lax.psum(self._loss_sums(params, rows, None), DEVICE_AXIS)

    def _add_round(
        self, so_far: GradientAccumulator, params: Params, frozen: Params, rows: Round, totals: Losses, step: Array
    ) -> GradientAccumulator:
        def objective(trained: Params) -> tuple[Array, Losses]:
            sums = self._loss_sums(trained | frozen, rows, step)
            # Devices hold unequal numbers of tokens, so each divides by the totals of the whole step.
            losses = {name: sums[name] / total.clip(1) for name, total in totals.items()}
            return jnp.stack(list(losses.values())).sum(), losses

        gradients, losses = jax.grad(objective, has_aux=True)(params)
        return optax.tree.add(so_far, GradientAccumulator(gradients, losses))

    def _add_bundle(
        self,
        so_far: GradientAccumulator,
        params: Params,
        frozen: Params,
        bundle: Round,
        count: Array,
        totals: Losses,
        step: Array,
    ) -> GradientAccumulator:
        def add(number: Array, sums: GradientAccumulator) -> GradientAccumulator:
            rows = jax.tree.map(lambda leaf: leaf[number], bundle)
            return self._add_round(sums, params, frozen, rows, totals, step)

        return jax.lax.fori_loop(0, count, add, so_far)

    def _update(
        self, state: State, accumulator: GradientAccumulator, phase_step: Float[Array, ""], signal: Float[Array, ""]
    ) -> tuple[State, GradientAccumulator, StepReport]:
        gradients, losses = jax.lax.psum(accumulator, DEVICE_AXIS)
        updates, optimizer = self._phase.optimizer.update(gradients, state.optimizer, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        average: Any = state.average
        if average is not None:
            # Early on the average forgets faster, so that it is not dominated by the initial weights.
            newest_share = jnp.maximum(1 - self._phase.average, 9 / (phase_step + 10))
            average = optax.incremental_update(params, average, newest_share)
        report = StepReport(losses, jax.lax.pmax(signal, DEVICE_AXIS))
        return State(params, state.frozen, optimizer, average), optax.tree.zeros_like(accumulator), report
