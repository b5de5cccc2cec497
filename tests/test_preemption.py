"""Real processes, killed and started again. Hosts talk on loopback only, with every address given."""

import functools
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
from helpers import ROOT, TINY, TINY_SKETCH, cli, environment, python

import mpvaa_jax as mpvaa
from mpvaa_jax.runs.folder import RunFolder

KILLED = ROOT / "tests" / "killed.py"


def command(folder, out, *settings, config=TINY):
    return [
        "train",
        "--data",
        folder,
        "--config",
        config,
        "--out",
        out,
        "--set",
        "train.checkpoint_every=3",
        *settings,
    ]


def outcome(path):
    run = RunFolder(path)
    log = [(record["step"], record["validation_loss"]) for record in run.log() if "epoch" in record]
    return run.checkpoints.latest(), run.best.latest(), mpvaa.load_embeddings(path).to_numpy(), log


TIMELINE_KILLS = [
    ("starting", 1, "SIGKILL", -9),
    ("saving", 2, "SIGKILL", -9),
    ("stepping", 4, "SIGTERM", 143),
    ("pruning", 2, "SIGKILL", -9),
    ("after the best", 4, "SIGKILL", -9),
    ("embedding", 1, "SIGKILL", -9),
]
HISTORY_KILLS = [
    ("stepping", 4, "SIGKILL", -9),  # In graph pre-training, one step after a checkpoint.
    ("stepping", 15, "SIGINT", 130),
]


def test_a_run_killed_at_many_points_ends_bit_identical(either, folder, tmp_path):
    config, kills = (TINY, TIMELINE_KILLS) if either.config.recipe == "timeline" else (TINY_SKETCH, HISTORY_KILLS)
    for *kill, status in kills:
        done = python(KILLED, *kill, *command(folder, tmp_path / "run", config=config), check=False)
        assert done.returncode == status, done.stderr
        if status > 0:
            assert (
                f"Stopped at step {RunFolder(tmp_path / 'run').checkpoints.steps()[-1]}, which is saved" in done.stderr
            )
    assert cli("train", "--out", tmp_path / "run") == 0
    jax.tree.map(np.testing.assert_array_equal, outcome(tmp_path / "run"), outcome(either.path))


def test_a_signal_at_the_end_of_an_epoch_saves_first_and_validates_on_resuming(model, folder, tmp_path):
    ends = [step for step, _ in outcome(model.path)[3]]
    arguments = command(folder, tmp_path / "run")
    # The first stop comes with an epoch's last step, and the second while the run's last epoch is being validated.
    for point, count, step in (("stepping", ends[0], ends[0]), ("validating", len(ends), ends[-1])):
        assert python(KILLED, point, count, "SIGTERM", *arguments, check=False).returncode == 143
        run = RunFolder(tmp_path / "run")
        assert run.checkpoints.steps()[-1] == step
        assert step not in [record["step"] for record in run.log() if "validation_loss" in record]
    assert cli(*arguments) == 0
    jax.tree.map(np.testing.assert_array_equal, outcome(tmp_path / "run"), outcome(model.path))


def on_two_hosts(arguments, second=("stepping", 0, "SIGKILL")):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts = []
    try:
        for index, kill in enumerate([("stepping", 0, "SIGKILL"), second]):
            launch = [
                sys.executable,
                KILLED,
                *kill,
                *arguments,
                "--coordinator",
                f"127.0.0.1:{port}",
                "--hosts",
                2,
                "--host-index",
                index,
            ]
            hosts.append(subprocess.Popen(list(map(str, launch)), env=environment() | {"JAX_PLATFORMS": "cpu"}))
        if hosts[1].wait(400) == -9:
            # A scheduler restarts the whole slice, and does not wait for the survivor to time out.
            hosts[0].kill()
        return [host.wait(400) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def short_run(folder, runs, name):
    settings = ("train.epochs=1", "train.batch_size=32", "runtime.row_tokens=128", "graph.scope=none")
    return command(folder, runs / name, *settings, "model.views=dem", "views.max_tokens=128", "model.dropout=0")


def test_two_hosts_stop_together_and_one_goes_on_as_if_it_had_been_alone(folder, tmp_path):
    assert on_two_hosts(short_run(folder, tmp_path, "shared"), ("stepping", 1, "SIGTERM")) == [143, 143]
    assert RunFolder(tmp_path / "shared").checkpoints.steps()
    for name in ("shared", "alone"):
        assert cli(*short_run(folder, tmp_path, name)) == 0
    np.testing.assert_allclose(*(mpvaa.load_embeddings(tmp_path / name) for name in ("shared", "alone")), atol=5e-3)


def test_two_hosts_stop_together_survive_a_kill_and_hand_over_to_other_devices(folder, tmp_path):
    arguments = functools.partial(short_run, folder, tmp_path)
    assert on_two_hosts(arguments("whole")) == [0, 0]
    assert on_two_hosts(arguments("broken"), ("stepping", 1, "SIGTERM")) == [143, 143]
    # It dies before its part in step 6. Any later, and the first host might or might not have saved that step.
    assert on_two_hosts(arguments("broken"), ("stepping", 3, "SIGKILL"))[1] == -9
    shutil.copytree(tmp_path / "broken", tmp_path / "moved")
    assert on_two_hosts(arguments("broken")) == [0, 0]
    jax.tree.map(np.testing.assert_array_equal, outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))

    assert "Resuming at step 3" in python("-m", "mpvaa_jax", *arguments("moved"), devices=3).stderr
    np.testing.assert_allclose(
        mpvaa.load_embeddings(tmp_path / "moved"), mpvaa.load_embeddings(tmp_path / "whole"), atol=5e-3
    )


def test_the_self_test_runs_on_two_hosts(tmp_path):
    settings = ("train.batch_size=8", "graph.scope=none", "model.views=dem")
    assert on_two_hosts(["selftest", "--config", TINY, "--out", tmp_path / "run", "--set", *settings]) == [0, 0]
