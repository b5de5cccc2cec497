"""The one place that knows which recipes there are."""

from mpvaa_jax.config import Config
from mpvaa_jax.recipes.history.recipe import HistoryRecipe
from mpvaa_jax.recipes.protocol import Recipe
from mpvaa_jax.recipes.timeline.recipe import TimelineRecipe


def recipe_class(config: Config) -> type[Recipe]:
    """Chooses the recipe that a config describes."""
    return TimelineRecipe if config.recipe == "timeline" else HistoryRecipe
