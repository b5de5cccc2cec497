"""Questions about risks: what an event is, and the arrays that a network takes."""

from typing import Any, NamedTuple

from mpvaa_jax.views.naming import as_asked


class Condition(NamedTuple):
    """One of the things that an event may be.

    Attributes:
        key: The key of its events, or "death".
        is_stem: Whether any key that starts so will do.
        side: ">" or "<" if an event's number must lie on that side of `value`.
        value: The threshold.
    """

    key: str
    is_stem: bool = False
    side: str = ""
    value: float = 0.0

    def __str__(self) -> str:
        return f"{as_asked(self.key)} {self.side} {self.value:g}" if self.side else as_asked(self.key)

    def matches(self, key: str) -> bool:
        """Says whether events of a key count, whatever their numbers."""
        return key.startswith(self.key) if self.is_stem else key == self.key


class Questions(NamedTuple):
    """Some events and durations, as `Model.apply_risk` takes them. Get them from `Model.questions`.

    An event is the first of its members. A member's hazard is the highest of some targets', which keeps an ICD stem
    above its codes and a threshold above all stricter ones. It has two such groups, to lie between two thresholds.

    Attributes:
        target: The groups' targets, and lastly death, [listed].
        group: Each one's group: twice its member's number, plus 1 for the second group. Death's is -1, [listed].
        second_share: How far each member lies towards its second group, [members].
        lead: The target that stands for each member in a union, [members].
        member: Each event's members, and then -1, [events, most_members].
        includes_death: Whether death is one of each event's members. Otherwise it competes, [events].
        hours: The durations, [durations].
    """

    target: Any
    group: Any
    second_share: Any
    lead: Any
    member: Any
    includes_death: Any
    hours: Any

    def arrays(self) -> dict[str, Any]:
        """Gives each field under its name, for an exported function or `numpy.savez`."""
        return self._asdict()
