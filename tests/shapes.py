"""Checks the package's named array shapes at every call, while the tests run."""

import dataclasses

import jaxtyping
from beartype import BeartypeConf, beartype

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))
_jaxtyped = jaxtyping.jaxtyped


def _shape_annotations(function):
    return {name: kind for name, kind in function.__annotations__.items() if "jaxtyping." in repr(kind)}


def check_arrays(function):
    """Checks only the annotations that name array shapes. mypy checks the rest, and bad input has its own errors."""
    function.__annotations__ = _shape_annotations(function)
    return _check(function)


def _jaxtyped_if_shaped(typechecker):
    """Stands in for `jaxtyped`, and saves time by leaving alone what names no shape."""

    def decorate(target):
        function = target.__init__ if dataclasses.is_dataclass(target) else target
        if not _shape_annotations(function):
            return target
        return _jaxtyped(target, typechecker=typechecker)

    return decorate


def install():
    """It must be called before the package is imported."""
    jaxtyping.jaxtyped = _jaxtyped_if_shaped
    jaxtyping.install_import_hook("mpvaa_jax", "shapes.check_arrays")
