"""Arguments, progress and exit codes. Commands import what they need, so `--help` is quick."""

import sys
from collections.abc import Sequence

from mpvaa_jax.cli.arguments import parser
from mpvaa_jax.errors import InputError, Interrupted, TrainingError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 2 for a user's mistake, 1 if the work failed, and 128 + the signal if it was stopped."""
    args = parser().parse_args(argv)
    from mpvaa_jax.cli import commands
    from mpvaa_jax.cli.console import showing_progress

    try:
        with showing_progress():
            getattr(commands, args.command)(args)
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        return _fail(f"error: cannot use {error.filename}: {error.strerror}.", 2)
    except BrokenPipeError:
        return 141
    except (TrainingError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except MemoryError as error:
        return _fail(f"error: out of memory ({error}). Use a smaller model, batch or cohort.", 1)
    except Interrupted as stop:
        return _fail(str(stop), 128 + stop.signal)
    except KeyboardInterrupt:
        return _fail("Stopped.", 130)
    return 0


def _fail(message: str, code: int) -> int:
    print(message, file=sys.stderr)
    return code
