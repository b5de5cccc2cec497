"""Joins the hosts, and reports the signals that ask a run to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from mpvaa_jax.config import RuntimeConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.recipes.protocol import Topology

_JOINING_SECONDS = 3600
"""How long a host waits for the others to start. A program may read its records before it trains."""


def _join_hosts(runtime: RuntimeConfig) -> None:
    """Meets the other hosts: at the coordinator's address if one is given, and otherwise as JAX detects them."""
    options: dict[str, Any] = {"initialization_timeout": _JOINING_SECONDS}
    if runtime.coordinator:
        if not 0 <= runtime.host_index < runtime.hosts:
            raise InputError("With runtime.coordinator, set runtime.hosts and a runtime.host_index below it.")
        options |= {
            "coordinator_address": runtime.coordinator,
            "num_processes": runtime.hosts,
            "process_id": runtime.host_index,
            "cluster_detection_method": "deactivate",
        }
        if runtime.coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = runtime.coordinator
    # JAX's own preemption service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(**options)


def connect(runtime: RuntimeConfig) -> Topology:
    """Sets JAX up for a run. With several hosts, it must be called before anything else starts a backend."""
    if runtime.compile_cache:
        jax.config.update("jax_compilation_cache_dir", os.path.expanduser(runtime.compile_cache))
    if (runtime.distributed or runtime.coordinator) and not jax.distributed.is_initialized():
        _join_hosts(runtime)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the first host would find its programs there, which saves no time. And on JAX 0.12 the collectives
        # of a loaded program wait forever for those of a freshly compiled one.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    if runtime.attention == "fused" and (jax.default_backend() == "cpu" or runtime.dtype != "bfloat16"):
        raise InputError("runtime.attention=fused needs a GPU or a TPU, and runtime.dtype=bfloat16.")
    return Topology(jax.local_device_count(), jax.process_count(), jax.process_index())


def share_compile_cache(runtime: RuntimeConfig, run: epath.Path) -> None:
    """Moves a cache in the home folder to the run folder if there are several hosts, as only host 0 writes to it."""
    if jax.process_count() > 1 and runtime.compile_cache.startswith("~"):
        jax.config.update("jax_compilation_cache_dir", str(run / "compiled"))
        compilation_cache.reset_cache()


def from_every_host(value: int) -> list[int]:
    """Exchanges one number among the hosts. It returns once every host has called it."""
    if jax.process_count() == 1:
        return [value]
    return np.ravel(multihost_utils.process_allgather(np.int32(value))).tolist()


def wait_for_every_host() -> None:
    """Returns once every host has called it."""
    from_every_host(0)


@contextlib.contextmanager
def failing_together(problem: str) -> Iterator[None]:
    """Makes every host stop if one fails inside the block. The others would wait for it forever."""
    try:
        yield
    except Exception:
        from_every_host(1)
        raise
    if any(from_every_host(0)):
        raise InputError(f"{problem}. Its own message says why.")


def from_first_host(tree: Any) -> Any:
    """Gives every host the first one's arrays, since hosts with different processors may round differently."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Turns SIGTERM and Ctrl-C into a number to poll, inside the block. A second Ctrl-C stops at once."""
    received = 0

    def remember(number: int, frame: object) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    # Only the main thread may handle signals.
    watched = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    usual_handlers = {number: signal.signal(number, remember) for number in watched}
    try:
        yield lambda: received
    finally:
        for number, handler in usual_handlers.items():
            signal.signal(number, handler)
