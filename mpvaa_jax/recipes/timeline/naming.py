"""Puts events, and what a timeline network knows, in words."""

from collections import Counter

import numpy as np
from jaxtyping import Float

from mpvaa_jax.recipes.timeline.vocabulary import is_code
from mpvaa_jax.views.clock import Clock
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.events import EventVocabulary
from mpvaa_jax.views.follow_up import MEANINGS
from mpvaa_jax.views.naming import event_name


def _code_name(key: str, encoded: EncodedCohort) -> str:
    vocabulary = encoded.vocabulary
    name = encoded.cohort.names.get(key, "")
    if key in encoded.by_name:
        return f"{name} (read as {_code_name(encoded.by_name[key].key, encoded)})"
    if key not in vocabulary.codes:
        return f"{name or key.split('/', 2)[2]} (a code that the model does not know)"
    return vocabulary.names[vocabulary.codes.index(key)] or name


def name_events(key: str, values: Float[np.ndarray, " events"], encoded: EncodedCohort) -> str:
    """Describes some events of one key."""
    if is_code(key):
        return _code_name(key, encoded)
    name = event_name(key, encoded.cohort.names)
    numbers = values[~np.isnan(values)]
    if len(numbers) > 1:
        return f"{name}: {len(numbers):,} values from {numbers.min():.4g} to {numbers.max():.4g}"
    return f"{name}: {numbers[0]:.4g}" if len(numbers) else name


def describe_network(events: EventVocabulary, codes: int, clock: Clock) -> dict[str, str]:
    """Gives what `Recipe.describe` does, for a trained timeline network."""
    moment = f"{clock.resolution_hours:g} hours" if clock.resolution_hours else "one visit"
    risks = "It gives no risks."
    if clock.bin_hours and clock.resolution_hours:
        risks = f"It gives risks within up to {clock.bin_hours[-1] / 24:,.1f} days. {MEANINGS[clock.follow_up]}"
    kinds = Counter("ancestor" if key.endswith("*") else key.partition("/")[0] for key in events.patients)
    others = kinds.total() - kinds["ancestor"] - kinds["lab"] - kinds["note"]
    return {
        "Network": "the timeline network, a causal form of the paper's. It reads a patient's events in moments of "
        f"{moment}, and gives a vector at any time. It has encoders for the views {', '.join(events.views)}.",
        "Risks": risks,
        "Knows": f"{codes:,} codes, {kinds['ancestor']:,} ICD ancestors, {kinds['lab']:,} kinds of lab result, "
        f"{kinds['note']:,} note terms and {others:,} other kinds of event. It has quantiles for the "
        f"{len(events.quantiles):,} that come with a number.",
    }
