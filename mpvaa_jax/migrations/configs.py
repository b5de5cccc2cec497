"""All that exists only to read the configs of old runs."""

from collections.abc import Mapping
from typing import Any


def with_defaults_of_old_runs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in what a run meant by a key that it did not store, wherever that is not today's default."""
    return {
        "recipe": "history",
        "data.chart_vitals": False,
        "split.fractions": (0.75, 0.125, 0.125),
        "graph.scope": "patient",
        "graph.steps": 300,
        "graph.scale": 1.0,
        "model.width": 500,
        "model.encoder_width": 0,
        "model.heads": 5,
        "model.layers": 3,
        "model.dropout": 0.0,
        "train.epochs": 10,
        "train.min_steps": 0,
        "train.learning_rate": 0.001,
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "train.weight_decay": 0.0,
        "train.clip_norm": 0.0,
        "train.min_visits": 2,
        "runtime.row_tokens": 2048,
        "eval.draws": 10,
        **settings,
    }
