"""The recipe protocol, tried with a second recipe, and how the history recipe draws its cuts."""

import collections

import numpy as np
import pandas as pd
import pytest
from bag_recipe import BagRecipe
from helpers import TINY_SKETCH

import mpvaa_jax as mpvaa
from mpvaa_jax.recipes.history.sampler import Sampler
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training.journal import Journal
from mpvaa_jax.training.state import to_host
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary


@pytest.fixture
def bags(monkeypatch):
    monkeypatch.setattr("mpvaa_jax.recipes.choice.HistoryRecipe", BagRecipe)


def test_another_recipe_trains_resumes_embeds_and_exports_with_no_other_change(bags, cohort, frames, tmp_path):
    mpvaa.train(cohort, TINY_SKETCH, tmp_path / "run", train={"epochs": 2})
    model = mpvaa.train(cohort, TINY_SKETCH, tmp_path / "run", train={"epochs": 3})
    log = RunFolder(model.path).log()
    assert [(record["phase"], record["epoch"]) for record in log] == [("bags", 1), ("bags", 2), ("bags", 3)]
    assert log[-1]["validation_loss"] == pytest.approx(log[-1]["validation_error"] + log[-1]["validation_size"])
    assert log[-1]["validation_loss"] < log[0]["validation_loss"]

    rows = frames["codes"].merge(frames["visits"])
    counts = pd.crosstab(rows.patient_id, rows.kind + "/" + rows.system + "/" + rows.code)
    expected = counts[model.vocabulary.codes[1:]].to_numpy() @ np.asarray(model.params["kernel"][1:])
    for vectors in (mpvaa.load_embeddings(model.path), mpvaa.export(model, tmp_path / "shared").embed(cohort)):
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
    validation = [patient for patient, part in RunFolder(model.path).parts.items() if part == "validation"]
    assert mpvaa.reconstruction_score(model, cohort).loss[validation].mean() == pytest.approx(
        log[-1]["validation_error"], rel=1e-4
    )
    assert mpvaa.similar(model, code="428.0", top=3).similarity.is_monotonic_decreasing
    with pytest.raises(mpvaa.InputError, match="next-visit loss"):
        mpvaa.next_diagnoses(model, cohort)


def test_the_average_of_the_weights_is_what_is_validated_and_restored(bags, cohort, tmp_path, monkeypatch):
    states = []
    monkeypatch.setattr(Journal, "checkpoint", lambda journal, step, state: states.append(to_host(state)))
    train = {"epochs": 4, "average": 0.7, "checkpoint_every": 1}
    model = mpvaa.train(cohort, TINY_SKETCH, tmp_path, train=train)
    average = states[0].average["kernel"]
    for step, state in enumerate(states[1:], 1):
        # The newest weights count for 9 / (step + 10) at first, and for 1 - 0.7 from step 20 on.
        share = max(0.3, 9 / (step + 10))
        average = share * state.params["kernel"] + (1 - share) * average
        np.testing.assert_allclose(state.average["kernel"], average, atol=1e-6)
    assert len(states) > 25
    restored = states[model.step - 1]
    np.testing.assert_array_equal(model.params["kernel"], restored.average["kernel"])
    assert not np.array_equal(restored.average["kernel"], restored.params["kernel"])


def drawn_visits(cohort, cuts, count, seed=0):
    config = mpvaa.load_config(TINY_SKETCH, seed=seed, train={"cuts": cuts, "batch_size": 2})
    everyone = np.ones(len(cohort), bool)
    sampler = Sampler(encode(cohort, fit_vocabulary(cohort, everyone, config.views), config.views), everyone, config)
    epochs = []
    for number in range(count):
        steps = [sampler.step(number * sampler.steps + step) for step in range(sampler.steps)]
        epochs.append([visit for step in steps for visit in cohort.visits.visit_id[step.visit]])
    return epochs


def test_random_cuts_take_one_prefix_a_patient_evenly_and_all_cuts_take_each():
    ids = ["a0", "a1", "a2", "a3", "b0", "c0", "c1"]
    visits = pd.DataFrame({"patient_id": [visit[0] for visit in ids], "visit_id": ids, "start": range(7)})
    cohort = mpvaa.Cohort.from_frames(visits, visits.assign(kind="diagnosis", code="x"))
    # A last visit has nothing to predict, so only b, who has no other, is cut there.
    usable = ["a0", "a1", "a2", "b0", "c0"]
    assert [sorted(epoch) for epoch in drawn_visits(cohort, "all", 2)] == [usable, usable]
    epochs = drawn_visits(cohort, "random", 300)
    assert all(sorted(visit[0] for visit in epoch) == ["a", "b", "c"] for epoch in epochs)
    counts = collections.Counter(visit for epoch in epochs for visit in epoch)
    assert sorted(counts) == usable
    assert all(75 < counts[visit] < 125 for visit in ("a0", "a1", "a2"))
    assert epochs[:20] == drawn_visits(cohort, "random", 20) != drawn_visits(cohort, "random", 20, seed=1)
