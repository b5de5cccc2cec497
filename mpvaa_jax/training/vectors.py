"""Embeds a cohort on every device of every host, and gathers the vectors through a folder that the hosts share."""

import contextlib
import re
import secrets
from collections.abc import Iterator

import jax
from etils import epath

from mpvaa_jax.embedding.model import Model
from mpvaa_jax.embedding.pieces import WrittenPieces, write_pieces
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import entries_of
from mpvaa_jax.locks import is_claim, locked
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.training import hardware

_SCRATCH = re.compile(r"\.mpvaa-vectors-[0-9a-f]{8}")
_SCRATCH_FILE = re.compile(r"\d+-\d+\.(?:float32|parquet)|\..+\.\d+\.partial")


def _clear_abandoned(own: epath.Path) -> None:
    """Deletes the scratch folders that killed commands left beside this one. A live command holds its folder's lock."""
    for folder in [path for path in own.parent.iterdir() if _SCRATCH.fullmatch(path.name) and path != own]:
        with contextlib.suppress(InputError, OSError):
            entries = entries_of(folder)
            files = [file for file in entries if not is_claim(file)]
            was_locked = len(files) < len(entries)  # Or nothing shows that its writer is dead.
            if was_locked and files and all(_SCRATCH_FILE.fullmatch(file.name) for file in files):
                with locked(folder):
                    for file in files:
                        file.unlink()
                folder.rmtree()


@contextlib.contextmanager
def embedded_together(
    model: Model, cohort: Cohort, beside: epath.Path, at: TableLike = "patients", view: str | None = None
) -> Iterator[WrittenPieces | None]:
    """Has each host embed its share of a cohort, and write the vectors as it goes. Every host calls it.

    `beside` is a folder that all hosts share. A scratch folder that only this user can open lies in it for as long as
    the context is open. Yields the vectors on host 0, and None on the others.
    """
    host = jax.process_index()
    name = hardware.from_every_host(secrets.randbits(31))[0]
    scratch = beside / f".mpvaa-vectors-{name:08x}"
    held = contextlib.ExitStack()
    try:
        with hardware.failing_together("A host could not embed its patients"):
            count, pieces = model.pieces(cohort, at, view=view, host=host, hosts=jax.process_count())
            beside.mkdir(parents=True, exist_ok=True)
            scratch.mkdir(mode=0o700, exist_ok=True)
            if host == 0:
                held.enter_context(locked(scratch))
                _clear_abandoned(scratch)
            write_pieces(pieces, scratch, host)
        with hardware.failing_together("Host 0 could not store the vectors"):
            written = WrittenPieces(scratch) if host == 0 else None
            if written is not None and len(written.ids) != count:
                raise InputError(
                    f"Host 0 finds {len(written.ids):,} of {count:,} vectors. All hosts must share {beside}."
                )
            yield written
    finally:
        held.close()
        with contextlib.suppress(OSError):  # Hosts that share the folder all remove it at once.
            scratch.rmtree(missing_ok=True)
