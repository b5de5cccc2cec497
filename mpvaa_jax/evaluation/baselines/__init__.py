"""The paper's baselines (§3.4): other ways to turn a cohort into vectors.

Each file holds one family. `training.py` and `visits.py` hold what the methods share. To add a baseline, write a
`Method`, as `tasks/study.py` defines it, and list it in `BASELINES`.
"""

from mpvaa_jax.evaluation.baselines import (
    fusions,
    glove,
    gram,
    lstm_ae,
    med2vec,
    meta_embeddings,
    visit_encoders,
    word2vec,
)
from mpvaa_jax.tasks.study import Method

__all__: list[str] = []

BASELINES: dict[str, Method] = {
    "concat": fusions.concat,
    "avg": fusions.avg,
    "svd": fusions.svd,
    "daeme": meta_embeddings.daeme,
    "caeme": meta_embeddings.caeme,
    "aaeme": meta_embeddings.aaeme,
    "med2vec": med2vec.med2vec,
    "gram": gram.gram,
    "glove": glove.glove,
    "word2vec": word2vec.word2vec,
    "lin": visit_encoders.lin,
    "nl-one": visit_encoders.nl_one,
    "nl-mlp": visit_encoders.nl_mlp,
    "lstm-ae": lstm_ae.lstm_ae,
}
"""Every baseline, by the name that `mpvaa eval --compare` takes."""

USE_NEXT_VISIT = ("med2vec", "gram", "lin", "nl-one", "nl-mlp")
"""No baseline sees an outcome label, but these train on the codes of the visit that follows."""
