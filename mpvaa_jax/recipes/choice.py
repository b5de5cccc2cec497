"""The one place that knows which recipes there are."""

from mpvaa_jax.config import Config
from mpvaa_jax.recipes.history.recipe import HistoryRecipe
from mpvaa_jax.recipes.horizons.recipe import HorizonRecipe
from mpvaa_jax.recipes.protocol import AnyProfile, Recipe
from mpvaa_jax.recipes.timeline.recipe import TimelineRecipe


def recipe_class(config: Config, profile: AnyProfile = None) -> type[Recipe]:
    """Chooses the recipe that a config describes. A stored run's profile tells whether it is from before hazards."""
    if config.recipe != "timeline":
        return HistoryRecipe
    return HorizonRecipe if profile and profile.clock.bin_hours is None else TimelineRecipe
