"""Every setting, as frozen dataclasses that are read from TOML and validated. docs/configuration.md lists them.

- `sections.py` declares each setting, with its type, bounds, default and meaning.
- `values.py` converts and checks one value against such a declaration.
- `settings.py` joins the sections into a `Config`, and holds the rules between settings.
- `limits.py` holds the checks that apply to new settings and never to a stored run's.
- `keys.py` handles settings by dotted key, and `files.py` reads them from TOML files.
- `loading.py` makes a `Config` from a name, a file or `--set` arguments.
"""

from mpvaa_jax.config.limits import LIMITS, check_limits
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
