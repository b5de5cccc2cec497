"""GRU-D from PyPOTS, trained on each task's labels, and stopped early on the validation cases.

A step has each item's mean value as a normal score, which is missing where it was not measured, and each code's count.
"""

import numpy as np
import pandas as pd
import torch
from protocol import FOLDER, SETTINGS, run
from pypots.classification import GRUD
from sklearn.preprocessing import QuantileTransformer

MOST_COLUMNS = 256
HIDDEN = 64


def features_of(cases):
    events = pd.read_parquet(FOLDER / "events.parquet")
    events["case"] = pd.Index(cases.subject_id).get_indexer(events.subject_id)
    hours_ago = (cases.time.to_numpy()[events.case] - events.time) / pd.Timedelta(hours=1)
    steps = max(1, round(hours_ago.quantile(0.999) / SETTINGS["step_hours"]))
    events["step"] = steps - 1 - (hours_ago // SETTINGS["step_hours"]).clip(upper=steps - 1).astype(int)
    is_training = (cases.part == "train").to_numpy()
    codes = events[is_training[events.case]].groupby("code", observed=True).case.nunique().nlargest(MOST_COLUMNS).index
    features = np.zeros((len(cases), steps, len(codes)), np.float32)
    for column, code in enumerate(codes):
        cells = events[events.code == code].groupby(["case", "step"]).value.agg(["mean", "size"]).reset_index()
        if cells["mean"].nunique() > 1:
            scaler = QuantileTransformer(n_quantiles=100, output_distribution="normal", random_state=0)
            scaler.fit(cells[["mean"]][is_training[cells.case]])
            features[:, :, column] = np.nan
            features[cells.case, cells.step, column] = scaler.transform(cells[["mean"]])[:, 0].clip(-3, 3)
        else:
            features[cells.case, cells.step, column] = np.log1p(cells["size"])
    return features


def fit(features, labels, validation, validation_labels):
    torch.manual_seed(0)
    _, steps, columns = features.shape
    batch = min(128, len(labels) // 4)
    model = GRUD(steps, columns, 2, HIDDEN, batch_size=batch, epochs=60, patience=5, device="cpu", verbose=False)
    model.fit({"X": features, "y": labels}, {"X": validation, "y": validation_labels})
    model.batch_size = 1024
    return lambda others: model.predict({"X": others})["classification_proba"][:, 1]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    run(features_of, fit)
