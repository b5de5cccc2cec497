"""The errors and warnings that users are meant to see."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the data, the config or the arguments. The message names the cause."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last good checkpoint is kept."""


class ReadError(TrainingError, OSError):
    """The storage failed while a checkpoint was read. The checkpoint may be whole, and is left as it is."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class DataWarning(UserWarning):
    """Something was left out, cut short or replaced, and the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that is not among `known`, with the nearest one that is."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = (
        f"Did you mean {nearest[0]!r}?"
        if nearest
        else f"Choose from: {', '.join(choices[:40])}{', ...' * (len(choices) > 40)}."
    )
    return InputError(f"Unknown {what} {name!r}. {hint}")
