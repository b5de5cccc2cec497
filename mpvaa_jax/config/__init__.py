"""Every setting, as frozen dataclasses that are read from TOML and validated. docs/configuration.md lists them.

- `sections.py` declares each setting, with its type, default and meaning, and one of the bounds in `bounds.py`.
- `settings.py` joins the sections into a `Config`, and holds the rules between settings.
- `validation.py` checks values against those declarations.
- `loading.py` makes a `Config` from a name, a file or `--set` arguments, and `stored.py` completes an old run's.
"""

from mpvaa_jax.config.bounds import LIMITS, check_limits
from mpvaa_jax.config.loading import load_config, parse_settings
from mpvaa_jax.config.sections import (
    VIEWS,
    DataConfig,
    EvalConfig,
    FitConfig,
    GraphConfig,
    Kernel,
    ModelConfig,
    Pooling,
    RuntimeConfig,
    SplitConfig,
    TimelineConfig,
    TrainConfig,
    View,
    ViewsConfig,
)
from mpvaa_jax.config.settings import Config

__all__ = [
    "LIMITS",
    "VIEWS",
    "Config",
    "DataConfig",
    "EvalConfig",
    "FitConfig",
    "GraphConfig",
    "Kernel",
    "ModelConfig",
    "Pooling",
    "RuntimeConfig",
    "SplitConfig",
    "TimelineConfig",
    "TrainConfig",
    "View",
    "ViewsConfig",
    "check_limits",
    "load_config",
    "parse_settings",
]
