"""What the model's own heads say about a patient: likely next diagnoses, and how unusual the record is."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.recipes.protocol import AnyBatch
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables.table import TableLike


def next_diagnoses(model: Model, cohort: Cohort, at: TableLike = "patients", *, top: int = 10) -> pd.DataFrame:
    """Each history's likeliest next diagnoses: rank, code, name and score. Scores order codes, and are not risks."""
    if not model.recipe.forecasts:
        raise InputError("This model did not train with a next-visit loss. The `default` config does.")
    keys = np.array(model.vocabulary.codes, object)
    columns = np.flatnonzero([key.startswith("diagnosis/") for key in keys])
    if top < 1 or not len(columns):
        raise InputError(
            f"top must be at least 1, and the model must know a diagnosis: it is {top}, and knows {len(columns)}."
        )
    top = min(top, len(columns))

    def compute(batch: AnyBatch) -> np.ndarray:
        scores = jax.nn.softmax(jnp.asarray(model.compiled(model.params, batch, key=None).forecast))
        return np.stack(jax.lax.top_k(scores[:, columns], top), axis=-1)

    batches = model.batches(cohort, at)
    score, place = model.collect(batches, compute).reshape(-1, 2).T
    code = columns[place.astype(int)]
    table = {
        "rank": np.arange(len(code)) % top + 1,
        "code": keys[code],
        "name": np.array(model.vocabulary.names, object)[code],
        "score": score,
    }
    return pd.DataFrame(table, batches.ids.repeat(top))


def reconstruction_score(model: Model, cohort: Cohort, at: TableLike = "patients") -> pd.DataFrame:
    """`loss` is eq. 21's mean over a history's codes. `unusual` marks those far above the rest of this cohort."""
    compute = jax.jit(model.recipe.reconstruction_losses)
    batches = model.batches(cohort, at)
    loss = pd.Series(model.collect(batches, lambda batch: compute(model.params, batch)), batches.ids)
    lower, upper = loss.quantile([0.25, 0.75])
    # Tukey's fence.
    return pd.DataFrame(
        {
            "loss": loss,
            "percentile": 100 * loss.rank(pct=True),
            "unusual": loss > upper + 1.5 * (upper - lower),
        }
    )
