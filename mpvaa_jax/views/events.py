"""What the timeline network knows of events, besides the codes.

- A *token* is a kind of event that has a vector: a code, an ICD ancestor, a lab item, a note term, and so on.
- A *measure* is a token that comes with a number. The number is spread over the two nearest of its `KNOTS` knots.
- An *input* is a row of the table of input vectors: each token, and then each knot of each measure.
- A *target* is something that has a hazard: a token, death, or a measure's being above or below one of its quantiles.
  Those quantiles are its *rungs*.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.views.histogram import Histogram

_KNOT_SCORES = (-3.0, -1.6, -0.5, 0.5, 1.6, 3.0)
"""The normal score of each knot. The outer ones lie far out, so that extremes stay extreme."""
KNOTS = len(_KNOT_SCORES)
RUNGS = 26
_POSITIONS = np.linspace(0, KNOTS - 1, RUNGS)
"""The places along the knots at which a measure's quantiles are stored."""
_SCORES = np.interp(_POSITIONS, np.arange(KNOTS), _KNOT_SCORES)
_COMMON_MULTIPLE = 10
ICD_SYSTEMS = ("ICD9", "ICD10")
ANCESTORS = 2
DEATH = "death"
SIDES = (">", "<")
_VIEW_OF_KIND = {"lab": "lab", "event": "lab", "note": "notes"}


@dataclass(frozen=True)
class EventVocabulary:
    """The tokens besides the codes, and the measures. `Stream` describes the keys.

    Attributes:
        patients: How many training patients have each token that is no code, by key. An ICD ancestor's key is that
            of its codes' start, followed by `*`. These tokens are numbered after the vocabulary's codes.
        quantiles: For each measure, its training values at 26 even steps from the first knot to the last.
        targets: The keys of the commonest tokens, codes among them, view by view. Their risks go into the vector.
        views: The views that have an encoder: those of `model.views` that training had any token for.
        measured: How many training patients have a number for each measure. Formats 1 and 2 do not say.
        names: The name of each lab that has one, by key. It is None in format 2, which reads nothing by name.
        prefixes: The view of each prefix of `views.prefixes`, the longest prefix first.
    """

    patients: dict[str, int]
    quantiles: dict[str, list[float]]
    targets: list[str]
    views: list[View]
    measured: dict[str, int] = field(default_factory=dict)
    names: dict[str, str] | None = None
    prefixes: dict[str, View] = field(default_factory=dict)

    def view_of(self, key: str) -> View:
        """Says which view reads an event."""
        kind, system, _ = key.split("/", 2)
        for prefix, view in self.prefixes.items():
            if has_prefix(key, prefix):
                return view
        if kind in ("view", "vector"):
            return system
        return _VIEW_OF_KIND.get(kind, "dem")

    def view_order(self, key: str) -> tuple[int, View, str]:
        """Gives what sorts keys by view, and then by their text."""
        return (*order_of_view(self.view_of(key)), key)

    @functools.cached_property
    def target_measures(self) -> list[str]:
        """The keys of the targets that are measures, in the order of `targets`."""
        return [key for key in self.targets if key in self.quantiles]

    def input_names(self, codes: list[str]) -> list[str]:
        """Names the inputs."""
        return [*codes, *self.patients, *knot_names(list(self.quantiles))]

    def inconsistency(self, codes: list[str]) -> str:
        """Checks whether the fields contradict each other, as those of a damaged file may."""
        if not {*self.targets, *self.quantiles} <= {*codes, *self.patients}:
            return "a target or a measure is not among the codes and events"
        if self.targets != sorted(set(self.targets), key=self.view_order):
            return "each target must be listed once, view by view"
        if any(len(values) != RUNGS or values != sorted(values) for values in self.quantiles.values()):
            return f"each measure must have {RUNGS} rising quantiles"
        return ""


def knot_names(measures: list[str]) -> list[str]:
    """Names the first knot of each measure, then the second of each, and so on."""
    return [f"knot {knot} of {key}" for knot in range(KNOTS) for key in measures]


def order_of_view(view: View) -> tuple[int, View]:
    """Gives what sorts the paper's views first, and the others by name."""
    return (*VIEWS, view).index(view), view


def has_prefix(key: str, prefix: str) -> bool:
    """Says whether a key, or its code alone, starts with a prefix in lower case. `lab/x` stands for `lab//x`."""
    key = key.lower()
    return any(text.startswith(prefix) for text in (key, key.replace("//", "/", 1), key.split("/", 2)[2]))


def ancestors_of(key: str) -> list[str]:
    """Gives the keys of an ICD code's category and block, its first three and two characters. Other events have none.

    Examples:
        >>> ancestors_of("diagnosis/ICD9/42833"), ancestors_of("lab//sodium")
        (['diagnosis/ICD9/428*', 'diagnosis/ICD9/42*'], [])
    """
    kind, system, code = key.split("/", 2)
    if system not in ICD_SYSTEMS:
        return []
    # ICD-9's external causes, such as E880, have one character more.
    category = 4 if system == "ICD9" and code.startswith("E") else 3
    return [f"{kind}/{system}/{code[:length]}*" for length in (category, category - 1) if len(code) >= length]


def fit_quantiles(values: Histogram) -> list[float]:
    """Describes the distribution of one measure."""
    return values.sorted_at(np.ceil(len(values) * ndtr(_SCORES) - 1).astype(int)).astype(float).tolist()


def blur_quantiles(quantiles: list[float], patients: int, fewest: int) -> list[float]:
    """Replaces the quantiles that may be the values of a few patients.

    A common measure keeps its middle, and its tails go on from there in a straight line. A rare one gets the normal
    curve with its mean and its spread.
    """
    values = np.array(quantiles)
    if patients < _COMMON_MULTIPLE * fewest:
        weights = np.gradient(ndtr(_SCORES))
        mean = np.average(values, weights=weights)
        return (mean + np.sqrt(np.average((values - mean) ** 2, weights=weights)) * _SCORES).tolist()
    kept = np.flatnonzero(patients * ndtr(-np.abs(_SCORES)) >= fewest)
    middle = len(values) // 2
    for end, tail in ((kept[0], slice(kept[0])), (kept[-1], slice(kept[-1] + 1, None))):
        slope = (values[end] - values[middle]) / (_SCORES[end] - _SCORES[middle])
        values[tail] = values[end] + slope * (_SCORES[tail] - _SCORES[end])
    return values.tolist()


def knot_positions(values: Float[np.ndarray, " values"], quantiles: list[float]) -> Float[np.ndarray, " values"]:
    """Places values from 0 to `KNOTS - 1`. A value that many share lies midway along their stretch.

    Examples:
        >>> knot_positions(np.array([-1.0, 12.5, 99.0]), list(range(26))).tolist()
        [0.0, 2.5, 5.0]
    """
    rising = np.array(quantiles)
    midway = (_POSITIONS[rising.searchsorted(rising)] + _POSITIONS[rising.searchsorted(rising, "right") - 1]) / 2
    return np.interp(values, rising, midway, left=0, right=KNOTS - 1)
