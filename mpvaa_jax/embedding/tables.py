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
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def vector_table(vectors: Float[np.ndarray, "rows width"], ids: pd.Index) -> pd.DataFrame:
    """Puts vectors in the kind of table that users get.

    Args:
        vectors: The vectors, [rows, width].
        ids: A name for each row.

    Returns:
        A table with the float32 columns e0, e1 and so on.
    """
    columns = [f"e{number}" for number in range(vectors.shape[1])]
    return pd.DataFrame(vectors.astype(np.float32, copy=False), ids, columns, copy=False)


def store_embeddings(run: RunFolder, step: int, table: pd.DataFrame) -> None:
    """Saves the patients' vectors in a run folder, in place of any earlier ones.

    Args:
        run: The run folder.
        step: The step of the parameters that made them.
        table: The vectors, indexed by patient id.

    Raises:
        TrainingError: The save failed.
    """
    # Orbax refuses arrays of strings, so the ids are the bytes of a JSON list.
    ids = np.frombuffer(json.dumps(table.index.tolist()).encode(), np.uint8)
    run.embeddings.replace(step, {"vectors": table.to_numpy(), "patient_ids": ids})


def load_embeddings(path: PathLike) -> pd.DataFrame:
    """Reads the vectors of the cohort that a run trained on. It needs no records, and runs no model.

    Args:
        path: The run folder.

    Returns:
        What `model.embed(cohort)` gives for the run's own model and cohort.

    Raises:
        InputError: The run has stored no vectors, or they are not from the model that `restore` opens.

    Examples:
        >>> mpvaa.load_embeddings("runs/first").index.name
        'patient_id'
    """
    run = RunFolder.open(path)
    advice = f"`mpvaa train --out {path}` finishes the run and stores them."
    stored = run.embeddings.latest()
    if stored is None:
        raise InputError(f"{path} has no stored embeddings. {advice}")
    step, item = stored
    model_step, _ = run.model_item() or stored
    if step != model_step:
        raise InputError(f"{path} has embeddings from step {step}, which are stale. {advice}")
    ids = pd.Index(json.loads(item["patient_ids"].tobytes()), name="patient_id")
    return vector_table(item["vectors"], ids)


def _as_text(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or not cell.startswith(_FORMULA_STARTS):
        return cell
    is_negative_number = cell.removeprefix("-").isdecimal()
    return cell if is_negative_number else f"'{cell}"


def spreadsheet_csv(table: pd.DataFrame) -> str:
    """Writes a table as CSV that is safe to open in a spreadsheet.

    Args:
        table: The table. Its index is left out.

    Returns:
        The CSV, in which text that would run as a formula starts with an apostrophe.

    Examples:
        >>> spreadsheet_csv(pd.DataFrame({"id": ["=1+1", "-7"]})).split()
        ['id', "'=1+1", '-7']
    """
    # As objects, so that the whole numbers of a mixed column do not become floats.
    text_columns = {
        name: pd.Series([_as_text(cell) for cell in table[name]], table.index, object)
        for name in table
        if not pd.api.types.is_numeric_dtype(table[name])
    }
    return table.assign(**text_columns).rename(columns=_as_text).to_csv(index=False, lineterminator="\n")


def check_table_path(path: PathLike) -> None:
    """Checks that `write_table` can write a file of this name.

    Args:
        path: The file.

    Raises:
        InputError: It is a folder, or its ending names no format.
    """
    if Path(path).suffix.lower() not in _SUFFIXES or Path(path).is_dir():
        raise InputError(f"--out must be a file whose name ends in {', '.join(_SUFFIXES)}, not {path}.")


def is_vector_table(path: Path) -> bool:
    """Recognises a file that `write_table` wrote.

    Args:
        path: A file whose name ends in .parquet, .csv or .npz.

    Returns:
        Whether it has the columns or the arrays of a table of vectors.
    """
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
    """Writes vectors to a file, in the format that its ending names.

    Args:
        table: The vectors. The index becomes the leading columns, or in .npz the arrays beside `vectors`.
        path: A file whose name ends in .parquet, .csv or .npz.

    Raises:
        InputError: It has another ending.
    """
    check_table_path(path)
    suffix = Path(path).suffix.lower()
    buffer = io.BytesIO()
    if suffix == ".csv":
        buffer.write(spreadsheet_csv(table.reset_index()).encode())
    elif suffix == ".parquet":
        table.reset_index().to_parquet(buffer, index=False)
    else:
        ids = {name: np.asarray(level) for name, level in table.index.to_frame().items()}
        ids = {name: level.astype(str) if level.dtype == object else level for name, level in ids.items()}
        np.savez(buffer, allow_pickle=False, vectors=table.to_numpy(), **ids)
    write_atomically(epath.Path(path), buffer.getvalue())
