"""What notes and views of your own add, and what a missing view costs.

    python benchmarks/views.py vaers data/vaers --out runs/vaers
    python benchmarks/views.py planted --out runs/planted

`vaers` scores the vectors of real reports beside TF-IDF, under the same probe, and then takes each view away.
`planted` hides an outcome in a view of 48 noisy numbers, and then asks for its risk at a site that lacks the view.
Finished runs under --out are used again.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.floors.summaries import summaries
from mpvaa_jax.evaluation.scoring import Scorer
from mpvaa_jax.readers.synthetic import write_synthetic
from mpvaa_jax.splits import split_patients
from mpvaa_jax.tasks.choosing import select_tasks
from mpvaa_jax.tasks.probes.linear import logistic_probe
from mpvaa_jax.tasks.probes.search import Vectors, with_short_indices
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.views.cuts import patients_of

VAERS_VIEWS = ("dem", "notes", "terms", "vaccines")
RECOVERED_TERMS = 50
PLANTED_PATIENTS = 6000
PLANTED_WIDTH = 48


def probe_auroc(vectors: Vectors, labels: np.ndarray, parts: np.ndarray) -> float:
    """Fits the linear probe of `eval` to a row for each patient, and scores it on the test patients."""
    train, validation, test = (np.flatnonzero(parts == part) for part in ("train", "validation", "test"))
    probe = logistic_probe(
        vectors[train],
        labels[train],
        lambda probe: roc_auc_score(labels[validation], probe.predict(vectors[validation])),
    )
    return roc_auc_score(labels[test], probe.predict(vectors[test]))


def tfidf(study: Study, longest: int) -> sparse.csr_array:
    """Weighs each patient's words, or runs of up to `longest` words, as the training patients have them."""
    texts = study.cohort.documents.text.to_numpy(object)
    counter = TfidfVectorizer(ngram_range=(1, longest), min_df=2, sublinear_tf=True, dtype=np.float32)
    return with_short_indices(sparse.csr_array(counter.fit(texts[study.training]).transform(texts)))


def vaers(folder: Path, out: Path, seeds: int) -> None:
    """Each report is a patient with one note, so a row of vectors is one of each."""
    cohort = mpvaa.read(folder)
    config = mpvaa.load_config("default", split={"file": str(folder / "split.csv")})
    study = Study(cohort, split_patients(cohort, config.split).to_numpy(), config, needs_codes=False)
    tables = {
        name: pd.read_csv(folder / f"{name}.csv", dtype=str, keep_default_na=False) for name in ("visits", "events")
    }

    def trained(name: str, seed: int = 0, **settings: object) -> mpvaa.Model:
        return mpvaa.train(cohort, config, out / f"{name}-{seed}", seed=seed, **settings)

    def vectors(model: mpvaa.Model, records: mpvaa.Cohort = cohort) -> np.ndarray:
        return model.embed(records).loc[cohort.patient_ids].to_numpy()

    words = tfidf(study, 1)
    models = [trained("default", seed) for seed in range(seeds)]
    methods = {"TF-IDF": [words], "TF-IDF with pairs": [tfidf(study, 2)], "default": list(map(vectors, models))}
    methods["text alone"] = [vectors(trained("notes", model={"views": ["notes"]}))]
    for view in VAERS_VIEWS:
        others = [other for other in VAERS_VIEWS if other != view]
        methods[f"trained without {view}"] = [vectors(trained(f"no-{view}", model={"views": others}))]
    without_notes = mpvaa.Cohort.from_frames(**tables)
    methods["default, given no notes"] = [vectors(models[0], without_notes)]

    tasks, _ = select_tasks(study, [], sorted(folder.glob("labels/*.csv")))
    for task in tasks:
        scorer = Scorer(study, task)
        rows = patients_of(cohort, task.cuts)
        scores = {name: [scorer.vectors(own[rows])["metrics"] for own in by_seed] for name, by_seed in methods.items()}
        scores["summaries"] = [scorer.vectors(summaries(study)(task.cuts))["metrics"]]
        for metric in ("auroc", "auroc@32"):
            print(f"{task.name}, {metric}, and less TF-IDF's")
            for name, by_seed in scores.items():
                replicates = np.mean([score[metric] for score in by_seed], axis=0)
                gain = replicates - scores["TF-IDF"][0][metric]
                low, high = np.quantile(gain[1:], [0.025, 0.975])
                print(f"  {name:26} {replicates[0]:.3f} {gain[0]:+.3f} ({low:+.3f} to {high:+.3f})", flush=True)

    terms = tables["events"].query("view == 'terms'")
    has_term = pd.crosstab(terms.patient_id, terms.code).reindex(cohort.patient_ids, fill_value=0)
    commonest = has_term[study.training].sum().nlargest(RECOVERED_TERMS).index
    for name in ("TF-IDF", "text alone"):
        aurocs = [probe_auroc(methods[name][0], has_term[term].to_numpy(), study.parts) for term in commonest]
        print(f"The {RECOVERED_TERMS} commonest terms from {name}: a mean AUROC of {np.mean(aurocs):.3f}")


def planted_tables(folder: Path) -> tuple[dict[str, pd.DataFrame], np.ndarray]:
    """Gives synthetic patients a scan at their first visit, and an event 100 days later that only it foretells."""
    write_synthetic(folder, PLANTED_PATIENTS, seed=0)
    cohort = mpvaa.read(folder, cache=False)
    visits = cohort.visits.assign(**{name: pd.to_datetime(cohort.visits[name], unit="s") for name in ("start", "end")})
    visit_id = visits.visit_id.to_numpy()
    keys = cohort.codes.code.astype(str).str.split("/", n=2, expand=True).set_axis(["kind", "system", "code"], axis=1)
    labs = cohort.labs.assign(visit_id=visit_id[cohort.labs.visit], time=pd.to_datetime(cohort.labs.time, unit="s"))
    first = visits.groupby("patient_id", as_index=False).end.first().rename(columns={"end": "time"})

    rng = np.random.default_rng(0)
    labels = rng.random(len(first)) < 0.25
    direction = rng.standard_normal(PLANTED_WIDTH)
    scans = rng.standard_normal((len(first), PLANTED_WIDTH)) + np.outer(
        labels, 1.5 * direction / np.linalg.norm(direction)
    )
    tables = {
        "visits": visits[["patient_id", "visit_id", "start", "end", "age", "gender", "type"]],
        "codes": keys.assign(visit_id=visit_id[cohort.codes.visit]),
        "labs": labs[["visit_id", "time", "item", "value"]],
        "events": first.assign(time=first.time + pd.Timedelta(days=100), view="lab", code="outcome")[labels],
        "patients": first[["patient_id"]].assign(observed_until=visits.end.groupby(cohort.visit_patient).max()),
        "vectors": first.assign(view="scan", vector=list(scans)),
    }
    tables["patients"]["observed_until"] += pd.Timedelta(days=365)
    return tables, labels


def planted(out: Path) -> None:
    """Everything is asked just after the scan."""
    tables, labels = planted_tables(out / "records")
    at = tables["vectors"][["patient_id", "time"]]
    scans = np.stack(tables["vectors"].vector).astype(np.float32)
    cohort = mpvaa.Cohort.from_frames(**tables)
    site = mpvaa.Cohort.from_frames(**{name: table for name, table in tables.items() if name != "vectors"})
    parts = split_patients(cohort, mpvaa.Config().split).to_numpy()
    train = functools.partial(mpvaa.train, config="default")
    model = train(cohort, out=out / "default")
    print(f"A probe on the view itself: {probe_auroc(scans, labels, parts):.3f}")
    print(f"A probe on the patient vectors: {probe_auroc(model.embed(cohort, at).to_numpy(), labels, parts):.3f}")

    undropped = train(cohort, out=out / "no-dropout", timeline={"view_dropout": 0})
    later = tables["visits"].merge(at).query("start > time")
    returns = at.patient_id.isin(later.patient_id[later.start <= later.time + pd.Timedelta(days=180)]).to_numpy()
    for name, own, records in (
        ("With the view", model, cohort),
        ("With the view, never dropped", undropped, cohort),
        ("Without it", model, site),
        ("Without it, never dropped", undropped, site),
        ("A model that never had it", train(site, out=out / "never"), site),
    ):
        risks = own.risk(records, ["lab/outcome", "visit/start"], "180d", at=at).to_numpy()[parts == "test"]
        for event, risk, truth in zip(("outcome", "return"), risks.T, (labels, returns), strict=True):
            truth = truth[parts == "test"]
            print(f"{name}, {event}: AUROC {roc_auc_score(truth, risk):.3f}, O/E {truth.mean() / risk.mean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["vaers", "planted"])
    parser.add_argument("data", type=Path, nargs="?", help="for vaers: what examples/vaers.py wrote")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3, help="of default, on vaers")
    args = parser.parse_args()
    if args.name == "vaers":
        vaers(args.data, args.out, args.seeds)
    else:
        planted(args.out)


if __name__ == "__main__":
    main()
