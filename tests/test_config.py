import dataclasses
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, cli, python, write_files

import mpvaa_jax as mpvaa
from mpvaa_jax.config import LIMITS, DataConfig, ModelConfig, ViewsConfig, parse_settings


def test_a_config_without_arguments_is_the_default():
    assert mpvaa.Config() == mpvaa.load_config("default")
    assert mpvaa.Config().recipe == "timeline"


def test_paper_is_the_published_method_and_what_an_old_run_falls_back_to():
    paper = mpvaa.load_config("paper")
    assert paper == mpvaa.Config.from_stored({"eval": {"draws": 50}, "data": {"chart_vitals": True}})
    assert (paper.recipe, paper.model.width, paper.model.heads) == ("history", 500, 5)
    assert (paper.train.batch_size, paper.train.learning_rate, paper.train.min_steps) == (64, 0.001, 0)


@pytest.mark.parametrize("run", ["v1", "v2", "v3", "predictor-1/model"])
def test_a_stored_run_keeps_every_setting_that_it_stored(run):
    stored = json.loads((ROOT / "tests" / "stored" / run / "config.json").read_text())
    restored = json.loads(json.dumps(dataclasses.asdict(mpvaa.Config.from_stored(stored))))
    assert restored["recipe"] == stored.pop("recipe", "history")
    assert restored["seed"] == stored.pop("seed")
    for name, section in stored.items():
        assert {key: restored[name][key] for key in section} == section


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('extends = ""\nseed = 1', "extends no config and has no recipe"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "absent.toml"', "absent.toml does not exist"),
        ("seed = ", "is not valid TOML"),
        ('recipe = "history"', "would keep the timeline network's settings"),
        ("[graph]\nfrozen = true", "The timeline network has no such setting as graph.frozen=True"),
        ('extends = "sketch"\n[timeline]\nwindow = 8', "The history network has no such setting as timeline.window=8"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(mpvaa.InputError, match=re.escape(message)):
        mpvaa.load_config(tmp_path / "mine.toml")


def test_a_file_and_settings_lay_over_default(tmp_path):
    (tmp_path / "mine.toml").write_text("seed = 3\n[model]\nlayers = 2\n")
    settings = parse_settings(
        ["model.views=dem,lab", "split.fractions=[0.5, 0.25, 0.25]", "data.lexicon=1e3", "model.dropout=0"]
    )
    config = mpvaa.load_config(tmp_path / "mine.toml").replace(settings)
    assert (config.seed, config.model.layers, config.recipe, config.model.dropout) == (
        3,
        2,
        "timeline",
        0.0,
    )
    assert (config.model.views, config.split.fractions, config.data.lexicon) == (
        ("dem", "lab"),
        (0.5, 0.25, 0.25),
        "1e3",
    )
    assert [config.train.epochs_for(steps) for steps in (1, 100, 1000)] == [12, 9, 3]
    assert config.replace({"train.epochs": 1}).train.epochs_for(1) == 1
    assert mpvaa.load_config("tpu").runtime.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "no/such/folder"], "no/such/folder does not exist"),
        (["--data", TINY.parent.parent / "configs"], "holds no data set"),
        (["--set", "model.widht=8"], "Unknown config key 'model.widht'. Did you mean 'model.width'?"),
        (["--set", "model.width=65"], "model.width (65) must be a multiple of model.heads"),
        (["--set", "train.epochs=many"], "train.epochs must be a whole number"),
        (["--set", "train.epochs=0"], "train.epochs must be above 0"),
        (["--set", "model.dropout=nan"], "model.dropout must be 0 or more"),
        (["--set", "split.fractions=0.5,0.2,0.2"], "add up to 1"),
        (["--set", "model.width=100000000"], "model.width must be at most 65,536"),
        (["--set", "views.max_tokens=1000000000"], "views.max_tokens must be at most 1,048,576"),
        (["--set", "data.max_field_bytes=3000000000"], "data.max_field_bytes must be at most 2,000,000,000"),
        (["--set", "eval.bootstraps=1000000000"], "eval.bootstraps must be at most"),
        (["--set", "data.date_format=%Q"], "data.date_format=%Q is not a strptime pattern"),
        (["--set", "data.date_format=%Y%Y"], "data.date_format=%Y%Y is not a strptime pattern"),
        (["--set", "epochs"], "--set takes section.key=value"),
        (["--config", "papr"], "Did you mean 'paper'?"),
        (["--format", "mimic5"], "Did you mean"),
        (["--data", "EMPTY"], "The cohort is empty"),
    ],
)
def test_a_mistake_exits_2_with_one_message_before_training(tmp_path, capsys, arguments, message):
    empty = write_files(tmp_path / "empty", visits="patient_id,visit_id,start\n", codes="visit_id,kind,code\n")
    assert cli("train", "--out", tmp_path / "run", *[empty if a == "EMPTY" else a for a in arguments]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "given", "kept"),
    [
        ("seed", np.int64(3), 3),
        ("model.dropout", np.float32(0.5), 0.5),
        ("model.positions", np.True_, True),
        ("graph.scale", 2, 2.0),
        ("data.lexicon", Path("a/b.rrf"), "a/b.rrf"),
        ("eval.outcome_codes", 4280, "4280"),
        ("data.type_concepts", 32817, ("32817",)),
        ("model.views", "lab", ("lab",)),
        ("views.age_edges", [1, np.int8(2)], (1.0, 2.0)),
        ("runtime.host_index", -5, -5),
    ],
)
def test_a_value_is_kept_in_its_declared_type(key, given, kept):
    assert repr(mpvaa.load_config("paper").replace({key: given}).flat()[key]) == repr(kept)


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("seed", True, "seed must be a whole number, not True."),
        ("seed", 1.5, "seed must be a whole number, not 1.5."),
        ("seed", 3.0, "seed must be a whole number, not 3.0."),
        ("seed", "3", "seed must be a whole number, not '3'."),
        ("split.seed", 2**31, "split.seed must be below 2,147,483,648, not 2147483648."),
        ("graph.scale", True, "graph.scale must be a number, not True."),
        ("graph.scale", Decimal(1), "graph.scale must be a number, not Decimal('1')."),
        ("graph.scale", float("inf"), "graph.scale must be finite, not inf."),
        ("train.learning_rate", float("nan"), "train.learning_rate must be above 0, not nan."),
        ("train.average", 1.0, "train.average must be below 1, not 1.0."),
        ("model.positions", 1, "model.positions must be true or false, not 1."),
        ("data.lexicon", None, "data.lexicon must be text, not None."),
        ("data.timezone", "Europe/Pari", "Unknown data.timezone 'Europe/Pari'. Did you mean 'Europe/Paris'?"),
        ("eval.shots", [8, 0], "eval.shots must be above 0, not 0."),
        ("views.age_edges", [2, 1], "views.age_edges must be in rising order, not [2.0, 1.0]."),
        ("views.bmi_edges", 20, "views.bmi_edges and views.weight_edges must have the same length."),
    ],
)
def test_a_wrong_value_is_refused_by_its_key_whether_new_or_stored(key, given, message):
    for build in (mpvaa.Config().replace, mpvaa.Config.from_stored):
        with pytest.raises(mpvaa.InputError, match=f"^{re.escape(message)}$"):
            build({key: given})


def test_a_config_built_directly_is_held_to_the_bounds_but_not_to_the_limits():
    for seed in (-1, -1.5, None, "3"):
        with pytest.raises(mpvaa.InputError, match="seed must be"):
            mpvaa.Config(seed=seed)
    unchecked = ModelConfig(heads=0)
    with pytest.raises(mpvaa.InputError, match=r"model\.heads must be above 0"):
        dataclasses.replace(mpvaa.Config(), model=unchecked)
    sections = {"data": DataConfig(lexicon=Path("a")), "views": ViewsConfig(max_tokens=2**30, lab_bins=np.int64(4))}
    config = mpvaa.Config(**sections)
    assert {"data": config.data, "views": config.views} == sections
    assert hash(config.replace({})) == hash(config)


def test_help_and_reading_load_no_jax_and_importing_starts_no_backend(folder):
    script = f"""
import sys, mpvaa_jax, mpvaa_jax.cli
mpvaa_jax.cli.arguments.parser().format_help()
assert not {{"jax", "pandas", "numpy"}} & set(sys.modules)
mpvaa_jax.cli.main(["inspect", {str(folder)!r}])
assert "jax" not in sys.modules
[getattr(mpvaa_jax, name) for name in mpvaa_jax.__all__]
from jax._src import xla_bridge
print("backends", xla_bridge.backends_are_initialized())
"""
    assert python("-c", script).stdout.endswith("backends False\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["synth", "new", "--patients", 1_000_000_000], "from 1 to 5,000,000 patients"),
        (["explain", "absent", "--patient", "a", "--top", -1], "--top must be 0 or more"),
        (["similar", "absent", "--patient", "a", "--top", 0], "--top must be at least 1"),
    ],
)
def test_a_flag_out_of_range_is_refused_before_anything_is_read(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert cli(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_largest_field_limit_still_reads(folder, cohort):
    assert mpvaa.read(folder, max_field_bytes=LIMITS["data.max_field_bytes"]).fingerprint == cohort.fingerprint


def test_the_docs_state_every_limit():
    text = (ROOT / "docs" / "configuration.md").read_text().partition("## Limits")[2]
    for key, limit in LIMITS.items():
        assert any(f"`{key}`" in line and f"| {limit:,} |" in line for line in text.splitlines()), key
