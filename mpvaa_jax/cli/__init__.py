"""The `mpvaa` command. Each command imports what it needs when it runs, so that `--help` is quick.

- `arguments.py` declares the flags, and `commands.py` has one function for each command.
- `settings.py` decides which config and which records a command works with, and `demo.py` trains without records.
- `results.py` prints results on standard output, with the tables of `console.py`.
- `reporters.py` shows progress and warnings on standard error.
"""

import signal
import sys
from collections.abc import Sequence

from mpvaa_jax.cli.arguments import parser
from mpvaa_jax.errors import InputError, Interrupted, TrainingError

__all__ = ["main"]

_WORK_FAILED = 1
_USER_MISTAKE = 2
_SIGNALLED = 128
"""A process that a signal stopped exits with this plus the signal's number, as shells do."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. An error that users are meant to see becomes one line on standard error.

    Args:
        argv: The arguments, without the program's name. None takes those of the process.

    Returns:
        The exit status: 0 on success, 2 for a user's mistake, 1 if the work failed, and 128 plus the signal if it
        was stopped.

    Raises:
        SystemExit: The arguments ask for help, or cannot be parsed.
    """
    args = parser().parse_args(argv)
    from mpvaa_jax.cli import commands, settings
    from mpvaa_jax.cli.reporters import showing_progress

    command = getattr(commands, args.command)
    try:
        with showing_progress():
            if "run" in args:
                settings.keep_to_this_host(settings.launch(args))
            command(args)
    except InputError as error:
        return _fail(f"error: {error}", _USER_MISTAKE)
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        return _fail(f"error: cannot use {error.filename}: {error.strerror}.", _USER_MISTAKE)
    except BrokenPipeError:
        return _SIGNALLED + signal.SIGPIPE
    except (TrainingError, OSError) as error:
        return _fail(f"error: {error}", _WORK_FAILED)
    except MemoryError as error:
        return _fail(f"error: out of memory ({error}). Use a smaller model, batch or cohort.", _WORK_FAILED)
    except Interrupted as stop:
        return _fail(str(stop), _SIGNALLED + stop.signal)
    except KeyboardInterrupt:
        return _fail("Stopped.", _SIGNALLED + signal.SIGINT)
    return 0


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
