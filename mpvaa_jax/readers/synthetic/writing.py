"""Writes a synthetic cohort as CSV files, without overwriting anyone's records."""

from pathlib import Path

from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import OutputFolder
from mpvaa_jax.readers.sources import SYNTHETIC_MARKER
from mpvaa_jax.readers.synthetic.tables import check_size, synthetic_tables

_MARKER_TEXT = "Synthetic records, of no real person: {patients} patients, seed {seed}.\n"


def write_synthetic(folder: Path, patients: int, seed: int, subtypes: int | None = None) -> None:
    """Draws a synthetic cohort and writes it, with a file that marks it as synthetic."""
    check_size(patients, seed, subtypes)
    is_marked = (folder / SYNTHETIC_MARKER).exists()
    if not is_marked and _is_occupied(folder):
        raise InputError(f"{folder} is not empty, and holds no synthetic cohort to replace. Choose a new folder.")
    output = OutputFolder(epath.Path(folder))
    output.check(_file_names())
    tables = synthetic_tables(patients, seed, subtypes)
    output.write(SYNTHETIC_MARKER, _MARKER_TEXT.format(patients=patients, seed=seed))
    for name, table in tables.items():
        output.write(f"{name}.csv", table.to_csv(index=False))


def _is_occupied(folder: Path) -> bool:
    return folder.exists() and (folder.is_file() or any(folder.iterdir()))


def _file_names() -> list[str]:
    smallest_cohort = synthetic_tables(patients=1, seed=0)
    return [SYNTHETIC_MARKER, *(f"{name}.csv" for name in smallest_cohort)]
