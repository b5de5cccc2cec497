"""The model as a scikit-learn transformer."""

import tempfile
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from mpvaa_jax import api
from mpvaa_jax.config import Config, load_config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.files import PathLike
from mpvaa_jax.readers.queries import QueryTable
from mpvaa_jax.readers.tables.delimited import column_name
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.cases import trained_on


class PatientEmbedder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that turns ids into vectors.

    Its rows are patient ids, or a DataFrame of `patient_id` with `visit_id` or `time`. A model has seen the whole
    record of each patient that it trained on, so `transform` takes such a patient only in the rows that `fit` was
    given. Where patients have several rows, cross-validate with `GroupKFold`.

    Args:
        cohort: The records that the ids refer to.
        model: A Model or a run folder, with which `fit` learns nothing. Without one, `fit` trains on the patients
            that it is given, so that cross-validation keeps each fold's test patients out of training.
        config: What to train when there is no `model`, as for `mpvaa.train`.
        fitted_patients: "score" lets `transform` take any row of those patients, with a warning.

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
        fitted_patients: Literal["refuse", "score"] = "refuse",
    ) -> None:
        self.cohort = cohort
        self.model = model
        self.config = config
        self.fitted_patients = fitted_patients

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
        if self.fitted_patients not in ("refuse", "score"):
            raise InputError(f'fitted_patients must be "refuse" or "score", not {self.fitted_patients!r}.')
        ids = self._ids([] if X is None else X)
        self.fitted_rows_ = set(_keys(ids))
        if self.model is not None:
            self.model_ = self.model if isinstance(self.model, Model) else api.restore(self.model)
            self.trained_on_ = trained_on(self.model_)
            return self
        self.trained_on_ = set(ids.patient_id)
        config = load_config(self.config)
        train, validation, test = config.split.fractions
        with tempfile.TemporaryDirectory() as scratch:
            cohort = self.cohort.select(ids.patient_id)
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
                and `sketch`, it has no code. Or `fit` was not given a row, and the model trained on its patient.
        """
        check_is_fitted(self, "model_")
        ids = self._ids(X)
        self._check_not_trained_on(ids)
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

    def _check_not_trained_on(self, ids: pd.DataFrame) -> None:
        count = sum(key[0] in self.trained_on_ and key not in self.fitted_rows_ for key in _keys(ids))
        found = f"{count:,} of the {len(ids):,} rows are of patients whose whole record the model trained on"
        if count and self.fitted_patients == "refuse":
            advice = "Use GroupKFold by patient" if self.model is None else "Score the run's test patients"
            raise InputError(f'{found}, so their scores would be too good. {advice}, or give fitted_patients="score".')
        if count:
            warn(f"{found}. Unless they are other people, their scores are too good.")

    def _ids(self, rows: Any) -> pd.DataFrame:
        """Puts any accepted form of ids in a table of `patient_id`, with `visit_id` or `time` if they are given."""
        if isinstance(rows, pd.MultiIndex):
            rows = rows.to_frame(index=False)
        if isinstance(rows, pd.DataFrame) and "patient_id" in rows:
            names = QueryTable(rows, self.cohort, "times", timeless=True).key_names
            rows = rows.rename(columns=column_name)[list(names.values())]
            return rows.set_axis(list(names), axis="columns").astype({"patient_id": str})
        values = np.asarray(rows)
        if values.ndim not in (1, 2) or values.size != len(values):
            raise InputError(
                f"Expected patient ids, or a DataFrame with a patient_id column, not an array of shape {values.shape}."
            )
        return pd.DataFrame({"patient_id": values.ravel().astype(str)})

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Names the columns that `transform` gives.

        Args:
            input_features: Not used.

        Returns:
            The names e0, e1 and so on, [width].
        """
        check_is_fitted(self, "model_")
        return np.array([f"e{number}" for number in range(self.model_.width)], object)


def _keys(ids: pd.DataFrame) -> list[tuple[Any, ...]]:
    return list(ids.itertuples(index=False, name=None))
