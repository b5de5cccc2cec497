"""Takes models to another site, and scores them as they are, adapted, and beside what that site could train alone.

    python benchmarks/sites.py meps data/panel21 runs/ccs-0 runs/ccs-1 runs/ccs-2 --out runs/sites --names icd10cm.csv
    python benchmarks/sites.py eicu data/eicu runs/physionet-0 runs/physionet-1 runs/physionet-2 --out runs/sites

The runs are seeds of one config at home. Finished runs under --out are used again.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from risks import ICU_THRESHOLDS, commonest_new_conditions

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.floors.summaries import summaries_for_boosting
from mpvaa_jax.evaluation.methods import of_run
from mpvaa_jax.evaluation.risks import RiskCheck
from mpvaa_jax.evaluation.scoring import Scorer
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.splits import split_patients
from mpvaa_jax.tasks.choosing import select_tasks
from mpvaa_jax.tasks.study import Study

LOCAL_PEOPLE = 1000
ENCODER = "Xenova/all-MiniLM-L6-v2"
ICU_MATCHES = Path(__file__).parent.parent / "examples" / "eicu_matches.csv"
ICU_SPLIT = {"fractions": (0.4, 0.1, 0.5)}
"""The demo is small, so half of it is for the test."""


def study_of(cohort: mpvaa.Cohort, config: mpvaa.Config) -> Study:
    """Splits a site's patients as its runs do."""
    return Study(cohort, split_patients(cohort, config.split).to_numpy(), config, needs_codes=False)


def risk_rows(
    model: mpvaa.Model, study: Study, events: list[str], within: str, at: pd.DataFrame, *, floors: bool = False
) -> list[dict[str, object]]:
    """Scores the events that a model can be asked about. The rows of the floors name their own method."""
    askable = []
    for event in events:
        try:
            model.questions(event, within)
            askable.append(event)
        except mpvaa.InputError as error:
            print(error)
    rows: list[dict[str, object]] = []
    for event, own in RiskCheck(model, study, within, at).score(askable, floors=floors).items():
        aurocs = {name: auroc["value"] for name, auroc in own["auroc"].items()}
        rows.append({"event": event, "auroc": aurocs.pop("mpvaa"), "ratio": own["observed_to_expected"]["value"]})
        rows += [{"event": event, "auroc": auroc, "method": name} for name, auroc in aurocs.items()]
    return rows


def meps(folder: Path, runs: list[Path], out: Path, names: str) -> list[dict[str, object]]:
    """Goes from CCS to ICD-10. The adapted models see `LOCAL_PEOPLE`, and the local one and the floors see all."""
    cohorts = {
        "letters": mpvaa.read(folder, names=names),
        "encoder": mpvaa.read(folder, names=names, name_encoder=ENCODER),
    }
    unnamed = mpvaa.read(folder)
    study = study_of(unnamed, mpvaa.Config())
    at = read_queries(folder / "questions/year_ends.csv", unnamed)
    events = ["visit/inpatient", *commonest_new_conditions(study, at)]
    rows = []
    for seed, run in enumerate(runs):
        few = np.random.default_rng(seed).choice(unnamed.patient_ids[study.parts != "test"], LOCAL_PEOPLE, False)
        train = functools.partial(mpvaa.train, seed=seed)
        models = {"local": (train(unnamed, out=out / f"meps-local-{seed}"), unnamed)}
        for way, cohort in ({"no names": unnamed} | cohorts).items():
            models[f"as it is, {way}"] = mpvaa.restore(run), cohort
            place = out / f"meps-{way.replace(' ', '-')}-{seed}"
            models[f"adapted, {way}"] = train(cohort.select(few), out=place, train={"init_from": str(run)}), cohort
        for method, (model, cohort) in models.items():
            asked = events[:1] if method.startswith("as it is") else events
            floors = method == "local" and not seed
            own = risk_rows(model, study_of(cohort, study.config), asked, "365d", at, floors=floors)
            rows += [{"method": method} | row for row in own]
    return rows


def eicu(folder: Path, runs: list[Path], out: Path) -> list[dict[str, object]]:
    """Goes from PhysioNet 2012 to eICU. Death is a label, as PhysioNet's records hold none, so it takes a probe."""
    cohort = mpvaa.read(folder, matches=str(ICU_MATCHES))
    config = mpvaa.load_config("default", split=ICU_SPLIT)
    at = cohort.visits[["patient_id"]].assign(time=cohort.visits.start + 24 * 3600)
    events = [f"lab/{threshold}" for threshold in ICU_THRESHOLDS if not threshold.startswith("gcs")]
    study = study_of(cohort, config)
    (death,), _ = select_tasks(study, [], folder / "labels/death.csv")
    scorer = Scorer(study, death)
    boosted = scorer.vectors(summaries_for_boosting(study)(death.cuts), boosted=True)
    rows = [{"method": "summaries-gbm", "event": "death", "auroc": boosted["metrics"]["auroc"][0]}]
    for seed, run in enumerate(runs):
        train = functools.partial(mpvaa.train, cohort, config, seed=seed)
        models = {
            "local": train(out / f"eicu-local-{seed}"),
            "as it is": mpvaa.restore(run),
            "adapted": train(out / f"eicu-adapted-{seed}", train={"init_from": str(run)}),
        }
        for method, model in models.items():
            own = risk_rows(model, study, events, "24h", at, floors=method == "local" and not seed)
            vectors = of_run(model, study_of(cohort, config))(death.cuts)
            own.append({"event": "death", "auroc": scorer.vectors(vectors)["metrics"]["auroc"][0]})
            rows += [{"method": method} | row for row in own]
    return rows


def main() -> None:
    """Prints each question's AUROC, and a summary of the questions that every method which was asked them answers."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["meps", "eicu"])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--names", default="", help="for meps: the titles of ICD-10-CM")
    args = parser.parse_args()
    benchmark = eicu if args.name == "eicu" else functools.partial(meps, names=args.names)
    rows = pd.DataFrame(benchmark(args.data, args.runs, args.out))
    by_question = rows.groupby(["event", "method"], sort=False).mean()
    print(by_question.auroc.unstack(sort=False).round(3).to_string())
    is_alone = by_question.index.get_level_values("event").isin(["death", "visit/inpatient"])
    print(by_question[is_alone].round(3).to_string())
    shared = by_question[~is_alone].unstack()
    shared = shared[shared.auroc.notna().all(axis=1)]
    ratio = shared.ratio.dropna(axis=1)
    near = ((ratio >= 0.75) & (ratio <= 1.33)).sum()
    summary = {"mean AUROC": shared.auroc.mean(), "median observed/expected": ratio.median(), "0.75 to 1.33": near}
    print(f"Of {len(shared)} questions:\n{pd.DataFrame(summary).round(3).to_string()}")


if __name__ == "__main__":
    main()
