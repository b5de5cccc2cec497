"""What a plan needs to know of each kind of TPU."""

import math
import re
from typing import NamedTuple

from mpvaa_jax.errors import InputError, unknown

_GIB = 2**30
CHIPS_A_HOST_OF_A_SLICE = 4


class Chip(NamedTuple):
    """One kind of TPU chip."""

    flops: float
    """Its peak in bfloat16, in operations a second."""
    hertz: float
    memory_bytes: int
    most_on_one_host: int
    accelerator_type: str
    """What libtpu calls a full host of them."""

    def hosts_for(self, chips: int) -> int:
        """Counts the hosts of a slice."""
        is_slice = chips > self.most_on_one_host and chips % CHIPS_A_HOST_OF_A_SLICE == 0
        return chips // CHIPS_A_HOST_OF_A_SLICE if is_slice else 1


CHIPS = {
    "v4": Chip(275e12, 1.05e9, 32 * _GIB, 4, "v4-8"),
    "v5e": Chip(197e12, 1.5e9, 16 * _GIB, 8, "v5litepod-8"),
    "v5p": Chip(459e12, 1.75e9, 95 * _GIB, 4, "v5p-8"),
    "v6e": Chip(918e12, 1.75e9, 32 * _GIB, 8, "v6e-8"),
}


def parse_topology(topology: str) -> tuple[str, int]:
    """Reads the name of a TPU slice as a key of `CHIPS` and a number of chips.

    Examples:
        >>> parse_topology("v5e:2x4")
        ('v5e', 8)
    """
    match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", topology)
    if not match:
        raise InputError(f"--topology takes a kind of TPU and a shape, such as v5e:2x4, not {topology!r}.")
    kind, shape = match.groups()
    if kind not in CHIPS:
        raise unknown("kind of TPU", kind, CHIPS)
    return kind, math.prod(map(int, shape.split("x")))
