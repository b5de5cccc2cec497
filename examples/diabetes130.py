"""Turns the public Diabetes 130-US Hospitals file into plain tables and a readmission label file.

    python examples/diabetes130.py diabetic_data.csv data/diabetes

The data: Clore, Cios, DeShazo and Strack 2014, UCI Machine Learning Repository, CC BY 4.0.
"""

import argparse
from pathlib import Path

import pandas as pd
from converting import write_tables

DEATH = ["11", "19", "20", "21"]
HOSPICE = ["13", "14"]


def convert(source: Path, out: Path) -> None:
    rows = pd.read_csv(source, dtype=str, keep_default_na=False)
    rows = rows.rename(columns={"patient_nbr": "patient_id", "encounter_id": "visit_id"})
    ids = rows[["patient_id", "visit_id"]]

    # The file has no dates. That encounter ids rise with time is an assumption.
    visits = ids.assign(
        start=rows.visit_id,
        age=rows.age.str.extract(r"(\d+)-(\d+)").astype(int).mean(axis=1),
        gender=rows.gender,
        type="inpatient",
        died=rows.discharge_disposition_id.isin(DEATH).astype(int),
    )
    diagnoses = rows.melt("visit_id", ["diag_1", "diag_2", "diag_3"], value_name="code").query("code != '?'")
    drugs = rows.melt("visit_id", rows.loc[:, "metformin":"metformin-pioglitazone"].columns, var_name="code")
    drugs = drugs.query("value != 'No'")
    codes = pd.concat(
        [diagnoses.assign(kind="diagnosis", system="ICD9"), drugs.assign(kind="medication", name=drugs.code)]
    )
    labs = rows.melt("visit_id", ["A1Cresult", "max_glu_serum"], var_name="item").query("value not in ['None', '']")
    # Every patient is labelled: keeping only those who return would select on the label.
    labels = ids.assign(label=(rows.readmitted == "<30").astype(int))[
        ~rows.discharge_disposition_id.isin(DEATH + HOSPICE)
    ]

    tables = {"visits": visits, "codes": codes[["visit_id", "kind", "system", "code", "name"]], "labs": labs}
    tables["readmitted"] = labels
    write_tables(tables, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="diabetic_data.csv, gzipped or not, or the folder that holds it")
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    args = parser.parse_args()
    found = sorted(args.source.glob("diabetic_data.csv*")) if args.source.is_dir() else [args.source]
    if not found or not found[0].is_file():
        parser.error(f"there is no diabetic_data.csv at {args.source}")
    try:
        convert(found[0], args.out)
    except FileExistsError as error:
        parser.error(str(error))
