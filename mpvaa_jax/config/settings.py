"""The whole config, changes to it by dotted key, and the rules between settings."""

# The sections are frozen, so configs can share their defaults. Ruff cannot see that from this file.
# ruff: noqa: RUF009

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mpvaa_jax.config.bounds import Seed, check_limits
from mpvaa_jax.config.sections import (
    VIEWS,
    DataConfig,
    EvalConfig,
    FitConfig,
    GraphConfig,
    ModelConfig,
    RecipeName,
    RuntimeConfig,
    SplitConfig,
    TimelineConfig,
    TrainConfig,
    ViewsConfig,
)
from mpvaa_jax.config.validation import Schema
from mpvaa_jax.errors import InputError
from mpvaa_jax.migrations.configs import with_defaults_of_old_runs

_NAME_A_HISTORY_CONFIG = "For the history network, start from sketch, sketch-demo, sketch-tpu or paper."
_TIMELINE_KEYS = ("timeline.", "views.prefixes", "views.vector_components")
_HISTORY_KEYS = frozenset(
    {
        "views.age_edges",
        "views.bmi_edges",
        "views.weight_edges",
        "views.lab_bins",
        "views.note_window",
        "graph.learning_rate",
        "graph.frozen",
        "graph.output",
        "model.window",
        "model.code_vectors",
        "model.recency",
        "model.raw_features",
        "model.count_path",
        "model.pooled_scale",
        "model.scaled_gate",
        "model.next_visit_weight",
        "model.learned_width",
        "model.learned_scale",
        "model.forecast_scale",
        "train.cuts",
    }
)


@dataclass(frozen=True)
class Config:
    """Every setting of a run. `Config()` is the config named `default`, and `load_config` gives the others.

    Raises:
        InputError: A setting has the wrong type or is out of bounds, or two settings do not go together.

    Examples:
        >>> config = mpvaa.Config().replace({"model.width": 100, "train": {"epochs": 3}})
        >>> config.model.width, config.train.epochs
        (100, 3)
    """

    seed: Seed = 0
    """Sets the initial weights, the order of batches, λ and dropout. It does not change the split."""
    data: DataConfig = DataConfig()
    """How records are read."""
    split: SplitConfig = SplitConfig()
    """Which patients are for training, validation and test."""
    views: ViewsConfig = ViewsConfig()
    """The vocabulary, and the features of the views."""
    graph: GraphConfig = GraphConfig()
    """The graph autoencoders."""
    model: ModelConfig = ModelConfig()
    """The network."""
    train: TrainConfig = TrainConfig()
    """What is trained on, for how long, and with which optimizer settings."""
    runtime: RuntimeConfig = RuntimeConfig()
    """How the work is laid on the hardware."""
    eval: EvalConfig = EvalConfig()
    """How vectors are scored."""
    recipe: RecipeName = "timeline"
    """Which network it is: `history` gives one vector for one whole history, and `timeline` one at every moment."""
    timeline: TimelineConfig = TimelineConfig()
    """What only the timeline network has."""
    fit: FitConfig = FitConfig()
    """How a predictor's network is fine-tuned."""

    def __post_init__(self) -> None:
        if self.recipe == "history" and not self.model.views:
            vars(self)["model"] = dataclasses.replace(self.model, views=VIEWS)
        schema().validated(self.flat())
        _check_rules_between_settings(self)

    def flat(self) -> dict[str, Any]:
        """Lists every setting.

        Returns:
            The values by dotted key, such as `model.width`.
        """
        return flatten(dataclasses.asdict(self))

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """Changes some settings. Setting `train.epochs` alone also sets `train.min_steps` to 0.

        Args:
            changes: The new values, under dotted keys or in nested tables.

        Returns:
            A changed copy.

        Raises:
            InputError: A key is unknown, a value has the wrong type, is out of bounds or is above its entry in
                `LIMITS`, a setting belongs to the other network, or two settings do not go together.
        """
        return _changed(self, laid_over({"recipe": self.recipe}, flatten(changes)))

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> "Config":
        """Rebuilds a config from a run's config.json. The limits on new settings do not apply, so every run opens."""
        return _with_values(cls(), with_defaults_of_old_runs(flatten(settings)))


@functools.cache
def schema() -> Schema:
    """Gives the declared type of every setting."""
    return Schema(Config)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested tables into one with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def laid_over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges settings by dotted key. Whoever sets the epochs alone gets just that many."""
    if base.get("recipe") == "timeline" and changes.get("recipe") == "history":
        raise InputError(f"recipe=history would keep the timeline network's settings. {_NAME_A_HISTORY_CONFIG}")
    if "train.epochs" in changes:
        base = base | {"train.min_steps": 0}
    return base | changes


def new_config(settings: Mapping[str, Any]) -> Config:
    """Makes a config from the settings of a file, by dotted key."""
    config = _changed(Config(), settings)
    if config.recipe == "timeline":
        _check_network_has(config.recipe, settings)  # Even one that repeats its default would do nothing.
    return config


def _changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """Applies new settings, which must be within the limits and belong to the network."""
    changed = _with_values(config, settings)
    before = config.flat()
    new_values = {key: value for key, value in changed.flat().items() if value != before[key]}
    check_limits(new_values)
    _check_network_has(changed.recipe, new_values)
    return changed


def _with_values(config: Config, settings: Mapping[str, Any]) -> Config:
    fields = dict(vars(config))
    for key, value in schema().validated(settings).items():
        field, _, name = key.partition(".")
        fields[field] = dataclasses.replace(fields[field], **{name: value}) if name else value
    return Config(**fields)


def _check_network_has(recipe: RecipeName, settings: Mapping[str, Any]) -> None:
    """Refuses a setting of the other network, which would do nothing."""
    for key, value in settings.items():
        is_of_history = key in _HISTORY_KEYS or (key, value) == ("graph.scope", "patient")
        is_foreign = is_of_history if recipe == "timeline" else key.startswith(_TIMELINE_KEYS)
        if is_foreign:
            raise InputError(f"The {recipe} network has no such setting as {key}={value!r}. {_NAME_A_HISTORY_CONFIG}")


def _check_rules_between_settings(config: Config) -> None:
    model = config.model
    for key, width in (("model.width", model.width), ("model.encoder_width", model.hidden)):
        if width % model.heads:
            raise InputError(f"{key} ({width}) must be a multiple of model.heads ({model.heads}).")
    if len(config.views.bmi_edges) != len(config.views.weight_edges):
        raise InputError("views.bmi_edges and views.weight_edges must have the same length.")
    if config.recipe == "timeline":
        return
    if not set(model.views) <= set(VIEWS):
        raise InputError(f"model.views: the history network has only {', '.join(VIEWS)}, not {list(model.views)}.")
    if config.graph.scope == "none" and not model.code_vectors:
        raise InputError("graph.scope=none leaves tokens without a vector. Set model.code_vectors=true.")
    if model.predicts_next_visit and config.train.cuts == "whole":
        raise InputError("A next-visit loss needs train.cuts=random or all: a whole history has no next visit.")
