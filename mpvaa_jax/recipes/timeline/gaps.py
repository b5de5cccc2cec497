"""Warns about what a trained timeline network cannot use of a cohort."""

from collections.abc import Mapping

from mpvaa_jax.config import VIEWS
from mpvaa_jax.errors import warn
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, is_code
from mpvaa_jax.views.clock import Clock
from mpvaa_jax.views.encoded import EncodedCohort

_NAMED_KEYS = 3


def warn_about_gaps(counts: Mapping[str, int], tokens: Tokens, clock: Clock, encoded: EncodedCohort) -> None:
    """Warns of unknown codes and events, of views that are empty here, and of dates that differ from training's."""
    view_of = tokens.events.view_of
    unwanted = set(VIEWS) - set(tokens.wanted_views)
    wanted = {key: count for key, count in sorted(counts.items()) if view_of(key) not in unwanted}
    by_name = encoded.read_by_name(wanted)
    if by_name:
        example = max(by_name, key=wanted.__getitem__)
        warn(
            f"{len(by_name):,} unseen codes and labs, in {sum(map(wanted.__getitem__, by_name)):,} events, are read by "
            f"name, such as {example} as {by_name[example].key}. Check them with `mpvaa inspect DATA --model RUN`. "
            "Risks may be off until the model is adapted to these records."
        )
    unknown = {key: count for key, count in wanted.items() if key not in tokens.number and key not in by_name}

    codes = {key: count for key, count in wanted.items() if is_code(key)}
    unseen = [count for key, count in codes.items() if key in unknown]
    if unseen:
        warn(
            f"The model knows {len(codes.keys() & tokens.number.keys()):,} of the cohort's {len(codes):,} distinct "
            f"codes. {len(unseen):,} unseen codes, in {sum(unseen):,} of {sum(codes.values()):,} coded events, are "
            "read as one unknown code, with any ICD ancestors that the model knows."
        )
    others = sorted((key for key in unknown if key not in codes), key=lambda key: -unknown[key])
    if others:
        warn(
            f"{sum(unknown[key] for key in others):,} of {sum(counts.values()):,} events are left out, because the "
            f"model does not know their {len(others):,} kinds, such as {', '.join(others[:_NAMED_KEYS])}."
        )

    filled_views = {view_of(key) for key in wanted if key not in unknown or key in codes}
    for view in tokens.views:
        if view not in filled_views:
            message = f"The model trained with the {view} view, but this cohort has none of its features."
            if view == "notes" and tokens.vocabulary.annotated:
                message += " It read concepts from data.lexicon or data.annotations."
            warn(message)
    dated = encoded.cohort.dated
    if clock.resolution_hours and not dated:
        warn("The model trained on dates, but these visits have only an order. They are read as one moment apart.")
    if dated and not clock.resolution_hours:
        warn("The model trained on visits that have only an order, so it does not see how much time passes here.")
