"""Every setting, as frozen dataclasses read from TOML and validated here.

A field's default is the published method, and is what a stored run gets if it lacks the key. So a
default never changes: recipes change in `configs/`, and a new field defaults to the old behaviour.
"""

import dataclasses
import math
import os
import re
import tomllib
import typing
import zoneinfo
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mpvaa_jax.errors import InputError, unknown

View = Literal["dem", "lab", "notes"]
VIEWS: tuple[View, ...] = ("dem", "lab", "notes")
Pooling = Literal["mixed", "mean", "max", "concat", "last", "slots"]
_MOST_ADDED_EPOCHS = 12
Kernel = Literal["auto", "blocked", "dense", "fused"]


@dataclass(frozen=True)
class DataConfig:
    format: Literal["auto", "plain", "mimic3", "mimic4", "meds", "omop"] = "auto"
    date_order: Literal["auto", "dmy", "mdy"] = "auto"
    date_format: str = ""
    timezone: str = ""
    decimal: Literal["auto", ".", ","] = "auto"
    encoding: str = ""
    literal_ids: bool = False
    join_hours: float = 24.0
    max_field_bytes: int = 2_000_000
    max_codes_per_visit: int = 5_000
    chart_weights: bool = True
    visit_types: tuple[str, ...] = ()
    type_concepts: tuple[str, ...] = ()
    exclude_type_concepts: tuple[str, ...] = ()
    meds_prefixes: tuple[str, ...] = ()
    lexicon: str = ""
    annotations: str = ""
    cache: bool = True
    cache_dir: str = ""


@dataclass(frozen=True)
class SplitConfig:
    seed: int = 0
    fractions: tuple[float, ...] = (0.75, 0.125, 0.125)
    file: str = ""


@dataclass(frozen=True)
class ViewsConfig:
    grouping: str = ""
    min_count: int = 1
    min_term_patients: int = 5
    max_terms: int = 20_000
    age_edges: tuple[float, ...] = (1.0, 40.0, 70.0)
    bmi_edges: tuple[float, ...] = (18.5, 25.0)
    weight_edges: tuple[float, ...] = (50.0, 80.0)
    lab_bins: int = 3
    note_window: int = 2
    max_tokens: int = 2048


@dataclass(frozen=True)
class GraphConfig:
    scope: Literal["patient", "cohort", "none"] = "patient"
    steps: int = 300
    learning_rate: float = 0.001
    frozen: bool = True
    output: Literal["softmax", "normalised"] = "softmax"
    scale: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    width: int = 500
    encoder_width: int = 0
    heads: int = 5
    layers: int = 3
    feedforward: int = 2
    dropout: float = 0.0
    views: tuple[View, ...] = VIEWS
    pooling: Pooling = "mixed"
    positions: bool = False
    window: int = 0
    code_vectors: bool = False
    recency: int = 0
    raw_features: bool = False
    count_path: bool = False
    pooled_scale: float = 1.0
    scaled_gate: bool = False
    next_visit_weight: float = 0.0
    learned_width: int = 0
    learned_scale: float = 1.0
    forecast_scale: float = 0.0

    @property
    def hidden(self) -> int:
        """The width of the graph networks, the encoders and the decoder."""
        return min(self.encoder_width, self.width) or self.width

    @property
    def learned(self) -> int:
        """The width of eq. 18's sum. The rest of the patient vector is the count sketch."""
        return min(self.learned_width, self.width // 2) or self.width

    @property
    def predicts_next_visit(self) -> bool:
        return self.next_visit_weight > 0


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = 10
    min_steps: int = 0
    batch_size: int = 64
    learning_rate: float = 0.001
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    average: float = 0.0
    min_visits: int = 2
    cuts: Literal["whole", "random", "all"] = "whole"
    checkpoint_every: int = 500
    init_from: str = ""

    def epochs_for(self, epoch_steps: int) -> int:
        """A small cohort gets more epochs, up to a limit, to reach `min_steps`."""
        return max(self.epochs, min(math.ceil(self.min_steps / epoch_steps), _MOST_ADDED_EPOCHS))


@dataclass(frozen=True)
class RuntimeConfig:
    """How the work is laid on the hardware. These may change when a run resumes."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    attention: Kernel = "auto"
    remat: bool = False
    row_tokens: int = 2048
    rows_per_device: int = 1
    prefetch: int = 2
    compile_cache: str = ""
    profile_steps: int = 0
    tensorboard: bool = False
    distributed: bool = False
    coordinator: str = ""
    hosts: int = 0
    host_index: int = -1


@dataclass(frozen=True)
class EvalConfig:
    bootstraps: int = 1000
    shots: tuple[int, ...] = (8, 32, 128)
    draws: int = 10
    outcome_codes: str = ""
    seeds: int = 1
    baseline_steps: int = 1000
    hierarchy: str = ""


@dataclass(frozen=True)
class Config:
    seed: int = 0
    data: DataConfig = DataConfig()
    split: SplitConfig = SplitConfig()
    views: ViewsConfig = ViewsConfig()
    graph: GraphConfig = GraphConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        _validate(self)

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return _flatten(dataclasses.asdict(self))

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with some settings changed, given as dotted keys or as nested tables."""
        changed, before = self._with(changes), self.flat()
        check_limits({key: value for key, value in changed.flat().items() if value != before[key]})
        return changed

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> "Config":
        """The config that a run stored. The limits on new settings do not apply, so that every run opens."""
        return cls()._with(settings)

    def _with(self, changes: Mapping[str, Any]) -> "Config":
        values = self.flat()
        for key, value in _exact_epochs(_flatten(changes)).items():
            if key not in _TYPES:
                raise unknown("config key", key, _TYPES)
            values[key] = _convert(key, value, _TYPES[key])
        sections = {
            name: kind(**{field.name: values[f"{name}.{field.name}"] for field in dataclasses.fields(kind)})
            for name, kind in _SECTIONS.items()
        }
        return Config(seed=values["seed"], **sections)


_SECTIONS = {name: kind for name, kind in typing.get_type_hints(Config).items() if name != "seed"}
_TYPES: dict[str, Any] = {"seed": int} | {
    f"{section}.{name}": hint
    for section, kind in _SECTIONS.items()
    for name, hint in typing.get_type_hints(kind).items()
}
_POSITIVE = (
    "data.max_field_bytes", "data.max_codes_per_visit", "views.min_count", "views.min_term_patients",
    "views.max_terms", "views.lab_bins", "views.note_window", "views.max_tokens", "graph.learning_rate",
    "model.width", "model.heads", "model.layers", "model.feedforward", "train.epochs", "train.batch_size",
    "train.learning_rate", "train.min_visits", "train.checkpoint_every", "runtime.row_tokens",
    "runtime.rows_per_device", "runtime.prefetch", "eval.bootstraps", "eval.draws", "eval.seeds",
    "eval.baseline_steps",
)  # fmt: skip

LIMITS = {
    "data.max_field_bytes": 2_000_000_000,
    "views.lab_bins": 1_000,
    "views.note_window": 1_000,
    "views.max_tokens": 1_048_576,
    "graph.steps": 1_000_000_000,
    "model.width": 65_536,
    "model.layers": 256,
    "model.feedforward": 256,
    "model.window": 1_000_000_000,
    "model.recency": 1_048_576,
    "train.epochs": 1_000_000,
    "runtime.rows_per_device": 4_096,
    "runtime.prefetch": 10_000,
    "runtime.hosts": 100_000,
    "eval.bootstraps": 1_000_000,
    "eval.draws": 100_000,
    "eval.seeds": 1_000,
    "eval.baseline_steps": 1_000_000_000,
}
"""The largest value of each setting that sizes an array or a loop. A larger one is a slip of the hand."""


def check_limits(settings: Mapping[str, Any]) -> None:
    """Refuses settings, given by dotted key, that could only fail once the work had started."""
    for key, limit in LIMITS.items():
        if settings.get(key, 0) > limit:
            raise InputError(f"{key} must be at most {limit:,}, not {settings[key]:,}.")
    if pattern := settings.get("data.date_format"):
        import pandas as pd

        try:
            pd.to_datetime(["no date"], format=pattern, errors="coerce")
        except (ValueError, re.error) as error:
            raise InputError(
                f"data.date_format={pattern} is not a strptime pattern such as %d/%m/%y, nor excel or unix: {error}."
            ) from None


def load_config(source: "str | os.PathLike[str] | Config" = "default", **changes: Any) -> Config:
    """A built-in config by name, or a TOML file laid over the one that it `extends` (else `default`).

    Keywords are sections: `load_config("demo", model={"width": 64})`.
    """
    config = source if isinstance(source, Config) else Config().replace(_read(os.fspath(source), ()))
    return config.replace(changes)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """`section.key=value` strings as a mapping. A value is TOML; text needs no quotes, a list no brackets."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes section.key=value, not {assignment!r}.")
        if _TYPES.get(key) is str:
            settings[key] = text.strip("\"'")
        elif typing.get_origin(_TYPES.get(key)) is tuple:
            settings[key] = [_scalar(item.strip()) for item in text.strip("[]").split(",") if item.strip()]
        else:
            settings[key] = _scalar(text)
    return settings


def _scalar(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _read(source: str, seen: tuple[Path, ...]) -> dict[str, Any]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    built_in = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    path = built_in.get(source) or ((seen[-1].parent if seen else Path()) / source).resolve()
    if not path.is_file():
        if source.endswith(".toml"):
            raise InputError(f"The config file {source} does not exist.")
        raise unknown("config", source, built_in)
    if path in seen:
        raise InputError(f"The config {source} extends itself.")
    try:
        values = _flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid TOML: {error}") from None
    base = values.pop("extends", "default")
    return (_read(str(base), (*seen, path)) if base else {}) | _exact_epochs(values)


def _exact_epochs(changes: dict[str, Any]) -> dict[str, Any]:
    """Whoever sets the epochs alone gets just that many."""
    return {"train.min_steps": 0} | changes if "train.epochs" in changes else changes


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _convert(key: str, value: Any, kind: Any) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        if value not in options:
            raise unknown(f"value for {key}:", str(value), options)
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(key, item, options[0]) for item in items)
    value = value.item() if hasattr(value, "item") else value
    if kind is str and (isinstance(value, os.PathLike) or type(value) is int):
        return str(value)
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is not kind:
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
        raise InputError(f"{key} must be {wanted}, not {value!r}.")
    return value


def _validate(config: Config) -> None:
    for key, value in config.flat().items():
        for item in value if isinstance(value, tuple) else (value,):
            if type(item) in (int, float) and key != "runtime.host_index":
                positive = key in _POSITIVE or key == "eval.shots"
                if not math.isfinite(item) or item < 0 or (positive and item == 0):
                    raise InputError(f"{key} must be {'above 0' if positive else '0 or more'}, not {item}.")
        if key.endswith("_edges") and list(value) != sorted(set(value)):
            raise InputError(f"{key} must be in rising order, not {list(value)}.")
        if key in ("model.dropout", "train.average") and value >= 1:
            raise InputError(f"{key} must be below 1, not {value}.")
        if key in ("seed", "split.seed") and value >= 2**31:
            raise InputError(f"{key} must be below 2**31, not {value}.")
    model, fractions = config.model, config.split.fractions
    for key, width in (("width", model.width), ("encoder_width", model.hidden)):
        if width % model.heads:
            raise InputError(f"model.{key} ({width}) must be a multiple of model.heads ({model.heads}).")
    if len(fractions) != 3 or not math.isclose(sum(fractions), 1, abs_tol=1e-6) or not fractions[0]:
        raise InputError(
            "split.fractions must be three shares (train, validation, test) that add up to 1, "
            f"with the first above 0, not {list(fractions)}."
        )
    if not model.views or len(set(model.views)) < len(model.views):
        raise InputError(f"model.views must name at least one view, each once, not {list(model.views)}.")
    if len(config.views.bmi_edges) != len(config.views.weight_edges):
        raise InputError("views.bmi_edges and views.weight_edges must have the same length.")
    if config.graph.scope == "none" and not model.code_vectors:
        raise InputError("graph.scope=none leaves tokens without a vector. Set model.code_vectors=true.")
    if model.predicts_next_visit and config.train.cuts == "whole":
        raise InputError("A next-visit loss needs train.cuts=random or all: a whole history has no next visit.")
    if config.data.timezone:
        try:
            zoneinfo.ZoneInfo(config.data.timezone)
        except (KeyError, ValueError):
            raise unknown("data.timezone", config.data.timezone, zoneinfo.available_timezones()) from None
