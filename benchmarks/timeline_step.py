"""A training step of `default` against the same model in PyTorch, on the same packed rows.

Both sides get their rows ready-made, train with dropout, clip the gradient and take a step of AdamW. They take turns,
and the figure is the ratio of their median times. First it checks that they give the same loss from the same weights.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable

import jax
import numpy as np
from common import report, seconds, synthetic

import mpvaa_jax as mpvaa
from mpvaa_jax.config import parse_settings
from mpvaa_jax.planning.compiling import Step
from mpvaa_jax.planning.counting import count_operations, matmul_rate, sample_steps
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Phase, Topology, Work
from mpvaa_jax.training.state import first_state, replicate
from mpvaa_jax.training.step import Stepper


def jax_steps(model: mpvaa.Model, phase: Phase, works: list[Work]) -> Callable[[], None]:
    stepper = Stepper(phase, model.config.seed)
    state = replicate(first_state(phase, model.params))
    sums = stepper.empty_accumulator(state)

    def run() -> None:
        nonlocal state, sums
        for step, work in enumerate(works):
            state, sums, _ = jax.block_until_ready(stepper.step(state, sums, work, step))

    return run


def torch_steps(model: mpvaa.Model, works: list[Work], expected_loss: float) -> Callable[[], None]:
    import torch
    from torch_timeline import TorchTimeline, as_tensors

    # Without this, tiny gradients would send PyTorch down the processor's slow path. XLA does the same.
    torch.set_flush_denormal(True)
    rival = TorchTimeline(model.network, model.params)
    train = model.config.train
    optimizer = torch.optim.AdamW(rival.parameters(), train.learning_rate, weight_decay=train.weight_decay, fused=True)
    steps = [[as_tensors(jax.tree.map(lambda x: x[0, 0], rows.batch)) for rows in work.rounds] for work in works]

    def loss(row, work: Work, mix: torch.Tensor) -> torch.Tensor:
        return sum(value / max(work.totals[name], 1) for name, value in rival(row, mix).items())

    rival.eval()
    found = sum(loss(row, works[0], torch.full(row.inputs.index.shape, 0.5)).item() for row in steps[0])
    if abs(found - expected_loss) > 1e-4 * expected_loss:
        sys.exit(f"The two models differ: a loss of {expected_loss} in JAX and {found} in PyTorch.")
    rival.train()

    def run() -> None:
        for rows, work in zip(steps, works, strict=True):
            optimizer.zero_grad()
            for row in rows:
                loss(row, work, torch.rand(len(row.inputs.index))).backward()
            torch.nn.utils.clip_grad_norm_(rival.parameters(), train.clip_norm)
            optimizer.step()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of records; without one, 2,000 synthetic patients")
    parser.add_argument("--config", default="default")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-torch", action="store_true", help="leave out the PyTorch baseline, which runs on the CPU")
    parser.add_argument("--set", nargs="+", default=[], metavar="section.key=value")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    cohort = mpvaa.read(args.data) if args.data else synthetic(2000)
    config = mpvaa.load_config(args.config, train={"epochs": 1}).replace(parse_settings(args.set))
    with tempfile.TemporaryDirectory() as folder:
        model = mpvaa.train(cohort, config, folder)
    config = model.config

    recipe = recipe_class(config)(config, model.vocabulary, model.profile)
    feed = recipe.feed(model.encode_cohort(cohort), np.full(len(cohort), "train"), Topology(1))
    phase = recipe.phases(feed.epoch_steps)[-1]
    works = [feed.training_work(step, step) for step in range(args.steps)]
    jobs = {"jax": jax_steps(model, phase, works)}
    if not args.no_torch:
        loss = sum(Stepper(phase, config.seed).score(replicate(model.params), works[:1]).values())
        jobs["torch"] = torch_steps(model, works, loss)
    for job in jobs.values():
        job()
    turns = [{name: seconds(job) for name, job in jobs.items()} for _ in range(args.repeats)]
    results = {f"{name}_step_ms": 1000 * float(np.median([turn[name] for turn in turns])) / args.steps for name in jobs}
    if not args.no_torch:
        results["vs_torch"] = results["torch_step_ms"] / results["jax_step_ms"]
    sample = sample_steps([feed], args.steps)
    step = Step(config, model.vocabulary, model.profile, feed.epoch_steps, sample.rows)
    counts = count_operations(step, sample, jax.default_backend())
    useful_rate = counts["flops_a_step"] * counts["useful_share"] / (results["jax_step_ms"] / 1000)
    results["matmul_share"] = useful_rate / matmul_rate(config.runtime.dtype)
    results |= {"targets": len(model.network.targets), "device": jax.devices()[0].device_kind}
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
