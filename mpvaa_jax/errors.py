"""The errors and warnings that users are meant to see."""

import difflib
import warnings
from collections.abc import Iterable

_MOST_CHOICES_SHOWN = 40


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
    """Issues a `DataWarning`, which points at the caller of the function that warns."""
    warnings.warn(message, DataWarning, stacklevel=3)


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """Words the error for an unknown name, with the nearest known one, or a list of them if none is near.

    Examples:
        >>> print(unknown("view", "labs", ["dem", "lab", "notes"]))
        Unknown view 'labs'. Did you mean 'lab'?
        >>> print(unknown("view", "x-ray", ["dem", "lab", "notes"]))
        Unknown view 'x-ray'. Choose from: dem, lab, notes.
    """
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    if nearest:
        return InputError(f"Unknown {what} {name!r}. Did you mean {nearest[0]!r}?")
    shown = choices[:_MOST_CHOICES_SHOWN]
    if len(choices) > len(shown):
        shown.append("...")
    return InputError(f"Unknown {what} {name!r}. Choose from: {', '.join(shown)}.")
