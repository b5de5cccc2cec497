import dataclasses
import errno
import json
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from etils import epath
from helpers import TINY, TINY_SKETCH, frames_of, python
from steps import NETWORKS, gradients, setting_up

import mpvaa_jax as mpvaa
from mpvaa_jax import locks as lock
from mpvaa_jax.model.platforms import tracing_for
from mpvaa_jax.recipes.history.histories import build_histories
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training.journal import Journal
from mpvaa_jax.training.start import prepare
from mpvaa_jax.training.state import State, replicate
from mpvaa_jax.training.step import Stepper
from mpvaa_jax.views.cuts import at_visits


def assert_same_params(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


def test_training_lowers_the_loss_and_restores_the_best_step(either):
    log = RunFolder(either.path).log()
    losses = {record["step"]: record["validation_loss"] for record in log if "epoch" in record}
    assert len(losses) == 6
    assert min(losses.values()) < 0.95 * next(iter(losses.values()))
    assert either.step == min(losses, key=losses.get)


def test_the_graph_autoencoder_learns_and_is_then_frozen(cohort, tmp_path):
    small = {
        "model": {"width": 10, "layers": 1},
        "views": {"max_tokens": 128},
        "graph": {"steps": 150, "learning_rate": 0.02},
        "runtime": {"row_tokens": 128},
    }
    mpvaa.train(cohort, "paper", tmp_path, train={"epochs": 2}, **small)
    run = RunFolder(tmp_path)
    losses = [record["loss"] for record in run.log() if record["phase"] == "graph"]
    assert losses[-1] < losses[0] < np.log(2)
    (_, last), (_, earlier) = run.checkpoints.latest_first()
    assert_same_params(last["params"]["graph"], earlier["params"]["graph"])
    assert not np.array_equal(last["params"]["fusion"], earlier["params"]["fusion"])


@pytest.mark.parametrize("network", NETWORKS)
def test_gradients_agree_on_one_and_four_devices_and_however_rows_are_laid(tmp_path, network):
    python(
        "-c", f"import numpy, steps; numpy.save({str(tmp_path / 'four')!r}, steps.gradients({network!r}))", devices=4
    )
    one = gradients(network)
    assert np.abs(one).max() > 1e-2
    np.testing.assert_allclose(np.load(tmp_path / "four.npy"), one, rtol=1e-5, atol=2e-5)
    np.testing.assert_allclose(
        gradients(network, rows_per_device=2, remat=True, row_tokens=256, attention="blocked"),
        one,
        rtol=1e-5,
        atol=2e-5,
    )


@pytest.mark.parametrize("network", NETWORKS)
def test_the_cpu_path_for_wide_models_gives_the_same_gradients(monkeypatch, network):
    expected = gradients(network)
    monkeypatch.setattr("mpvaa_jax.model.encoder._WIDE", 8)
    monkeypatch.setattr("mpvaa_jax.training.step._CPU_ROUNDS", 3)
    np.testing.assert_allclose(gradients(network), expected, atol=2e-5)


@pytest.mark.parametrize("network", NETWORKS)
def test_bfloat16_keeps_float32_gradients_close_to_the_exact_ones(network):
    exact, rounded = gradients(network), gradients(network, dtype="bfloat16")
    assert rounded.dtype == np.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(("network", "kernel"), [("history", "dense"), ("history", "blocked"), ("timeline", "auto")])
def test_the_step_lowers_for_accelerators(platform, network, kernel):
    with tracing_for("tpu" if platform == "tpu" else "gpu"):
        stepper, state, work = setting_up(network, dtype="bfloat16", attention=kernel, rows_per_device=2)
        step = jax.jit(lambda state, sums, rounds: stepper.step(state, sums, work._replace(rounds=rounds), 0))
        arguments = (state, stepper.empty_accumulator(state), work.rounds[:1])
        lowered = jax.export.export(step, platforms=[platform])(*arguments)
    assert "bf16" in lowered.mlir_module()


def test_fused_attention_agrees_with_dense_on_a_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("cuDNN attention needs a GPU, with JAX_PLATFORMS=cuda")
    dense, fused = (gradients("history", dtype="bfloat16", attention=kernel) for kernel in ("dense", "fused"))
    assert np.linalg.norm(fused - dense) < 0.05 * np.linalg.norm(dense)


def test_a_finished_run_does_nothing_and_more_epochs_go_on(model, cohort, run):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.is_file()}
    assert_same_params(mpvaa.train(cohort, TINY, run).params, model.params)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    longer = mpvaa.train(cohort, TINY, run, train={"epochs": 7}, runtime={"tensorboard": True, "profile_steps": 1})
    assert [record["epoch"] for record in RunFolder(run).log() if "epoch" in record] == list(range(1, 8))
    np.testing.assert_array_equal(mpvaa.load_embeddings(run), longer.embed(cohort))
    assert list(run.glob("tensorboard/events*"))
    assert list(run.glob("profile/**/*.xplane.pb"))


def test_a_changed_model_or_data_set_is_refused_by_name(cohort, frames, run, tmp_path):
    with pytest.raises(mpvaa.InputError, match=r"model\.width was 16 and is now 32"):
        mpvaa.train(cohort, TINY, run, model={"width": 32})
    with pytest.raises(mpvaa.InputError, match=r"the data set differs in its labs\."):
        mpvaa.train(mpvaa.Cohort.from_frames(**frames | {"labs": frames["labs"][1:]}), TINY, run)
    with pytest.raises(mpvaa.InputError, match="not empty and is not a run folder"):
        mpvaa.train(cohort, TINY, tmp_path)
    (run / "run.json").write_text('{"format_version": 99}')
    for attempt in (
        lambda: mpvaa.restore(run),
        lambda: mpvaa.load_embeddings(run),
        lambda: mpvaa.train(cohort, TINY, run),
    ):
        with pytest.raises(mpvaa.InputError, match=r"format version 99.*Upgrade"):
            attempt()


def test_a_key_that_an_old_run_lacks_takes_the_old_behaviour(run):
    stored = json.loads((run / "config.json").read_text())
    del stored["train"]["weight_decay"]
    (run / "config.json").write_text(json.dumps(stored))
    assert mpvaa.restore(run).config.train.weight_decay == 0 != mpvaa.load_config("default").train.weight_decay


@pytest.mark.parametrize("damage", ["truncate", "flip"])
def test_a_damaged_newest_checkpoint_falls_back_and_ends_the_same(cohort, run, damage):
    step, expected = RunFolder(run).checkpoints.latest()
    for file in (path for path in (run / "checkpoints" / str(step)).rglob("d/*") if path.is_file()):
        content = file.read_bytes()
        file.write_bytes(content[:10] if damage == "truncate" else content[:200] + bytes(b ^ 1 for b in content[200:]))
    with pytest.warns(mpvaa.DataWarning, match="is damaged. Falling back"):
        mpvaa.train(cohort, TINY, run)
    assert_same_params(RunFolder(run).checkpoints.latest(), (step, expected))
    assert (run / "checkpoints" / f"{step}.damaged").is_dir()


def test_a_full_disk_leaves_the_last_good_checkpoint(model, cohort, run, monkeypatch):
    import orbax.checkpoint as ocp

    def full(self, directory, *args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = sorted(path.name for path in (run / "checkpoints").iterdir())
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", full)
    with pytest.raises(mpvaa.TrainingError, match=r"No space left.*earlier ones are kept"):
        mpvaa.train(cohort, TINY, run, train={"epochs": 7})
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == before
    assert_same_params(mpvaa.restore(run).params, model.params)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(cohort, tmp_path, monkeypatch):
    original = Stepper.step

    def poisoned(self, state, sums, work, step, *rest):
        totals = dict.fromkeys(work.totals, np.nan) if step == 9 else work.totals
        return original(self, state, sums, work._replace(totals=totals), step, *rest)

    monkeypatch.setattr(Stepper, "step", poisoned)
    with pytest.raises(mpvaa.TrainingError, match="not finite at step 10"):
        mpvaa.train(cohort, TINY, tmp_path, train={"checkpoint_every": 3})
    assert mpvaa.restore(tmp_path).step == 9
    assert np.isfinite(mpvaa.restore(tmp_path).embed(cohort)).all(axis=None)


def test_an_overflowed_moment_is_named_and_not_saved(tmp_path):
    journal = Journal(RunFolder(tmp_path), 0, writes=True, tensorboard=False)
    with pytest.raises(mpvaa.TrainingError, match="optimizer's moment is not finite at step 7"):
        journal.checkpoint(7, replicate(State({"w": np.ones(2)}, {}, {"nu": np.array([1, np.inf])}, None)))
    assert not RunFolder(tmp_path).checkpoints.steps()


def test_two_trainers_cannot_share_a_folder(cohort, run, tmp_path):
    with lock.locked(epath.Path(run)), pytest.raises(mpvaa.InputError, match="Another process is using"):
        mpvaa.train(cohort, TINY, run)


def test_a_lease_stops_a_second_holder_and_lapses_with_the_first(tmp_path):
    folder = epath.Path(tmp_path)
    with (
        lock.leased(folder, 0.05),
        pytest.raises(mpvaa.InputError, match="Another process"),
        lock.leased(folder, 1),
    ):
        pass
    (tmp_path / lock.LOCK_FILE).write_text("left by a dead process")
    threads = threading.active_count()
    with lock.leased(folder, 0.05):
        assert [file.read_text() == "left by a dead process" for file in tmp_path.iterdir()] == [False]
    assert threading.active_count() == threads


def test_training_can_start_from_another_run_and_grow_the_vocabulary(sketch, tmp_path):
    frames = frames_of(60, 5)
    frames["codes"].loc[frames["codes"].code == "5001", "code"] = "0011"
    frames["labs"].loc[::2, "item"] = "lactate"
    train = {"init_from": sketch.path, "epochs": 1, "learning_rate": 1e-9}
    grown = mpvaa.train(mpvaa.Cohort.from_frames(**frames), TINY_SKETCH, tmp_path / "a", train=train, split={"seed": 4})
    assert grown.vocabulary.codes == [*sketch.vocabulary.codes, "diagnosis/ICD9/0011"]
    assert "lactate=high" in grown.vocabulary.features["lab"]
    old = mpvaa.Cohort.from_frames(**frames_of(20, 0))
    np.testing.assert_allclose(grown.embed(old).iloc[:, :8], sketch.embed(old).iloc[:, :8], atol=1e-4)
    assert RunFolder(tmp_path / "a").parts == RunFolder(sketch.path).parts
    with pytest.raises(mpvaa.InputError, match=r"that run has model\.width=16"):
        mpvaa.train(old, TINY_SKETCH, tmp_path / "b", train=train, model={"width": 32})


def test_a_run_that_starts_from_an_export_takes_its_map_of_codes(model, cohort, run, tmp_path):
    groups = {"kind": [None], "system": [None], "code": ["5001"], "group": ["mine"]}
    stored = RunFolder(run)
    stored.write("vocabulary.json", stored.read("vocabulary.json") | {"groups": groups})
    stored.write("config.json", stored.read("config.json") | {"views": {"grouping": "stored in the vocabulary"}})

    def vocabulary(grouping):
        config = stored.config.replace({"train.init_from": run, "views.grouping": grouping})
        return prepare(cohort, config).encoded.vocabulary

    for name in ("mine", "other"):
        (tmp_path / f"{name}.csv").write_text(f"code,group\n5001,{name}\n")
    assert vocabulary("").codes == [*model.vocabulary.codes, "diagnosis/GROUP/mine"]
    assert vocabulary("stored in the vocabulary") == vocabulary(tmp_path / "mine.csv") == vocabulary("")
    with pytest.raises(mpvaa.InputError, match="grouped codes by another map"):
        vocabulary(tmp_path / "other.csv")


def test_a_history_of_4096_codes_trains_and_embeds_whole(tmp_path):
    visits = pd.DataFrame({"patient_id": "long", "visit_id": range(64), "start": range(64)})
    drawn = [(v, "diagnosis", f"c{c}") for v in range(64) for c in np.random.default_rng(v).choice(300, 64, False)]
    codes = pd.DataFrame(drawn, columns=["visit_id", "kind", "code"])
    cohort = mpvaa.Cohort.from_frames(visits, codes)
    changes = {
        "model": {"width": 10, "layers": 1, "window": 32},
        "views": {"max_tokens": 4096},
        "graph": {"steps": 0, "output": "normalised"},
    }
    long = mpvaa.train(cohort, "paper", tmp_path, train={"epochs": 1}, split={"fractions": [1, 0, 0]}, **changes)
    assert [int((batch.slot == 0).sum()) for batch in long.batches(cohort)] == [4096]
    assert np.abs(long.embed(cohort) - long.embed(mpvaa.Cohort.from_frames(visits, codes[64:]))).max(axis=None) > 1e-5


def test_the_unknown_code_is_trained_and_nothing_untrained_adds_a_random_vector(sketch):
    assert sketch.config.views.min_count == 1
    features = [f"{view}/{name}" for view, names in sketch.vocabulary.features.items() for name in names]
    outpatient, inpatient = features.index("dem/type=2"), features.index("dem/type=0")
    for table in (sketch.params["feature_vectors"], sketch.params["counts"]["features"]):
        assert table[inpatient].any()
        assert not table[outpatient].any()
    # No history that has a next visit is longer than three visits.
    assert np.any(sketch.params["recency"], axis=1).tolist() == [True] * 3 + [False] * 5
    # These rows start at zero too, so only training can have moved them.
    for table in (sketch.params["code_vectors"], sketch.params["counts"]["codes"]):
        assert table[0].any()


def test_a_hidden_code_is_read_as_an_unseen_one_is(sketch, cohort, frames):
    hidden = np.array([key.startswith("diagnosis/ICD9/5") for key in sketch.vocabulary.codes])
    frames["codes"]["code"] = frames["codes"].code.str.replace("^5", "1", regex=True)
    frames["notes"]["text"] = "nothing"
    renamed = mpvaa.Cohort.from_frames(**frames)
    original = dataclasses.replace(cohort, documents=renamed.documents)
    cuts = at_visits(cohort)
    expected = build_histories(sketch.encode_cohort(renamed), cuts)
    found = build_histories(sketch.encode_cohort(original), cuts, hidden=hidden)
    assert (expected.columns["tokens.code"] == 0).any()
    assert_same_params(found.columns, expected.columns)
