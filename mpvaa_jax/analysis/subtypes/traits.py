"""What sets each cluster apart, and how its patients fared."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Int

from mpvaa_jax.arrays import spans
from mpvaa_jax.config import EvalConfig
from mpvaa_jax.embedding.requests import Request
from mpvaa_jax.errors import warn
from mpvaa_jax.records.schema import KINDS
from mpvaa_jax.tasks.kinds import kind_of
from mpvaa_jax.tasks.label_table import LabelTable
from mpvaa_jax.views.cuts import patients_of
from mpvaa_jax.views.naming import event_name
from mpvaa_jax.views.stream import VISIT_START

_GROUPS = dict.fromkeys(KINDS, "codes") | {"lab": "labs", "event": "labs", "note": "notes"}
"""Every other kind of event is under "demographics"."""
_FEWEST_PATIENTS = 5
_MOST_OF_A_GROUP = 8
_LEAST_EFFECT = 0.2
_LEAST_Z = 3.0
_OUTCOME_RESAMPLES = 200
OUTCOME_COLUMNS = ["label", "outcome", "cluster", "cases", "value", "low", "high"]


def _sums(request: Request, cluster: Int[np.ndarray, " histories"]) -> pd.DataFrame:
    """For each key and cluster, counts the histories that have it or a number for it, and sums their mean numbers."""
    encoded, cuts, _, places = request
    stream = encoded.stream
    patient = patients_of(encoded.cohort, cuts)
    history, rows = spans(stream.first[patient], stream.stops(patient, cuts.time, cuts.visit))
    events = pd.DataFrame({"history": history, "key": stream.key[rows], "value": stream.value[rows].astype(float)})
    values = events.groupby(["history", "key"]).value.agg(["mean", "size"]).reset_index()
    key = np.array(stream.keys, object)[values.key]
    value = values["mean"].mask(key == VISIT_START, values["size"])
    columns = {"having": 1, "measured": value.notna(), "total": value, "square": value**2}
    return pd.DataFrame(columns).groupby([key, cluster[places[values.history]]]).sum()


def _against_the_rest(counts: pd.DataFrame, sums: pd.DataFrame, squares: pd.DataFrame) -> pd.DataFrame:
    """Compares each cluster's mean with that of all the others. Each table has a row a key and a column a cluster."""
    count, total, square = (table.to_numpy(float) for table in (counts, sums, squares))
    other_count, other_total, other_square = (x.sum(axis=1, keepdims=True) - x for x in (count, total, square))
    with np.errstate(invalid="ignore", divide="ignore"):
        inside = total / count
        outside = other_total / other_count
        variance = (square / count - inside**2 + other_square / other_count - outside**2) / 2
        # A difference with no spread on either side counts as ten standard deviations.
        effect = (inside - outside) / np.sqrt(np.maximum(variance, (inside - outside) ** 2 / 100))
        z = effect / np.sqrt(1 / count + 1 / other_count)
    is_clear = (np.abs(effect) >= _LEAST_EFFECT) & (np.abs(z) >= _LEAST_Z)
    key, cluster = np.nonzero(is_clear & (np.minimum(count, other_count) >= _FEWEST_PATIENTS))
    columns = {"in_cluster": inside, "in_others": outside, "effect": effect}
    found = {name: values[key, cluster] for name, values in columns.items()}
    return pd.DataFrame({"cluster": counts.columns[cluster], "key": counts.index[key]} | found)


def find_traits(
    requests: Iterable[Request], cluster: Int[np.ndarray, " histories"], names: Mapping[str, str]
) -> pd.DataFrame:
    """Makes `Subtypes.traits`: how each cluster differs in who has each kind of event, and in its mean number."""
    sums = pd.concat(_sums(request, cluster) for request in requests).groupby(level=[0, 1]).sum()
    sizes = pd.Series(cluster).value_counts().sort_index()

    def by_cluster(column: str) -> pd.DataFrame:
        return sums[column].unstack(fill_value=0).reindex(columns=sizes.index, fill_value=0)

    having = by_cluster("having")
    having = having[having.sum(axis=1) >= _FEWEST_PATIENTS]
    shares = _against_the_rest(having * 0 + sizes, having, having)
    means = _against_the_rest(by_cluster("measured"), by_cluster("total"), by_cluster("square"))
    traits = pd.concat([shares.assign(measure="share"), means.assign(measure="mean")], ignore_index=True)

    keys = traits.key.tolist()
    in_words = ["number of visits" if key == VISIT_START else event_name(key, names) for key in keys]
    groups = [_GROUPS.get(key.partition("/")[0], "demographics") for key in keys]
    traits = traits.assign(key=keys, name=in_words, group=groups, size=traits.effect.abs())
    # Of what is merely more or less often recorded, what a cluster has says more than what it lacks.
    traits["size"] /= np.where((traits.measure == "share") & (traits.effect < 0), 2, 1)
    traits = traits.sort_values(["cluster", "size"], ascending=[True, False], kind="stable")
    traits = traits.groupby(["cluster", "group"]).head(_MOST_OF_A_GROUP).reset_index(drop=True)
    return traits[["cluster", "group", "key", "name", "measure", "in_cluster", "in_others", "effect"]]


def headline(traits: pd.DataFrame) -> str:
    """Describes a cluster in a few words."""
    words = {("share", True): "", ("share", False): "seldom ", ("mean", True): "high ", ("mean", False): "low "}
    return "; ".join(words[row.measure, row.effect > 0] + row.name for row in traits.head(3).itertuples())


def outcomes_by_cluster(
    name: str,
    table: LabelTable,
    cluster: Int[np.ndarray, " rows"],
    patient: Int[np.ndarray, " rows"],
    config: EvalConfig,
) -> pd.DataFrame:
    """Averages a table of labels in each cluster, with intervals from resampling its patients."""
    is_used = table.has_label & (cluster >= 0)
    if not is_used.all():
        warn(f"{(~is_used).sum():,} of the {len(is_used):,} rows of {name} have no label, or no patient in a cluster.")
    kind = kind_of(table, table.truth[is_used], config)
    rng = np.random.default_rng(0)
    rows: dict[int, list[tuple[object, ...]]] = {column: [] for column in kind.observable}
    for number in np.unique(cluster[is_used]):
        members = np.flatnonzero(is_used & (cluster == number))
        truth = table.truth[members]
        own_patient, patients = pd.factorize(patient[members])
        draws = rng.multinomial(len(patients), np.full(len(patients), 1 / len(patients)), _OUTCOME_RESAMPLES)
        averages = [kind.average(np.repeat(truth, draw[own_patient], axis=0)) for draw in draws]
        estimates = np.vstack([kind.average(truth), np.percentile(averages, [2.5, 97.5], axis=0)])
        for column in kind.observable:
            outcome = kind.prediction_names[column].replace("boolean_", "").replace("float_value", "mean")
            if table.unit:
                outcome = f"probability {kind.title_of(column)}"
            rows[column].append((name, outcome, number, len(members), *estimates[:, column]))
    return pd.DataFrame([row for of_column in rows.values() for row in of_column], columns=OUTCOME_COLUMNS)
