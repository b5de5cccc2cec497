"""Prepares a store step by step. Each finished step is noted, so the same command goes on after an interruption."""

import dataclasses
import functools
import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from etils import epath

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, check_writable, in_bucket
from mpvaa_jax.locks import LOCK_FILE, locked
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.doubts import holding_doubts, with_doubts
from mpvaa_jax.readers.sources import READING_RULES, format_of, local_folder, read_tables, with_absolute_paths
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records import Cohort
from mpvaa_jax.stores import layout
from mpvaa_jax.stores.cache import file_stamps
from mpvaa_jax.stores.shard_folder import ShardFolder
from mpvaa_jax.stores.sharding import shard_rows_of, sort_into_shards
from mpvaa_jax.stores.spool import Spool, spool_table
from mpvaa_jax.stores.stored_cohort import is_store
from mpvaa_jax.stores.totals import describe_whole, write_index

_WORK_FOLDER = ".mpvaa-work"
_PROGRESS_FILE = "progress.json"


@dataclass
class _Progress:
    """What has been done towards a store, besides its shards."""

    key: str
    shard_rows: int
    spools: dict[str, list[Spool]] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    shards: int = 0
    """It is 0 until the rows are sorted."""

    @property
    def every_spool(self) -> list[Spool]:
        return [spool for spools in self.spools.values() for spool in spools]


def _key(root: Path, options: DataConfig) -> str:
    """Digests what decides a store's content."""
    options = dataclasses.replace(options, cache=True, cache_dir="")
    inputs = (file_stamps(root, options), options, READING_RULES, layout.STORE_VERSION)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def _checked_store(out: PathLike, root: Path) -> Path:
    """Refuses a place where a store would be among other files."""
    if in_bucket(out):
        raise InputError(f"A store is written to a local folder, not to {out}. Copy it there afterwards.")
    store = Path(out).expanduser().resolve()
    if store.is_relative_to(root):
        raise InputError(f"--out {out} is inside the data folder. Choose a folder beside it.")
    if store.is_file():
        raise InputError(f"--out {out} is a file, not a folder.")
    if store.exists() and not is_store(store) and any(entry.name != LOCK_FILE for entry in store.iterdir()):
        raise InputError(f"{out} is not empty and is not a store. Choose a new folder for --out.")
    check_writable(store)
    return store


def prepare_store(path: PathLike, out: PathLike, options: DataConfig, shard_rows: int) -> Path:
    """Writes a folder of records as a store, or goes on with an unfinished one. A finished one returns at once."""
    if shard_rows < 1:
        raise InputError(f"A shard needs at least 1 row, not {shard_rows}.")
    root = local_folder(path)
    if is_store(root):
        raise InputError(f"{path} is a store already. Give it to --data as it is.")
    store = _checked_store(out, root)
    options = with_absolute_paths(options)
    key = _key(root, options)
    folder = ShardFolder(root, Reading(options))
    read = functools.partial(with_doubts, functools.partial(read_tables, folder, format_of(root, options)))
    # A pass without any patient's rows shows what the reader wants, and finds a missing column before any work.
    nobody = read()

    store.mkdir(parents=True, exist_ok=True)
    with locked(epath.Path(store)):
        if not (store / layout.STORE_FILE).exists():
            progress = _resumed(store, key, shard_rows)
            _sort(store / _WORK_FOLDER, folder, progress)
            _write_shards(store, folder, progress, read)
            reporter().say("Listing the patients.")
            description = describe_whole(store, progress.shards, nobody, folder, progress.doubts)
            if _key(root, options) != key:
                raise InputError(f"The files in {path} changed while they were read. Run the same command again.")
            write_index(store, progress.shards, key, dataclasses.asdict(options), description)
        elif layout.read_store_info(store).key != key:
            raise InputError(f"{out} was prepared from other files or settings. Choose a new --out, or delete it.")
        shutil.rmtree(store / _WORK_FOLDER, ignore_errors=True)
        (store / layout.UNFINISHED_FILE).unlink(missing_ok=True)
    return store


def _resumed(store: Path, key: str, shard_rows: int) -> _Progress:
    """Reads how far an earlier attempt came. One at other files or settings is cleared away."""
    (store / layout.UNFINISHED_FILE).write_text("mpvaa is preparing a store in this folder.\n")
    work = store / _WORK_FOLDER
    if (work / _PROGRESS_FILE).exists():
        progress = layout.read_json(work / _PROGRESS_FILE, _Progress)
        if (progress.key, progress.shard_rows) == (key, shard_rows):
            reporter().say(f"Going on with the unfinished store in {store}.")
            return progress
    for folder in (store / layout.SHARDS_FOLDER, work):
        if folder.exists():
            shutil.rmtree(folder)
    work.mkdir()
    return _Progress(key, shard_rows)


def _sort(work: Path, folder: ShardFolder, progress: _Progress) -> None:
    """Copies each table of patients, and sorts the copies by shard."""
    if progress.shards:
        return
    for name, table in folder.tables.items():
        if table.wanted and name not in progress.spools:
            reporter().say(f"Reading the {name} table.")
            with holding_doubts() as doubts:
                progress.spools[name] = spool_table(table, work)
            progress.doubts += doubts
            layout.write_json(work / _PROGRESS_FILE, progress)
    reporter().say("Sorting the rows by patient.")
    by_note = bool(folder.reading.options.annotations) or "note_nlp" in progress.spools
    progress.shards = sort_into_shards(work, progress.every_spool, progress.shard_rows, by_note=by_note)
    layout.write_json(work / _PROGRESS_FILE, progress)
    for spool in progress.every_spool:
        (work / spool.name).unlink()


def _write_shards(store: Path, folder: ShardFolder, progress: _Progress, read: Callable[[], Cohort]) -> None:
    """Reads each shard. One that was read on an assumption which a later shard disproves is read again."""
    facts: set[str] = set()
    assumed_false: dict[int, set[str]] = {}
    waiting = list(range(progress.shards))
    while waiting:
        with reporter().task("Writing shards", len(waiting)) as advance:
            for done, number in enumerate(waiting, 1):
                place = layout.shard_folder(store, number)
                if number in assumed_false or not layout.has_shard(place):
                    rows = functools.partial(shard_rows_of, store / _WORK_FOLDER, progress.every_spool, number)
                    folder.turn_to(rows, facts)
                    layout.write_shard(place, read(), folder.reading.findings)
                findings = layout.read_shard_info(place).findings
                facts |= findings.facts
                assumed_false[number] = findings.assumed_false
                advance(done, "")
        waiting = [number for number, assumed in assumed_false.items() if assumed & facts]
