"""Keeps two writers out of one run folder. The lock dies with its process."""

import contextlib
import re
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
    """Holds a folder that exists, for as long as the context is open. A local one is left with an empty `.lock`."""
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


def _content(claim: epath.Path) -> str | None:
    try:
        return claim.read_text()
    except FileNotFoundError:
        return None


def _stands(other: epath.Path, own: epath.Path, seconds: float) -> bool:
    """Watches another's claim for up to `seconds`, and says whether it is alive and was not withdrawn.

    Of two who claim at once, the one with the later name gives up first, so that the other gets the folder.
    """
    before = _content(other)
    is_renewed = False
    for _ in range(_LOOKS_PER_LEASE):
        time.sleep(seconds / _LOOKS_PER_LEASE)
        now = _content(other)
        if now is None:
            return False
        is_renewed = is_renewed or now != before
        if is_renewed and other.name < own.name:
            return True
    return is_renewed


def is_claim(path: epath.Path) -> bool:
    """Recognises the files that hold a folder in a bucket."""
    return re.fullmatch(rf"{re.escape(LOCK_FILE)}(?:-[0-9a-f]{{32}})?", path.name) is not None


@contextlib.contextmanager
def leased(folder: epath.Path, seconds: float) -> Iterator[None]:
    """Holds a folder in a bucket, which has no file locks, through a file that its holder keeps rewriting.

    Each process writes a claim of its own and only then looks for others, so of any two at least one sees the other.
    A claim that stays the same for `seconds` was left by a dead process. No clocks are compared.
    """
    claim = folder / f"{LOCK_FILE}-{uuid.uuid4().hex}"
    released = threading.Event()

    def renew() -> None:
        while not released.wait(seconds / _RENEWALS_PER_LEASE):
            with contextlib.suppress(Exception):  # Storage clients raise their own kinds. The next try may work.
                claim.write_text(uuid.uuid4().hex)

    claim.write_text(uuid.uuid4().hex)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        for other in sorted(path for path in folder.iterdir() if is_claim(path) and path.name != claim.name):
            if _stands(other, claim, seconds):
                raise _busy(folder)
            other.unlink(missing_ok=True)
        yield
    finally:
        released.set()
        renewer.join()
        claim.unlink(missing_ok=True)
