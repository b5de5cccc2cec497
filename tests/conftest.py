import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
import shapes

# Set before JAX starts, and inherited by the processes that tests launch. Most of the suite's time
# is compilation, so it is unoptimised and shared through a cache.
if "MPVAA_TEST_SCRATCH" not in os.environ:
    _scratch = tempfile.TemporaryDirectory(prefix="mpvaa-tests-")
    os.environ["MPVAA_TEST_SCRATCH"] = _scratch.name
os.environ["MPVAA_CACHE"] = os.environ["MPVAA_TEST_SCRATCH"] + "/cohorts"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.environ["MPVAA_TEST_SCRATCH"] + "/compiled")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
# The plain emitters compile in two thirds of the time. Later versions of XLA abort on their flag.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tracing makes millions of short-lived objects, and the usual threshold has the collector run all the time.
gc.set_threshold(50_000)

shapes.install()

from helpers import TINY, TINY_SKETCH, frames_of, write_frames  # noqa: E402

import mpvaa_jax as mpvaa  # noqa: E402

SLOW_FILES = (
    "baselines",
    "cache",
    "devices",
    "evaluation",
    "examples",
    "prediction",
    "preemption",
    "store",
    "training",
)
SLOW_FIXTURES = {"model", "sketch", "either", "data"}
EXHAUSTIVE = set(Path(__file__).with_name("exhaustive.txt").read_text().splitlines())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make check` leaves out these files, and whatever needs the trained model or the open data sets."""
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW_FILES or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if {item.nodeid, item.nodeid.partition("[")[0]} & EXHAUSTIVE:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session")
def data():
    if "MPVAA_TEST_DATA" not in os.environ:
        pytest.skip("set MPVAA_TEST_DATA to the folder of open data sets (docs/development.md)")
    return Path(os.environ["MPVAA_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def _frames():
    return frames_of(patients=300, seed=0)


@pytest.fixture
def frames(_frames):
    return {name: frame.copy() for name, frame in _frames.items()}


@pytest.fixture(scope="session")
def folder(_frames, tmp_path_factory):
    return write_frames(_frames, tmp_path_factory.mktemp("records"))


@pytest.fixture(scope="session")
def cohort(folder):
    return mpvaa.read(folder)


@pytest.fixture(scope="session")
def model(cohort, tmp_path_factory):
    """The `default` recipe, small. Tests copy its folder before they change it."""
    return mpvaa.train(cohort, TINY, tmp_path_factory.mktemp("runs") / "tiny")


@pytest.fixture(scope="session")
def sketch(cohort, tmp_path_factory):
    """The `sketch` recipe, small."""
    return mpvaa.train(cohort, TINY_SKETCH, tmp_path_factory.mktemp("runs") / "sketch")


@pytest.fixture(params=["model", "sketch"], ids=["timeline", "history"])
def either(request):
    """A small model of each network in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def run(model, tmp_path):
    """A copy of the model's run folder, to change freely."""
    return shutil.copytree(model.path, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))
