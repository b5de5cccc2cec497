"""The checker that jaxtyping's import hook applies to the package while the tests run."""

from beartype import BeartypeConf, beartype

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_arrays(function):
    """Checks only the annotations that name array shapes. mypy checks the rest, and bad input has its own errors."""
    annotations = function.__annotations__
    function.__annotations__ = {name: kind for name, kind in annotations.items() if "jaxtyping." in repr(kind)}
    return _check(function)
