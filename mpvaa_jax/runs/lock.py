"""Keeps two writers out of one run folder. The lock dies with its process."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from mpvaa_jax.errors import InputError
from mpvaa_jax.files import in_bucket

LOCK_FILE = ".lock"
_LEASE_SECONDS = 60.0


def _busy(folder: epath.Path) -> InputError:
    return InputError(f"Another process is using {folder}. Wait for it to end, or choose another --out.")


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    if in_bucket(folder):
        with leased(folder, _LEASE_SECONDS):
            yield
        return
    with open(folder / LOCK_FILE, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(folder) from None
        yield


@contextlib.contextmanager
def leased(folder: epath.Path, seconds: float) -> Iterator[None]:
    """For a bucket, which has no file locks: a file that its holder keeps rewriting.

    One that stays the same for `seconds` was left by a dead process. No clocks are compared.
    """
    path, stop = folder / LOCK_FILE, threading.Event()
    if path.exists():
        before = path.read_text()
        for _ in range(8):
            time.sleep(seconds / 8)
            if path.exists() and path.read_text() != before:
                raise _busy(folder)

    def renew() -> None:
        while not stop.wait(seconds / 4):
            path.write_text(uuid.uuid4().hex)

    path.write_text(uuid.uuid4().hex)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        stop.set()
        renewer.join()
        path.unlink(missing_ok=True)
