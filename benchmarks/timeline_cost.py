"""What the `default` config costs on long outpatient records, and on one typical patient.

`growth` compares 100 with 1,000 visits a patient, in an epoch's steps and in embedding at every visit. The two sizes
share a vocabulary and a clock, so the network is the same, and each has rows that are sized for it.
`long` restores a model in a fresh process, reads 200 patients of 1,000 visits, and embeds them at every visit.
`one` embeds typical patients, one at a time. Time does not depend on the weights, so the models train for one epoch.
`codes` trains on the same visits with 200 codes and with 20,000, and compares the times of the whole runs.
"""

import argparse
import dataclasses
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from common import peak_gb, report, seconds

import mpvaa_jax as mpvaa
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.training.prefetch import prefetch
from mpvaa_jax.training.state import first_state, replicate
from mpvaa_jax.training.step import Stepper

PARTS = ("growth", "long", "one", "codes")
CODES = 2000
LAB_ITEMS = 30
CODES_A_VISIT = 5
LABS_A_VISIT = 3
MEAN_GAP_DAYS = 14
TYPICAL_VISITS = 10
TIMED_PATIENTS = 50


def zipf(rng: np.random.Generator, kinds: int, draws: int) -> np.ndarray:
    weights = 1 / np.arange(1, kinds + 1)
    return rng.choice(kinds, draws, p=weights / weights.sum())


def outpatient_tables(visit_counts: np.ndarray, kinds: int = CODES) -> dict[str, pd.DataFrame]:
    """The plain tables of patients with these numbers of visits, each on a day of its own."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(len(visit_counts)), visit_counts)
    visit = np.arange(len(patient))
    day = pd.Series(rng.geometric(1 / MEAN_GAP_DAYS, len(visit))).groupby(patient).cumsum().to_numpy()
    visits = {
        "patient_id": patient,
        "visit_id": visit,
        "start": (np.datetime64("1980-01-01") + day).astype(str),
        "age": rng.integers(18, 50, len(visit_counts))[patient] + day // 365,
        "gender": rng.choice(["F", "M"], len(visit_counts))[patient],
        "type": "outpatient",
    }

    # Each category of three characters has five codes, or ten, and the common codes are spread over the categories.
    letters = "EIJK" if kinds <= CODES else "ABCDEFGHIJKLMNOPQRST"
    a_category = 5 if kinds <= CODES else 10
    categories = [f"{letter}{number:02}" for letter in letters for number in range(100)]
    names = rng.permutation([f"{categories[number // a_category]}.{number % a_category}" for number in range(kinds)])
    code_visit = np.repeat(visit, 1 + rng.poisson(CODES_A_VISIT - 1, len(visit)))
    code = names[zipf(rng, kinds, len(code_visit))]
    codes = {"visit_id": code_visit, "kind": "diagnosis", "system": "ICD10", "code": code}

    lab_visit = np.repeat(visit, rng.poisson(LABS_A_VISIT, len(visit)))
    items = np.array([f"test {number}" for number in range(LAB_ITEMS)])
    value = rng.lognormal(size=len(lab_visit)).round(2)
    labs = {"visit_id": lab_visit, "item": items[zipf(rng, LAB_ITEMS, len(lab_visit))], "value": value}
    return {"visits": pd.DataFrame(visits), "codes": pd.DataFrame(codes), "labs": pd.DataFrame(labs)}


def outpatients(visit_counts: np.ndarray) -> mpvaa.Cohort:
    return mpvaa.Cohort.from_frames(**outpatient_tables(visit_counts))


def briefly_trained(cohort: mpvaa.Cohort, run: Path) -> mpvaa.Model:
    print(f"Training on {cohort}", file=sys.stderr)
    return mpvaa.train(cohort, "default", run, train={"epochs": 1, "min_steps": 0}, graph={"steps": 1})


def sized_for(model: mpvaa.Model, cohort: mpvaa.Cohort) -> mpvaa.Model:
    """The same network, with the rows that training on this cohort would have given it."""
    profile = model.recipe.measure(model.config, model.encode_cohort(cohort), np.ones(len(cohort), bool))
    return dataclasses.replace(model, profile=dataclasses.replace(profile, clock=model.profile.clock))


def epoch_runner(model: mpvaa.Model, cohort: mpvaa.Cohort) -> Callable[[], None]:
    """A function that packs and runs the first epoch's steps. Its first call compiles every shape."""
    topology = Topology(jax.local_device_count())
    # A model's own recipe is set for embedding, and has not the rows that its config trains with.
    recipe = recipe_class(model.config)(model.config, model.vocabulary, model.profile)
    feed = recipe.feed(model.encode_cohort(cohort), np.full(len(cohort), "train"), topology)
    phase = recipe.phases(feed.epoch_steps)[-1]
    stepper = Stepper(phase, model.config.seed)
    state = replicate(first_state(phase, model.params))
    sums = stepper.empty_accumulator(state)

    def run() -> None:
        nonlocal state, sums
        steps = range(feed.epoch_steps)
        works = prefetch(lambda step: feed.training_work(step, step), steps, model.config.runtime.prefetch)
        for step, work in enumerate(works):
            state, sums, _ = jax.block_until_ready(stepper.step(state, sums, work, step))

    return run


def growth(model: mpvaa.Model, patients: int, visits: int, repeats: int) -> dict[str, float]:
    sizes = (visits // 10, visits)
    jobs = {}
    for size in sizes:
        cohort = outpatients(np.full(patients, size))
        sized = sized_for(model, cohort)
        jobs["epoch", size] = epoch_runner(sized, cohort)
        jobs["embed", size] = functools.partial(sized.embed, cohort, at="visits")
    for job in jobs.values():
        job()
    times = pd.DataFrame([{name: seconds(job) for name, job in jobs.items()} for _ in range(repeats)]).median()

    results = {}
    for what in ("epoch", "embed"):
        results |= {f"{what}_seconds_{size}_visits": float(times[what, size]) for size in sizes}
        results[f"{what}_ratio"] = float(times[what, visits] / times[what, sizes[0]])
    return results


def embed_stored(folder: Path) -> dict[str, float]:
    """What the fresh process does. It uses no cache of cohorts or of compiled programs."""
    jax.config.update("jax_enable_compilation_cache", False)
    model = mpvaa.restore(folder / "long")
    cohort = mpvaa.read(folder / "records", cache=False)
    start = time.perf_counter()
    vectors = model.embed(cohort, at="visits")
    return {
        "long_vectors": len(vectors),
        "long_embed_seconds": time.perf_counter() - start,
        "long_cpu_seconds": time.process_time(),
        "long_peak_gb": peak_gb(),
    }


def long_records(folder: Path, patients: int, visits: int) -> dict[str, float]:
    (folder / "records").mkdir()
    for name, table in outpatient_tables(np.full(patients, visits)).items():
        table.to_csv(folder / "records" / f"{name}.csv", index=False)
    start = time.perf_counter()
    child = subprocess.run([sys.executable, __file__, "--child", folder], check=True, stdout=subprocess.PIPE)
    return {"long_process_seconds": time.perf_counter() - start} | json.loads(child.stdout)


def one_patient(folder: Path, patients: int) -> dict[str, float]:
    visit_counts = np.random.default_rng(0).geometric(1 / TYPICAL_VISITS, patients)
    cohort = outpatients(visit_counts)
    model = briefly_trained(cohort, folder / "typical")
    typical = np.argsort(np.abs(visit_counts - TYPICAL_VISITS), kind="stable")[:TIMED_PATIENTS]
    # A cohort keeps what it has worked out, so each is timed on its first use.
    warm_up, cohorts = ([cohort.select([str(number)]) for number in typical] for _ in range(2))
    for one in warm_up:
        model.embed(one)
    embed_times = [seconds(functools.partial(model.embed, one)) for one in cohorts]

    apply = jax.jit(model.apply)
    batches = [next(iter(model.batches(one))) for one in cohorts]
    jax.block_until_ready([apply(model.params, batch) for batch in batches])
    apply_times = [seconds(lambda batch=batch: apply(model.params, batch).block_until_ready()) for batch in batches]
    return {
        "one_targets": len(model.network.targets),
        "one_embed_ms": 1000 * float(np.median(embed_times)),
        "one_apply_ms": 1000 * float(np.median(apply_times)),
    }


def more_codes(folder: Path, patients: int) -> dict[str, float]:
    results = {}
    for kinds in (CODES // 10, CODES * 10):
        cohort = mpvaa.Cohort.from_frames(**outpatient_tables(np.full(patients, TYPICAL_VISITS), kinds))
        jax.clear_caches()
        results[f"train_seconds_{kinds}_codes"] = seconds(
            functools.partial(mpvaa.train, cohort, "default", folder / str(kinds), train={"epochs": 3})
        )
        results[f"known_of_{kinds}_codes"] = len(mpvaa.restore(folder / str(kinds)).vocabulary.codes) - 1
    few, _, many, _ = results.values()
    return results | {"codes_ratio": many / few}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--visits", type=int, default=1000, help="of a long record; a short one has a tenth")
    parser.add_argument("--train-patients", type=int, default=48, help="who give `growth` and `long` their model")
    parser.add_argument("--growth-patients", type=int, default=32)
    parser.add_argument("--long-patients", type=int, default=200)
    parser.add_argument("--typical-patients", type=int, default=3000, help="who give `one` its model")
    parser.add_argument("--code-patients", type=int, default=8000, help="whom `codes` trains on")
    parser.add_argument("--repeats", type=int, default=3, help="how often `growth` times each thing")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(embed_stored(args.child)))
        return

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "one" in args.parts:
            results |= one_patient(folder, args.typical_patients)
        if "codes" in args.parts:
            results |= more_codes(folder, args.code_patients)
        if "growth" in args.parts or "long" in args.parts:
            model = briefly_trained(outpatients(np.full(args.train_patients, args.visits)), folder / "long")
            results["targets"] = len(model.network.targets)
        if "growth" in args.parts:
            results |= growth(model, args.growth_patients, args.visits, args.repeats)
        if "long" in args.parts:
            results |= long_records(folder, args.long_patients, args.visits)
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
