"""The model as a scikit-learn transformer."""

import tempfile
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from mpvaa_jax import api
from mpvaa_jax.config import Config, load_config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.records import Cohort


class PatientEmbedder(TransformerMixin, BaseEstimator):
    """Turns rows of ids into vectors: patient ids, or a DataFrame of patient_id with visit_id or time.

    With `model` (a Model or a run folder) `fit` learns nothing. Without it, `fit` trains `config` on the
    patients that it is given, so that cross-validation keeps each fold's test patients out of training.
    """

    def __init__(
        self,
        cohort: Cohort,
        model: Model | api.PathLike | None = None,
        config: api.PathLike | Config = "default",
    ) -> None:
        self.cohort, self.model, self.config = cohort, model, config

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.model is not None:
            self.model_ = self.model if isinstance(self.model, Model) else api.restore(self.model)
            return self
        config = load_config(self.config)
        train, validation, test = config.split.fractions
        with tempfile.TemporaryDirectory() as scratch:
            cohort = self.cohort.select(_ids(X).patient_id)
            model = api.train(cohort, config, scratch, split={"fractions": (train + test, validation, 0)})
        self.model_ = Model(model.config, model.vocabulary, model.profile, model.params, model.step)
        return self

    def transform(self, X: Any) -> Float[np.ndarray, "rows width"]:
        check_is_fitted(self, "model_")
        ids = _ids(X)
        table = self.model_.embed(self.cohort.select(ids.patient_id), "patients" if ids.shape[1] == 1 else ids)
        wanted = len(ids.drop_duplicates()) if ids.shape[1] == 1 else len(ids)
        if len(table) < wanted:
            raise InputError(f"{wanted - len(table):,} of the rows have no code, and so no vector. Leave them out.")
        return (table.loc[ids.patient_id] if ids.shape[1] == 1 else table).to_numpy()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self, "model_")
        return np.array([f"e{number}" for number in range(self.model_.width)], object)


def _ids(rows: Any) -> pd.DataFrame:
    if isinstance(rows, pd.MultiIndex):
        rows = rows.to_frame(index=False)
    if isinstance(rows, pd.DataFrame) and "patient_id" in rows:
        return rows[["patient_id", *[name for name in ("visit_id", "time") if name in rows]]].astype(
            {"patient_id": str}
        )
    values = np.asarray(rows)
    if values.ndim not in (1, 2) or values.size != len(values):
        raise InputError(
            f"Expected patient ids, or a DataFrame with a patient_id column, not an array of shape {values.shape}."
        )
    return pd.DataFrame({"patient_id": values.ravel().astype(str)})
