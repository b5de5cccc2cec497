"""What differs on accelerators and on several hosts, as far as a CPU can show it."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from etils import epath
from etils.epath.backend import fsspec_backend
from helpers import ROOT, TINY, TINY_SKETCH, cli, frames_of, python
from steps import NETWORKS, gradients, untrained_recipe

import mpvaa_jax as mpvaa
from mpvaa_jax import locks as lock
from mpvaa_jax.cli import results, settings
from mpvaa_jax.config import RuntimeConfig
from mpvaa_jax.embedding.saving import check_new_folder
from mpvaa_jax.files import entries_of
from mpvaa_jax.model import fused
from mpvaa_jax.model.accumulating import carried_down, running
from mpvaa_jax.model.attention import Compute, attend, bounds
from mpvaa_jax.model.platforms import tracing_for
from mpvaa_jax.planning import compiling, counting, plan, selftest
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training import hardware, loop
from mpvaa_jax.training.prefetch import packers
from mpvaa_jax.training.shares import completed, counts_of
from mpvaa_jax.training.start import check_run_folder


@functools.cache
def untrained(config=TINY, patients=100, **settings):
    config = mpvaa.load_config(config).replace({key.replace("__", "."): value for key, value in settings.items()})
    return config, *untrained_recipe(config, mpvaa.Cohort.from_frames(**frames_of(patients, 0)))


def feed_of(topology, **settings):
    _, recipe, encoded = untrained(**settings)
    return recipe.feed(encoded, np.full(len(encoded.cohort), "train"), topology)


def step_of(config_file, **settings):
    config, recipe, encoded = untrained(config_file, runtime__dtype="bfloat16", runtime__rows_per_device=2, **settings)
    feed = recipe.feed(encoded, np.full(100, "train"), Topology())
    rows = jax.tree.map(lambda leaf: leaf[0], feed.training_work(0, 0).rounds[0])
    profile = recipe.measure(config, encoded, np.ones(100, bool))
    return compiling.Step(config, encoded.vocabulary, profile, 1, rows)


@pytest.mark.parametrize("batch_size", [2, 40], ids=["an idle host", "busy hosts"])
def test_hosts_read_only_their_own_patients_and_make_the_step_of_one_host(batch_size, monkeypatch):
    settings = {"train__batch_size": batch_size, "runtime__row_tokens": 16}
    whole = feed_of(Topology(4), **settings).training_work(1, 1)
    feeds = [feed_of(Topology(2, 2, host), **settings) for host in range(2)]
    read = []
    excerpt = feeds[0]._table.excerpt
    monkeypatch.setattr(feeds[0]._table, "excerpt", lambda patients: read.append(set(patients)) or excerpt(patients))
    shares = [feed.training_work(1, 1) for feed in feeds]
    assert not read[0] & read[1]
    assert len(read[0] | read[1]) == 100 * 2 // feeds[0].epoch_steps - 100 // feeds[0].epoch_steps

    first, second = (completed(share, np.stack([counts_of(share) for share in shares])) for share in shares)
    assert first[1:3] == second[1:3] == whole[1:3]
    for expected, *halves in zip(whole.rounds, first.rounds, second.rounds, strict=True):
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *halves)
        is_used = expected.batch.inputs.is_real.any(axis=-1)
        np.testing.assert_array_equal(joined.numbers[is_used], expected.numbers[is_used])
        found, wanted = ((row.inputs._replace(index=is_used), row.outcomes) for row in (joined.batch, expected.batch))
        jax.tree.map(
            lambda left, right, used=is_used: np.testing.assert_array_equal(left[used], right[used]), found, wanted
        )


def test_even_steps_have_every_patient_once_and_about_as_many_moments_each():
    feed = feed_of(Topology(2), timeline__even_steps=True, train__batch_size=20)
    steps = feed._steps_of(0)
    assert sorted(np.concatenate(steps)) == list(range(100))
    moments = [feed._moments[patients].sum() for patients in steps]
    assert max(moments) - min(moments) <= 2 * feed._moments.max()
    assert all(map(len, feed_of(Topology(), timeline__even_steps=True, train__batch_size=1)._steps_of(0)))


def test_worker_processes_pack_the_same_steps():
    feed = feed_of(Topology(2))

    def packed(workers):
        with packers(feed, RuntimeConfig(workers=workers)) as pack:
            steps = pack(lambda step, run: feed.training_work(step, step, run), range(2, 7))
            return [*pack(feed.validation_work, range(feed.validation_parts)), *steps]

    alone, together = packed(1), packed(2)
    jax.tree.map(np.testing.assert_array_equal, together, alone)


def test_the_loop_starts_later_steps_before_it_fetches_a_loss(cohort, run, monkeypatch):
    calls = []
    step, to_host = loop.Stepper.step, loop.to_host
    monkeypatch.setattr(loop.Stepper, "step", lambda *args: calls.append("step") or step(*args))
    monkeypatch.setattr(loop, "to_host", lambda tree: calls.append("fetch") or to_host(tree))
    mpvaa.train(cohort, TINY, run, train={"epochs": 7, "checkpoint_every": 1000})
    assert calls[:6] == ["step", "step", "step", "fetch", "step", "fetch"]


@pytest.mark.parametrize("network", NETWORKS)
def test_the_tpus_way_of_computing_gives_the_same_gradients(network):
    with tracing_for("tpu"):
        on_tpu = gradients(network)
    np.testing.assert_allclose(on_tpu, gradients(network), atol=2e-5)


def lowered_for_tpu(step):
    """Gives the text of a round's program. Without libtpu it can be lowered, but not compiled."""
    texts = []
    lower = jax.stages.Traced.lower
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Traced, "lower", lambda traced, **_: lower(traced, lowering_platforms=("tpu",)))
        texts = [program.lower().as_text() for program in step.traced(jax.devices()[:1], "tpu")]
    return texts[0]


def test_the_timeline_networks_tpu_program_has_no_loop_and_scatters_only_entries_and_targets():
    step = step_of(TINY, timeline__window=2)
    program = lowered_for_tpu(step)
    assert "stablehlo.while" not in program
    updates = re.findall(r"^ *\}\) : \(tensor<[^>]*>, tensor<[^>]*>, tensor<([^>]*)>\)", program, re.MULTILINE)
    batch, outcomes = step.rows.batch
    lists = (batch.token, outcomes.followed, outcomes.target, outcomes.unions, outcomes.slot)
    sizes = {str(listed.shape[1]) for listed in lists}
    assert updates
    assert all(sizes & set(shape.split("x")) for shape in updates), updates


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_an_export_made_on_a_cpu_loops_over_rows_only_there(model, tmp_path, monkeypatch, platform):
    monkeypatch.setattr("mpvaa_jax.embedding.export.PLATFORMS", (platform,))
    mpvaa.export(model, tmp_path / "shared", min_patients=1)
    function = jax.export.deserialize(bytearray((tmp_path / "shared" / "embed.jaxexport").read_bytes()))
    assert ("stablehlo.while" in function.mlir_module()) == (platform == "cpu")


def test_the_history_networks_tpu_program_has_splash_attention_and_no_loop():
    program = lowered_for_tpu(step_of(TINY_SKETCH, model__window=8))
    assert "tpu_custom_call" in program
    assert "stablehlo.while" not in program


@pytest.mark.parametrize(("causal", "window"), [(False, 0), (True, 0), (False, 3)])
def test_splash_attention_agrees_with_dense(causal, window):
    query, key, value, weights = np.random.default_rng(0).normal(size=(4, 40, 1, 5)).astype(np.float32)
    segment = np.repeat([0, 1, 2], [7, 20, 13])

    def splash(*vectors):
        return fused.splash_attention(*vectors, bounds(segment).first, causal=causal, window=window, interpret=True)

    def dense(*vectors):
        return attend(*vectors, segment, causal=causal, window=window, compute=Compute(kernel="dense"))

    found, expected = (
        jax.jit(jax.value_and_grad(lambda vectors, f=f: (f(*vectors) * weights).sum()))((query, key, value))
        for f in (splash, dense)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


def test_the_step_traces_with_cudnn_over_several_rows(monkeypatch):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: False, raising=False)
    step = step_of(TINY_SKETCH)
    with tracing_for("gpu"):
        recipe = type(untrained(TINY_SKETCH)[1])(step.config, step.vocabulary, step.profile)
        row_losses = recipe.phases(1)[-1].row_losses

        def loss(params, rows):
            return sum(jax.vmap(lambda row: row_losses(params, row, None))(rows).values()).sum()

        program = jax.make_jaxpr(jax.grad(loss))(recipe.param_shapes(), step.rows.batch)
        assert "dot_product_attention_bwd" in str(program)


def test_cudnns_wrapper_gives_the_gradients_of_what_it_wraps(monkeypatch):
    attention = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: attention(*a, **k | {"implementation": "xla"}))
    vectors = np.random.default_rng(0).normal(size=(3, 2, 9, 2, 5)).astype(np.float32)
    segments = np.array([np.arange(9) // 4, np.arange(9) // 2])

    def loss(vectors, kernel):
        return jnp.sin(jax.vmap(functools.partial(attend, compute=Compute(kernel=kernel)))(*vectors, segments)).sum()

    found, expected = (jax.jit(jax.grad(loss), static_argnums=1)(vectors, kernel) for kernel in ("fused", "dense"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("capability", "settings", "reason"),
    [
        ("9.0", {}, ""),
        ("7.5", {}, "Ampere"),
        ("gfx942", {}, "NVIDIA"),
        ("9.0", {"model__width": 256, "model__encoder_width": 256, "model__heads": 1}, "at most 128"),
        ("9.0", {"runtime__dtype": "float32"}, "bfloat16"),
    ],
)
def test_a_gpu_without_cudnns_kernel_falls_back_and_says_why(monkeypatch, capability, settings, reason):
    _, recipe, _ = untrained(TINY_SKETCH, 12, **{"runtime__dtype": "bfloat16"} | settings)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)])
    with tracing_for("gpu"):
        notice = recipe.attention_notice()
    assert reason in notice
    assert bool(reason) == bool(notice)


def test_apply_multiplies_in_float32_whatever_the_devices_default(either, cohort):
    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(either.apply).lower(either.params, next(iter(either.batches(cohort)))).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_apply_and_embed_on_several_devices(model, sketch, folder):
    python(ROOT / "tests" / "sharded.py", folder, model.path, sketch.path, devices=2)


def test_the_timeline_network_has_forward_and_second_derivatives(model, cohort):
    batch = next(iter(model.batches(cohort.select(cohort.patient_ids[:4]))))
    direction = jax.random.normal(jax.random.key(0), model.params["inputs"].shape)

    def loss(distance):
        return jnp.sin(
            model.apply(model.params | {"inputs": model.params["inputs"] + distance * direction}, batch)
        ).sum()

    at = jax.jit(lambda distance: jax.jvp(jax.value_and_grad(loss), (distance,), (1.0,)))
    (_, slope), (forward_slope, curvature) = at(0.0)
    np.testing.assert_allclose(forward_slope, slope, rtol=1e-3)
    differences = [(at(step)[0][1] - slope) / step for step in (1e-4, -1e-4, 1e-5, -1e-5)]
    assert min(abs(difference / curvature - 1) for difference in differences) < 0.05


@pytest.mark.parametrize(
    ("files", "distributed", "expected"),
    [
        ("accel0 accel1 accel2 accel3", False, "1,1,1"),
        ("vfio/0 vfio/1 vfio/2 vfio/3 vfio/vfio", False, "1,1,1"),
        ("vfio/0 vfio/1 vfio/2 vfio/3", True, None),
        (" ".join(f"vfio/{chip}" for chip in range(8)), False, None),
        ("null", False, None),
    ],
)
def test_one_host_of_a_slice_keeps_to_its_own_chips(tmp_path, monkeypatch, files, distributed, expected):
    (tmp_path / "vfio").mkdir()
    for name in files.split():
        (tmp_path / name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(settings, "_DEVICE_FOLDER", tmp_path)
        patch.setattr(os, "environ", {})
        settings.keep_to_this_host(RuntimeConfig(distributed=distributed))
        assert os.environ.get("TPU_PROCESS_BOUNDS") == expected


class FakeBucket(fsspec.AbstractFileSystem):
    """Objects in a dictionary, listed as gcsfs does: a listing is kept, and a placeholder is named as its folder."""

    protocol = "az"

    def __init__(self, *objects):
        super().__init__(skip_instance_cache=True)
        self.objects = list(objects)

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        listing = self.dircache.get(path)
        if listing is None:
            inside = [name.removeprefix(f"{path}/") for name in self.objects if name.startswith(f"{path}/")]
            listing = self.dircache[path] = [
                {"name": f"{path}/{name.split('/')[0]}".rstrip("/"), "size": 0}
                | {"type": "directory" if "/" in name or not name else "file"}
                for name in inside
            ]
        return listing if detail else [entry["name"] for entry in listing]


def test_a_bucket_shows_other_hosts_files_and_its_placeholder_is_no_content(monkeypatch):
    bucket = FakeBucket("bucket/runs/a/")
    monkeypatch.setattr(type(fsspec_backend), "fs", lambda self, path: bucket)
    run = RunFolder("az://bucket/runs/a")
    assert [entry.name for entry in run.path.iterdir()] == ["a"]
    assert not run.started
    check_run_folder(run)
    assert check_new_folder(run.path) == run.path
    bucket.objects += ["bucket/runs/a/run.json", "bucket/runs/a/a/notes.txt"]
    assert run.started
    assert {entry.name for entry in entries_of(run.path)} == {"a", "run.json"}


def test_hosts_join_before_they_read(tmp_path, monkeypatch, capsys):
    joined = []
    monkeypatch.setattr(hardware, "_join_hosts", joined.append)
    assert cli("train", "--data", tmp_path / "missing", "--out", tmp_path / "run", "--distributed") == 2
    assert "does not exist" in capsys.readouterr().err
    assert len(joined) == 1


def test_hosts_share_their_compiled_programs_through_the_run_folder(monkeypatch):
    updates = {}
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setattr(hardware.compilation_cache, "reset_cache", lambda: None)
    hardware.share_compile_cache(RuntimeConfig(compile_cache="/shared/cache"), epath.Path("/run"))
    assert not updates
    hardware.share_compile_cache(mpvaa.load_config("tpu").runtime, epath.Path("/run"))
    assert updates == {"jax_compilation_cache_dir": "/run/compiled"}


def test_an_export_to_a_bucket_arrives_there(model, tmp_path, monkeypatch):
    """The bucket is a local folder whose name holds a scheme that no library knows."""
    bucket = tmp_path / "bucket"
    is_bucket = lambda path: str(path).startswith(str(bucket)) or "://" in str(path)  # noqa: E731
    path_of = epath.Path
    monkeypatch.setattr(
        "mpvaa_jax.files.epath",
        types.SimpleNamespace(Path=lambda path: path_of(str(path).replace("made-up:/", str(bucket)))),
    )
    monkeypatch.setattr("mpvaa_jax.embedding.saving.in_bucket", is_bucket)
    monkeypatch.setattr(os, "replace", functools.partial(refuse_folders, os.replace, bucket))
    monkeypatch.chdir(tmp_path)
    mpvaa.export(model, "made-up://models/first", min_patients=1)
    assert list(tmp_path.iterdir()) == [bucket]
    jax.tree.map(np.testing.assert_array_equal, mpvaa.restore(bucket / "models" / "first").params, model.params)


def refuse_folders(replace, bucket, source, target):
    assert not (os.path.isdir(source) and str(target).startswith(str(bucket))), "a bucket cannot rename a folder"
    replace(source, target)


def test_of_several_who_claim_a_lease_at_once_exactly_one_gets_it(tmp_path):
    start = threading.Barrier(3)
    refused = threading.Semaphore(0)

    def claim(_):
        start.wait()
        with contextlib.suppress(mpvaa.InputError), lock.leased(epath.Path(tmp_path), 2.0):
            return all(refused.acquire(timeout=10) for _ in range(2))
        refused.release()

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(claim, range(3)), key=bool) == [None, None, True]
    assert not list(tmp_path.iterdir())


def test_a_lease_is_still_renewed_after_the_storage_has_failed(tmp_path, monkeypatch):
    folder = epath.Path(tmp_path)
    failures = threading.Semaphore(0)
    with lock.leased(folder, 0.04):
        (claim,) = tmp_path.iterdir()
        with monkeypatch.context() as patch:
            patch.setattr(type(folder), "write_text", lambda *_: failures.release() or 1 / 0)
            assert all(failures.acquire(timeout=10) for _ in range(2))
        claim.unlink()
        assert any(time.sleep(0.01) or claim.exists() for _ in range(1000))


def test_a_plan_counts_what_training_makes(either, folder, capsys):
    config = TINY if either.config.recipe == "timeline" else TINY_SKETCH
    assert cli("plan", "--data", folder, "--config", config, "--devices", 1, "--json") == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(either.params))
    assert figures["steps"] == max(int(step.name) for step in epath.Path(either.path, "checkpoints").iterdir())
    assert 0.3 < figures["fill"] < 1
    assert figures["feed_events_per_second"] > 0
    assert 0.1 < figures["useful_share"] < figures["fill"]
    assert figures["device_memory_bytes"] > 4 * 4 * figures["trained_parameters"]


def test_a_trace_is_counted_as_by_hand():
    def program(table, weights):
        with jax.named_scope("layer/attention/scores"):
            scores = table @ table.T
        looped, _ = jax.lax.scan(lambda x, _: (x @ weights, None), table, length=3)
        return scores, looped[np.arange(4)], looped[np.arange(5), np.arange(5)]

    counts = counting._count(jax.make_jaxpr(program)(np.ones((10, 16)), np.ones((16, 16))))
    assert counts == {"attention": 2 * 10 * 10 * 16, "other": 3 * 2 * 10 * 16 * 16, "scalar": 5}


def test_no_scalar_gather_grows_with_the_targets():
    def scalar_moves(targets):
        sample = counting.sample_steps([feed_of(Topology(), timeline__targets=targets)], 1)
        step = dataclasses.replace(step_of(TINY, timeline__targets=targets), rows=sample.rows)
        counts = counting.count_operations(step, sample, "tpu")
        outcomes = sample.rows.batch.outcomes
        return counts["scalar_moves_a_step"] / sample.rounds, outcomes.followed.size * outcomes.target.size

    (few, small_table), (many, large_table) = scalar_moves(80), scalar_moves(160)
    assert many - few < (large_table - small_table) / 2


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("runs", [[1, 1, 1, 1], [5, 1, 9, 2]])
def test_running_sums_and_latest_values_stay_within_each_run_of_rows(platform, runs):
    rng = np.random.default_rng(0)
    run = np.repeat(np.arange(len(runs)), runs)
    table = (rng.normal(size=(len(run), 2, 6)) * (rng.random((len(run), 1, 6)) < 0.4)).astype(np.float32)
    earlier = jnp.concatenate([jnp.arange(length) for length in runs])
    with tracing_for(platform):
        sums, latest = jax.jit(lambda x: (running(jnp.add, x[:, 0], earlier), carried_down(x, jnp.array(run))))(table)
    np.testing.assert_allclose(sums, pd.DataFrame(table[:, 0]).groupby(run).cumsum(), atol=1e-6)
    filled = pd.DataFrame(table.reshape(len(run), -1)).replace(0, np.nan).groupby(run).ffill().fillna(0)
    np.testing.assert_array_equal(latest.reshape(len(run), -1), filled)


def test_the_self_test_passes_on_the_code_for_a_tpu(tmp_path, capsys):
    command = ("selftest", "--config", TINY, "--set", "train.batch_size=8", "graph.scope=none", "model.views=dem")
    with tracing_for("tpu"):
        assert cli(*command, "--json", "--out", tmp_path / "run") == 0
    found = json.loads(capsys.readouterr().out)
    assert set(found["errors"]) == {"vectors", "risks", "gradients"}
    assert 0 < max(found["errors"].values()) < 1e-4
    assert 0 < found["useful_share_of_matmul_rate"] < 1
    results.print_self_test(found)
    assert f"{found['events_per_second']:,} events a second" in capsys.readouterr().out
    assert cli(*command, "--out", tmp_path / "run") == 2


def test_the_self_test_names_a_result_that_differs_from_the_cpus(model, cohort, monkeypatch):
    embed = mpvaa.Model.embed
    monkeypatch.setattr(mpvaa.Model, "embed", lambda *arguments: 1.01 * embed(*arguments))
    cause = "while embedding: ArithmeticError: the vectors differ from the CPU's by 0.01"
    with pytest.raises(mpvaa.TrainingError, match=cause), selftest.stage("embedding"):
        selftest._output_errors(model, cohort)


def test_a_plan_for_a_topology_reads_the_compilers_estimates_and_says_what_to_change(folder, monkeypatch, capsys):
    """A CPU's compiler stands in for libtpu, with a line of the kind that libtpu writes."""
    line = (
        '  %a = f32[8] fusion(%b), metadata={op_name="%s"}, backend_config={"window_config":{"estimated_cycles":"%s"}}'
    )
    names = {"f/attention/dot": 500_000, "f/attention/out/dot": 1_000_000}
    lines = [line.replace("%s", name, 1).replace("%s", str(cycles)) for name, cycles in names.items()]
    text = "\n".join(["%fused {", lines[0], "}", "ENTRY %main {", *lines, "}", ""])
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda compiled: text)
    monkeypatch.setattr(plan, "check_compiler", lambda: None)
    monkeypatch.setattr(
        plan, "compile_for", lambda step, _: [compiling.estimate(step.traced(jax.devices()[:1], "cpu")[1])] * 2
    )
    assert cli("plan", "--data", folder, "--config", TINY, "--topology", "v5e:4x4") == 0
    said = capsys.readouterr().out
    assert "16 on 4 host(s)" in said
    assert "at least 2.00 ms a step" in said
    assert "timeline.even_steps=true" in said
    assert compiling.count_cycles(text) == (1_500_000, 500_000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--topology v5e", "such as v5e:2x4"),
        ("--topology v9:2x2", "Unknown kind of TPU"),
        ("--topology v5e:2x4 --devices 4", "has 8 chips"),
        ("--devices 0", "cannot be shared"),
        ("--devices 6 --hosts 4", "cannot be shared"),
        ("--topology v5e:2x4", "needs the TPU's compiler"),
    ],
)
def test_a_plan_refuses_devices_that_cannot_be(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(compiling.importlib.util, "find_spec", lambda name: None)
    assert cli("plan", *flags.split()) == 2
    assert message in capsys.readouterr().err
