"""Tables of vectors: in memory, in the run folder, and in a user's file."""

import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow.parquet
from etils import epath
from jaxtyping import Float

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, writing_atomically
from mpvaa_jax.runs.folder import RunFolder

_SUFFIXES = (".parquet", ".csv", ".npz")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_TABLE_BYTES = 1 << 24


def vector_table(vectors: Float[np.ndarray, "rows width"], ids: pd.Index) -> pd.DataFrame:
    """Puts vectors in the table that users get, with the float32 columns e0, e1 and so on."""
    columns = [f"e{number}" for number in range(vectors.shape[1])]
    return pd.DataFrame(vectors.astype(np.float32, copy=False), ids, columns, copy=False)


def store_embeddings(run: RunFolder, step: int, table: pd.DataFrame) -> None:
    """Saves the patients' vectors in a run folder, in place of any earlier ones."""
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

    The index is left out.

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
    """Checks that `write_vectors` can write a file of this name."""
    if Path(path).suffix.lower() not in _SUFFIXES or Path(path).is_dir():
        raise InputError(f"--out must be a file whose name ends in {', '.join(_SUFFIXES)}, not {path}.")


def is_vector_table(path: Path) -> bool:
    """Recognises a file that `write_vectors` wrote."""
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


def _write_csv(file: IO[bytes], ids: pd.DataFrame, blocks: Iterable[Float[np.ndarray, "_rows width"]]) -> None:
    # Times are spelled all at once, as a block that has only midnights would be written without them.
    ids = ids.astype(dict.fromkeys(ids.select_dtypes("datetime"), str))
    for number, table in enumerate(_tables(ids, blocks)):
        header, _, rows = spreadsheet_csv(table).partition("\n")
        file.write((rows if number else f"{header}\n{rows}").encode())


def _write_parquet(file: IO[bytes], ids: pd.DataFrame, blocks: Iterable[Float[np.ndarray, "_rows width"]]) -> None:
    tables = (pyarrow.Table.from_pandas(table, preserve_index=False) for table in _tables(ids, blocks))
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=list(ids)) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write_npz(file: IO[bytes], ids: pd.DataFrame, blocks: Iterable[Float[np.ndarray, "_rows width"]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("vectors.npy", "w", force_zip64=True) as member:
            for number, block in enumerate(blocks):
                if not number:
                    header = {"descr": block.dtype.str, "fortran_order": False, "shape": (len(ids), block.shape[1])}
                    np.lib.format.write_array_header_1_0(member, header)
                member.write(block.tobytes())
        for name, column in ids.items():
            level = np.asarray(column)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, level.astype(str) if level.dtype == object else level, allow_pickle=False)


def _tables(ids: pd.DataFrame, blocks: Iterable[Float[np.ndarray, "_rows width"]]) -> Iterator[pd.DataFrame]:
    """Puts the vectors beside their ids, a part of a block at a time, since writing a table copies it several times."""
    first = 0
    for block in blocks:
        for part in np.array_split(block, 1 + block.nbytes // _TABLE_BYTES):
            part_ids = ids.iloc[first : first + len(part)]
            yield pd.concat([part_ids, vector_table(part, part_ids.index)], axis=1)
            first += len(part)


def write_vectors(
    ids: pd.Index, blocks: Iterable[Float[np.ndarray, "_rows width"]], path: PathLike, scratch: epath.Path | None = None
) -> None:
    """Writes vectors to a file a block at a time, in the format that its ending names. The file appears whole.

    `ids` is a name for each vector. They become the leading columns, or in .npz the arrays beside `vectors`.
    """
    check_table_path(path)
    write = {".csv": _write_csv, ".parquet": _write_parquet, ".npz": _write_npz}[Path(path).suffix.lower()]
    with writing_atomically(epath.Path(path), scratch) as file:
        write(file, ids.to_frame(index=False), blocks)
