"""Scores risks without labels on open data, beside floors that are fitted to each question with all its labels.

    python benchmarks/risks.py physionet data/physionet runs/physionet-0 runs/physionet-1 runs/physionet-2

The runs are seeds of one config, on the tables that the converter in examples/ wrote.
"""

import argparse
from pathlib import Path

import pandas as pd

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.risks import RiskCheck
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.tasks.cases import split_as_trained
from mpvaa_jax.tasks.study import Study

ICU_THRESHOLDS = (
    "creatinine > 2", "bun > 40", "lactate > 2", "platelets < 100", "hct < 25", "wbc > 15", "hr > 120", "map < 55",
    "temp > 38.5", "gcs < 9", "ph < 7.3", "na > 145", "glucose > 180", "k > 5",
)  # fmt: skip
NEW_CONDITIONS = 24


def commonest_new_conditions(study: Study, at: pd.DataFrame) -> list[str]:
    """Lists the codes that the most training patients first have after they are asked about."""
    cohort = study.cohort
    first = (
        cohort.events.groupby(["patient_id", "code"], observed=True)
        .time.min()
        .reset_index()
        .astype({"patient_id": str})
    )
    first = first.merge(at.astype({"patient_id": str}), on="patient_id", suffixes=("", "_asked"))
    is_new = (first.time > first.time_asked) & first.patient_id.isin(cohort.patient_ids[study.training])
    return first.code[is_new].value_counts().index[:NEW_CONDITIONS].tolist()


def questions_of(name: str, folder: Path, study: Study) -> tuple[pd.DataFrame, list[str], str]:
    """Gives a benchmark's times, events and duration."""
    cohort = study.cohort
    if name == "physionet":
        at = cohort.visits[["patient_id"]].assign(time=cohort.visits.start + 24 * 3600)
        return at, [f"lab/{threshold}" for threshold in ICU_THRESHOLDS], "24h"
    if name == "meps":
        at = read_queries(folder / "questions/year_ends.csv", cohort)
        return at, [*commonest_new_conditions(study, at), "visit/inpatient"], "365d"
    at = cohort.patients[["patient_id"]].assign(time=cohort.patients.observed_from)
    codes = sorted(key for key in cohort.events.code.cat.categories if key.startswith("diagnosis/"))
    return at, ["death", *codes], "5y"


def score(name: str, folder: Path, runs: list[Path], part: str, *, floors: bool = True) -> pd.DataFrame:
    """Gives a row for each question, with the mean over the runs."""
    cohort = mpvaa.read(folder)
    tables = []
    for run in runs:
        model = mpvaa.restore(run)
        study = Study(cohort, split_as_trained(model, cohort, model.config).to_numpy(), model.config, needs_codes=False)
        at, events, within = questions_of(name, folder, study)
        scores = RiskCheck(model, study, within, at).score(events, part, floors=floors and not tables)
        rows = {
            event: {"events": own["events"], "observed/expected": own["observed_to_expected"]["value"]}
            | {method: auroc["value"] for method, auroc in own["auroc"].items()}
            for event, own in scores.items()
        }
        tables.append(pd.DataFrame(rows).T)
    return pd.concat(tables).groupby(level=0, sort=False).mean()


def main() -> None:
    """Prints each question's scores, and their summary."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["physionet", "meps", "nafld"])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--no-floors", action="store_true")
    args = parser.parse_args()
    table = score(args.name, args.data, args.runs, args.part, floors=not args.no_floors)
    print(table.round(3).to_string())
    table = table.drop("visit/inpatient", errors="ignore")
    ratio = table.pop("observed/expected")
    print("Mean AUROC:", table.drop(columns="events").mean().round(4).to_dict())
    near = ratio.between(0.75, 1.33).sum()
    print(f"Observed over expected: median {ratio.median():.3f}, and {near} of {len(ratio)} from 0.75 to 1.33")


if __name__ == "__main__":
    main()
