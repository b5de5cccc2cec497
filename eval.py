"""The same as `mpvaa eval`."""

import sys

from mpvaa_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
