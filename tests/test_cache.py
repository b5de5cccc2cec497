"""The cache of cohorts: when it is used, when it is rebuilt, and what it leaves alone."""

import dataclasses
import errno
import os
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest
from helpers import ROOT, contents, frames_of, plant, python, write_frames

import mpvaa_jax as mpvaa
from mpvaa_jax.readers.formats.plain import reader as plain
from mpvaa_jax.stores import cache as cache_module


@pytest.fixture
def frames():
    return frames_of(20, 0)


@pytest.fixture
def source(frames, tmp_path):
    return write_frames(frames, tmp_path / "data")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """Gains an item each time that the tables themselves are read."""
    calls = []
    read_tables = plain.read_tables

    def counted(*tables):
        calls.append(tables)
        return read_tables(*tables)

    monkeypatch.setattr(plain, "read_tables", counted)
    return calls


def assert_same_cohort(first, second):
    assert type(first) is type(second) is mpvaa.Cohort
    for field in dataclasses.fields(first):
        if isinstance(getattr(first, field.name), pd.DataFrame):
            pd.testing.assert_frame_equal(getattr(first, field.name), getattr(second, field.name))
        else:
            assert getattr(first, field.name) == getattr(second, field.name)


def test_the_cache_is_used_and_rebuilt_when_stale(source, cache, frames, reads):
    listed = sorted(source.rglob("*"))
    first = mpvaa.read(source, cache_dir=cache)
    second = mpvaa.read(source, cache_dir=cache)
    assert len(reads) == 1
    assert_same_cohort(first, second)

    write_frames({"labs": frames["labs"][:5]}, source)
    assert len(mpvaa.read(source, cache_dir=cache).labs) == 5
    assert len(list(cache.iterdir())) == 1
    mpvaa.read(source, cache_dir=cache, join_hours=1)
    assert len(reads) == 3
    assert len(list(cache.iterdir())) == 2
    with pytest.warns(mpvaa.DataWarning, match="inside the data folder"):
        mpvaa.read(source, cache_dir=source / "cache")
    assert sorted(source.rglob("*")) == listed


@pytest.mark.parametrize("notes", [0, 11])
def test_notes_come_back_whole(source, cache, frames, reads, notes):
    write_frames({"notes": frames["notes"][:notes]}, source)
    first = mpvaa.read(source, cache_dir=cache)
    assert_same_cohort(first, mpvaa.read(source, cache_dir=cache))
    assert (len(first.notes), len(reads)) == (notes, 1)


def test_editing_a_cached_cohorts_visits_leaves_the_cache_alone(source, cache):
    mpvaa.read(source, cache_dir=cache)
    cohort = mpvaa.read(source, cache_dir=cache)
    cohort.visits.loc[0, "start"] = 5.0
    assert cohort.visits.start[0] == 5
    assert mpvaa.read(source, cache_dir=cache).visits.start[0] > 5


DAMAGE = {
    "a changed note": ("documents.arrow", lambda data: data.replace(b"feeling poorly", b"feeling lively")),
    "cut in half": ("events.arrow", lambda data: data[: len(data) // 2]),
    "no list of files": ("shard.json", lambda data: b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(source, cache, reads, damage):
    first = mpvaa.read(source, cache_dir=cache)
    name, change = DAMAGE[damage]
    (file,) = cache.glob(f"*/{name}")
    file.write_bytes(change(file.read_bytes()))
    for _ in range(2):
        assert mpvaa.read(source, cache_dir=cache).fingerprint == first.fingerprint
        assert len(reads) == 2


@pytest.mark.parametrize("module", ["arrays.py", "records/schema.py", "readers/tables/dates.py", "stores/layout.py"])
def test_a_change_to_the_reading_code_makes_an_entry_stale(source, cache, reads, tmp_path, monkeypatch, module):
    package = shutil.copytree(ROOT / "mpvaa_jax", tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    mpvaa.read(source, cache_dir=cache)
    monkeypatch.setattr(cache_module, "_PACKAGE", package)
    mpvaa.read(source, cache_dir=cache)
    assert len(reads) == 1
    (package / module).write_text((package / module).read_text() + "# A change.\n")
    mpvaa.read(source, cache_dir=cache)
    assert len(reads) == 2
    assert len(list(cache.iterdir())) == 1


def test_a_cached_cohort_warns_as_reading_did(source, cache, frames, reads):
    write_frames({"visits": frames["visits"].assign(start=43831, end=43832)}, source)
    for _ in range(2):
        with pytest.warns(mpvaa.DataWarning, match="data.date_format=excel"):
            mpvaa.read(source, cache_dir=cache)
    assert len(reads) == 1


def test_the_cache_is_private_whatever_the_umask(source, cache):
    umask = os.umask(0)
    try:
        mpvaa.read(source, cache_dir=cache)
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())] == [0o700, 0o700]


@pytest.mark.parametrize("shared", [0o775, 0o757, 0o1777, "another owner"])
def test_a_folder_that_others_can_write_is_not_used(source, cache, reads, monkeypatch, shared):
    first = mpvaa.read(source, cache_dir=cache)
    stored = contents(cache)
    if shared == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    else:
        cache.chmod(shared)
    for join_hours in (24, 1):
        with pytest.warns(mpvaa.DataWarning, match="others can write in it, so nothing is cached"):
            assert mpvaa.read(source, cache_dir=cache, join_hours=join_hours).fingerprint == first.fingerprint
    assert len(reads) == 3
    assert contents(cache) == stored


def test_an_entry_that_others_can_write_is_not_loaded(source, cache, reads):
    mpvaa.read(source, cache_dir=cache)
    (entry,) = cache.iterdir()
    entry.chmod(0o777)
    mpvaa.read(source, cache_dir=cache)
    assert len(reads) == 2
    assert stat.S_IMODE(entry.stat().st_mode) == 0o700


def test_a_cache_that_cannot_be_written_only_warns(source, cache, tmp_path, monkeypatch):
    plant(tmp_path, "file")
    with pytest.warns(mpvaa.DataWarning, match="Could not write the cache"):
        assert len(mpvaa.read(source, cache_dir=tmp_path / "file" / "cache")) == 20

    def fill_the_disk(path, schema):
        with open(path, "wb") as file:
            file.write(b"the first rows")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pa.ipc, "new_file", fill_the_disk)
    with pytest.warns(mpvaa.DataWarning, match="Could not write the cache.*No space"):
        assert len(mpvaa.read(source, cache_dir=cache)) == 20
    assert contents(cache) == {}


def test_a_stale_entry_is_replaced_and_nothing_else_is_deleted(source, cache):
    mpvaa.read(source, cache_dir=cache)
    (entry,) = cache.iterdir()
    name, _ = entry.name.split("-")
    others = ["mine.txt", f"{name}-copy/shard.json", f"{name}/labs.parquet"]
    entry.rename(cache / f"{name}-{'0' * len(name)}")
    plant(cache, f"{name}.unfinished-abc/events.arrow")
    mpvaa.read(source, cache_dir=plant(cache, *others))
    assert {path for path in contents(cache) if not path.startswith(entry.name)} == set(others)


def test_two_processes_share_one_entry(source, cache, reads):
    script = (
        "import sys, warnings, mpvaa_jax as mpvaa\n"
        "warnings.simplefilter('error', mpvaa.DataWarning)\n"
        "for _ in range(5): print(mpvaa.read(sys.argv[1], cache_dir=sys.argv[2]).fingerprint)"
    )
    with ThreadPoolExecutor(2) as pool:
        processes = [pool.submit(python, "-c", script, source, cache) for _ in range(2)]
    with warnings.catch_warnings(action="error", category=mpvaa.DataWarning):
        cohort = mpvaa.read(source, cache_dir=cache)
    for process in processes:
        assert set(process.result().stdout.splitlines()) == {str(cohort.fingerprint)}
    assert reads == []
    assert len(list(cache.iterdir())) == 1
