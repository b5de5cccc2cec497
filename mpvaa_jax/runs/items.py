"""A numbered series of Orbax items, each a tree of NumPy arrays with a checksum.

Orbax's CheckpointManager is not used to prune a series, because it deletes by age without reading what it
deletes or what it keeps. Here an item is deleted only once it is known to be whole.
"""

import re
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from mpvaa_jax.errors import ReadError, TrainingError, warn
from mpvaa_jax.files import entries_of, in_bucket

Item = dict[str, Any]
"""A tree of NumPy arrays, or of values that become arrays when they are saved."""
_CHECKSUM = "checksum"
_COMMIT_MARKER = "commit_success.txt"
_STEP_NAME = re.compile(r"0|[1-9][0-9]*")
_LEFTOVER = re.compile(r"\d+\.(?:removed|orbax-checkpoint-tmp(?:-\d+)?)")
"""The names of what a killed save or removal leaves behind."""
_MOST_ERROR_CHARACTERS = 200
_STORAGE_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "PERMISSION_DENIED", "UNAUTHENTICATED")
"""How TensorStore's message starts when the fault is not in the data."""
_PAUSES = (0.1, 0.4)
"""Seconds to wait before each further attempt at a read."""


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Every host holds the whole state, so each reads or writes alone and waits for no other.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(tree: Any) -> int:
    """Computes one CRC-32 over the bytes of all the arrays."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        leaf_bytes = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
        total = zlib.crc32(leaf_bytes.data, total)
    return total


def _first_line(error: BaseException) -> str:
    message = str(error) or type(error).__name__
    first_line = message.splitlines()[0]
    return first_line[:_MOST_ERROR_CHARACTERS]


def _read_every_byte(path: epath.Path) -> None:
    """Reads all the files under a path, so that a fault of the storage shows itself as an `OSError`."""
    if not path.is_dir():
        path.read_bytes()
        return
    for entry in entries_of(path):
        _read_every_byte(entry)


def _blames_the_storage(error: BaseException | None) -> bool:
    """Says whether an error, or one that caused it, comes from the storage or from memory and not from the data."""
    if error is None or isinstance(error, FileNotFoundError):
        return False
    if isinstance(error, OSError | MemoryError) or str(error).startswith(_STORAGE_STATUSES):
        return True
    return _blames_the_storage(error.__cause__)


def _restore(path: epath.Path) -> Item | None:
    """Gives the item, or None if its content is wrong. A failure of the storage or of memory is raised."""
    try:
        with _checkpointer() as checkpointer:
            item = jax.tree.map(np.asarray, checkpointer.restore(path))
        stored_checksum = int(item.pop(_CHECKSUM))
        return item if stored_checksum == _checksum(item) else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        # Orbax and TensorStore raise the same kinds for wrong bytes as for bytes that they could not get.
        if _blames_the_storage(error):
            raise OSError(_first_line(error)) from error
        _read_every_byte(path)
        return None


def _restore_patiently(path: epath.Path) -> Item | None:
    """As `_restore`, but it believes a failure only when several attempts have failed."""
    for pause in _PAUSES:
        try:
            item = _restore(path)
        except OSError:
            item = None
        if item is not None:
            return item
        time.sleep(pause)
    try:
        return _restore(path)
    except OSError as error:
        raise ReadError(
            f"{path} could not be read ({_first_line(error)}). It may well be whole, and is left as it is. "
            "Try again, or move it out of the run folder to do without it."
        ) from error


def _write(path: epath.Path, item: Item) -> None:
    """Saves an item of NumPy arrays, with its checksum, under a name that is free."""
    checksum = np.array(_checksum(item), np.uint32)
    with _checkpointer() as checkpointer:
        checkpointer.save(path, item | {_CHECKSUM: checksum})
    # Orbax writes the absolute path into its marker, and a run folder is meant to be moved and shared.
    if (path / _COMMIT_MARKER).exists():
        (path / _COMMIT_MARKER).write_text("Complete.\n")


class Series:
    """The items `folder/<step>`. A save is atomic: it is written under another name, and renamed when whole.

    An item that cannot be read is never deleted or overwritten. Where its name is needed, it is renamed to
    `<step>.damaged`.

    `folder` says where the items are. It need not exist yet.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._known_whole: set[int] = set()
        self._passed_over: set[int] = set()

    def _entries(self) -> list[epath.Path]:
        return entries_of(self.folder) if self.folder.exists() else []

    def steps(self) -> list[int]:
        """Lists the steps that have an item, whole or not."""
        numbered = [entry for entry in self._entries() if _STEP_NAME.fullmatch(entry.name)]
        # A bucket cannot rename, so there Orbax saves in place, and marks the item when it is complete.
        saved = [entry for entry in numbered if not in_bucket(entry) or (entry / _COMMIT_MARKER).exists()]
        return sorted(int(entry.name) for entry in saved)

    def latest_first(self) -> Iterator[tuple[int, Item]]:
        """Yields each whole item's step and content, from the latest back. A damaged one is skipped with a warning."""
        for step in reversed(self.steps()):
            item = _restore_patiently(self.folder / str(step))
            if item is None:
                self._known_whole.discard(step)
                self._passed_over.add(step)
                warn(f"{self.folder / str(step)} is damaged. Falling back to the one before it, if there is one.")
                continue
            self._known_whole.add(step)
            yield step, item

    def latest(self) -> tuple[int, Item] | None:
        """Gives the first of `latest_first`, or None if no item is whole."""
        return next(self.latest_first(), None)

    def append(self, step: int, item: Item, *, keep: int) -> None:
        """Saves an item, and then deletes the oldest of the whole ones before it."""
        self._save(step, item)
        earlier = [other for other in self.steps() if other < step and self._is_whole(other)]
        earlier.reverse()
        for other in earlier[keep - 1 :]:
            self._remove(other)

    def replace(self, step: int, item: Item) -> None:
        """Saves an item in place of all the others, so that it is the one that `latest` gives."""
        self._save(step, item)
        for other in self.steps():
            if other != step:
                self._vacate(other)

    def clear(self) -> None:
        """Deletes the whole items, and the folder if nothing else is in it."""
        self._sweep()
        for step in self.steps():
            self._vacate(step)
        if self.folder.exists() and not self._entries():
            self.folder.rmdir()

    def _save(self, step: int, item: Item) -> None:
        item = jax.tree.map(np.asarray, item)
        path = self.folder / str(step)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._sweep()
            if step in self.steps():
                self._vacate(step)
            elif path.exists():
                path.rmtree()  # An upload that was cut short.
            _write(path, item)
        except (OSError, ValueError) as error:
            self._sweep()
            raise TrainingError(
                f"Could not save {path} ({_first_line(error)}). The earlier ones are kept. "
                "Free some disk space and run the same command again."
            ) from error
        self._known_whole.add(step)

    def _is_whole(self, step: int) -> bool:
        """Reads an item that this series has not met yet. One that fails is not tried again at every save."""
        if step in self._known_whole:
            return True
        if step in self._passed_over:
            return False
        try:
            is_whole = _restore(self.folder / str(step)) is not None
        except OSError:
            is_whole = False
        if is_whole:
            self._known_whole.add(step)
        else:
            self._passed_over.add(step)
        return is_whole

    def _vacate(self, step: int) -> None:
        """Frees a step's name: a whole item is deleted, and any other is set aside."""
        if self._is_whole(step):
            self._remove(step)
            return
        aside = self._free_damaged_path(step)
        (self.folder / str(step)).rename(aside)
        self._passed_over.discard(step)
        warn(f"{self.folder / str(step)} cannot be read, and is kept as {aside.name}.")

    def _free_damaged_path(self, step: int) -> epath.Path:
        """Finds the first of `<step>.damaged`, `<step>.damaged-2` and so on that is not taken."""
        path = self.folder / f"{step}.damaged"
        number = 1
        while path.exists():
            number += 1
            path = self.folder / f"{step}.damaged-{number}"
        return path

    def _remove(self, step: int) -> None:
        path = self.folder / str(step)
        if not in_bucket(path):
            # Renamed first, so that a kill leaves no half of a checkpoint under a step's name.
            path = path.rename(self.folder / f"{step}.removed")
        path.rmtree()
        self._known_whole.discard(step)

    def _sweep(self) -> None:
        """Deletes what a killed save or removal left behind."""
        for entry in self._entries():
            if _LEFTOVER.fullmatch(entry.name):
                entry.rmtree()
