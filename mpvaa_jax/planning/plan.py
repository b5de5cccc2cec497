"""Works out a run's size, how full its rows are, and whether the hosts can keep the devices busy."""

import dataclasses
import math
import time
from typing import Any

import jax

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.planning.chips import CHIPS, Chip, parse_topology
from mpvaa_jax.planning.compiling import Estimate, Step, check_compiler, compile_for, estimate
from mpvaa_jax.planning.counting import Sample, count_operations, sample_steps
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Feed, Recipe, Topology
from mpvaa_jax.records import Cohort
from mpvaa_jax.training.prefetch import packers, worker_count
from mpvaa_jax.training.start import prepare

_SAMPLED_STEPS = 32
_USUAL_CHIP = "v5e"
_GOOD_FILL = 0.85
_FEED_MARGIN = 2.0
"""A host should pack this many times what its devices take, as it has other work too."""


def _seconds_to_feed(feed: Feed, config: Config) -> float:
    """Times how long one host takes to pack a step, once its workers have started."""
    warm_up = 2 * (config.runtime.prefetch + worker_count(feed, config.runtime))
    started = time.perf_counter()
    with packers(feed, config.runtime) as pack:
        works = pack(lambda step, run: feed.training_work(step, step, run), range(warm_up + 2 * _SAMPLED_STEPS))
        for step, _ in enumerate(works, 1):
            if step == warm_up:
                started = time.perf_counter()
        seconds = time.perf_counter() - started
    return seconds / (2 * _SAMPLED_STEPS)


def _count(params: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def _sizes(recipe: Recipe, feed: Feed, sample: Sample) -> dict[str, Any]:
    shapes = recipe.param_shapes()
    phases = recipe.phases(feed.epoch_steps)
    return {
        "parameters": _count(shapes),
        "trained_parameters": _count([weights for name, weights in shapes.items() if phases[-1].trains(name)]),
        "training_patients": feed.patients,
        "steps_an_epoch": feed.epoch_steps,
        "steps": phases[-1].steps.stop,
        "row_shape": feed.row_shape(),
        "rounds_a_step": sample.rounds,
        "events_a_step": round(sample.events),
        "fill": sample.fill,
    }


def _memory(of_round: Estimate, of_update: Estimate, plan: dict[str, Any]) -> int:
    """The optimizer's two moments and the average of the weights stay on the chip while a round runs."""
    return max(of_round.memory_bytes + 3 * 4 * plan["trained_parameters"], of_update.memory_bytes)


def _compiled_costs(step: Step, topology: str, chip: Chip, plan: dict[str, Any]) -> dict[str, Any]:
    rounds = plan["rounds_a_step"]
    reporter().say(f"Compiling the step for {topology}, which can take several minutes.")
    of_round, of_update = compile_for(step, topology)
    flops = rounds * of_round.flops + of_update.flops
    cycles = rounds * of_round.cycles + of_update.cycles
    seconds = max(cycles / chip.hertz, flops / chip.flops)
    return {
        "topology": topology,
        "device_memory_bytes": _memory(of_round, of_update, plan),
        "estimated_step_seconds": seconds,
        "estimated_run_seconds": seconds * plan["steps"],
        "estimated_attention_share": rounds * of_round.attention_cycles / max(cycles, 1),
        "estimated_share_of_peak": flops / chip.flops / seconds,
    }


def _advice(plan: dict[str, Any], config: Config, chip: Chip, feed_seconds: float) -> list[str]:
    """Says what to change if the devices would idle."""
    advice = []
    if plan["fill"] < _GOOD_FILL:
        changes = ["raise train.batch_size", "lower views.max_tokens", "use fewer devices"]
        if config.recipe == "timeline" and not config.timeline.even_steps:
            changes.insert(0, "set timeline.even_steps=true")
        advice.append(
            f"Rows are {plan['fill']:.0%} full, and the rest is padding. To fill them, {', or '.join(changes)}."
        )
    step_seconds = plan.get("estimated_step_seconds", plan["fastest_step_seconds"])
    workers = math.ceil(_FEED_MARGIN * plan["feed_workers"] * feed_seconds / step_seconds)
    if workers > plan["feed_workers"]:
        remedy = f"Set runtime.workers={workers} on hosts with that many cores, or widen the model."
        if config.recipe != "timeline":
            remedy = "The history network packs on one thread, so widen the model, or use the timeline network."
        advice.append(
            f"Here a host packs a step in {feed_seconds * 1000:.1f} ms, and the chips may need as little as "
            f"{step_seconds * 1000:.1f} ms for it. {remedy}"
        )
    if plan["device_memory_bytes"] > chip.memory_bytes:
        advice.append("The step does not fit a chip's memory. Lower runtime.row_tokens, or set runtime.remat=true.")
    if config.runtime.dtype != "bfloat16":
        advice.append("Set runtime.dtype=bfloat16, which is what the chips' matrix units are built for.")
    return advice


def check_devices(devices: int | None, hosts: int | None, topology: str) -> tuple[Chip, int, int]:
    """Gives the kind of chip and the numbers of devices and hosts, which by default are those of a TPU slice."""
    kind, chips = parse_topology(topology) if topology else (_USUAL_CHIP, 1 if devices is None else devices)
    if devices not in (None, chips):
        raise InputError(f"--topology {topology} has {chips} chips, and --devices says {devices}.")
    hosts = CHIPS[kind].hosts_for(chips) if hosts is None else hosts
    if chips < 1 or hosts < 1 or chips % hosts:
        raise InputError(f"{chips} devices cannot be shared equally among {hosts} hosts. Check --devices and --hosts.")
    if topology:
        check_compiler()
    return CHIPS[kind], chips, hosts


def plan_run(
    cohort: Cohort, config: Config, devices: int | None = None, hosts: int | None = None, topology: str = ""
) -> dict[str, Any]:
    """Works out the figures that docs/accelerators.md explains. It trains nothing, and writes no run folder."""
    chip, devices, hosts = check_devices(devices, hosts, topology)
    recipe_type = recipe_class(config)
    start = prepare(cohort.whole() if recipe_type.needs_codes else cohort, config)
    config = start.config
    recipe = recipe_type(config, start.encoded.vocabulary, start.profile)
    parts = start.parts.to_numpy()[: len(cohort)]
    reporter().say("Packing the first steps.")
    feeds = [recipe.feed(start.encoded, parts, Topology(devices // hosts, hosts, host)) for host in range(hosts)]
    sample = sample_steps(feeds, _SAMPLED_STEPS)
    feed_seconds = _seconds_to_feed(feeds[0], config)

    step = Step(config, start.encoded.vocabulary, start.profile, feeds[0].epoch_steps, sample.rows)
    counts = count_operations(step, sample, "tpu")
    plan = {"devices": devices, "hosts": hosts, **_sizes(recipe, feeds[0], sample)}
    plan |= {
        "feed_workers": worker_count(feeds[0], config.runtime),
        "feed_events_per_second": round(sample.events / hosts / feed_seconds),
        **counts,
        "fastest_step_seconds": counts["flops_a_step"] / chip.flops,
    }
    if topology:
        plan |= _compiled_costs(step, topology, chip, plan)
    else:
        reporter().say("Compiling the step for this CPU, to count its memory.")
        dense = dataclasses.replace(step, config=config.replace({"runtime.attention": "dense"}))
        of_round, of_update = map(estimate, dense.traced(jax.devices("cpu")[:1], "tpu"))
        plan["device_memory_bytes"] = _memory(of_round, of_update, plan)
    return plan | {"advice": _advice(plan, config, chip, feed_seconds)}
