"""From records to features: notes, bins, code groups, packing and the split."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from helpers import frames_of

import mpvaa_jax as mpvaa
from mpvaa_jax.config import SplitConfig, ViewsConfig
from mpvaa_jax.readers.codes.maps import in_code_list, read_code_list
from mpvaa_jax.readers.notes import titles
from mpvaa_jax.readers.notes.words import Matcher, Words, word_starts
from mpvaa_jax.recipes.history.packing import Layout, first_fit
from mpvaa_jax.splits import split_patients
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

NOTE = "Seen by [**Dr X**] for severe chest pain; congestive heart failure worsened overnight. Aspirin given."
# The tokens of `with_note`, which are in the order of their codes.
ANEMIA = 0
HEART_FAILURE = 1


def timeline_of(cohort, **options):
    """Encodes a cohort in a vocabulary that is fitted on all its patients."""
    config = ViewsConfig(**{"min_term_patients": 1} | options)
    everyone = np.ones(len(cohort.patient_ids), bool)
    return encode(cohort, fit_vocabulary(cohort, everyone, config), config)


def names_of(encoded, view, facts, owner):
    names = list(encoded.vocabulary.features[view])
    values = facts.value[facts.first[owner] : facts.first[owner + 1]]
    return {names[value] for value in values}


def features_of(encoded, view, visit):
    return names_of(encoded, view, encoded.features[view], visit)


def context_of(encoded, token):
    return names_of(encoded, "notes", encoded.contexts, token)


def with_note(**options):
    """Makes a cohort of one visit, whose note mentions its heart failure but not its anemia."""
    visits = pd.DataFrame({"patient_id": ["a"], "visit_id": "7", "start": 0})
    names = ["Congestive heart failure, unspecified", "Anemia NOS"]
    codes = pd.DataFrame(
        {"visit_id": "7", "kind": "diagnosis", "system": "ICD9", "code": ["428.0", "285.9"], "name": names}
    )
    return mpvaa.Cohort.from_frames(visits, codes, notes=pd.DataFrame({"visit_id": ["7"], "text": NOTE}), **options)


def test_the_context_of_a_mention_is_two_words_each_side():
    encoded = timeline_of(with_note())
    assert context_of(encoded, HEART_FAILURE) == {"chest", "pain", "worsened", "overnight"}
    assert context_of(encoded, ANEMIA) == set()
    terms = features_of(encoded, "notes", visit=0)
    assert "concept:congestive heart failure" in terms
    assert not terms & {"dr", "for", "heart"}


def mrconso(cui, language, source, code, term, suppress="N"):
    return "|".join([cui, language, *[""] * 9, source, "", code, term, "", suppress, "", "\n"])


def concept_source(route):
    """Gives the `data.*` option, the file's name and its text, for one way to find three concepts in NOTE."""
    if route == "lexicon":
        rows = "chest pain,C1,,\nheart failure,C2,ICD9,428.0\naspirin,C3,,\nby,C9,,\n"
        return "lexicon", "terms.csv", "term,concept,system,code\n" + rows
    if route == "mrconso":
        rows = [
            mrconso("C1", "ENG", "MSH", "D1", "Chest Pain"),
            mrconso("C2", "ENG", "ICD9CM", "428.0", "Heart Failure"),
            mrconso("C3", "ENG", "MSH", "D3", "aspirin"),
            mrconso("C4", "GER", "MSH", "D4", "worsened"),
            mrconso("C5", "ENG", "MSH", "D5", "overnight", suppress="O"),
        ]
        return "lexicon", "MRCONSO.RRF.gz", "".join(rows)
    terms = {"C1": "chest pain", "C2": "heart failure", "C3": "Aspirin"}
    spans = [(NOTE.index(term), len(term), cui) for cui, term in terms.items()]
    if route == "spans":
        rows = [f"7,{start},{start + length},{cui}\n" for start, length, cui in spans]
        return "annotations", "spans.csv", "note_id,start,end,concept\n" + "".join(rows) + "8,0,1,C9\n"
    rows = [f'USER|MMI|5.1|Name|{cui}|[sosy]|["a|b"-tx-1]|TX|{start}/{length}|C23.8\n' for start, length, cui in spans]
    return "annotations", "7.mmi", "".join(rows)


@pytest.mark.parametrize("route", ["lexicon", "mrconso", "spans", "mmi"])
def test_every_route_to_concepts_gives_the_same_context(tmp_path, route):
    option, name, content = concept_source(route)
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith("gz") else content.encode())
    encoded = timeline_of(with_note(**{option: tmp_path / name}))
    assert list(encoded.vocabulary.features["notes"]) == ["concept:C1", "concept:C2", "concept:C3"]
    assert context_of(encoded, HEART_FAILURE) == {"concept:C1"}
    assert encoded.cohort.links.to_numpy().tolist() == ([["C2", "diagnosis/ICD9/4280"]] if option == "lexicon" else [])


@pytest.mark.parametrize("seed", range(5))
def test_the_matcher_agrees_with_a_regular_expression(seed):
    rng = np.random.default_rng(seed)
    distinct_phrases = {" ".join(rng.choice(list("abc"), rng.integers(1, 5))) for _ in range(8)}
    # A regular expression takes the first alternative that matches, so the longest go first.
    phrases = sorted(distinct_phrases, key=lambda phrase: (-len(phrase), phrase))
    texts = [" ".join(rng.choice(list("abcd;"), 80, p=[0.3, 0.3, 0.3, 0.05, 0.05])) for _ in range(3)]
    expected = []
    for text in texts:
        expected += re.findall("|".join(phrases), text)
    matches = Matcher(phrases).find(Words.of(texts))
    assert [phrases[number] for number in matches.phrase] == expected


def test_character_offsets_count_the_same_words():
    text = "Pt's [**2101-3-4**] T=37.5°C, naïve_B-cell ___ ½ dose;\n\nİV 5mg."
    assert len(word_starts(text)) == len(Words.of([text]).word)


@pytest.mark.parametrize(
    ("title", "kind", "expected"),
    [
        ("Congestive heart failure, unspecified", "diagnosis", "congestive heart failure"),
        ("Other and unspecified hyperlipidemia", "diagnosis", "hyperlipidemia"),
        ("Diabetes mellitus without mention of complication, type II", "diagnosis", "diabetes mellitus"),
        ("Essential (primary) hypertension", "diagnosis", "hypertension"),
        ("Cushing's syndrome", "diagnosis", "cushing syndrome"),
        ("Counseling NOS", "diagnosis", None),
        ("Lisinopril 10 MG Oral Tablet", "medication", "lisinopril"),
        ("Other specified complications", "diagnosis", None),
    ],
)
def test_titles_become_phrases(title, kind, expected):
    assert (titles.phrases(title, kind) or [None])[-1] == expected


def test_the_matcher_finds_diseases_in_real_notes(data):
    notes = pd.read_csv(data / "aci-bench" / "train.csv").note
    visits = pd.DataFrame({"patient_id": notes.index, "visit_id": notes.index, "start": 0})
    codes = visits.assign(kind="diagnosis", system="ICD9", code="428.0")
    lexicon = data / "terms" / "allXREFinDO.tsv"
    cohort = mpvaa.Cohort.from_frames(visits, codes, notes=visits.assign(text=notes), lexicon=lexicon)
    matched_visits = cohort.spans.patient_id[cohort.spans.concept == "DOID:6000"].astype(int)
    assert set(matched_visits) == set(notes.index[notes.str.contains("congestive heart failure", case=False)]) != set()
    assert ["DOID:6000", "diagnosis/ICD9/4280"] in cohort.links.to_numpy().tolist()


def test_bins_on_a_worked_example():
    visits = pd.DataFrame(
        {"patient_id": list("abcdef"), "visit_id": range(6), "start": 0, "age": [0.5, 39, 40, 70, None, 30]}
    )
    visits = visits.assign(
        weight_kg=[3, 60, 60, 95, None, 85],
        height_cm=[None, None, 150, 200, None, None],
        gender=["M", "f", None, "F", None, "M"],
    )
    labs = pd.DataFrame({"visit_id": range(6), "item": "k", "value": range(1, 7)})
    labs = pd.concat(
        [
            labs,
            pd.DataFrame({"visit_id": 0, "item": ["na", "urine"], "value": [150, "Cloudy"], "high": [145, None]}),
        ]
    )
    encoded = timeline_of(mpvaa.Cohort.from_frames(visits, visits.assign(kind="diagnosis", code="x"), labs))

    def published_features(visit):
        return {name for name in features_of(encoded, "dem", visit) if "decade" not in name}

    assert [published_features(visit) for visit in range(5)] == [
        {"age=0", "weight=0", "gender=0"},
        {"age=1", "weight=1", "gender=1"},
        {"age=2", "weight=2"},
        {"age=3", "weight=1", "gender=1"},
        set(),
    ]
    assert [features_of(encoded, "lab", visit) for visit in range(6)] == [
        {"k=q0", "na=high", "urine=text:cloudy"}, {"k=q0"}, {"k=q1"}, {"k=q1"}, {"k=q2"}, {"k=q2"},
    ]  # fmt: skip


def test_rare_words_and_codes_stay_out_of_the_vocabulary(frames):
    frames["notes"].loc[0, "text"] = "Zebulon was here"
    frames["labs"] = frames["labs"].astype({"value": object})
    frames["labs"].loc[0, "value"] = "ask Zebulon"
    frames["codes"].loc[0, ["code", "name"]] = "9999", None
    vocabulary = timeline_of(mpvaa.Cohort.from_frames(**frames), min_term_patients=2, min_count=2).vocabulary
    assert "zebulon" not in str(vocabulary).lower()
    assert vocabulary.find(["diagnosis/ICD9/9999"]) == 0


def test_grouping_by_stem_by_map_and_by_ccs(cohort, tmp_path, data):
    keys = [
        "diagnosis/ICD9/42833",
        "diagnosis/ICD9/E8809",
        "diagnosis/ICD10/E8809",
        "procedure/ICD9/4281",
        "medication/NDC/00000000001",
    ]

    def groups(grouping):
        vocabulary = timeline_of(cohort, grouping=str(grouping)).vocabulary
        return [key.split("/")[2] for key in vocabulary.grouped(keys)]

    (tmp_path / "map.csv").write_text("code,group\n00000000001,aspirin\n")
    assert groups("icd3") == ["428", "E880", "E88", "428", "00000000001"]
    assert groups(tmp_path / "map.csv") == ["42833", "E8809", "E8809", "4281", "aspirin"]
    assert groups(data / "terms" / "ccs_multi_dx_tool_2015.csv") == [
        "CCS 108",
        "CCS 18",
        "E8809",
        "4281",
        "00000000001",
    ]


def test_code_lists_respect_kind_and_system():
    keys = [
        "diagnosis/ICD9/4281",
        "procedure/ICD9/4281",
        "diagnosis//428.1",
        "diagnosis//428251008",
        "diagnosis/ICD10/4281",
        "diagnosis/ICD9/0389",
    ]
    assert in_code_list(keys, read_code_list("ICD9:428*, 38.9")).tolist() == [
        True,
        False,
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_packing_places_everyone_once_within_every_limit(seed):
    sizes = np.random.default_rng(seed).integers(1, 40, (200, 9))
    layout = Layout(*np.random.default_rng(seed).integers(40, 300, 9))
    rows = first_fit(sizes, layout)
    assert sorted(np.concatenate(rows)) == list(range(200))
    assert all((sizes[row].sum(axis=0) <= layout).all() for row in rows)
    sizes[7, 2] = layout[2] + 1
    with pytest.raises(ValueError, match="fits no row"):
        first_fit(sizes, layout)


def test_the_split_depends_on_the_id_and_its_seed_alone(cohort, tmp_path):
    config = SplitConfig(fractions=(0.7, 0.1, 0.2))
    parts = split_patients(cohort, config)
    fewer = split_patients(mpvaa.Cohort.from_frames(**frames_of(40, 9)), config)
    assert parts[fewer.index].equals(fewer)
    assert parts.value_counts(normalize=True).to_dict() == pytest.approx(
        {"train": 0.7, "validation": 0.1, "test": 0.2}, abs=0.06
    )
    assert not parts.equals(split_patients(cohort, SplitConfig(1, config.fractions)))
    (tmp_path / "split.csv").write_text("patient_id,split\npt0000x,held_out\npt0001x,Val\n")
    with pytest.warns(mpvaa.DataWarning, match="298 patients are not in the given split"):
        given = split_patients(cohort, SplitConfig(file=str(tmp_path / "split.csv")))
    assert given[:2].tolist() == ["test", "validation"]


def test_patients_without_labs_get_a_vocabulary_though_their_cohort_has_labs(cohort):
    with_labs = cohort.visits.patient_id[cohort.labs.visit]
    without = cohort.select(cohort.patient_ids.difference(with_labs))
    vocabulary = fit_vocabulary(without, np.ones(len(without), bool), ViewsConfig())
    assert vocabulary.features["lab"] == {}
    assert set(vocabulary.codes[1:]) == set(without.codes.code)
