"""The one place that knows which recipes there are."""

from mpvaa_jax.config import Config
from mpvaa_jax.recipes.history.recipe import HistoryRecipe
from mpvaa_jax.recipes.protocol import Recipe


def recipe_class(config: Config) -> type[Recipe]:
    """Chooses the recipe that a config describes.

    Args:
        config: The settings of a run.

    Returns:
        The recipe's class. Every config describes the history network, in one form or another.
    """
    return HistoryRecipe
