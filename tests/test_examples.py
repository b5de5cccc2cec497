"""The examples, the docs' snippets, and the installed package."""

import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import types
import zipfile
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import ROOT, TINY, python
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import mpvaa_jax as mpvaa

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(model, folder, monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name, model.path, str(folder)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_from_dataframes(run_example):
    assert run_example("from_dataframes.py").endswith("3 vectors of width 16\n")


def test_jax_transforms(model, folder):
    assert python(EXAMPLES / "jax_transforms.py", model.path, folder, devices=2).stdout.count(": True\n") == 4


def test_fine_tune(run_example):
    losses = [float(line.split()[-1]) for line in run_example("fine_tune.py").splitlines()]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("config", ["demo", "paper"])
def test_gradients_and_fine_tuning_are_finite_on_real_records(data, tmp_path, monkeypatch, config):
    records = data / "mimic-iii-demo"
    cohort = mpvaa.read(records)
    small = {"train": {"epochs": 1}, "graph": {"steps": 1}, "views": {"max_tokens": 256}}
    narrow = {"model": {"width": 10, "layers": 1}} if config == "paper" else {"timeline": {"targets": 64}}
    model = mpvaa.train(cohort, config, tmp_path, runtime={"row_tokens": 1024}, **small, **narrow)
    gradient = jax.jit(jax.grad(lambda params, batch: (model.apply(params, batch) ** 2).sum()))
    for batch in model.batches(cohort):
        assert 0 < optax.tree.norm(gradient(model.params, batch)) < np.inf
    if config == "demo":
        monkeypatch.setattr(sys, "argv", ["fine_tune.py", model.path, str(records)])
        tuned = runpy.run_path(str(EXAMPLES / "fine_tune.py"), run_name="__main__")["tuned"]
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tuned.params))
        assert 0 < np.abs(tuned.embed(cohort) - model.embed(cohort)).max(axis=None) < np.inf


def test_orbax_only(model):
    summary, first = python(EXAMPLES / "orbax_only.py", model.path).stdout.splitlines()
    assert summary == f"300 patients, width 16, from step {model.step}; mpvaa_jax imported: False"
    assert float(first.split()[1]) == pytest.approx(mpvaa.load_embeddings(model.path).e0[first.split()[0]])


def test_diabetes130(data, tmp_path):
    python(EXAMPLES / "diabetes130.py", data / "diabetes-130", tmp_path)
    cohort, labels = mpvaa.read(tmp_path), pd.read_csv(tmp_path / "readmitted.csv")
    assert (
        len(cohort.visits),
        len(cohort.patient_ids),
        (cohort.visits.patient_id.value_counts() > 1).sum(),
    ) == (101_766, 71_518, 16_773)
    assert "diagnosis/ICD9/038" in cohort.codes.code.cat.categories
    assert not labels.visit_id.astype(str).isin(cohort.visits.visit_id[cohort.visits.died]).any()
    assert 0.11 < labels.label.mean() < 0.12
    (tmp_path / "labs.csv").write_text("mine")
    assert python(EXAMPLES / "diabetes130.py", data / "diabetes-130", tmp_path, check=False).returncode == 2
    assert (tmp_path / "labs.csv").read_text() == "mine"


TUTORIAL = ROOT / "docs" / "tutorial.md"
RISKS_TUTORIAL = ROOT / "docs" / "tutorial-risks.md"
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text() and page not in (TUTORIAL, RISKS_TUTORIAL)]


def run_snippets(page):
    """Runs a page's Python, with the small config in place of the one that it names."""
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet.replace('"default"', repr(str(TINY))), names)
    return names


def check_readme(model, vectors, risks, **others):
    assert risks.index.equals(vectors.index)
    pd.testing.assert_frame_equal(vectors, mpvaa.load_embeddings(model.path))


def check_evaluation(results, **others):
    auroc = {method: metrics["auroc"]["value"] for method, metrics in results["tasks"]["heart_failure"].items()}
    difference = results["against_mpvaa"]["heart_failure"]["labs only"]["auroc"]["value"]
    assert difference == pytest.approx(auroc["labs only"] - auroc["mpvaa"], abs=1e-5)
    assert auroc["labs only"] not in (0.5, auroc["mpvaa"])


def check_python(**names):
    page = types.SimpleNamespace(**names)
    pd.testing.assert_frame_equal(page.stored, page.vectors)
    assert len(page.by_visit) == len(page.cohort.visits)
    assert page.results["tasks"]["heart_failure"]["mpvaa"]["auroc"]["value"] > 0.6
    assert page.labs.shape == (20, page.model.config.model.hidden)
    assert not np.allclose(page.drawn, page.vectors[:20])
    assert page.spread.max(axis=None) > 0
    assert len(page.codes) == len(page.model.vocabulary.codes) - 1
    np.testing.assert_allclose(page.z[page.batch.mask], page.vectors.loc[page.who], atol=1e-4)
    assert page.found.score == pytest.approx(page.probe.decision_function(page.vectors[:1])[0], abs=1e-3)
    assert page.patient in Path("patient.html").read_text()
    assert page.scores.min() > 0.6
    assert mpvaa.restore("shared-model").vocabulary == page.shared.vocabulary
    first = page.states[:3]
    np.testing.assert_allclose(page.pooled[0], 0.3 * first.max(axis=0) + 0.7 * first.mean(axis=0), atol=1e-5)


def check_risks(risks, why, batches, batch, of_slots, **others):
    expected = risks["diagnosis/ICD9/428", "90d"]
    assert why.score == pytest.approx(expected.iloc[0], abs=1e-5)
    np.testing.assert_allclose(of_slots[batch.mask, 0, 0], expected[batches.ids[batch.index[batch.mask]]], atol=1e-5)


CHECKS = {
    "README.md": check_readme,
    "risks.md": check_risks,
    "evaluation.md": check_evaluation,
    "python.md": check_python,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_give_what_it_says(page, model, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "data" / "records")
    shutil.copytree(model.path, tmp_path / "runs" / "first")
    monkeypatch.chdir(tmp_path)
    CHECKS[page.name](**run_snippets(page))


def follow(tutorial, folder, monkeypatch):
    (folder / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(folder)
    (commands,) = re.findall(r"```sh\n(.*?)```", tutorial.read_text(), re.DOTALL)
    for program, *arguments in map(str.split, commands.splitlines()):
        python(*(["-m", "mpvaa_jax"] if program == "mpvaa" else []), *arguments)
    return types.SimpleNamespace(**run_snippets(tutorial))


@pytest.mark.report
def test_the_second_tutorial_goes_from_a_populations_records_to_a_patients_page(data, tmp_path, monkeypatch):
    (tmp_path / "nafld").mkdir()
    for source in (data / "nafld").glob("nafld?.csv*"):
        pd.read_csv(source).query("id % 7 == 0").to_csv(tmp_path / "nafld" / source.name, index=False)
    page = follow(RISKS_TUTORIAL, tmp_path, monkeypatch)
    people = pd.read_csv("data/nafld/patients.csv", dtype=str).merge(page.unseen)
    died = people.death.notna()
    concordance = {name: own["c_index"]["value"] for name, own in page.results["tasks"]["death"].items()}
    assert min(concordance["mpvaa"], concordance["summaries"]) > 0.7

    report = Path("runs/nafld/eval/report.html").read_text()
    assert f"{died.sum()} ({died.mean():.1%}) had the event" in report
    assert f"{(people.gender == 'F').mean():.0%} of them female" in report
    assert "AUROC within 5 years" in report
    assert "The paper" not in report
    assert page.results["groups"]["death"]["female"]["cases"] == (people.gender == "F").sum()
    risk = page.risks.death[page.riskiest.patient_id].item()
    assert f"The chance of death within 5 years is {risk:.1%}." in Path("patient.html").read_text()


def test_the_tutorial_goes_from_the_publishers_files_to_subtypes(data, tmp_path, monkeypatch):
    source = tmp_path / "physionet-2012"
    with tarfile.open(data / "physionet-2012" / "set-a.tar.gz") as archive:
        records = [member for member in archive if member.name.endswith(".txt")]
        archive.extractall(source, sorted(records, key=lambda member: member.name)[:600], filter="data")
    outcomes = (data / "physionet-2012" / "Outcomes-a.txt").read_text().splitlines(keepends=True)
    (source / "Outcomes-a.txt").write_text("".join(outcomes[:601]))
    page = follow(TUTORIAL, tmp_path, monkeypatch)
    chance = page.predictions.predicted_boolean_probability
    assert len(page.vectors) == len(page.subtypes.assignments) == 600
    assert roc_auc_score(page.unseen.label, chance) == pytest.approx(page.predictor.description.test["auroc"]["value"])
    assert expit(page.found.baseline + page.found.events.contribution.sum()) == pytest.approx(chance.max(), abs=1e-3)
    assert page.found.prediction in Path("riskiest.html").read_text()
    assert (page.subtypes.outcomes.value * page.subtypes.outcomes.cases).sum() == pytest.approx(page.labels.label.sum())
    assert page.subtypes.verdict in Path("subtypes/clusters.html").read_text()


def test_the_example_tables_of_the_data_page_read_as_it_says(tmp_path):
    page = (ROOT / "docs" / "data.md").read_text()
    for name, table in re.findall(r"`records/(\w+\.csv)`:\n\n```csv\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(table)
    cohort = mpvaa.read(tmp_path)
    assert (len(cohort), len(cohort.visits), len(cohort.codes), len(cohort.labs)) == (2, 3, 3, 2)
    assert cohort.patients.death.notna().tolist() == [False, True]
    assert not cohort.dropped
    assert not cohort.doubts


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_docs_name_every_config_key_and_link_only_to_what_exists():
    text = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in mpvaa.Config().flat() if f"`{key}`" not in text] == []
    for page in MANUAL:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not heading or heading in anchors(target), (page.name, path, heading)


def test_the_wheel_carries_its_files_and_trains_outside_the_checkout(folder, tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"mpvaa_jax/py.typed", "mpvaa_jax/configs/paper.toml", "mpvaa_jax/pages/report.html"} <= set(
            wheel.namelist()
        )
    arguments = ["train", "--data", str(folder), "--config", str(TINY), "--out", "run"]
    script = "import sys; sys.path.insert(0, 'site'); import mpvaa_jax.cli as cli; "
    script += f"print(cli.__file__); sys.exit(cli.main({arguments}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert len(mpvaa.load_embeddings(tmp_path / "run")) == 300
