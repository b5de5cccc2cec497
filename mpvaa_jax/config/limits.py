"""Checks of new settings that could only fail once the work had started. A stored run's are exempt, so it opens."""

import re
from collections.abc import Mapping
from typing import Any

from mpvaa_jax.errors import InputError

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
    "timeline.window": 4_096,
    "train.epochs": 1_000_000,
    "runtime.workers": 1_000,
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
    """Refuses settings that could only fail once the work had started."""
    for key, limit in LIMITS.items():
        if settings.get(key, 0) > limit:
            raise InputError(f"{key} must be at most {limit:,}, not {settings[key]:,}.")
    if settings.get("data.date_format"):
        _check_date_format(settings["data.date_format"])


def _check_date_format(pattern: str) -> None:
    import pandas as pd  # It is slow to import, and few configs need it.

    try:
        pd.to_datetime(["no date"], format=pattern, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(
            f"data.date_format={pattern} is not a strptime pattern such as %d/%m/%y, nor excel or unix: {error}."
        ) from None
