"""`default`, asked for the risk of each task that is an event, with no labels. The other tasks get the linear probe."""

import pandas as pd
from mpvaa_default import fit, trained
from protocol import FOLDER, SETTINGS, run

if __name__ == "__main__":
    model, cohort = trained()
    cases = pd.read_parquet(FOLDER / "cases.parquet")
    asked = cases[["patient_id", "time"]]
    tasks = [task for task in cases if any(sign in task for sign in "/<>")]
    risks = model.risk(cohort, [task if "/" in task else f"lab/{task}" for task in tasks], SETTINGS["within"], asked)
    run(lambda _: model.embed(cohort, asked).to_numpy(), fit, risks.set_axis(tasks, axis=1))
