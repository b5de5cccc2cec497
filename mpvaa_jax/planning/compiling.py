"""Compiles a training step for TPUs that are not there, and reads the compiler's estimates.

libtpu may ask a cloud's metadata server about the machine as it starts, so it runs in a process that has no network.
"""

import importlib.util
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.stages import Traced

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError, TrainingError
from mpvaa_jax.model.platforms import tracing_for
from mpvaa_jax.planning.chips import CHIPS, parse_topology
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import AnyProfile, Round
from mpvaa_jax.training.state import first_state
from mpvaa_jax.training.step import Stepper
from mpvaa_jax.views.vocabulary import Vocabulary

_WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net"]
_CYCLES = re.compile(r'"estimated_cycles":"?(\d+)')
IN_ATTENTION = r"/attention/(?!query|key|value|out)"
"""An operation of attention itself, and not of the projections around it."""


@dataclass(frozen=True)
class Step:
    """All that fixes the programs of a run's last phase."""

    config: Config
    vocabulary: Vocabulary
    profile: AnyProfile
    epoch_steps: int
    rows: Round
    """The shapes of one device's rows in one round."""

    def traced(self, devices: Sequence[Any], platform: str) -> tuple[Traced, Traced]:
        """Traces the programs of one round, and of the update that ends a step."""
        with tracing_for(platform):
            recipe = recipe_class(self.config)(self.config, self.vocabulary, self.profile)
            phase = recipe.phases(self.epoch_steps)[-1]
            state = jax.eval_shape(lambda params: first_state(phase, params), recipe.param_shapes())
            return Stepper(phase, self.config.seed).traced(devices, state, self.rows)


class Estimate(NamedTuple):
    """What a compiler says of one program, on one device."""

    flops: float
    cycles: int
    """The sum of its estimates, which leave out loops, and some gathers and scatters."""
    attention_cycles: int
    memory_bytes: int
    """What the arguments, the results and the scratch space take at once."""


def count_cycles(program: str) -> tuple[int, int]:
    """Adds up the estimated cycles in the text of a TPU's program: of all operations, and of attention."""
    # Only the entry computation counts, since a fusion's estimate covers its parts.
    _, _, entry = program.partition("\nENTRY ")
    cycles = attention_cycles = 0
    for line in entry.partition("\n}\n")[0].splitlines():
        if found := _CYCLES.search(line):
            cycles += int(found[1])
            attention_cycles += int(found[1]) if re.search(IN_ATTENTION, line) else 0
    return cycles, attention_cycles


def estimate(traced: Traced) -> Estimate:
    """Compiles a program, and reads its costs."""
    compiled = traced.lower().compile()
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    costs: Any = compiled.cost_analysis()
    return Estimate(costs.get("flops", 0.0), *count_cycles(compiled.as_text() or ""), held + memory.temp_size_in_bytes)


def _isolation() -> list[str]:
    """Gives what to put before a command so that it has no network."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return []
    if shutil.which("unshare") and not subprocess.run([*_WITHOUT_NETWORK, "true"], capture_output=True).returncode:
        return _WITHOUT_NETWORK
    raise InputError(
        "--topology starts libtpu only without a network, and `unshare --map-root-user --net` does not work here. "
        "Run the plan in a container that has none, as with `docker run --network none`."
    )


def check_compiler() -> None:
    """Checks that a step can be compiled for a TPU here."""
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("--topology needs the TPU's compiler, libtpu: pip install 'mpvaa-jax[tpu]'.")
    _isolation()


def compile_for(step: Step, topology: str) -> tuple[Estimate, Estimate]:
    """Estimates one round and one update on a TPU slice, in a process of its own. It takes a few minutes."""
    kind, _ = parse_topology(topology)
    variables = {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": CHIPS[kind].accelerator_type,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }
    command = [*_isolation(), sys.executable, "-m", __name__, topology]
    done = subprocess.run(command, input=pickle.dumps(step), env=os.environ | variables, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").rpartition("Error: ")[2].strip().partition("\n")[0]
        raise TrainingError(f"The step does not compile for {topology}: {reason}")
    of_round, of_update = json.loads(done.stdout.splitlines()[-1])
    return Estimate(*of_round), Estimate(*of_update)


def _compile_from_input(topology: str) -> None:
    from jax.experimental import topologies

    step = pickle.load(sys.stdin.buffer)
    devices = topologies.get_topology_desc(platform="tpu", topology_name=topology).devices
    print(json.dumps([estimate(program) for program in step.traced(devices, "tpu")]))


if __name__ == "__main__":
    _compile_from_input(sys.argv[1])
