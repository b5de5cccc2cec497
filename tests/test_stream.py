"""The stream of events: what it holds, that it looks at no later row, and where it is cut."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import truncation
from helpers import write_files

import mpvaa_jax as mpvaa
from mpvaa_jax.analysis.inspection import describe
from mpvaa_jax.config import SplitConfig, ViewsConfig
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.splits import split_patients
from mpvaa_jax.views import notes
from mpvaa_jax.views.cuts import cuts_at
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.note_terms import NoteReading
from mpvaa_jax.views.vocabulary import UNKNOWN, Vocabulary

VOCABULARY = Vocabulary(
    codes=[UNKNOWN, "diagnosis/ICD9/4280"],
    names=["", ""],
    patients=[0, 1],
    features={"dem": {}, "lab": {}, "notes": {"concept:chest pain": 1, "cough": 1, "fever": 1}},
    lab_edges={},
    dictionary={"chest pain": []},
    annotated=False,
    icd_stems=False,
    groups={},
    reads_patients=True,
)


def timeline_of(cohort, **changes):
    return encode(cohort, dataclasses.replace(VOCABULARY, **changes), ViewsConfig())


def cuts_of(encoded, at):
    queries = read_queries(at, encoded.cohort)
    return cuts_at(encoded, queries, needs_codes=False), queries


def histories(encoded, cuts):
    """For each cut, its events as (seconds, key, value or None)."""
    stream = encoded.stream
    values = np.where(np.isnan(stream.value), None, stream.value)
    keys = np.array(stream.keys, object)[stream.key]
    result = []
    for patient, stop in zip(cuts.patient, stream.stops(cuts.patient, cuts.time, cuts.visit), strict=True):
        rows = slice(stream.first[patient], stop) if patient >= 0 else slice(0)
        result.append(list(zip(stream.time[rows], keys[rows], values[rows], strict=True)))
    return result


def histories_at(cohort, times):
    encoded = timeline_of(cohort)
    queries = read_queries(truncation.as_moments(times), cohort)
    return histories(encoded, cuts_at(encoded, queries, needs_codes=False))


def told(cohort, at="patients", **changes):
    """Each history in words, such as '13 06h lab//urea 5'."""
    encoded = timeline_of(cohort, **changes)
    cuts, queries = cuts_of(encoded, at)
    ids = cohort.patient_ids[cuts.patient]
    if len(queries.columns) > 1:
        ids = zip(ids, queries.get("visit_id", queries.get("time")), strict=True)

    def say(time, key, value):
        when = f"{pd.Timestamp(time, unit='s'):%d %Hh}" if cohort.dated else f"{time:g}"
        return f"{when} {key}" + ("" if value is None else f" {value:g}")

    return dict(zip(ids, [[say(*event) for event in history] for history in histories(encoded, cuts)], strict=True))


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize("format", truncation.FORMATS)
def test_a_history_is_the_same_without_later_rows(tmp_path, format, seed):
    tables = truncation.made_up(format, seed)
    times = truncation.some_times(seed)
    whole = truncation.read(tables, tmp_path / "whole")
    early = truncation.read(truncation.truncate(tables, times, keep_billing=bool(seed)), tmp_path / "early")
    expected = histories_at(whole, times)
    assert histories_at(early, times) == expected
    assert sum(map(len, expected)) > 1000
    assert len(early.labs) < len(whole.labs)


def test_the_meds_demo_is_the_same_at_hour_24_without_later_rows(data, tmp_path):
    tables, times = truncation.meds_demo(data)
    early = truncation.read(truncation.truncate(tables, times), tmp_path)
    expected = histories_at(mpvaa.read(data / "mimic-iv-demo-meds"), times)
    assert histories_at(early, times) == expected
    assert len(expected) == 100
    assert all(expected)
    assert early.open.sum() > 80


@pytest.mark.parametrize("format", ["plain", "meds with visit ids", "omop"])
def test_selecting_patients_or_shuffling_rows_changes_no_history(tmp_path, format):
    tables = truncation.made_up(format, 0)
    cohort = truncation.read(tables, tmp_path / "a")
    shuffled = {name: frame.sample(frac=1, random_state=0) for name, frame in tables.items()}
    assert truncation.read(shuffled, tmp_path / "b").fingerprint == cohort.fingerprint
    some = cohort.select(cohort.patient_ids[1::4])
    assert not some.visit_counts.all()
    assert some.fingerprint != cohort.fingerprint
    everyone = told(cohort)
    assert told(some) == {patient: everyone[patient] for patient in cohort.patient_ids[1::4]}
    stream = timeline_of(cohort.select(cohort.patient_ids[-1])).stream
    assert sorted({stream.keys[key] for key in stream.key}) == stream.keys


@pytest.fixture
def ward(tmp_path):
    return write_files(
        tmp_path / "ward",
        visits="patient_id,visit_id,start,end,type,age,gender,weight_kg,died\n"
        "b,1,2020-01-13 06:00,2020-01-15 06:00,inpatient,70,F,60,1\n"
        "c,2,2020-01-13 06:00,,inpatient,50,M,90,\n",
        codes="patient_id,visit_id,time,kind,system,code\n"
        "b,1,,diagnosis,ICD9,428.0\nc,2,,diagnosis,ICD9,428.0\n"
        "b,1,2020-01-13 08:00,medication,,x\nb,1,2020-01-14 08:00,medication,,x\nb,1,2020-01-14 08:00,medication,,x\n",
        labs="patient_id,visit_id,time,item,value\n"
        "b,1,2020-01-13 01:00,urea,5\n,1,2020-01-13 02:00,urea,6\na,,2020-01-20,urine,Cloudy\n"
        "c,,2020-01-19,urea,7\nc,2,,urea,8\n",
        notes="patient_id,time,text,note_id\n"
        "b,2020-01-25,Chest pain and fever. Fever again,n1\nb,2020-01-14,fever,n2\n",
    )


def test_a_worked_example(ward):
    with pytest.warns(mpvaa.DataWarning, match=r"1 visits have no discharge.*\(2 rows so far\)"):
        cohort = mpvaa.read(ward)
    assert told(cohort) == {
        "b": [
            "13 01h lab//urea 5",
            "13 06h lab//urea 6",
            "13 06h patient//F",
            "13 06h patient//age 70",
            "13 06h visit//inpatient",
            "13 06h visit//start",
            "13 08h medication//x",
            "14 08h medication//x",
            "14 23h note//fever",
            "15 06h diagnosis/ICD9/4280",
            "15 06h patient//weight_kg 60",
            "15 06h visit//days 2",
            "15 06h visit//end",
            "25 23h note//concept:chest pain",
            "25 23h note//fever",
        ],
        "c": [
            "13 06h patient//M",
            "13 06h patient//age 50",
            "13 06h visit//inpatient",
            "13 06h visit//start",
            "19 23h lab//urea 7",
        ],
        "a": ["20 23h lab//urine=text:cloudy"],
    }
    assert cohort.open.tolist() == [False, True]
    assert cohort.dropped == {"codes: repeat of a code within its visit": 1}
    assert cohort.timeline_only == {
        "codes: repeat of a code within its visit": 1,
        "labs: no visit id, and no visit at its time": 2,
        "notes: no visit id, and no visit at its time": 1,
    }
    assert list(split_patients(cohort, SplitConfig()).index) == ["b", "c", "a"]
    assert "15 06h diagnosis/ICD9/428" in told(cohort, icd_stems=True)["b"]
    with pytest.warns(mpvaa.DataWarning, match="no discharge"):
        assert told(mpvaa.read(ward)) == told(cohort)  # From the cache.


@pytest.mark.filterwarnings("ignore:1 visits have no discharge")
def test_every_asked_time_of_a_known_patient_is_cut(ward, model):
    encoded = timeline_of(mpvaa.read(ward))
    asked = pd.DataFrame({"patient_id": ["a", "nobody", "b", "b"], "time": ["2021", "2021", "2021", "2019"]})
    asked["time"] += "-01-13"
    cuts, _ = cuts_of(encoded, asked)
    assert (cuts.patient.tolist(), cuts.visit.tolist()) == ([2, -1, 0, 0], [-1, -1, 0, -1])
    with pytest.warns(mpvaa.DataWarning, match="1 of 4 histories get no vector"):
        assert model.batches(encoded.cohort, asked).ids[2] == ("b", pd.Timestamp("2019-01-13"))
    with pytest.raises(mpvaa.InputError, match="None of the 1 requested"):
        model.batches(encoded.cohort, pd.DataFrame({"visit_id": [9]}))
    for at in ("visits", pd.DataFrame({"visit_id": [1, 2]})):
        last_events = {visit: history[-1] for visit, history in told(encoded.cohort, at).items()}
        assert last_events == {("b", "1"): "15 06h visit//end", ("c", "2"): "19 23h lab//urea 7"}


@pytest.mark.filterwarnings("ignore:1 visits have no discharge")
def test_notes_outside_visits_have_concepts_and_can_be_fitted_on(ward, tmp_path):
    files = write_files(
        tmp_path, lexicon="term,concept\nchest pain,C1\n", marks="note_id,start,end,concept\nn1,0,5,C1\n"
    )
    features = {"notes": {"concept:C1": 1}}
    for options in ({"lexicon": str(files / "lexicon.csv")}, {"annotations": str(files / "marks.csv")}):
        cohort = mpvaa.read(ward, **options)
        assert told(cohort, features=features, annotated=True)["b"][-1] == "25 23h note//concept:C1"
    cohort = mpvaa.read(ward)
    arguments = (cohort, np.ones(3, bool), NoteReading((), False, False), ViewsConfig(min_term_patients=1))
    assert notes.fit(*arguments) == {"fever": 1}
    in_context = notes.fit(*arguments[:2], NoteReading((), False, True), arguments[3])
    assert {"again", "chest", "fever", "pain", "chest + pain"} <= in_context.keys()


def test_the_ids_are_those_of_the_history_networks(cohort, model, sketch):
    times = pd.DataFrame({"patient_id": cohort.patient_ids[:3], "time": "2030-01-13"})
    for at in ("patients", "visits", times):
        found, expected = (network.batches(cohort, at) for network in (model, sketch))
        pd.testing.assert_index_equal(found.ids, expected.ids)
        assert found.cuts.visit.tolist() == expected.cuts.visit.tolist()


@pytest.mark.parametrize("format", ["mimic3", "meds with admissions", "omop"])
def test_a_format_reads_without_a_code_or_without_a_visit(tmp_path, format):
    tables = truncation.made_up(format, 0)
    for name in tables.keys() & {"diagnoses_icd", "prescriptions", "condition_occurrence", "drug_exposure"}:
        tables[name] = tables[name][:0]
    for name in tables.keys() & {"visit_occurrence"}:
        tables[name] = tables[name][:0]
    if "data/0" in tables:
        tables["data/0"] = tables["data/0"].query("code == 'Blood Pressure'").dropna(subset="time")
    cohort = truncation.read(tables, tmp_path)
    assert cohort.codes.empty
    assert sum(map(bool, told(cohort).values())) == describe(cohort, ViewsConfig())["patients"] > 50


def test_meds_events_without_a_rule_are_kept_and_deaths_are_not(tmp_path):
    rows = [
        (None, "RACE//WHITE", None, None, None),
        (None, "DIED_IN_HOSPITAL", None, None, None),
        ("2020-01-13 00:00", "PROCEDURE//ICD//9//3893", None, None, 7),
        ("2020-01-13 03:00", "TRANSFER_TO//ED", None, None, 7),
        ("2020-01-13 06:00", "HOSPITAL_ADMISSION", None, None, 7),
        ("2020-01-13 07:00", "Blood Pressure", None, "120/80", None),
        ("2020-01-13 08:00", "INFUSION_START//1", 2.5, None, 7),
        ("2020-01-13 09:00", "MEDICATION//x//Not Given", None, None, 7),
        ("2020-01-13 09:00", "PRIVATE//x", None, None, 7),
        ("2020-01-14 06:00", "HOSPITAL_DISCHARGE//DIED", None, None, 7),
        ("2020-01-14 06:00", "MEDS_DEATH", None, None, None),
    ]
    events = pd.DataFrame(rows, columns=["time", "code", "numeric_value", "text_value", "hadm_id"])
    cohort = truncation.read({"data/0": events.assign(subject_id=1)}, tmp_path, meds_prefixes=["PRIVATE//=drop"])
    assert told(cohort)["1"] == [
        "13 03h event/MEDS/RACE//WHITE",
        "13 03h event/MEDS/TRANSFER_TO//ED",
        "13 03h visit//start",
        "13 06h visit//inpatient",
        "13 07h event/MEDS/Blood Pressure//1 120",
        "13 07h event/MEDS/Blood Pressure//2 80",
        "13 08h event/MEDS/INFUSION_START//1 2.5",
        "14 06h procedure/ICD9/3893",
        "14 06h visit//days 1",
        "14 06h visit//end",
    ]
    reasons = ("dose not given", "names a death", "prefix PRIVATE is not used")
    assert cohort.dropped == {f"data: {reason}": 1 for reason in reasons}


def test_an_omop_concept_that_the_vocabulary_lacks_is_found_by_its_source_value(tmp_path):
    keys = timeline_of(truncation.read(truncation.made_up("omop", 0), tmp_path)).stream.keys
    assert {"diagnosis/ICD9/4280", "diagnosis/OMOP/55"} <= set(keys)
    assert "diagnosis/ICD9/4019" not in keys
