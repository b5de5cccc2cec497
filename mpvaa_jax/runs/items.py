"""A numbered series of Orbax items, each a tree of NumPy arrays with a checksum.

Orbax's CheckpointManager is not used to prune a series, because it deletes by age without reading what it
deletes or what it keeps. Here an item is deleted only once it is known to be whole.
"""

import itertools
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from mpvaa_jax.errors import ReadError, TrainingError, warn
from mpvaa_jax.files import in_bucket

Item = dict[str, Any]
_CHECKSUM = "checksum"
_COMMIT_MARKER = "commit_success.txt"
_LEFTOVER = re.compile(r"\d+\.(?:removed|orbax-checkpoint-tmp(?:-\d+)?)")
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
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total


def _first_line(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:200]


def _read_every_byte(path: epath.Path) -> None:
    if not path.is_dir():
        path.read_bytes()
        return
    for entry in path.iterdir():
        _read_every_byte(entry)


def _blames_the_storage(error: BaseException | None) -> bool:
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
        return item if int(item.pop(_CHECKSUM)) == _checksum(item) else None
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


class Series:
    """The items `folder/<step>`. A save is atomic: it is written under another name, and renamed when whole.

    An item that cannot be read is never deleted or overwritten. Where its name is needed, it is renamed to
    `<step>.damaged`.

    Args:
        folder: Where the items are. It need not exist yet.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._known_whole: set[int] = set()
        self._passed_over: set[int] = set()

    def _entries(self) -> list[epath.Path]:
        return list(self.folder.iterdir()) if self.folder.exists() else []

    def steps(self) -> list[int]:
        """Lists the steps that have an item, whole or not, in rising order."""
        numbered = [entry for entry in self._entries() if re.fullmatch(r"0|[1-9][0-9]*", entry.name)]
        # A bucket cannot rename, so there Orbax saves in place, and marks the item when it is complete.
        saved = [entry for entry in numbered if not in_bucket(entry) or (entry / _COMMIT_MARKER).exists()]
        return sorted(int(entry.name) for entry in saved)

    def latest_first(self) -> Iterator[tuple[int, Item]]:
        """Yields the step and the content of each whole item. A damaged one is passed over with a warning.

        Raises:
            ReadError: The storage failed, which says nothing about the item.
        """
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
        """Saves an item, and then deletes the whole ones before it, until `keep` are left counting this one.

        Raises:
            TrainingError: The save failed. Nothing has then been deleted.
        """
        self._save(step, item)
        earlier = [other for other in self.steps() if other < step and self._is_whole(other)]
        for other in earlier[::-1][keep - 1 :]:
            self._remove(other)

    def replace(self, step: int, item: Item) -> None:
        """Saves an item in place of all the others, so that it is the one that `latest` gives.

        Raises:
            TrainingError: The save failed. Nothing has then been deleted.
        """
        self._save(step, item)
        for other in self.steps():
            if other != step:
                self._vacate(other)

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
            with _checkpointer() as checkpointer:
                checkpointer.save(path, item | {_CHECKSUM: np.array(_checksum(item), np.uint32)})
            # Orbax writes the absolute path into its marker, and a run folder is meant to be moved and shared.
            if (path / _COMMIT_MARKER).exists():
                (path / _COMMIT_MARKER).write_text("Complete.\n")
        except (OSError, ValueError) as error:
            self._sweep()
            raise TrainingError(
                f"Could not save {path} ({_first_line(error)}). The earlier ones are kept. "
                "Free some disk space and run the same command again."
            ) from error
        self._known_whole.add(step)

    def _is_whole(self, step: int) -> bool:
        """Reads an item that this series has not met yet. One that fails is not tried again at every save."""
        if step not in self._known_whole | self._passed_over:
            try:
                whole = _restore(self.folder / str(step)) is not None
            except OSError:
                whole = False
            (self._known_whole if whole else self._passed_over).add(step)
        return step in self._known_whole

    def _vacate(self, step: int) -> None:
        """Frees a step's name: a whole item is deleted, and any other is set aside."""
        if self._is_whole(step):
            self._remove(step)
            return
        names = (f"{step}.damaged{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        aside = next(self.folder / name for name in names if not (self.folder / name).exists())
        (self.folder / str(step)).rename(aside)
        self._passed_over.discard(step)
        warn(f"{self.folder / str(step)} cannot be read, and is kept as {aside.name}.")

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
