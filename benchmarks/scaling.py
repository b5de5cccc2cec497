"""How an epoch's time grows with the patients, and what cohort-wide graphs take at the paper's size."""

import argparse
import contextlib
import tempfile
import time

import numpy as np
from common import peak_gb, report, seconds, synthetic

import mpvaa_jax as mpvaa
from mpvaa_jax.config import VIEWS
from mpvaa_jax.progress import Reporter, reporting
from mpvaa_jax.recipes.cohort_graph import fit_cohort_graph
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary


def second_epoch_seconds(cohort: mpvaa.Cohort) -> float:
    """With its validation and its checkpoints. The first epoch also compiles."""
    stamps = {}

    class Clock(Reporter):
        @contextlib.contextmanager
        def task(self, title, total):
            yield lambda done, status: stamps.update({(title, done / total): time.perf_counter()})

    with tempfile.TemporaryDirectory() as folder, reporting(Clock()):
        mpvaa.train(cohort, "sketch-demo", folder, train={"epochs": 2}, graph={"steps": 0})
    return stamps["Training", 1] - stamps["Training", 0.5]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["epoch", "graph"])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.what == "epoch":
        cohort = synthetic(2000)
        small, large = (second_epoch_seconds(cohort.select(cohort.patient_ids[:count])) for count in (200, 2000))
        results = {"seconds_200_patients": small, "seconds_2000_patients": large, "ratio": large / small}
    else:
        config, cohort, found = mpvaa.load_config("paper"), synthetic(7499), []
        everyone = np.ones(len(cohort), bool)
        encoded = encode(cohort, fit_vocabulary(cohort, everyone, config.views), config.views)
        took = seconds(lambda: found.append(fit_cohort_graph(encoded, everyone, VIEWS, width=500, steps=100, seed=0)))
        results = {"codes": len(found[0].tables), "seconds": took, "peak_gb": peak_gb()}
        results |= {f"held_out_auroc_{view}": value for view, value in found[0].auroc.items()}
    report(results, as_json=args.json)


if __name__ == "__main__":
    main()
