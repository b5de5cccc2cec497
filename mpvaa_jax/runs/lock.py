"""Keeps two writers out of one run folder. The lock dies with its process."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import in_bucket

LOCK_FILE = ".lock"
_LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 4
_LOOKS_PER_LEASE = 8


def _busy(folder: epath.Path) -> InputError:
    return InputError(f"Another process is using {folder}. Wait for it to end, or choose another --out.")


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    """Holds a run folder for as long as the context is open. A local one is left with an empty `.lock`.

    Args:
        folder: The folder, which must exist. It may be in a bucket.

    Raises:
        InputError: The folder is held already, by another process or by this one.
    """
    if in_bucket(folder):
        with leased(folder, _LEASE_SECONDS):
            yield
        return
    # The file is opened here, so that it is never truncated or deleted. `filelock.FileLock` may also fall back to
    # a marker file, which outlives a killed process.
    with open(folder / LOCK_FILE, "a") as file:
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise _busy(folder)
        yield  # Closing the file releases the lock.


def _is_being_renewed(lease: epath.Path, seconds: float) -> bool:
    """Watches a lease's file for up to `seconds`, and says whether someone rewrote it."""
    before = lease.read_text()
    for _ in range(_LOOKS_PER_LEASE):
        time.sleep(seconds / _LOOKS_PER_LEASE)
        if lease.exists() and lease.read_text() != before:
            return True
    return False


@contextlib.contextmanager
def leased(folder: epath.Path, seconds: float) -> Iterator[None]:
    """Holds a folder in a bucket, which has no file locks, through a file that its holder keeps rewriting.

    Args:
        folder: The folder.
        seconds: A file that stays the same for this long was left by a dead process. No clocks are compared.

    Raises:
        InputError: Another process is rewriting the file.
    """
    lease = folder / LOCK_FILE
    if lease.exists() and _is_being_renewed(lease, seconds):
        raise _busy(folder)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(seconds / _RENEWALS_PER_LEASE):
            lease.write_text(uuid.uuid4().hex)

    lease.write_text(uuid.uuid4().hex)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        lease.unlink(missing_ok=True)
