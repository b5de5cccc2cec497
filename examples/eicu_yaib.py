"""Turns the hourly eICU tables of Yet Another ICU Benchmark into plain tables and a label file.

    python examples/eicu_yaib.py eicu-demo-yaib data/eicu

Each ICU stay of the `los` cohort is a patient with one visit, which starts on a made-up date. The row of an hour sums
up that hour, so it is known when the hour ends. `labels/death.csv` is death in the ICU, asked at hour 25 of the stays
in the `mortality24` cohort. examples/eicu_matches.csv matches the items with PhysioNet 2012's.

The data: van de Water et al., Yet Another ICU Benchmark, from the eICU Collaborative Research Database Demo, ODbL 1.0.
"""

import argparse
from pathlib import Path

import pandas as pd
from converting import write_tables

ADMISSION = pd.Timestamp("2000-01-01 08:30")
"""No whole hour after it is a midnight, which might stand for a whole day."""
HOUR = pd.Timedelta(hours=1)
HOURS_BEFORE_DEATH_IS_ASKED = 25


def convert(source: Path) -> dict[str, pd.DataFrame]:
    """Makes the plain tables, by name."""
    hours = pd.read_parquet(source / "los/dyn.parquet").rename(columns={"stay_id": "visit_id"})
    hours["time"] = ADMISSION + hours.time + HOUR
    stays = pd.read_parquet(source / "los/sta.parquet").rename(columns={"stay_id": "visit_id", "sex": "gender"})
    visits = stays[["visit_id", "age", "gender"]].assign(
        patient_id=stays.visit_id,
        start=ADMISSION,
        end=stays.visit_id.map(hours.groupby("visit_id").time.max()),
        type="inpatient",
    )
    measures = stays[["visit_id", "height", "weight"]].assign(time=ADMISSION)
    labs = pd.concat(table.melt(["visit_id", "time"], var_name="item").dropna() for table in (measures, hours))
    deaths = pd.read_parquet(source / "mortality24/outc.parquet").rename(columns={"stay_id": "patient_id"})
    deaths = deaths.assign(time=ADMISSION + HOURS_BEFORE_DEATH_IS_ASKED * HOUR, label=deaths.label.astype(int))
    return {"visits": visits, "labs": labs, "labels/death": deaths}


def main() -> None:
    """Converts the folder that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the folder that holds los/ and mortality24/")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    args = parser.parse_args()
    try:
        write_tables(convert(args.source), args.out)
    except (FileExistsError, FileNotFoundError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
