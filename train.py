"""The same as `mpvaa train`."""

import sys

from mpvaa_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
