"""Writes files without destroying anyone's work.

A command may delete or overwrite only what this program wrote, or the one output file that was named and
is not an input. Anything else is refused before the work starts.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import pydantic
from etils import epath
from etils.epath.backend import fsspec_backend

from mpvaa_jax.errors import InputError

PathLike = str | os.PathLike[str]
LEDGER_FILE = ".mpvaa-written.json"
_LEDGER = pydantic.TypeAdapter(dict[str, list[str]])


def in_bucket(path: PathLike) -> bool:
    """Tells an address such as `gs://bucket/runs` from a local path."""
    return "://" in str(path)


def place_of(path: PathLike) -> epath.Path:
    """Makes a path absolute. A bucket's client is told to keep no listings, which would hide other hosts' files."""
    if not in_bucket(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    listings = fsspec_backend.fs(path).dircache
    listings.use_listings_cache = False
    listings.clear()
    return epath.Path(path)


def entries_of(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder. In a bucket, a folder's placeholder shows up under the folder's own name, and is left out."""
    return [entry for entry in folder.iterdir() if entry.name != folder.name or (entry != folder and entry.exists())]


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    """Writes a file, and makes its folder. A reader, or a kill, finds the old content or the whole of the new."""
    with writing_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def writing_atomically(path: epath.Path, scratch: epath.Path | None = None) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if in_bucket(path):  # A bucket's objects appear whole.
        with path.open("wb") as file:
            yield file
        return
    partial = (scratch or path.parent) / f".{path.name}.{os.getpid()}.partial"
    try:
        with open(partial, "wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def files_under(path: Path) -> Iterator[Path]:
    """Walks a folder and its subfolders, through links."""
    if path.is_file():
        yield path
    for folder, _, names in os.walk(path, followlinks=True):
        yield from (Path(folder, name) for name in names if Path(folder, name).exists())


def check_writable(folder: PathLike) -> None:
    """Checks that files can be made in a folder. It leaves nothing behind."""
    if in_bucket(folder):
        return
    wanted = Path(folder).absolute()
    existing = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"Cannot write in {existing}: {error.strerror}. Choose another place with --out.") from None


def check_output_file(path: PathLike, inputs: Iterable[PathLike], is_earlier_output: Callable[[Path], bool]) -> None:
    """Refuses an output that would replace an input, unless it is an earlier output inside an input folder."""
    if in_bucket(path):
        return
    output = Path(path)
    if output.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    check_writable(output.parent)
    if not output.exists() or output.stat().st_size == 0:
        return
    for source in (Path(name).expanduser() for name in inputs):
        if not any(output.samefile(file) for file in files_under(source)):
            continue
        if source.is_file() or not is_earlier_output(output):
            raise InputError(f"--out {path} would replace an input of this command ({source}). Name another file.")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class OutputFolder:
    """A folder that the program may share with a user's own files.

    A ledger in the folder holds a digest of each file written here. A file is the program's own only while it
    has such a digest, so one that the user has edited is theirs.
    """

    def __init__(self, path: epath.Path) -> None:
        self.path = path

    def _ledger(self) -> dict[str, list[str]]:
        ledger = self.path / LEDGER_FILE
        if not ledger.exists():
            return {}
        try:
            return _LEDGER.validate_json(ledger.read_bytes())
        except pydantic.ValidationError:
            raise InputError(f"{ledger} is damaged. Delete it, or choose another folder.") from None

    def _store(self, ledger: dict[str, list[str]]) -> None:
        write_atomically(self.path / LEDGER_FILE, json.dumps(ledger, indent=1))

    def _is_own(self, name: str, ledger: dict[str, list[str]]) -> bool:
        file = self.path / name
        return name in ledger and file.exists() and not file.is_dir() and _digest(file.read_bytes()) in ledger[name]

    def check(self, names: Iterable[str]) -> None:
        """Checks that some files can be written without harm."""
        check_writable(self.path)
        ledger = self._ledger()
        for name in names:
            file = self.path / name
            check_writable(file.parent)
            if (os.path.islink(file) or file.exists()) and not self._is_own(name, ledger):
                raise InputError(
                    f"{file} was not written by mpvaa, or has been changed since, and would be overwritten. "
                    "Move it away, or choose another folder."
                )

    def write(self, name: str, content: str | bytes) -> None:
        """Writes one file, and lists it in the ledger."""
        self.check([name])
        data = content.encode() if isinstance(content, str) else content
        ledger = self._ledger()
        # Both digests stand while the file changes, so that it is recognised wherever a kill falls.
        self._store(ledger | {name: [*ledger.get(name, []), _digest(data)]})
        write_atomically(self.path / name, data)
        self._store(self._ledger() | {name: [_digest(data)]})

    def remove_others(self, subfolder: str, kept: Iterable[str]) -> None:
        """Deletes the program's own files that lie directly in a subfolder."""
        ledger = self._ledger()
        for name in ledger.keys() - set(kept):
            if os.path.dirname(name) == subfolder and self._is_own(name, ledger):
                (self.path / name).unlink()
                del ledger[name]
        self._store(ledger)
