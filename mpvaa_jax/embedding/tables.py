"""Tables of vectors: in memory, in the run folder, and in a user's file."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
from etils import epath
from jaxtyping import Float

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, write_atomically
from mpvaa_jax.runs.folder import RunFolder

_SUFFIXES = (".parquet", ".csv", ".npz")


def vector_table(vectors: Float[np.ndarray, "rows width"], ids: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(vectors.astype(np.float32), ids, [f"e{number}" for number in range(vectors.shape[1])])


def store_embeddings(run: RunFolder, step: int, table: pd.DataFrame) -> None:
    # Orbax refuses arrays of strings, so the ids are the bytes of a JSON list.
    ids = np.frombuffer(json.dumps(table.index.tolist()).encode(), np.uint8)
    run.embeddings.replace(step, {"vectors": table.to_numpy(), "patient_ids": ids})


def load_embeddings(path: PathLike) -> pd.DataFrame:
    """The vectors of the cohort that the run trained on. It needs no data, and runs no model."""
    run = RunFolder.open(path)
    found, model = run.embeddings.latest(), run.model_item()
    if found is None or (model and found[0] != model[0]):
        problem = "no stored embeddings" if found is None else f"embeddings from step {found[0]}, which are stale"
        raise InputError(f"{path} has {problem}. `mpvaa train --out {path}` finishes the run and stores them.")
    ids = pd.Index(json.loads(found[1]["patient_ids"].tobytes()), name="patient_id")
    return vector_table(found[1]["vectors"], ids)


def spreadsheet_csv(table: pd.DataFrame) -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""

    def defuse(cell: object) -> object:
        risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if risky and not str(cell).removeprefix("-").isdecimal() else cell

    # As objects, so that the whole numbers of a mixed column do not become floats.
    worded = {
        name: pd.Series([defuse(cell) for cell in table[name]], table.index, object)
        for name in table
        if not pd.api.types.is_numeric_dtype(table[name])
    }
    return table.assign(**worded).rename(columns=defuse).to_csv(index=False, lineterminator="\n")


def check_table_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES or Path(path).is_dir():
        raise InputError(f"--out must be a file whose name ends in {', '.join(_SUFFIXES)}, not {path}.")


def is_vector_table(path: Path) -> bool:
    """Whether a file has the columns or arrays that `write_table` gives one."""
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as arrays:
                return {"vectors.npy", "patient_id.npy"} <= set(arrays.namelist())
        is_csv = path.suffix.lower() == ".csv"
        columns = list(pd.read_csv(path, nrows=0)) if is_csv else pyarrow.parquet.read_schema(path).names
    except (ValueError, zipfile.BadZipFile):
        return False
    values = [name for name in columns if name not in ("patient_id", "visit_id", "time")]
    return bool(values) and values == [f"e{number}" for number in range(len(values))]


def write_table(table: pd.DataFrame, path: PathLike) -> None:
    """The index becomes the leading columns, or in .npz the arrays beside `vectors`."""
    check_table_path(path)
    suffix, buffer = Path(path).suffix.lower(), io.BytesIO()
    if suffix == ".csv":
        buffer.write(spreadsheet_csv(table.reset_index()).encode())
    elif suffix == ".parquet":
        table.reset_index().to_parquet(buffer, index=False)
    else:
        ids = {name: np.asarray(level) for name, level in table.index.to_frame().items()}
        ids = {name: level.astype(str) if level.dtype == object else level for name, level in ids.items()}
        np.savez(buffer, allow_pickle=False, vectors=table.to_numpy(), **ids)
    write_atomically(epath.Path(path), buffer.getvalue())
