"""A training step at the `paper` config's sizes, against the same model in PyTorch, on the same patients.

`vs_padded` pads each batch to its longest history. `vs_tuned` sorts the same patients by length, pads
by about a tenth, and runs the head on real tokens only. Both add gradients up over pieces of a batch,
which keeps them in memory. PyTorch's inputs are prepared before its clock starts; ours are not.

Our encoders compute equal tokens once, and PyTorch's compute each. `matmul_share` takes no credit for
the work that this saves, and `--unmerged` adds the same figures for our step with it turned off.
"""

import argparse
import sys
import time

import jax
import numpy as np
from common import report, seconds, synthetic

import mpvaa_jax as mpvaa
from mpvaa_jax.config import parse_settings
from mpvaa_jax.planning.counting import matmul_rate
from mpvaa_jax.recipes.history.feed import HistoryFeed
from mpvaa_jax.recipes.history.histories import TABLES, build_histories
from mpvaa_jax.recipes.history.initial import random_params
from mpvaa_jax.recipes.history.layouts import HistoryProfile
from mpvaa_jax.recipes.history.phases import plan_phases
from mpvaa_jax.recipes.history.recipe import HistoryRecipe
from mpvaa_jax.recipes.history.sampler import Sampler
from mpvaa_jax.recipes.protocol import Phase, Round, Topology
from mpvaa_jax.training.prefetch import prefetch
from mpvaa_jax.training.state import first_state, replicate
from mpvaa_jax.training.step import Stepper
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.visit_tokens import token_bounds
from mpvaa_jax.views.vocabulary import fit_vocabulary

PIECE_TOKENS = 4096


def useful_flops(tokens: np.ndarray, encoded: np.ndarray, config: mpvaa.Config, codes: int) -> float:
    """Matmuls of real tokens, forward and backward, with attention inside each patient and causal where it is.

    For each patient, the decoder reads `tokens` and the encoders `encoded`.
    """
    d, layers, inner = config.model.width, config.model.layers, 2 * config.model.feedforward

    def dense(square_matrices: int) -> int:
        # The graph is frozen, so a stack's first three projections need no gradient for their input.
        return d * d * (6 * layers * square_matrices - 2 * 3)

    encoders = 3 * (dense(4 + inner) * encoded + 12 * d * layers * encoded**2)
    decoder = (dense(8 + inner) + 6 * d * codes) * tokens + 12 * d * layers * tokens * (tokens + 1)
    return float((encoders + decoder).sum())


def jax_seconds(phase: Phase, params, feed: HistoryFeed, batches: list[Cuts], config) -> tuple[float, float]:
    """The time of the steps, and how much of it went on waiting for input."""
    stepper = Stepper(phase, config.seed)
    state = replicate(first_state(phase, params))
    sums = stepper.empty_accumulator(state)
    works = [feed.work(cuts) for cuts in batches]
    one_of_each_shape = {shape_of(rows): rows for work in works for rows in work.rounds}
    warm_up = works[0]._replace(rounds=list(one_of_each_shape.values()))
    state, sums, _ = jax.block_until_ready(stepper.step(state, sums, warm_up, phase.steps.start))
    start = ready = time.perf_counter()
    waited = 0.0
    prefetched = prefetch(lambda step: feed.work(batches[step]), range(len(batches)), config.runtime.prefetch)
    for step, work in enumerate(prefetched, phase.steps.start):
        waited += time.perf_counter() - ready
        state, sums, step_report = stepper.step(state, sums, work, step)
        jax.block_until_ready(step_report)
        ready = time.perf_counter()
    return ready - start, waited


def shape_of(rows: Round) -> str:
    return str(jax.tree.map(np.shape, rows))


def torch_seconds(model, batches, *, tuned: bool) -> float:
    import torch

    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def pieces(batch):
        while batch:
            length = len(batch[0].code) if tuned else longest
            alike = sum(not tuned or len(p.code) >= 0.8 * length for p in batch)
            count = max(1, min(alike, PIECE_TOKENS // length))
            yield batch[:count], length
            batch = batch[count:]

    if tuned:
        everyone, size = (
            sorted((p for batch in batches for p in batch), key=lambda p: -len(p.code)),
            len(batches[0]),
        )
        batches = [everyone[first : first + size] for first in range(0, len(everyone), size)]
    for batch in [batches[0][:2], None, *batches]:
        if batch is None:  # The warm-up is over.
            start = time.perf_counter()
            continue
        longest, tokens = max(len(p.code) for p in batch), sum(len(p.code) for p in batch)
        optimizer.zero_grad()
        for piece, length in pieces(batch):
            (model(piece, torch.rand(len(piece)), length, head_on_real=tuned) / tokens).backward()
        optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    parser.add_argument("--patients", type=int, default=7499)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--unmerged", action="store_true", help="also time our step with every token encoded")
    parser.add_argument("--no-torch", action="store_true", help="leave out the PyTorch baseline, which runs on the CPU")
    parser.add_argument("--set", nargs="+", default=[], metavar="section.key=value")
    args = parser.parse_args()
    if not args.no_torch:
        try:
            import torch
            from torch_mpvaa import Patient, TorchMPVAA
        except ImportError:
            parser.error("PyTorch is missing: pip install -e '.[bench]', or pass --no-torch")

    config, cohort = mpvaa.load_config("paper").replace(parse_settings(args.set)), synthetic(args.patients)
    everyone = np.ones(len(cohort), bool)
    encoded = encode(cohort, fit_vocabulary(cohort, everyone, config.views), config.views)
    sampler = Sampler(encoded, everyone, config)
    profile = HistoryProfile.measure(encoded, sampler.cuts, everyone, graphs=True)
    recipe = HistoryRecipe(config, encoded.vocabulary, profile)
    feed = recipe.feed(encoded, np.full(len(cohort), "train"), Topology(jax.local_device_count()))
    network = recipe.network
    params = random_params(network, feed.layout)
    phase = recipe.phases(sampler.steps)[-1]

    real, shapes, padded = 0.0, set(), 0
    for step in range(sampler.steps):
        work = feed.work(sampler.step(step))
        shapes |= set(map(shape_of, work.rounds))
        real, padded = real + work.tokens, padded + sum(rows.batch.code.size for rows in work.rounds)

    print("Timing JAX", file=sys.stderr)
    few, steps = sampler.step(0)[:4], [sampler.step(step) for step in range(args.batches)]
    loss = sum(Stepper(phase, config.seed).score(replicate(params), [feed.work(few)]).values())
    ours, waited = jax_seconds(phase, params, feed, steps, config)
    rate, times = matmul_rate(config.runtime.dtype) * jax.local_device_count(), {"": ours}
    if args.unmerged:
        unmerged = plan_phases(network.clone(merge=False), sampler.steps)[1]
        times["unmerged_"], _ = jax_seconds(unmerged, params, feed, steps, config)
    sizes = np.concatenate([build_histories(encoded, cuts).sizes for cuts in steps])
    lengths, groups = (sizes[:, TABLES.index(table)] for table in ("tokens", "groups"))
    tokens_encoded = {"": groups if network.merges() else lengths, "unmerged_": lengths}
    flops = {way: useful_flops(lengths, own, config, network.codes) for way, own in tokens_encoded.items()}

    model = mpvaa.Model(config, encoded.vocabulary, profile, jax.device_put(params), 0)
    one, many = cohort.select(cohort.patient_ids[:1]), cohort.select(cohort.patient_ids[:128])
    model.embed(one)
    results = {
        "tokens_per_second": lengths.sum() / ours,
        "matmul_gflops": rate / 1e9,
        **{f"{way}matmul_share": flops[way] / took / rate for way, took in times.items()},
        "padding_share": float(1 - real / padded),
        "input_wait_share": waited / ours,
        "training_shapes": len(shapes),
        "embed_patients_per_second": len(many) / seconds(lambda: model.embed(many)),
        "embed_one_patient_seconds": min(seconds(lambda: model.embed(one)) for _ in range(3)),
        "device": jax.devices()[0].device_kind,
    }
    if not args.no_torch:
        print("Timing PyTorch", file=sys.stderr)

        def patients(cuts):
            return [Patient.of(build_histories(encoded, cuts[n : n + 1]).columns) for n in range(len(cuts))]

        # Without this, tiny gradients would send PyTorch down the processor's slow path. XLA does the same.
        torch.set_flush_denormal(True)
        rival, batches = (
            TorchMPVAA(params, config.model.heads),
            [patients(cuts) for cuts in steps],
        )
        sizes = token_bounds(encoded, few)
        theirs = (
            rival(patients(few), torch.full((len(few),), 0.5), int(sizes.max()), head_on_real=False).item()
            / sizes.sum()
        )
        if abs(theirs - loss) > 1e-4 * loss:
            sys.exit(f"The two models differ: a loss of {loss} in JAX and {theirs} in PyTorch.")
        results["loss_difference"] = f"{abs(theirs - loss):.1e}"
        for name in ("tuned", "padded"):
            took = torch_seconds(rival, batches, tuned=name == "tuned")
            results |= {f"{way}vs_{name}": took / own for way, own in times.items()}
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
