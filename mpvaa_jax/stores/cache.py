"""Keeps records that have been read, as one shard of a store, keyed on the files, the options and the reading code.

An entry is a folder, `<name>-<key>`. The name stands for the data folder and the options, and the key for everything
that makes an entry stale. It is written under another name, and renamed when it is whole.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.files import files_under
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.stores import layout

_PACKAGE = Path(__file__).parent.parent
_ANY_KEY = "[0-9a-f]" * 24
_UNFINISHED = ".unfinished-"


def cache_root(options: DataConfig) -> Path:
    """Gives `data.cache_dir`, else `$MPVAA_CACHE`, else `mpvaa-jax` in the user's cache folder. It need not exist."""
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = options.cache_dir or os.environ.get("MPVAA_CACHE") or user_caches / "mpvaa-jax"
    return Path(root).expanduser().resolve()


def cached(source: Path, options: DataConfig, read: Callable[[], Cohort]) -> Cohort:
    """Gives a folder's records from the cache, or reads and keeps them.

    There is one entry for each folder and set of options, so a stale entry is replaced and never piles up.
    A cache that cannot be used gives a warning, and the folder is read without it.

    """
    root = cache_root(options)
    if root.is_relative_to(source):
        warn(f"The cache folder {root} is inside the data folder, so nothing is cached. Set data.cache_dir.")
        return read()
    if os.path.exists(root) and not _only_this_user_writes(root.stat()):
        warn(
            f"The cache folder {root} belongs to another user, or others can write in it, so nothing is cached. "
            "Set data.cache_dir to a folder of your own, or run chmod go-w on this one."
        )
        return read()

    name = _digest((source, options))
    entry = root / f"{name}-{_key(source, options)}"
    with contextlib.suppress(InputError, OSError):  # The entry is missing or damaged.
        if _only_this_user_writes(entry.stat()):
            return layout.read_shard(entry)
    cohort = read()
    try:
        _replace_entry(entry, name, cohort)
    except OSError as error:
        warn(f"Could not write the cache in {root} ({error.strerror or error}). Set data.cache_dir.")
    return cohort


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def file_stamps(source: Path, options: DataConfig) -> list[tuple[str, int, int, int]]:
    """Lists the path, the size and the times of each file, which show that a data set has changed."""
    inputs = [source, *map(Path, options.files)]
    stamps = []
    for path in inputs:
        for file in sorted(files_under(path)):
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps


def _key(source: Path, options: DataConfig) -> str:
    """Digests the input files' sizes and times, and the reading code."""
    modules = [_PACKAGE / "arrays.py"]
    modules += [file for name in ("records", "readers", "stores") for file in sorted((_PACKAGE / name).rglob("*.py"))]
    return _digest([file_stamps(source, options), [module.read_bytes() for module in modules]])


def _only_this_user_writes(status: os.stat_result) -> bool:
    """Says whether a folder can be trusted to hold the records that were read."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _replace_entry(entry: Path, name: str, cohort: Cohort) -> None:
    """Writes an entry that only its owner can open, and deletes the others of that name, finished or not."""
    root = entry.parent
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in [*root.glob(f"{name}-{_ANY_KEY}"), *root.glob(f"{name}{_UNFINISHED}*")]:
        shutil.rmtree(other, ignore_errors=True)
    unfinished = Path(tempfile.mkdtemp(prefix=name + _UNFINISHED, dir=root))
    try:
        layout.write_shard(unfinished, cohort, Findings())
        unfinished.rename(entry)
    except OSError as error:
        # Another process that reads the same folder has deleted this attempt, or has finished first.
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
