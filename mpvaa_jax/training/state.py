"""The state of training, and its copies on the devices."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import Phase

DEVICE_AXIS = "devices"
"""Every pmap names its axis alike: arrays from one that did not would compile the step a second time."""


class State(NamedTuple):
    """Everything that a step changes or reads, and so what a checkpoint holds."""

    params: Params
    """The parameters that this phase trains."""
    frozen: Params
    """The other parameters."""
    optimizer: Any
    average: Params | None
    """The moving average of `params`, if the phase keeps one."""


def first_state(phase: Phase, params: Params) -> State:
    """Makes the state that a phase starts from."""
    trained = {name: weights for name, weights in params.items() if phase.trains(name)}
    frozen = {name: weights for name, weights in params.items() if name not in trained}
    optimizer = jax.jit(phase.optimizer.init)(trained)
    return State(trained, frozen, optimizer, trained if phase.average else None)


def _leaves_by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def checkpoint_of(state: State) -> dict[str, Any]:
    """Lays a state out as a checkpoint stores it, with `params`, `optimizer`, and `average` if there is one."""
    checkpoint = {"params": state.params | state.frozen, "optimizer": _leaves_by_path(state.optimizer)}
    if state.average:
        checkpoint["average"] = state.average | state.frozen
    return checkpoint


def resumed_state(phase: Phase, checkpoint: dict[str, Any]) -> State:
    """Undoes `checkpoint_of`."""
    state = first_state(phase, checkpoint["params"])
    leaves = [checkpoint["optimizer"][path] for path in _leaves_by_path(state.optimizer)]
    state = state._replace(optimizer=jax.tree.unflatten(jax.tree.structure(state.optimizer), leaves))
    if state.average:
        state = state._replace(average={name: checkpoint["average"][name] for name in state.average})
    return state


def for_each_device(tree: Any) -> Any:
    """Repeats each leaf along a new leading axis, as pmap takes its arguments."""
    devices = jax.local_device_count()
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (devices, *np.shape(leaf))), tree)


def replicate(tree: Any) -> Any:
    """Puts a copy of a tree on each of this host's devices."""
    return jax.pmap(lambda copy: copy, DEVICE_AXIS)(for_each_device(tree))


def to_host(tree: Any) -> Any:
    """Undoes `replicate`."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_shards[0].data).reshape(leaf.shape[1:]), tree)
