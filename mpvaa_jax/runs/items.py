"""A numbered series of Orbax items, each a tree of NumPy arrays with a checksum."""

import logging
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from mpvaa_jax.errors import TrainingError, warn

_CHECKSUM = "checksum"


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Orbax logs every failed read as an error, and falling back from one is routine here.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    # Every host holds the whole state, so each reads or writes alone and waits for no other.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(tree: Any) -> int:
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total


class Series:
    """`folder/<step>`. A save is atomic: it is written under another name, and renamed when whole."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        entries = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(int(entry.name) for entry in entries if entry.name.isdecimal())

    def save(self, step: int, tree: dict[str, Any], *, keep: int) -> None:
        """Saves, and only then removes all but the `keep` latest steps up to this one."""
        tree = jax.tree.map(np.asarray, tree)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._sweep()
            if (self.folder / str(step)).exists():
                self._remove(step)
            with _checkpointer() as checkpointer:
                checkpointer.save(self.folder / str(step), tree | {_CHECKSUM: np.array(_checksum(tree), np.uint32)})
            # Orbax writes the absolute path into its marker, and a run folder is meant to be moved and shared.
            if (marker := self.folder / str(step) / "commit_success.txt").exists():
                marker.write_text("Complete.\n")
        except (OSError, ValueError) as error:
            self._sweep()
            reason = str(error).splitlines()[0][:200]
            raise TrainingError(
                f"Could not save {self.folder / str(step)} ({reason}). The earlier ones are kept. "
                "Free some disk space and run the same command again."
            ) from error
        kept = [other for other in self.steps() if other <= step][-keep:]
        for other in set(self.steps()) - set(kept):
            self._remove(other)

    def _remove(self, step: int) -> None:
        # Renamed first, so that a kill leaves no half of a checkpoint under a step's name.
        path = self.folder / str(step)
        (path if "://" in str(path) else path.rename(self.folder / f"{step}.removed")).rmtree()

    def _sweep(self) -> None:
        for entry in self.folder.iterdir() if self.folder.exists() else ():
            if ".orbax-checkpoint-tmp" in entry.name or entry.name.endswith(".removed"):
                entry.rmtree()

    def latest_first(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The items that are whole. A damaged one is passed over with a warning."""
        for step in reversed(self.steps()):
            try:
                with _checkpointer() as checkpointer:
                    tree = jax.tree.map(np.asarray, checkpointer.restore(self.folder / str(step)))
                whole = int(tree.pop(_CHECKSUM)) == _checksum(tree)
            except Exception:  # Orbax, TensorStore and the JSON reader each raise their own kinds.
                whole = False
            if whole:
                yield step, tree
            else:
                warn(f"{self.folder / str(step)} is damaged. Falling back to the one before it, if there is one.")

    def latest(self) -> tuple[int, dict[str, Any]] | None:
        return next(self.latest_first(), None)
