"""What the benchmarks share."""

import json
import os
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpvaa_jax as mpvaa
from mpvaa_jax.readers.synthetic import write_synthetic


def synthetic(patients: int) -> mpvaa.Cohort:
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(Path(folder), patients, seed=0)
        return mpvaa.read(folder, cache=False)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_gb() -> float:
    """This process's own peak memory. `ru_maxrss` would count its parent's too."""
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) * 1024 / 1e9


def report(results: dict[str, Any], *, as_json: bool) -> None:
    results = {name: round(value, 3) if isinstance(value, float) else value for name, value in results.items()}
    results["machine"] = f"{platform.machine()}, {os.cpu_count()} cores"
    print(json.dumps(results) if as_json else "\n".join(f"{name}: {value}" for name, value in results.items()))
