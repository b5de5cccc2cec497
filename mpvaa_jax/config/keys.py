"""Settings as flat mappings by dotted key, before they are checked."""

from collections.abc import Mapping
from typing import Any

from mpvaa_jax.errors import InputError

NAME_A_HISTORY_CONFIG = "For the history network, start from sketch, sketch-demo, sketch-tpu or paper."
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


def history_settings(settings: Mapping[str, Any]) -> list[str]:
    """Picks out the settings that only the history network has.

    Examples:
        >>> history_settings({"train.cuts": "all", "train.epochs": 3, "graph.scope": "patient"})
        ['train.cuts', 'graph.scope']
    """
    return [
        key for key, value in settings.items() if key in _HISTORY_KEYS or (key, value) == ("graph.scope", "patient")
    ]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested tables into one.

    Keys may be dotted already. Returns the values by dotted key.
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def with_exact_epochs(changes: dict[str, Any]) -> dict[str, Any]:
    """Sees to it that whoever sets the epochs alone gets just that many.

    Returns the changes, with `train.min_steps` at 0 if they set `train.epochs` and not that.
    """
    if "train.epochs" in changes:
        return {"train.min_steps": 0} | changes
    return changes


def laid_over(base: Mapping[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges settings by dotted key, and refuses to put the history network under the timeline network's settings."""
    if base.get("recipe") == "timeline" and changes.get("recipe") == "history":
        raise InputError(f"recipe=history would keep the timeline network's settings. {NAME_A_HISTORY_CONFIG}")
    return dict(base) | with_exact_epochs(changes)
