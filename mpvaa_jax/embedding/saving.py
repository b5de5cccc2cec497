"""Writes a new folder so that it appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, check_writable, entries_of, files_under, in_bucket, write_atomically
from mpvaa_jax.runs.folder import RunFolder


def check_new_folder(out: PathLike) -> epath.Path:
    """Checks that a folder can be written without harm."""
    target = RunFolder(out).path
    if target.exists() and (not target.is_dir() or entries_of(target)):
        raise InputError(f"{out} already exists and is not empty. Choose a new folder.")
    check_writable(target.parent)
    return target


@contextlib.contextmanager
def new_folder(target: epath.Path, last: str) -> Iterator[Path]:
    """Gives a local folder to fill, which takes the target's place if the block ends without an error.

    `last` is the name of the file that marks the folder as whole. A bucket cannot rename, and gets that file last.
    """
    if in_bucket(target):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            for file in sorted(files_under(Path(scratch)), key=lambda file: file.name == last):
                write_atomically(target / file.relative_to(scratch), file.read_bytes())
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        yield Path(scratch, "new")
        os.replace(Path(scratch, "new"), target)
