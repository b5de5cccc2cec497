"""What the model's own heads say about a patient: likely next diagnoses, and how unusual the record is (eq. 21)."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.recipes.protocol import AnyBatch
from mpvaa_jax.records import Cohort

_TUKEY_FENCE = 1.5
"""A loss is unusual if it is more than this many interquartile ranges above the upper quartile."""


def next_diagnoses(model: Model, cohort: Cohort, at: TableLike = "patients", *, top: int = 10) -> pd.DataFrame:
    """Ranks the diagnoses that the model expects after each history.

    It uses the head that the model trained with, so nothing is fitted. A score is a code's share of all the codes
    that are expected, medications and procedures included. Scores order the codes, and are not risks.

    The timeline network looks as far ahead as its long horizon. Without dates, or under `sketch`, it is the next visit.

    Args:
        model: A model that trained to forecast, as `default` and `sketch` do and `paper` does not.
        cohort: The records.
        at: Where the histories end, as for `Model.embed`: "patients", "visits", or a table of times or of visits.
        top: How many diagnoses to list for each history. If the model forecasts fewer, all are listed.

    Returns:
        `top` rows for each history, the likeliest first, with the columns `rank` (from 1), `code`, `name` and `score`.
        The index is that of `Model.embed`, with each entry repeated.

    Raises:
        InputError: The model forecasts no diagnosis, `top` is below 1, or `at` cannot be read or names no history
            that gets a vector.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> diagnoses = mpvaa.next_diagnoses(model, cohort, top=3)
        >>> list(diagnoses.columns)
        ['rank', 'code', 'name', 'score']
        >>> diagnoses.loc["pt0003x", "rank"].tolist()
        [1, 2, 3]
    """
    if not model.recipe.forecasts:
        raise InputError(
            "This model did not train with a next-visit loss or any other forecast. The `default` config does, on "
            "records that have a second visit or a later time to forecast."
        )
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    keys = np.array(model.vocabulary.codes, object)
    known_diagnoses = np.flatnonzero([key.startswith("diagnosis/") for key in keys])
    diagnoses = np.setdiff1d(known_diagnoses, model.recipe.unforecast_codes())
    if not len(diagnoses):
        raise InputError("This model forecasts no diagnosis. It must train on records that have some, in the dem view.")
    top = min(top, len(diagnoses))

    # `rows_at` gathers one array, so each score travels beside its place among the diagnoses.
    def likeliest(batch: AnyBatch) -> Float[np.ndarray, "slots pairs"]:
        logits = model.compiled(model.params, batch, key=None).forecast
        probabilities = jax.nn.softmax(jnp.asarray(logits))
        scores, places = jax.lax.top_k(probabilities[:, diagnoses], top)
        return np.stack([scores, places], axis=-1).reshape(len(scores), -1)

    pairs, ids = model.rows_at(cohort, at, likeliest)
    scores, places = pairs.reshape(-1, 2).T
    codes = diagnoses[places.astype(int)]
    table = {
        "rank": np.arange(len(codes)) % top + 1,
        "code": keys[codes],
        "name": np.array(model.vocabulary.names, object)[codes],
        "score": scores,
    }
    return pd.DataFrame(table, ids.repeat(top))


def reconstruction_score(model: Model, cohort: Cohort, at: TableLike = "patients") -> pd.DataFrame:
    """Scores how badly the model rebuilds each history, which points to records unlike those that it trained on.

    `percentile` and `unusual` compare the histories of this call with each other, so they mean little for a handful.

    Args:
        model: A trained model.
        cohort: The records.
        at: Where the histories end, as for `Model.embed`: "patients", "visits", or a table of times or of visits.

    Returns:
        A row for each history, indexed as by `Model.embed`. `loss` is the decoder's mean loss (eq. 21) on the
        history's codes or, under the timeline network, on each kind of event and its numbers. It tends to be
        higher for a varied record. `percentile` is its rank among these histories, with 100 for the highest.
        `unusual` is true above Tukey's fence, which is 1.5 interquartile ranges above the upper quartile.

    Raises:
        InputError: `at` cannot be read, or names no history that gets a vector.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> scores = mpvaa.reconstruction_score(model, cohort)
        >>> list(scores.columns)
        ['loss', 'percentile', 'unusual']
        >>> to_review = scores[scores.unusual].sort_values("loss", ascending=False)
    """
    batch_losses = jax.jit(model.recipe.reconstruction_losses)
    values, ids = model.rows_at(cohort, at, lambda batch: batch_losses(model.params, batch)[:, None])
    losses = pd.Series(values[:, 0], ids)
    lower_quartile, upper_quartile = losses.quantile([0.25, 0.75])
    fence = upper_quartile + _TUKEY_FENCE * (upper_quartile - lower_quartile)
    return pd.DataFrame({"loss": losses, "percentile": 100 * losses.rank(pct=True), "unusual": losses > fence})
