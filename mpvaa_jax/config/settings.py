"""The whole config, changes to it by dotted key, and the rules between settings."""

# The sections are frozen, so configs can share their defaults. Ruff cannot see that from this file.
# ruff: noqa: RUF009

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mpvaa_jax.config.files import read_settings
from mpvaa_jax.config.keys import NAME_A_HISTORY_CONFIG, flatten, history_settings, laid_over
from mpvaa_jax.config.limits import check_limits
from mpvaa_jax.config.sections import (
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
from mpvaa_jax.config.values import Seed, Setting, settings_of
from mpvaa_jax.errors import InputError, unknown


@dataclass(frozen=True)
class Config:
    """Every setting of a run. The defaults are the published method, and `load_config` gives the other recipes.

    Raises:
        InputError: A setting is out of bounds, or two settings do not go together.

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
    """The vocabulary, and the features of the three views."""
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
    recipe: RecipeName = "history"
    """Which network it is: `history` gives one vector for one whole history, and `timeline` one at every moment."""
    timeline: TimelineConfig = TimelineConfig()
    """What only the timeline network has."""
    fit: FitConfig = FitConfig()
    """How a predictor's network is fine-tuned."""

    def __post_init__(self) -> None:
        values = self.flat()
        for key, setting in SETTINGS.items():
            setting.check_bounds(values[key])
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
        changed = self._replace_without_limits(changes)
        before = self.flat()
        new_values = {key: value for key, value in changed.flat().items() if value != before[key]}
        check_limits(new_values)
        _check_network_has(changed.recipe, new_values)
        return changed

    @classmethod
    def from_file(cls, source: str, changes: Mapping[str, Any]) -> "Config":
        """Does the work of `load_config` for a name or a file."""
        settings = laid_over(read_settings(source), flatten(changes))
        config = cls().replace(settings)
        # A setting that is given at its default value is refused too, since it would do nothing.
        _check_network_has(config.recipe, {key: settings[key] for key in history_settings(settings)})
        return config

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> "Config":
        """Rebuilds the config that a run stored. The limits on new settings do not apply, so that every run opens.

        `settings` is the content of the run's config.json. A setting that it lacks gets its default.
        """
        return cls()._replace_without_limits(settings)

    def _replace_without_limits(self, changes: Mapping[str, Any]) -> "Config":
        values = self.flat()
        for key, value in laid_over({"recipe": self.recipe}, flatten(changes)).items():
            if key not in SETTINGS:
                raise unknown("config key", key, SETTINGS)
            values[key] = SETTINGS[key].convert(value)
        return _unflatten(values)


_SECTIONS: dict[str, Any] = {
    field.name: field.type for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)
}
"""The class of each section, by name."""


def _declared_settings() -> dict[str, Setting]:
    settings = {"seed": Setting("seed", Seed), "recipe": Setting("recipe", RecipeName)}
    for name, section in _SECTIONS.items():
        settings |= settings_of(section, f"{name}.")
    return settings


SETTINGS = _declared_settings()
"""The declaration of every setting, by dotted key."""


def _unflatten(values: Mapping[str, Any]) -> Config:
    """Builds a config from the value of every dotted key."""
    sections = {}
    for name, section in _SECTIONS.items():
        fields = {field.name: values[f"{name}.{field.name}"] for field in dataclasses.fields(section)}
        sections[name] = section(**fields)
    return Config(seed=values["seed"], recipe=values["recipe"], **sections)


def _check_network_has(recipe: RecipeName, new_values: Mapping[str, Any]) -> None:
    """Refuses a setting of the other network, which would do nothing."""
    if recipe == "timeline":
        foreign = history_settings(new_values)
    else:
        foreign = [key for key in new_values if key.startswith("timeline.")]
    if foreign:
        setting = f"{foreign[0]}={new_values[foreign[0]]!r}"
        raise InputError(f"The {recipe} network has no such setting as {setting}. {NAME_A_HISTORY_CONFIG}")


def _check_rules_between_settings(config: Config) -> None:
    model = config.model
    for key, width in (("model.width", model.width), ("model.encoder_width", model.hidden)):
        if width % model.heads:
            raise InputError(f"{key} ({width}) must be a multiple of model.heads ({model.heads}).")
    if len(config.views.bmi_edges) != len(config.views.weight_edges):
        raise InputError("views.bmi_edges and views.weight_edges must have the same length.")
    if config.recipe == "timeline":
        return
    if config.graph.scope == "none" and not model.code_vectors:
        raise InputError("graph.scope=none leaves tokens without a vector. Set model.code_vectors=true.")
    if model.predicts_next_visit and config.train.cuts == "whole":
        raise InputError("A next-visit loss needs train.cuts=random or all: a whole history has no next visit.")
