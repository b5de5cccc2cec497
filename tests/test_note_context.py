"""Notes as the timeline network reads them: negation, doubt, relatives, pairs and numbers."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, python

import mpvaa_jax as mpvaa
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary


def cohort_of(texts, **tables):
    ids = [f"{number:04d}" for number in range(len(texts))]
    return mpvaa.Cohort.from_frames(
        notes=pd.DataFrame({"patient_id": ids, "time": "2020-01-13", "text": texts}), **tables
    )


def terms_of(*texts, **tables):
    """Each text's terms, with their numbers."""
    cohort, config = cohort_of(texts, **tables), ViewsConfig(min_term_patients=1)
    stream = encode(
        cohort, fit_vocabulary(cohort, np.ones(len(cohort), bool), config, for_timeline=True), config
    ).stream
    terms = [set() for _ in texts]
    for patient, key, value in zip(stream.patient, stream.key, stream.value, strict=True):
        terms[patient].add(stream.keys[key].removeprefix("note//") + ("" if np.isnan(value) else f"={value:g}"))
    return terms


# Each sentence's reading follows from what it says.
READINGS = {
    "Seizure, no fever": "seizure no:fever",
    "Denies fever, cough or rash but has nausea.": "no:fever no:cough no:rash nausea",
    "No fever. Cough.": "no:fever cough",
    "NO FEVER\nCough since Monday": "no:fever cough",
    "There is no fever,\ncough or\nrash": "no:fever no:cough no:rash",
    "Fever: no, cough: yes": "no:fever cough",
    "She didn't vomit, rash persisted": "no:vomit rash",
    "Cough, culture negative": "cough no:culture",
    "No change in the rash": "rash",
    "Gram negative sepsis": "gram sepsis",
    "Stroke was ruled out": "no:stroke",
    "Cannot rule out stroke": "maybe:stroke",
    "Stroke cannot be ruled out": "maybe:stroke",
    "Possible pneumonia, cough": "maybe:pneumonia cough",
    "Call if fever": "maybe:fever",
    "Father had asthma. Cough": "family:asthma cough",
    "FAMILY HISTORY:\nAsthma, stroke": "family:asthma family:stroke",
    "Asthma in her mother": "family:asthma",
    "Mother reports fever": "fever",
    "Per mom fever since Monday": "fever",
}


def test_sentences_are_read_as_they_are_meant():
    for (text, wanted), terms in zip(READINGS.items(), terms_of(*READINGS), strict=True):
        words = {term.rpartition(":")[2] for term in wanted.split()}
        found = {term for term in terms if "+" not in term and term.rpartition(":")[2] in words}
        assert found == set(wanted.split()), text
    assert "family no:stroke" in terms_of("No family history of stroke")[0]


def test_pairs_and_numbers_stay_within_their_clause_and_ids_are_no_numbers():
    pairs, numbers, ids = terms_of(
        "Pain in the chest, back", "T: 38,5. Temp of 104.5 F for 3 days", "MRN 1234567 on 1.2.2020"
    )
    assert pairs == {"pain", "chest", "back", "pain + chest"}
    assert {term for term in numbers if "#" in term} == {"t #=38.5", "temp #=104.5", "# f=104.5", "f #=3", "# days=3"}
    assert ids == {"mrn"}


def test_a_word_of_a_concept_is_no_trigger(tmp_path):
    (tmp_path / "lexicon.csv").write_text("term,concept\nmigraine without aura,C1\ncough,C2\n")
    read = terms_of(
        "Migraine without aura and cough", "No migraine without aura", lexicon=str(tmp_path / "lexicon.csv")
    )
    assert read == [{"concept:C1", "concept:C2", "concept:C1 + concept:C2"}, {"no:concept:C1"}]


def test_a_notes_terms_do_not_depend_on_the_notes_beside_it():
    rng = np.random.default_rng(0)
    pieces = ["no", "fever", "cough", "mother", "possible", "negative", "but", ",", ".", "5", "1.5", "\n", "Rash", "of"]
    texts = [" ".join([*rng.choice(pieces, rng.integers(8)), rng.choice(pieces[:7])]) for _ in range(25)]
    assert terms_of(*texts) == [terms_of(text, "other")[0] for text in texts]


@pytest.mark.slow
def test_negation_and_numbers_reach_the_vector(tmp_path):
    rng = np.random.default_rng(0)
    asked = ["Seizure, no fever", "Fever, no seizure", "Temp 104.5 F", "Temp 98.6 F", "temp 98.60 f"]
    cohort = cohort_of([*asked, *asked[:2] * 20, *(f"Temp {value:.1f} F" for value in rng.uniform(97, 105, 60))])
    vectors = mpvaa.train(cohort, TINY, tmp_path / "run", train={"epochs": 1}).embed(cohort).to_numpy()
    distances = np.linalg.norm(np.diff(vectors[:5], axis=0), axis=1) / np.linalg.norm(vectors.std(axis=0))
    assert distances[0] > 0.2 < distances[2]
    assert distances[3] < 1e-3


def test_vaers_is_converted_with_each_text_in_one_part(data, tmp_path):
    python(ROOT / "examples" / "vaers.py", data / "vaers", tmp_path)
    cohort = mpvaa.read(tmp_path)
    split = pd.read_csv(tmp_path / "split.csv", dtype=str).merge(cohort.documents.astype({"patient_id": str}))
    assert (len(cohort), cohort.dropped, split.groupby("text").split.nunique().max()) == (17_326, {}, 1)
    first = cohort.select("249973").events.code
    terms = {"view/terms/Face oedema", "view/terms/Lymphadenopathy", "view/terms/Tenderness", "view/vaccines/HEP"}
    assert set(first) == {*terms, "view/vaccines/MMR"}
