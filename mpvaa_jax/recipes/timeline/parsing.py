"""Reads the events that users ask about, and refuses those that a model cannot know."""

import contextlib
import difflib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.codes.keys import spelled_key
from mpvaa_jax.recipes.questions import Condition, Questions
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.records.schema import IN_VIEW
from mpvaa_jax.views.events import DEATH, ICD_SYSTEMS, RUNGS, ancestors_of, knot_positions
from mpvaa_jax.views.naming import as_asked

FEWEST_PATIENTS = 5
_MOST_MEMBERS = 128
_NEAREST_NAMES = 3
_COMMON_OF_A_KIND = 3
_HIGH_RUNG = 20
"""About the 95th percentile."""
_THRESHOLD = re.compile(
    r"(?P<item>.*\S)\s*(?P<side>[<>])(?P<or_equal>=?)\s*(?P<value>[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)"
)


class _Member(NamedTuple):
    """`Questions` describes the groups and the share. The first group's first target is the lead."""

    first: list[int]
    second: list[int]
    second_share: float = 0.0

    def covers(self, other: "_Member") -> bool:
        is_inside = set(other.first) < set(self.first)
        return is_inside or (other.first == self.first and other.second_share >= self.second_share)


class EventReader:
    """Finds events among a model's targets. `patients` says how many training patients had each in follow-up."""

    def __init__(self, targets: Targets, patients: Float[np.ndarray, " targets"]) -> None:
        self._targets = targets
        self._patients = patients
        self.death = targets.death
        self._number = {key: number for key, number in targets.tokens.number.items() if number}

    @functools.cached_property
    def _by_lower_case(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self._number:
            keys.setdefault(key.lower(), []).append(key)
        return keys

    def _key(self, text: str) -> str:
        """Gives the key that a name stands for, whether the model has it or not."""
        key = text if text in self._number and not text.endswith("*") else spelled_key(text)
        if key not in self._number and f"{IN_VIEW}{text}".lower() in self._by_lower_case:
            key = IN_VIEW + text
        alike = [] if key in self._number else self._by_lower_case.get(key.lower(), [])
        return alike[0] if len(alike) == 1 else key

    def conditions(self, event: str) -> list[Condition]:
        """Reads an event, of which any one condition is enough."""
        if not isinstance(event, str):
            raise InputError(f"An event is text, such as 'death' or 'lab/creatinine > 2', not {event!r}.")
        if self._key(event.strip()) in self._number:  # A key may itself hold a bar.
            return [self._condition(event.strip())]
        return [self._condition(text.strip()) for text in event.split("|")]

    def _condition(self, text: str) -> Condition:
        if text.lower() == DEATH:
            return Condition(DEATH)
        threshold = _THRESHOLD.fullmatch(text)
        if not threshold or self._key(text) in self._number:
            key = self._key(text)
            is_icd = key.count("/") >= 2 and key.split("/")[1] in ICD_SYSTEMS and not key.endswith("/")
            condition = Condition(key, is_stem=is_icd)
            if not any(map(condition.matches, self._number)):
                raise self._unknown(text)
            return condition
        key = self._key(threshold["item"])
        if key not in self._number:
            raise self._unknown(threshold["item"])
        if threshold["or_equal"]:
            raise InputError(
                f"{text!r}: a threshold is strict. Write {threshold['side']} with the nearest other value."
            )
        if key not in self._targets.tokens.events.quantiles:
            raise InputError(f"{text!r}: the model knows no numbers of {as_asked(key)}, so ask without a threshold.")
        return Condition(key, side=threshold["side"], value=float(np.float32(threshold["value"])))

    def _unknown(self, text: str) -> InputError:
        vocabulary = self._targets.tokens.vocabulary
        asked = {as_asked(key).lower(): as_asked(key) for key in [DEATH, *self._number]}
        titles = {
            title.lower(): as_asked(key) for key, title in zip(vocabulary.codes, vocabulary.names, strict=True) if title
        }
        endings = {name.rpartition("/")[2]: key for name, key in asked.items()}
        known = asked if "/" in text else titles | endings
        nearest = dict.fromkeys(
            known[name] for name in difflib.get_close_matches(text.lower(), known, _NEAREST_NAMES, 0.5)
        )
        hint = f"The nearest that it knows: {', '.join(nearest)}."
        if not nearest:
            hint = "An event is death, a code's key, visit/TYPE, lab/ITEM > X or < X, or several joined by |."
        return InputError(
            f"The model knows no event {text!r}: too few training patients had it, or it is misspelt. {hint} "
            "For another site's codes, adapt the model with train.init_from."
        )

    def _check_patients(self, condition: Condition, patients: float) -> None:
        if condition.key == DEATH and not patients:
            raise InputError(
                "The training records hold no death during follow-up, so the model knows no risk of death."
            )
        if patients < FEWEST_PATIENTS:
            raise InputError(
                f"Too few training patients had {condition} during follow-up for a risk: it takes {FEWEST_PATIENTS}."
            )

    def _threshold(self, condition: Condition) -> _Member:
        """Places a threshold between two rungs. Each rung's group has all the stricter ones too."""
        quantiles = self._targets.tokens.events.quantiles[condition.key]
        if not quantiles[0] <= condition.value <= quantiles[-1]:
            raise InputError(
                f"{condition} is outside the values that the model knows, which are from {quantiles[0]:g} to "
                f"{quantiles[-1]:g}. Check the unit."
            )
        sign = 1 if condition.side == ">" else -1
        ladder = [self._targets.threshold(condition.key, condition.side, rung) for rung in range(RUNGS)][::sign]
        rungs = sign * self._targets.value[ladder]
        value = sign * condition.value
        passed = int(np.searchsorted(rungs, value, side="right"))
        first = int(np.searchsorted(rungs, rungs[passed - 1]))
        gaps = np.diff(np.unique(rungs))
        if 0 < len(gaps) < RUNGS - 1:  # Tied quantiles show that values come in steps, with none between.
            value = rungs[first] + gaps.min() * np.floor((value - rungs[first]) / gaps.min() + 1e-3)
        if passed == RUNGS or value == rungs[first]:
            return _Member(ladder[first:], ladder[first:])
        low, own, high = knot_positions(sign * np.array([rungs[first], value, rungs[passed]]), quantiles)
        return _Member(ladder[first:], ladder[passed:], float((own - low) / (high - low)))

    def _codes(self, condition: Condition) -> list[_Member]:
        """Covers a stem with as few tokens as can be. Each one's group has those under it too."""
        under: dict[str, list[int]] = {}
        keys = [key for key in self._number if condition.matches(key)]
        listed = set(keys)
        for key in keys:
            widest = [ancestor for ancestor in ancestors_of(key.removesuffix("*")) if ancestor in listed] or [key]
            under.setdefault(widest[-1], []).append(self._number[key])
        groups = [
            [self._number[key], *(number for number in numbers if number != self._number[key])]
            for key, numbers in under.items()
        ]
        return [_Member(group, group) for group in groups]

    def members(self, event: str) -> list[_Member]:
        """Lists an event's members, without those that another covers."""
        found: list[_Member] = []
        for condition in self.conditions(event):
            if condition.key == DEATH:
                members = [_Member([self.death], [self.death])]
            else:
                members = [self._threshold(condition)] if condition.side else self._codes(condition)
            self._check_patients(condition, sum(self._patients[member.second].max() for member in members))
            for member in members:
                if not any(other.covers(member) for other in found):
                    found = [*(other for other in found if not member.covers(other)), member]
        if len(found) > _MOST_MEMBERS:
            raise InputError(f"{event!r} joins {len(found):,} codes or stems, and an event may join {_MOST_MEMBERS}.")
        return found

    def common_events(self) -> list[str]:
        """Picks death, admission, the commonest diagnoses, and the commonest labs' being unusually high."""
        commonest_first = sorted(self._number, key=lambda key: -self._patients[self._number[key]])
        diagnoses = [key for key in commonest_first if key.startswith("diagnosis/") and not key.endswith("*")]
        quantiles = self._targets.tokens.events.quantiles
        labs = [key for key in commonest_first if key.startswith("lab/") and key in quantiles]
        events = [DEATH, "visit/inpatient", *map(as_asked, diagnoses[:_COMMON_OF_A_KIND])]
        events += [f"{as_asked(key)} > {quantiles[key][_HIGH_RUNG]:g}" for key in labs[:_COMMON_OF_A_KIND]]
        known = []
        for event in events:
            with contextlib.suppress(InputError):
                self.members(event)
                known.append(event)
        return known


def parse_questions(reader: EventReader, events: Sequence[str], hours: Sequence[float]) -> Questions:
    """Turns events and durations into arrays."""
    by_event = [reader.members(event) for event in events]
    members = [member for of_event in by_event for member in of_event]
    groups = [group for member in members for group in (member.first, member.second)]
    sizes = np.array([len(of_event) for of_event in by_event])
    is_member = np.arange(sizes.max()) < sizes[:, None]
    return Questions(
        target=np.concatenate([*groups, [reader.death]], dtype=np.int32),
        group=np.append(np.repeat(np.arange(len(groups)), list(map(len, groups))), -1).astype(np.int32),
        second_share=np.array([member.second_share for member in members], np.float32),
        lead=np.array([member.first[0] for member in members], np.int32),
        member=np.where(is_member, np.cumsum(is_member).reshape(is_member.shape) - 1, -1).astype(np.int32),
        includes_death=np.array([any(member.first == [reader.death] for member in of_event) for of_event in by_event]),
        hours=np.array(hours, np.float32),
    )
