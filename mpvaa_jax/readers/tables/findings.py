"""What a reading finds out about a whole data set, in a form that adds up over shards of its patients."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Findings:
    """Counts and facts from which the warnings of a reading are worded, once all of it is done.

    Attributes:
        counted: For each warning that has `{count}` in it, that count.
        signs: Other counts by name, which decide whether there is a warning.
        odd_values: For each warning that has `{values}` in it, how many rows had each value.
        seen: Sets by name, such as the ways in which times give their zone.
        facts: What is known to hold somewhere in the data set.
        assumed_false: The facts that were asked about, and were not known to hold then.
        refusals: The errors to raise in the end, each under the fact that would lift it.
        names: For each code, how many rows give it each name.
    """

    counted: Counter[str] = field(default_factory=Counter)
    signs: Counter[str] = field(default_factory=Counter)
    odd_values: dict[str, Counter[str]] = field(default_factory=dict)
    seen: dict[str, set[str]] = field(default_factory=dict)
    facts: set[str] = field(default_factory=set)
    assumed_false: set[str] = field(default_factory=set)
    refusals: dict[str, str] = field(default_factory=dict)
    names: dict[str, Counter[str]] = field(default_factory=dict)

    def add(self, other: "Findings") -> None:
        """Takes in those of other patients."""
        self.counted.update(other.counted)
        self.signs.update(other.signs)
        for message, counts in other.odd_values.items():
            self.odd_values.setdefault(message, Counter()).update(counts)
        for key, counts in other.names.items():
            self.names.setdefault(key, Counter()).update(counts)
        for name, values in other.seen.items():
            self.see(name, values)
        self.facts |= other.facts
        self.refusals = other.refusals | self.refusals

    def commonest_names(self) -> dict[str, str]:
        """Picks the name that most of each code's rows give it, or of equals the first in the alphabet."""
        return {key: max(sorted(counts), key=counts.__getitem__) for key, counts in sorted(self.names.items())}

    def see(self, name: str, values: Iterable[str]) -> None:
        """Adds to one of the sets in `seen`."""
        self.seen.setdefault(name, set()).update(values)

    def anywhere(self, fact: str, here: bool) -> bool:
        """Says whether something holds anywhere in the data set. A reader asks this where all patients share a rule.

        A shard that was read on a wrong "no" is read again.
        """
        if here:
            self.facts.add(fact)
        if fact not in self.facts:
            self.assumed_false.add(fact)
        return fact in self.facts

    def refuse_unless(self, fact: str, here: bool, message: str) -> None:
        """Has the data set refused in the end, unless something holds somewhere in it."""
        if here:
            self.facts.add(fact)
        elif message:
            self.refusals.setdefault(fact, message)
