"""Which events, codes, visits and views drive a score. Each of the four tables adds up to it.

Every score is a dot product with a direction, plus a baseline: of the patient vector, a predictor's inputs or a risk.
The contribution of a code or of another event is its Shapley value, which `shapley.py` estimates. The views need no
estimate: the recipe's `Explainer` splits the vector itself among them.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import Float

from mpvaa_jax.analysis.explained import Explained, Vector, of_predictor, of_risk, weights_and_intercept
from mpvaa_jax.analysis.histories import one_history
from mpvaa_jax.analysis.shapley import shapley_values
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, write_atomically
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.recipes.explaining import Explainer, Items
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.predictors.inputs import HeadInputs
from mpvaa_jax.tasks.predictors.predictor import Predictor
from mpvaa_jax.views.naming import event_name

_SHORTEST_LENGTH = 1e-12
"""Stands in for the length of a zero vector, to divide by."""
_OUTSIDE_VISITS = "outside visits"


@dataclass(frozen=True, eq=False)
class Explanation:
    """A patient's score, split four ways: among the single events, the codes, the visits and the views.

    Get one from `explain`. In each of the four tables, the contributions and `baseline` add up to `score`. They
    describe the model, and are not causes.

    Attributes:
        subject: What the score is, in words.
        score: The number that is explained.
        baseline: The score of the history with a typical value for each of its measurements, and no other event.
            Without measurements, as under `paper` and `sketch`, that is the score of an empty history.
        codes: A row for each code of each visit, with the columns `visit_id`, `code`, `name` and `contribution`, the
            largest contribution first. The index is the row's place in the history. Under the timeline network, each
            lab item, note term, demographic and other kind of event has a row in each visit too, and events in no
            visit have the `visit_id` "(outside visits)". Under `paper` and `sketch`, a visit's demographics, labs and
            notes enter with its codes, and so are shared among them.
        visits: The sum of each visit's rows, in order of time and then those outside visits, indexed by `visit_id`.
        views: What each view's own records add, indexed by `view`. It is 0 for a view of which the patient has no
            record. Under the timeline network it is how much the score would fall without their events and with
            typical values, `encoded codes` is the same for the codes, and `the rest` is what remains. Under `paper`
            and `sketch` it is the change in the view's term of the vector, `encoded codes` is what the views' encoders
            make of the codes alone, and any other terms of the vector follow.
        events: The rows of `codes` divided into single events, such as one result of one lab. It has their columns,
            with the `time` at which each became known, its `value` and the `typical` one, or NaN. The largest
            contribution comes first.
        prediction: The risk, or what a predictor says of the patient, in words. It is empty for any other score.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> explanation = mpvaa.explain(model, cohort, "pt0003x")
        >>> list(explanation.codes.columns)
        ['visit_id', 'code', 'name', 'contribution']
        >>> list(explanation.views.index)
        ['dem', 'lab', 'notes', 'encoded codes', ...]
        >>> total = explanation.baseline + explanation.visits.sum()
        >>> bool(np.isclose(total, explanation.score, atol=1e-3))
        True
        >>> explanation.to_html("explanation.html")
    """

    subject: str
    score: float
    baseline: float
    codes: pd.DataFrame
    visits: pd.Series
    views: pd.Series
    _explained: Explained = field(repr=False)
    _batches: Batches = field(repr=False)
    events: pd.DataFrame = field(default_factory=pd.DataFrame)
    prediction: str = ""

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """The page's plots as matplotlib figures: `history`, `events`, `attention`, and any `horizon` and `graphs`."""
        from mpvaa_jax.analysis.page import draw_figures  # It loads matplotlib.

        return draw_figures(self._explained, self._batches, self.codes, self.events)

    def to_html(self, path: PathLike) -> None:
        """Writes one offline page: the answer, how it came about, the events that drove it, and the tables.

        The page holds patient data: ids, dates and codes, and under the timeline network values and terms of notes.

        Args:
            path: The file to write. One that exists is replaced.
        """
        write_atomically(epath.Path(path), self._repr_html_(inline=False))

    def _repr_html_(self, *, inline: bool = True) -> str:
        from mpvaa_jax.analysis.page import render_page

        return render_page(self, self._explained, self._batches, inline=inline)


def explain(
    model: Model,
    cohort: Cohort,
    patient: str,
    *,
    other: str | None = None,
    probe: Any = None,
    orders: int = 16,
    seed: int = 0,
    at: Any = "patients",
    output: str | None = None,
    risk: str | None = None,
    within: str | None = None,
) -> Explanation:
    """Says which codes and other events, which visits and which views drive a patient's score.

    The score is a `risk`, a predictor's or a linear `probe`'s, or the cosine similarity to the `other` patient. With
    none of these it is the length of the patient's vector. The history is the one that `Model.embed` reads.

    The contribution of a code or of another event is its Shapley value, estimated by adding them one at a time in
    random orders and embedding each partial history. Until it is added, a measurement has the training patients' median
    value. That takes up to 512 embeddings for each order. The views' contributions are exact.

    Args:
        model: A trained model.
        cohort: Records that hold the patient, and `other` if it is given.
        patient: The patient's id.
        other: The id of a patient to be compared with. That patient's vector is held fixed. If either vector
            is zero, so is the similarity.
        probe: A `Predictor`, whose calibrated score is explained with its own model. Or weights, [width], or a fitted
            estimator or pipeline that gives one score that is linear in the vector. Its `decision_function` is used if
            it has one, so a logistic regression's score is in log-odds. Otherwise its `predict` is used.
        orders: How many random orders to average over. More give a steadier estimate, and take longer.
        seed: The seed of those orders.
        at: Where the history ends: "patients" for all of it, a time, or a table as for `Model.embed` that has one
            row for the patient. It applies to `other` too.
        output: Which of a predictor's classes to explain. By default it is the likeliest.
        risk: An event, as for `Model.risk`. Its chance is explained, as a probability.
        within: The duration of that risk, such as "1y".

    Returns:
        The score, and the contributions of the events, of the codes, of the visits and of the views.

    Raises:
        InputError: More than one of `other`, `probe` and `risk` is given, `orders` is below 1, a patient is not in the
            cohort, the model can read nothing of `patient` by `at` or cannot know the risk, or the probe has the wrong
            shape, is not linear or has no such `output`.

    Examples:
        Explain why two patients are alike:

        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> mpvaa.explain(model, cohort, "pt0003x", other="pt0004x").subject
        'The similarity of patient pt0003x to patient pt0004x'

        Explain a classifier's score, and list the three rows that raise it most:

        >>> from sklearn.linear_model import LogisticRegression
        >>> vectors = model.embed(cohort)
        >>> ages = cohort.visits.groupby("patient_id").age.max()
        >>> probe = LogisticRegression().fit(vectors, ages[vectors.index] > 65)
        >>> explanation = mpvaa.explain(model, cohort, "pt0003x", probe=probe)
        >>> explanation.codes.head(3).shape
        (3, 4)
    """
    if (other is not None) + (probe is not None) + bool(risk) > 1 or orders < 1:
        raise InputError("Give `other`, `probe` or `risk`, not several, and at least one order.")
    inputs = probe.inputs if isinstance(probe, Predictor) else HeadInputs(model)
    model = inputs.model
    questions = HeadInputs(model, risk or "", within or "").questions
    if output is not None and not (isinstance(probe, Predictor) and probe.head.kind.class_names):
        raise InputError("Only a predictor of several classes has a class to choose.")
    history = one_history(model, cohort, str(patient), at)
    explainer = model.recipe.explainer(history)
    items = explainer.items()
    if not items.keys:
        raise InputError(f"The model knows none of patient {patient}'s events by then, so there is nothing to explain.")
    if questions:
        explained = of_risk(model, history, str(risk), str(within))
    elif isinstance(probe, Predictor):
        explained = of_predictor(probe, history, output)
    else:
        explained = _of_vector(
            model, history, probe, None if other is None else one_history(model, cohort, str(other), at)
        )
    direction = explained.direction
    terms = _view_terms(explained, explainer, by_parts=not (questions or inputs.risk))
    views = pd.Series({name: term @ direction for name, term in terms.items()}, name="contribution")
    score = (explained.measure(history) @ direction).item() + explained.intercept
    baseline = explained.intercept if np.isnan(items.row_typical).all() else float(score - views.sum())

    def above_baseline(batches: Batches) -> Float[np.ndarray, " histories"]:
        return explained.measure(batches) @ direction + explained.intercept - baseline

    contributions = shapley_values(model, history, items, above_baseline, orders, seed)
    codes = pd.DataFrame(
        {
            "visit_id": _visit_ids(history.encoded.cohort)[items.visit],
            "code": items.keys,
            "name": [name or key.split("/", 2)[-1] for name, key in zip(items.names, items.keys, strict=True)],
            "contribution": np.bincount(items.row_item, contributions),
        }
    )
    events = _event_table(codes, items, history.encoded.cohort).assign(contribution=contributions)
    return Explanation(
        subject=explained.subject,
        score=score,
        baseline=baseline,
        codes=codes.sort_values("contribution", ascending=False, kind="stable"),
        visits=_visit_contributions(codes, items),
        views=views.rename_axis("view"),
        _explained=explained,
        _batches=history,
        events=events.sort_values("contribution", ascending=False, kind="stable"),
        prediction=explained.prediction,
    )


def _event_table(codes: pd.DataFrame, items: Items, cohort: Cohort) -> pd.DataFrame:
    """Describes each row that the network reads."""
    events = codes.iloc[items.row_item].reset_index(drop=True)
    # The name of an item with numbers sums all of them up.
    names = [
        name if np.isnan(value) else f"{event_name(key, cohort.names)}: {value:.4g}"
        for key, name, value in zip(events.code, events["name"], items.row_value, strict=True)
    ]
    time = dates.timestamps(items.row_time) if cohort.dated else items.row_time
    events = events.assign(
        time=time,
        name=names,
        value=items.row_value,
        typical=np.where(np.isnan(items.row_value), np.nan, items.row_typical),
    )
    return events[["time", "visit_id", "code", "name", "value", "typical"]]


def _length(vector: Vector) -> float:
    return max(float(np.linalg.norm(vector)), _SHORTEST_LENGTH)


def _of_vector(model: Model, history: Batches, probe: Any, other: Batches | None) -> Explained:
    """Explains a probe's score, the similarity to another history, or else the vector's length."""
    patient = history.encoded.cohort.patient_ids[0]
    (vector,) = model.vectors(history).astype(float)
    intercept = 0.0
    if probe is not None:
        subject = f"The probe's score for patient {patient}"
        direction, intercept = weights_and_intercept(probe, model.width)
    elif other is not None:
        subject = f"The similarity of patient {patient} to patient {other.encoded.cohort.patient_ids[0]}"
        (other_vector,) = model.vectors(other).astype(float)
        direction = other_vector / _length(other_vector) / _length(vector)
    else:
        subject = f"The length of patient {patient}'s vector"
        direction = vector / _length(vector)
    return Explained(model, subject, subject, model.vectors, direction, intercept)


def _view_terms(explained: Explained, explainer: Explainer, *, by_parts: bool) -> dict[str, Vector]:
    """Splits the history's measure into named terms. Only the patient vector has parts of its own."""
    model = explained.model
    if not by_parts:
        return explainer.view_terms(lambda batches: explained.measure(batches)[:, None].astype(float))

    def parts_of(batches: Batches) -> Float[np.ndarray, "histories parts width"]:
        return model.collect(batches, lambda batch: model.compiled(model.params, batch, key=None).parts).astype(float)

    return explainer.view_terms(parts_of)


def _visit_ids(cohort: Cohort) -> np.ndarray:
    """Lists the visits' ids, and lastly, for visit -1, a label that is none of them."""
    ids = cohort.visits.visit_id.tolist()
    label = f"({_OUTSIDE_VISITS})"
    while label in ids:
        label = f"({label})"
    return np.array([*ids, label], object)


def _visit_contributions(codes: pd.DataFrame, items: Items) -> pd.Series:
    """Sums the items of each visit, in the order of the visits, and lastly those outside visits."""
    in_order = codes.iloc[np.lexsort((items.visit, items.visit < 0))]
    return in_order.groupby("visit_id", sort=False).contribution.sum()
