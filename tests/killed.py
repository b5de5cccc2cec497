"""`mpvaa`, sending itself a signal at a chosen point: `killed.py POINT COUNT SIGNAL ARGUMENTS...`."""

import os
import signal
import sys

import orbax.checkpoint as ocp

from mpvaa_jax.cli import main
from mpvaa_jax.embedding import Model
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.runs.items import Series
from mpvaa_jax.training.journal import Journal
from mpvaa_jax.training.step import Stepper

POINTS = {
    "starting": (RunFolder, "write_model"),
    "stepping": (Stepper, "step"),
    "saving": (ocp.StandardCheckpointHandler, "finalize"),
    "pruning": (Series, "_remove"),
    "after the best": (Journal, "checkpoint"),
    "validating": (Stepper, "score"),
    "embedding": (Model, "pieces"),
}

if __name__ == "__main__":
    point, count, name, *arguments = sys.argv[1:]
    owner, method = POINTS[point]
    original, calls = getattr(owner, method), []

    def fatal(*args, **kwargs):
        calls.append(1)
        if len(calls) == int(count):
            os.kill(os.getpid(), getattr(signal, name))
        return original(*args, **kwargs)

    setattr(owner, method, fatal)
    sys.exit(main(arguments))
