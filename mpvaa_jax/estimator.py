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
from mpvaa_jax.files import PathLike
from mpvaa_jax.records import Cohort


class PatientEmbedder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that turns ids into vectors.

    Its rows are patient ids, or a DataFrame of `patient_id` with `visit_id` or `time`.

    Args:
        cohort: The records that the ids refer to.
        model: A Model or a run folder, with which `fit` learns nothing. Without one, `fit` trains on the patients
            that it is given, so that cross-validation keeps each fold's test patients out of training.
        config: What to train when there is no `model`, as for `mpvaa.train`.

    Examples:
        >>> cohort = mpvaa.read("data/records")
        >>> embedder = mpvaa.PatientEmbedder(cohort, "runs/first")
        >>> embedder.fit_transform(cohort.patient_ids[:3]).shape
        (3, 16)
    """

    def __init__(
        self,
        cohort: Cohort,
        model: Model | PathLike | None = None,
        config: PathLike | Config = "default",
    ) -> None:
        self.cohort = cohort
        self.model = model
        self.config = config

    def fit(self, X: Any, y: Any = None) -> Self:
        """Opens the given model, or trains one on these patients.

        Args:
            X: The rows of ids.
            y: Not used, since training needs no labels.

        Returns:
            This transformer, with the model as `model_`.

        Raises:
            InputError: A patient is not in the cohort.
        """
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
        """Embeds rows of ids.

        Args:
            X: The rows of ids. They may repeat.

        Returns:
            A vector for each row, [rows, width], in the same order.

        Raises:
            InputError: A patient is not in the cohort, or a row gets no vector: its visit is unknown or, under `paper`
                and `sketch`, it has no code.
        """
        check_is_fitted(self, "model_")
        ids = _ids(X)
        cohort = self.cohort.select(ids.patient_id)
        by_patient = list(ids.columns) == ["patient_id"]
        table = self.model_.embed(cohort, "patients" if by_patient else ids)
        expected_rows = ids.patient_id.nunique() if by_patient else len(ids)
        if len(table) < expected_rows:
            missing = expected_rows - len(table)
            lack = "have no code" if self.model_.recipe.needs_codes else "name no visit of their patient"
            raise InputError(f"{missing:,} of the rows {lack}, and so get no vector. Leave them out.")
        if by_patient:
            table = table.loc[ids.patient_id]
        return table.to_numpy()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Names the columns that `transform` gives.

        Args:
            input_features: Not used.

        Returns:
            The names e0, e1 and so on, [width].
        """
        check_is_fitted(self, "model_")
        return np.array([f"e{number}" for number in range(self.model_.width)], object)


def _ids(rows: Any) -> pd.DataFrame:
    """Puts any accepted form of ids in a table of `patient_id`, with `visit_id` or `time` if they are given."""
    if isinstance(rows, pd.MultiIndex):
        rows = rows.to_frame(index=False)
    if isinstance(rows, pd.DataFrame) and "patient_id" in rows:
        columns = [name for name in ("patient_id", "visit_id", "time") if name in rows]
        return rows[columns].astype({"patient_id": str})
    values = np.asarray(rows)
    if values.ndim not in (1, 2) or values.size != len(values):
        raise InputError(
            f"Expected patient ids, or a DataFrame with a patient_id column, not an array of shape {values.shape}."
        )
    return pd.DataFrame({"patient_id": values.ravel().astype(str)})
