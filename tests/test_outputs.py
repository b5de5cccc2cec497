"""A command deletes or overwrites only what this program wrote, or the one named file that is not an input."""

import errno
import json
import shutil

import jax
import pandas as pd
import pytest
from etils import epath
from helpers import TINY, cli, contents, plant

import mpvaa_jax as mpvaa
from mpvaa_jax.files import LEDGER_FILE, OutputFolder

HEART = ["--tasks", "heart_failure"]


@pytest.fixture
def no_embedding(monkeypatch):
    monkeypatch.setattr(mpvaa.Model, "collect", lambda *arguments: pytest.fail("The work started."))


@pytest.mark.parametrize(
    "name", ["report.html", "metrics.json", "tables/cohort.csv", "figures", "scores", "figures/task_heart_failure.pdf"]
)
def test_eval_refuses_to_overwrite_a_users_file(model, tmp_path, capsys, no_embedding, name):
    before = contents(plant(tmp_path, name))
    assert cli("eval", model.path, *HEART, "--out", tmp_path) == 2
    assert name in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_eval_replaces_its_own_files_and_leaves_the_rest(run, tmp_path):
    out = tmp_path / "paper"
    mine = contents(plant(out, "figures/figure1.png", "figures/figure2.pdf", "figures/task_mine.png", "tables/a.csv"))
    assert cli("eval", run, *HEART, "--out", out) == 0
    assert cli("eval", run, "--tasks", "--out", out) == 0
    assert json.loads((out / "metrics.json").read_text())["tasks"] == {}
    assert not list(out.glob("figures/task_heart*"))
    assert contents(out).items() >= mine.items()


def test_a_file_that_the_user_edits_becomes_theirs(tmp_path):
    output = OutputFolder(epath.Path(tmp_path))
    for name in ("figures/a", "figures/b", "figures/c", "d"):
        output.write(name, "first")
        output.write(name, "second")
    plant(tmp_path, "figures/b")
    with pytest.raises(mpvaa.InputError, match="has been changed since"):
        output.write("figures/b", "third")
    output.remove_others("figures", ["figures/c"])
    left = contents(tmp_path)
    del left[LEDGER_FILE]
    assert left == {"figures/b": b"mine", "figures/c": b"second", "d": b"second"}


def test_eval_keeps_a_changed_models_results_apart(run, cohort, monkeypatch):
    monkeypatch.setattr("mpvaa_jax.evaluation.run.write_report", lambda output, results, *others: results)
    model = mpvaa.restore(run)
    labels = {"old": cohort.visits.assign(label=cohort.visits.age > 50)[["visit_id", "label"]]}
    original = mpvaa.evaluate(model, cohort, tasks=[], labels=labels)
    before = contents(run / "eval")
    changed = model.with_params(jax.tree.map(lambda weights: weights[::-1] if weights.ndim else weights, model.params))
    with pytest.warns(mpvaa.DataWarning, match="results go to .*eval-changed"):
        results = mpvaa.evaluate(changed, cohort, tasks=[], labels=labels)
    assert results["tasks"] != original["tasks"]
    assert json.loads(next(run.glob("eval-changed/*/metrics.json")).read_text()) == results
    with pytest.raises(mpvaa.InputError, match="one seed"):
        mpvaa.evaluate(changed, cohort, seeds=2)
    assert contents(run / "eval") == before


def test_eval_on_a_read_only_run_suggests_out_before_it_embeds(run, cohort, monkeypatch, capsys, no_embedding):
    def refuse(dir):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permission bits do not bind root, who may be running the tests.
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert cli("eval", run) == 2
    assert "Read-only file system. Choose another place with --out" in capsys.readouterr().err
    with pytest.raises(mpvaa.InputError, match="Read-only"):
        mpvaa.evaluate(mpvaa.restore(run), cohort)


@pytest.mark.parametrize(
    "files",
    [
        {".lock": "", "config.json": "{}", "checkpoints/1000/weights": "mine"},
        {".lock": "mine"},
        {"run.json": "{}"},
        {"run.json": '{"format_version": 1}', "config.json": "{}"},
    ],
)
def test_train_does_not_take_a_users_folder_for_its_own(folder, tmp_path, capsys, files):
    for name, text in files.items():
        plant(tmp_path, name, text=text)
    before = contents(tmp_path)
    assert cli("train", "--data", folder, "--config", TINY, "--out", tmp_path) == 2
    assert "not a run folder" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", ["data/visits.csv", "link.csv", "raw.csv", "times.csv", "run/patients/split.csv"])
@pytest.mark.parametrize("command", ["embed", "explain"])
def test_an_output_never_replaces_an_input(run, folder, tmp_path, monkeypatch, capsys, no_embedding, command, target):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(folder, tmp_path / "data")
    (data / "labs.csv").rename("raw.csv")
    (data / "labs.csv").symlink_to(tmp_path / "raw.csv")
    (tmp_path / "link.csv").symlink_to(data / "codes.csv")
    plant(tmp_path, "times.csv", text="patient_id,visit_id,e0\npt0001x,pt0001x-0,1\n")
    before = contents(tmp_path)
    extra = ["--at", "times.csv"] if command == "embed" else ["--patient", "a", "--set", "data.lexicon=times.csv"]
    assert cli(command, run, "--data", "data", "--out", target, *extra) == 2
    assert "would replace an input" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_embed_replaces_its_own_output_beside_the_records(model, folder, tmp_path, suffix):
    data = shutil.copytree(folder, tmp_path / "data")
    sizes = []
    for at in ("patients", "visits"):
        assert cli("embed", model.path, "--data", data, "--at", at, "--out", data / f"vectors.{suffix}") == 0
        sizes.append((data / f"vectors.{suffix}").stat().st_size)
    assert sizes[0] < sizes[1]


def test_synth_replaces_only_its_own_cohort(tmp_path):
    theirs = plant(tmp_path / "theirs", "SYNTHETIC.txt", "PATIENTS.csv")
    assert cli("synth", theirs) == 2
    assert set(contents(theirs).values()) == {b"mine"}
    ours = tmp_path / "ours"
    assert cli("synth", ours, "--patients", 5) == cli("synth", ours, "--patients", 6) == 0
    assert cli("synth", ours, "--patients", 7) == 0
    assert len(pd.read_csv(ours / "PATIENTS.csv")) == 7
    edited = contents(plant(ours, "LABEVENTS.csv"))
    assert cli("synth", ours, "--patients", 8) == 2
    assert contents(ours) == edited
