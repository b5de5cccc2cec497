"""Predictions and risks in a user's file."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
from etils import epath

from mpvaa_jax.embedding.vector_files import spreadsheet_csv
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, write_atomically
from mpvaa_jax.tasks.predictors.predictor import FROM_HISTORY

_SUFFIXES = (".parquet", ".csv")
_RISK_COLUMN = re.compile(r"death( within |\s*\|)|(diagnosis|procedure|medication|lab|visit|event|note)/")
_MEDS_COLUMNS = {"subject_id", "prediction_time", "predicted_boolean_probability"}


def check_predictions_path(path: PathLike) -> None:
    """Checks that `write_predictions` can write a file of this name."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out must be a file whose name ends in {' or '.join(_SUFFIXES)}, not {path}.")


def _column_names(path: Path) -> list[str]:
    try:
        is_csv = path.suffix.lower() == ".csv"
        return list(pd.read_csv(path, nrows=0)) if is_csv else pyarrow.parquet.read_schema(path).names
    except ValueError:
        return []


def is_prediction_table(path: Path) -> bool:
    """Recognises a file that `write_predictions` wrote."""
    return _column_names(path)[-1:] in ([FROM_HISTORY], ["predicted_boolean_probability"])


def is_risk_table(path: Path) -> bool:
    """Recognises a file that `write_risks` wrote. One with only `death` may as well be a table of patients."""
    events = [name for name in _column_names(path) if name not in ("patient_id", "visit_id", "time", "death")]
    return bool(events) and all(_RISK_COLUMN.match(name) for name in events)


def write_risks(risks: pd.DataFrame, path: PathLike) -> None:
    """Writes the table of `Model.risk`. With several durations, a column is named as in `death within 30d`."""
    if risks.columns.nlevels > 1:
        risks = risks.set_axis(risks.columns.map(" within ".join), axis=1)
    write_predictions(risks.rename_axis(columns=None).reset_index(), path)


def write_predictions(predictions: pd.DataFrame, path: PathLike) -> None:
    """Writes predictions in the format that a file's ending names. The file appears whole.

    meds-evaluation refuses any column that it does not know. So for binary predictions with MEDS's keys, Parquet has
    no `predicted_from_history`, and lists the rows where it is false in its metadata, as `rows_without_history`.
    """
    check_predictions_path(path)
    if Path(path).suffix.lower() == ".csv":
        write_atomically(epath.Path(path), spreadsheet_csv(predictions))
        return
    if set(predictions) >= _MEDS_COLUMNS:
        rows = np.flatnonzero(~predictions[FROM_HISTORY]).tolist()
        predictions = predictions.drop(columns=FROM_HISTORY)
        predictions.attrs["rows_without_history"] = rows
    buffer = io.BytesIO()
    predictions.to_parquet(buffer, index=False)
    write_atomically(epath.Path(path), buffer.getvalue())
