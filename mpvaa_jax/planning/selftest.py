"""Tries a machine: trains, saves, resumes, embeds and gives risks on generated records, and compares with the CPU."""

import contextlib
import resource
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import DataWarning, InputError, Interrupted, TrainingError
from mpvaa_jax.model.platforms import target_platform, tracing_for
from mpvaa_jax.planning.compiling import Step
from mpvaa_jax.planning.counting import count_operations, matmul_rate, sample_steps
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Feed, Topology
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder, library_versions
from mpvaa_jax.training.trainer import train_run

PATIENTS_A_BATCH = 12
"""The records have this many times `train.batch_size` patients."""
_EPOCHS = 3
_COMPARED_PATIENTS = 200
_QUESTION = ("visit/inpatient", "90d")
_FULL_PRECISION = 1e-3
_HALF_PRECISION = 5e-2
"""The relative errors that are allowed. An accelerator rounds the products of training, even in float32."""


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    """Names what was being done in any error. Doubts about the generated records would only distract."""
    reporter().say(f"The self-test is {doing}.")
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            yield
    except (InputError, Interrupted):
        raise
    except Exception as error:
        raise TrainingError(f"The self-test failed while {doing}: {type(error).__name__}: {error}") from error


def _compared(what: str, here: Any, reference: Callable[[], Any], tolerance: float) -> float:
    """Gives the distance of some arrays from the CPU's, as a share of their length, and refuses one too large."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]), tracing_for("cpu"):
        expected = reference()
    found, wanted = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (here, expected))
    error = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
    if not error <= tolerance:
        raise ArithmeticError(f"the {what} differ from the CPU's by {error:.2g}, and {tolerance:g} is allowed.")
    return error


def _gradient_error(model: Model, config: Config, feed: Feed) -> float:
    """Compares the gradients of one row with those in float32."""
    row = jax.tree.map(lambda leaf: leaf[0, 0], feed.training_work(0, 0).rounds[0].batch)
    params = jax.device_get(model.params)

    def gradients(config: Config) -> Any:
        phase = recipe_class(config)(config, model.vocabulary, model.profile).phases(feed.epoch_steps)[-1]
        trained = {name: weights for name, weights in params.items() if phase.trains(name)}

        def loss(trained: Any, others: Any, row: Any) -> Any:
            return sum(phase.row_losses(others | trained, row, None).values())

        return jax.jit(jax.grad(loss))(trained, params, row)

    is_exact = jax.default_backend() == "cpu" and config.runtime.dtype == "float32"
    in_float32 = config.replace({"runtime.dtype": "float32", "runtime.attention": "auto"})
    tolerance = _FULL_PRECISION if is_exact else _HALF_PRECISION
    return _compared("gradients", gradients(config), lambda: gradients(in_float32), tolerance)


def _output_errors(model: Model, cohort: Cohort) -> dict[str, float]:
    some = cohort.select(cohort.patient_ids[:_COMPARED_PATIENTS])
    on_cpu = model.with_params(jax.device_get(model.params))
    vectors = model.embed(some).to_numpy()
    errors = {"vectors": _compared("vectors", vectors, lambda: on_cpu.vectors(on_cpu.batches(some)), _FULL_PRECISION)}
    if model.recipe.gives_risks:
        risks = model.risk(some, *_QUESTION).to_numpy()
        errors["risks"] = _compared("risks", risks, lambda: on_cpu.risk(some, *_QUESTION).to_numpy(), _FULL_PRECISION)
    return errors


def _speed(model: Model, config: Config, feeds: list[Feed], events_a_second: float) -> dict[str, float]:
    sample = sample_steps(feeds, feeds[0].epoch_steps)
    step = Step(config, model.vocabulary, model.profile, feeds[0].epoch_steps, sample.rows)
    counts = count_operations(step, sample, target_platform())
    useful_rate = counts["flops_a_step"] * counts["useful_share"] * events_a_second / sample.events
    rate = matmul_rate(config.runtime.dtype)
    speed = {"events_per_second": events_a_second, "fill": sample.fill, "matmul_flops_per_second": rate}
    return speed | {"useful_share_of_matmul_rate": useful_rate / rate}


def self_test(cohort: Cohort, config: Config, run: RunFolder, topology: Topology) -> dict[str, Any]:
    """Works out the figures that docs/accelerators.md explains, or raises TrainingError. Every host calls it."""
    with stage("training and saving"):
        first = train_run(cohort, config.replace({"train.epochs": 1, "train.min_steps": 0}), run, store_vectors=False)
    with stage("resuming"):
        model = train_run(cohort, config.replace({"train.epochs": _EPOCHS, "train.min_steps": 0}), run)
        epochs = [record for record in run.log() if "validation_loss" in record]
        losses = [record["validation_loss"] for record in epochs]
        if len(epochs) != _EPOCHS or epochs[0]["step"] != first.step or not losses[-1] < losses[0]:
            raise ArithmeticError(f"the validation loss should fall over {_EPOCHS} epochs, and was {losses}.")
    with stage("embedding and giving risks"):
        errors = _output_errors(model, cohort)
    with stage("checking the gradients"):
        config = config.replace({"model.views": model.config.model.views})
        recipe = recipe_class(config)(config, model.vocabulary, model.profile)
        encoded = model.encode_cohort(cohort)
        parts = cohort.patient_ids.map(run.parts).to_numpy()
        feeds = [recipe.feed(encoded, parts, replace(topology, host=host)) for host in range(topology.hosts)]
        errors["gradients"] = _gradient_error(model, config, feeds[0])
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    with stage("measuring the devices"):
        speed = _speed(model, config, feeds, epochs[-1]["tokens_per_second"])
    return {
        "device": jax.local_devices()[0].device_kind,
        "devices": topology.devices * topology.hosts,
        "hosts": topology.hosts,
        "dtype": config.runtime.dtype,
        "versions": library_versions(),
        "validation_losses": losses,
        "errors": errors,
        **speed,
        "device_memory_bytes": max(peaks),
        "host_memory_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }
