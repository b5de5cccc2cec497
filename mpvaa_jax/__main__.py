"""`python -m mpvaa_jax` is `mpvaa`."""

import sys

from mpvaa_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
