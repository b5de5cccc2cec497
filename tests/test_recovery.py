"""Run folders that are damaged, unreadable, or left by a launch that failed."""

import errno
import fcntl
import json
import logging
import shutil
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from etils import epath
from helpers import ROOT, TINY, cli, contents, plant, python

import mpvaa_jax as mpvaa
from mpvaa_jax.locks import LOCK_FILE, locked
from mpvaa_jax.readers.sources import READING_RULES
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.runs.items import Series

STORED = ROOT / "tests" / "stored"


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr("mpvaa_jax.runs.items._PAUSES", (0, 0))


@pytest.fixture
def series(tmp_path):
    saved = Series(epath.Path(tmp_path))
    for step in (9000, 9500):
        saved.append(step, {"step": step}, keep=2)
    return Series(epath.Path(tmp_path))


def truncate(folder):
    for file in folder.rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])


def fail_reads(monkeypatch, error, times):
    original, failures = ocp.Checkpointer.restore, []

    def restore(*arguments):
        if len(failures) < times:
            failures.append(error)
            raise error
        return original(*arguments)

    monkeypatch.setattr(ocp.Checkpointer, "restore", restore)


FAULTS = [OSError(errno.EIO, "Input/output error"), MemoryError(), ValueError("UNAVAILABLE: try again")]


@pytest.mark.parametrize("error", [*FAULTS, RuntimeError("of no known kind")], ids=repr)
def test_a_passing_read_error_is_not_damage(series, monkeypatch, error):
    fail_reads(monkeypatch, error, times=2)
    assert series.latest()[0] == 9500


@pytest.mark.parametrize("error", FAULTS, ids=repr)
def test_a_lasting_read_error_stops_training_and_changes_nothing(cohort, run, monkeypatch, error):
    before = contents(run)
    fail_reads(monkeypatch, error, times=3)
    with pytest.raises(mpvaa.TrainingError, match=r"could not be read .* left as it is"):
        mpvaa.train(cohort, TINY, run, train={"epochs": 7})
    assert contents(run) == before


def test_a_run_whose_checkpoints_are_all_damaged_stops_and_says_so(run, capsys):
    truncate(run / "checkpoints")
    before = contents(run)
    assert cli("train", "--out", run) == 1
    assert "Every checkpoint in" in capsys.readouterr().err
    assert contents(run) == before


def test_a_save_deletes_only_earlier_items_that_it_can_read(series, tmp_path):
    series.append(100, {"step": 100}, keep=2)
    assert series.steps() == [100, 9000, 9500]
    truncate(tmp_path / "9500")
    damaged = contents(tmp_path / "9500")
    plant(tmp_path, "1000/mine", "notes.removed/mine")
    series.append(9600, {"step": 9600}, keep=2)
    assert series.steps() == [1000, 9000, 9500, 9600]
    series.append(9500, {"step": 9500}, keep=2)
    assert contents(tmp_path / "9500.damaged") == damaged
    assert [step for step, _ in series.latest_first()] == [9600, 9500, 9000]
    assert (tmp_path / "notes.removed" / "mine").exists()


def test_an_item_that_was_taken_for_damaged_is_kept_though_it_reads_again(series, tmp_path, monkeypatch):
    fail_reads(monkeypatch, RuntimeError("of no known kind"), times=3)
    assert series.latest()[0] == 9000
    series.replace(100, {"step": 100})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["100", "9500.damaged"]


@pytest.mark.parametrize("loss", ["truncated", "deleted"])
def test_train_repairs_lost_best_parameters_and_their_embeddings(cohort, run, loss):
    stored = RunFolder(run)
    # The best step is made one that no checkpoint has, with vectors of its own.
    for series in (stored.best, stored.embeddings):
        series.replace(5, jax.tree.map(lambda x: x + (x.dtype == np.float32), series.latest()[1]))
    assert mpvaa.restore(run).step == 5
    (truncate if loss == "truncated" else shutil.rmtree)(run / "best")
    with pytest.raises(mpvaa.InputError, match=r"from step 5, which are stale\. `mpvaa train"):
        mpvaa.load_embeddings(run)
    with pytest.warns(mpvaa.DataWarning, match="now holds those of the checkpoint"):
        mpvaa.train(cohort, TINY, run)
    losses = {record["step"]: record.get("validation_loss") for record in stored.log()}
    repaired = mpvaa.restore(run)
    assert stored.best.steps() == [repaired.step] == [min(stored.checkpoints.steps(), key=losses.get)]
    pd.testing.assert_frame_equal(mpvaa.load_embeddings(run), repaired.embed(cohort))
    assert (run / "best" / "5.damaged").exists() == (loss == "truncated")


@pytest.mark.parametrize("setting", ["train.epochs=5", "train.epochs=6", "train.min_steps=0"])
def test_a_resumed_run_cannot_be_shortened(run, capsys, setting):
    stored = RunFolder(run)
    settings = stored.read("config.json")
    settings["train"] |= {"epochs": 2, "min_steps": 500}
    stored.write("config.json", settings)
    before = contents(run)
    assert cli("train", "--out", run, "--set", setting) == 2
    assert "a run of 12 epochs" in capsys.readouterr().err
    assert contents(run) == before


def test_a_failed_launch_does_not_refuse_the_corrected_command(model, folder, tmp_path, monkeypatch, capsys):
    def too_large(*arguments):
        raise MemoryError("Unable to allocate 1 TiB")

    command = ["train", "--data", folder, "--config", TINY, "--out", tmp_path / "run", "--set"]
    assert cli(*command, "train.min_visits=50") == 2
    assert not (tmp_path / "run").exists()
    with monkeypatch.context() as patched:
        patched.setattr("mpvaa_jax.training.trainer._initial_params", too_large)
        assert cli(*command, "model.width=60000", "split.seed=1") == 1
    assert "out of memory" in capsys.readouterr().err
    assert cli(*command, "model.width=16") == 0
    pd.testing.assert_frame_equal(mpvaa.load_embeddings(tmp_path / "run"), mpvaa.load_embeddings(model.path))


def test_the_lock_and_a_plain_flock_exclude_each_other_and_leave_the_file_alone(tmp_path):
    lock_file = plant(tmp_path, LOCK_FILE) / LOCK_FILE
    modified = lock_file.stat().st_mtime_ns
    with lock_file.open("a") as other_holder:
        with locked(epath.Path(tmp_path)), pytest.raises(BlockingIOError):
            fcntl.flock(other_holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other_holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(mpvaa.InputError, match="Another process is using"), locked(epath.Path(tmp_path)):
            pass
    assert contents(tmp_path) == {LOCK_FILE: b"mine"}
    assert lock_file.stat().st_mtime_ns == modified


def test_the_lock_dies_with_its_process(tmp_path):
    script = f"""
import signal
from etils import epath
from mpvaa_jax.locks import locked
with locked(epath.Path({str(tmp_path)!r})):
    signal.raise_signal(signal.SIGKILL)
"""
    assert python("-c", script, check=False).returncode == -signal.SIGKILL
    with locked(epath.Path(tmp_path)):
        assert contents(tmp_path) == {LOCK_FILE: b""}


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


def without_last_code(text):
    stored = json.loads(text) | {"dictionary": {}}
    return json.dumps(stored | {name: stored[name][:-1] for name in ("codes", "names", "patients")})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("metrics.jsonl", lambda text: text[:-20]),
        ("metrics.jsonl", lambda text: text + "[]\n"),
        ("vocabulary.json", lambda text: "[]"),
        ("vocabulary.json", lambda text: "{}"),
        ("vocabulary.json", changed(codes=7)),
        ("vocabulary.json", changed(names=[])),
        ("vocabulary.json", changed(features={})),
        ("vocabulary.json", without_last_code),
        ("shapes.json", lambda text: "[1, 2]"),
        ("shapes.json", changed(mean_moments=0)),
        ("shapes.json", changed(most_entries=-1)),
        ("shapes.json", changed(clock={"resolution_hours": -1, "horizon_hours": [], "next_visit": True})),
        ("vocabulary.json", changed(events=None)),
        ("config.json", lambda text: "[]"),
        ("run.json", lambda text: "[]"),
        ("patients/source.json", changed(fingerprint=None)),
        ("patients/split.csv", lambda text: text[:-3]),
    ],
)
@pytest.mark.parametrize("command", [["eval"], ["train", "--out"]], ids=["eval", "train"])
def test_a_damaged_file_is_refused_by_name(run, capsys, monkeypatch, command, name, change):
    monkeypatch.setattr(mpvaa.Model, "collect", lambda *arguments: pytest.fail("The work started."))
    (run / name).write_text(change((run / name).read_text()))
    before = contents(run)
    assert cli(*command, run) == 2
    assert name in capsys.readouterr().err.splitlines()[-1]
    assert contents(run) == before


@pytest.mark.parametrize("mean", [[1.0], [0] * 9])
def test_damaged_shapes_of_the_history_network_are_refused_by_name(tmp_path, mean):
    shapes = shutil.copytree(STORED / "v1", tmp_path / "run") / "shapes.json"
    shapes.write_text(changed(mean=mean)(shapes.read_text()))
    with pytest.raises(mpvaa.InputError, match=r"shapes\.json is damaged"):
        mpvaa.restore(tmp_path / "run")


def test_a_stored_setting_beyond_todays_limits_still_opens(tmp_path):
    stored = RunFolder(shutil.copytree(STORED / "v1", tmp_path / "run"))
    settings = stored.read("config.json")
    settings["data"] |= {"max_field_bytes": 3_000_000_000}
    stored.write("config.json", settings)
    assert cli("embed", stored.path, "--data", STORED / "records", "--out", tmp_path / "a.csv") == 0
    assert mpvaa.restore(stored.path).config.data.max_field_bytes == 3_000_000_000


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_run_whose_records_an_earlier_release_read_differently_says_so(tmp_path, capsys, version):
    stored = RunFolder(shutil.copytree(STORED / version, tmp_path / "run"))
    source = stored.read("patients/source.json")
    source["fingerprint"]["labs"] = "as it was read then"
    stored.write("patients/source.json", source)
    before = contents(tmp_path / "run")
    train = ["train", "--out", stored.path, "--data", STORED / "records"]
    assert cli(*train) == 0
    assert "is finished, and is left as it is, though its records now read differently" in capsys.readouterr().err
    assert cli(*train, "--set", "train.epochs=9") == 2
    assert "read differently in their labs" in capsys.readouterr().err
    assert {name: contents(tmp_path / "run")[name] for name in before} == before

    stored.write("patients/source.json", source | {"reading_rules": READING_RULES})
    assert cli(*train) == 2
    assert "the data set differs in its labs" in capsys.readouterr().err


def test_saving_and_restoring_leave_the_users_logging_alone(series, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "absl")
    truncate(tmp_path / "9500")
    series.append(9600, series.latest()[1], keep=2)
    logging.getLogger("absl").warning("the user's own")
    assert caplog.messages[-1] == "the user's own"
