"""MEDS-Tab: its own commands aggregate over windows that suit the data, and Optuna tunes XGBoost on the result.

The search runs in this process, which is cheaper than `meds-tab-model`, since that loads the features for each trial.
It has MEDS-Tab's 20 trials. Its ranges leave out the slowest rates, add a share of columns, and allow smaller leaves.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import xgboost
from MEDS_tabular_automl import generate_summarized_reps, generate_ts_features
from MEDS_tabular_automl.utils import load_matrix
from protocol import FOLDER, SETTINGS, run
from scipy import sparse
from sklearn.metrics import roc_auc_score

AGGREGATES = ["code/count", "value/sum", "value/min", "value/max"]
PATIENTS_A_SHARD = 4000
TRIALS = 20


def mend():
    """Mends three lines of version 0.2.0 in its own environment, without which it would be a straw man.

    It looks for codes among the names of features, which have a suffix, and so drops every value. Its extremes all go
    to the first row, and count a missing value as 0.
    """
    mended = [(generate_ts_features, ".is_in(ts_columns))", ".is_in(list(column_to_int)))")]
    mended += [
        (generate_summarized_reps, f".{extreme}(axis=0)", f".{extreme}(axis=0, explicit=True).toarray().ravel()")
        for extreme in ("min", "max")
    ]
    for module, before, after in mended:
        source = Path(module.__file__)
        source.write_text(source.read_text().replace(before, after))


def features_of(cases):
    mend()
    events = pd.read_parquet(FOLDER / "events.parquet").rename(columns={"value": "numeric_value"})
    events = events.astype({"code": str, "numeric_value": "float32", "subject_id": "int64", "time": "datetime64[us]"})
    labels = pd.DataFrame({"subject_id": cases.subject_id, "prediction_time": cases.time.astype("datetime64[us]")})
    shards = np.array_split(cases.subject_id.to_numpy(), -(-len(cases) // PATIENTS_A_SHARD))
    with tempfile.TemporaryDirectory() as scratch:
        for name, table in (("data", events), ("labels", labels.assign(boolean_value=False))):
            Path(scratch, name, "train").mkdir(parents=True)
            for number, patients in enumerate(shards):
                table[table.subject_id.isin(patients)].to_parquet(
                    f"{scratch}/{name}/train/{number}.parquet", index=False
                )
        folders = [f"input_dir={scratch}/data", f"output_dir={scratch}/out"]
        choices = {"window_sizes": SETTINGS["windows"], "aggs": AGGREGATES}
        options = [f"tabularization.{name}=[{','.join(values)}]" for name, values in choices.items()]
        options.append(f"input_label_dir={scratch}/labels")
        for command, own in (("describe", []), ("tabularize-time-series", options)):
            program = Path(sys.executable).with_name(f"meds-tab-{command}")
            subprocess.run([program, *folders, *own], check=True, stdout=subprocess.DEVNULL)
        files = [f"{window}/{aggregate}.npz" for window in SETTINGS["windows"] for aggregate in AGGREGATES]
        folder = Path(scratch, "out/tabularize/train")
        blocks = [[load_matrix(folder / str(number) / file) for file in files] for number in range(len(shards))]
    features = sparse.csr_matrix(sparse.block_array(blocks), dtype=np.float32)
    if features.shape[0] != len(cases):
        raise ValueError(f"MEDS-Tab gave {features.shape[0]} rows for {len(cases)} cases.")
    return features[:, np.flatnonzero(features.getnnz(axis=0))]


def fit(features, labels, validation, validation_labels):
    train = xgboost.DMatrix(features, labels)
    tuning = xgboost.DMatrix(validation, validation_labels)
    models = []

    def trial_auroc(trial):
        settings = {
            "eta": trial.suggest_float("eta", 0.03, 0.5, log=True),
            "lambda": trial.suggest_float("lambda", 0.01, 30, log=True),
            "alpha": trial.suggest_float("alpha", 0.001, 1, log=True),
            "subsample": trial.suggest_float("subsample", 0.5, 1),
            "colsample_bytree": trial.suggest_float("colsample_bytree", 0.05, 1, log=True),
            "min_child_weight": trial.suggest_float("min_child_weight", 0.1, min(100, len(labels) / 16), log=True),
            "max_depth": trial.suggest_int("max_depth", 2, 8),
        }
        settings |= {"objective": "binary:logistic", "tree_method": "hist", "nthread": 1}
        model = xgboost.train(
            settings, train, 1000, evals=[(tuning, "tuning")], early_stopping_rounds=10, verbose_eval=False
        )
        models.append(model[: model.best_iteration + 1])
        return roc_auc_score(validation_labels, models[-1].predict(tuning))

    search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    search.optimize(trial_auroc, n_trials=TRIALS)
    return lambda others: models[search.best_trial.number].predict(xgboost.DMatrix(others))


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    run(features_of, fit)
