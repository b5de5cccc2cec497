"""Puts the keys of events into words. `Stream` describes the keys."""

import re
from collections.abc import Mapping

from mpvaa_jax.views.stream import VISIT_START

_FIXED_NAMES = {
    VISIT_START: "start of the visit",
    "visit//end": "end of the visit",
    "visit//days": "length of stay in days",
    "patient//age": "age",
    "patient//weight_kg": "weight in kg",
    "patient//height_cm": "height in cm",
    "patient//F": "female",
    "patient//M": "male",
}


def event_name(key: str, names: Mapping[str, str]) -> str:
    """Names a kind of event.

    Examples:
        >>> event_name("lab//50983", {"lab/50983": "Sodium"}), event_name("patient//F", {})
        ('Sodium', 'female')
    """
    kind, system, code = key.split("/", 2)
    if key in _FIXED_NAMES:
        return _FIXED_NAMES[key]
    if kind == "visit":
        return f"type of visit: {code}"
    if kind == "note":
        return "in a note: " + re.sub(r"\b(maybe|no|family):", r"\1 ", code.replace("concept:", ""))
    if kind == "vector":
        return f"{system}: component {code}" if code else f"{system}: a vector"
    if kind == "lab":
        item, _, words = code.partition("=text:")
        name = names.get(f"lab/{item}", item)
        return f"{name}: {words}" if words else name
    return names.get(key) or code


def as_asked(key: str) -> str:
    """Spells a key as a user would, to ask for its risk.

    Examples:
        >>> as_asked("lab//sodium"), as_asked("diagnosis/ICD9/428*")
        ('lab/sodium', 'diagnosis/ICD9/428')
    """
    return re.sub(r"^(\w+)//(?=[^/]*$)", r"\1/", key).removesuffix("*")
