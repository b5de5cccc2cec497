"""The reader of eICU: a worked example, and the open demo. `lab` and `vitalPeriodic` follow the published schema."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_cohort, doubt_with, read_files

import mpvaa_jax as mpvaa
from mpvaa_jax.config import SplitConfig
from mpvaa_jax.splits import split_patients

PATIENT = """patientunitstayid,patienthealthsystemstayid,uniquepid,hospitalid,gender,age,hospitaladmittime24,\
hospitaladmitoffset,hospitaldischargeoffset,hospitaldischargeyear,hospitaldischargestatus,unittype,admissionweight
11,1,a,7,Female,> 89,22:00:00,-120,2880,2015,Expired,MICU,60
12,1,a,7,Female,> 89,22:00:00,-1560,1440,2015,Expired,SICU,
20,2,a,7,Female,> 89,08:00:00,-60,600,2015,Alive,MICU,61
30,3,b,8,Male,50,10:00:00,0,600,2015,Alive,MICU,
40,4,b,9,Male,50,10:00:00,0,600,2015,Alive,MICU,
50,5,b,8,Male,49,10:00:00,0,600,2015,Alive,MICU,
"""
TABLES = {
    "patient": PATIENT,
    "lab": "labid,patientunitstayid,labresultoffset,labtypeid,labname,labresult,labresulttext,labmeasurenamesystem,"
    "labmeasurenameinterface,labresultrevisedoffset\n"
    "1,11,60,1,sodium,131,131,mmol/L,mEq/L,180\n2,12,60,1,troponin - I,,<0.02,ng/mL,ng/mL,60\n"
    "3,99,1,1,sodium,1,1,,,1\n",
    "vitalPeriodic": "vitalperiodicid,patientunitstayid,observationoffset,temperature,sao2,heartrate,st1\n"
    "1,11,5,,97,88,0.1\n2,11,10,,,,0.1\n",
    "diagnosis": "patientunitstayid,diagnosisoffset,diagnosisstring,icd9code\n"
    '11,30,endocrine|glucose|diabetes|type 2,"250.00, E11.9"\n11,30,pulmonary|airway|tracheostomy,31.1\n',
    "medication": "patientunitstayid,drugorderoffset,drugstartoffset,drugordercancelled,drugname,drughiclseqno\n"
    "11,120,-60,No,ASPIRIN 81 MG,1820\n11,120,180,Yes,WARFARIN,2812\n",
    "pastHistory": "patientunitstayid,pasthistoryoffset,pasthistoryenteredoffset,pasthistorypath\n11,0,240,notes/CHF\n",
    "apachePatientResult": "patientunitstayid,actualhospitalmortality\n11,EXPIRED\n",
}


def hours_into_stay(cohort, visit):
    events = cohort.events[cohort.events.visit_id == visit]
    start = cohort.visits.set_index("visit_id").start[visit]
    return sorted(zip(((events.time - start) / 3600).round(2), events.code, strict=True))


def test_each_row_is_known_when_it_was_entered_and_a_diagnosis_at_discharge(tmp_path):
    cohort = read_files(tmp_path, **TABLES)
    assert hours_into_stay(cohort, "1") == [
        (2, "event/EICU/unit/MICU"),
        (2, "patient//weight_kg"),
        (2.08, "lab//heart rate"),
        (2.08, "lab//oxygen saturation"),
        (4, "medication/HICL/1820"),
        (5, "lab//sodium"),
        (6, "event/EICU/pasthistory/notes/CHF"),
        (26, "event/EICU/unit/SICU"),
        (27, "lab//troponin - i=text:<0.02"),
        (50, "diagnosis/EICU/pulmonary|airway|tracheostomy"),
        (50, "diagnosis/ICD10/E119"),
        (50, "diagnosis/ICD9/25000"),
    ]
    assert cohort.names["diagnosis/ICD10/E119"] == "diabetes, type 2"
    assert cohort.dropped == {
        "lab: unknown unit stay, or one that was left out": 1,
        "medication: not a standing order": 1,
        "vitalperiodic: not a vital sign that is read": 1,
    }
    assert cohort.unread == ("apachePatientResult.csv",)
    trusting = mpvaa.read(tmp_path, cache=False, trusted_times=["diagnosis"])
    assert (2.5, "diagnosis/ICD9/25000") in hours_into_stay(trusting, "1")


def test_stays_are_ordered_by_death_and_age_and_any_other_order_is_said_to_be_a_guess(tmp_path):
    cohort = read_files(tmp_path, **TABLES)
    visits = cohort.visits
    assert visits.visit_id.tolist() == ["2", "1", "5", "3", "4"]
    assert (visits.age.tolist(), visits.died.tolist()) == ([90, 90, 49, 50, 50], [False, True, False, False, False])
    assert (visits.start[:2] % 86400 / 3600).tolist() == [8, 22]
    assert doubt_with(cohort, "order of 1 hospital stays", "data.unordered_stays=drop")
    assert cohort.gaps[["start", "end"]].to_numpy()[0].tolist() == [visits.end[0], visits.start[1]]
    strict = mpvaa.read(tmp_path, cache=False, unordered_stays="drop")
    assert (strict.visits.visit_id.tolist(), strict.doubts) == (["2", "1", "5", "3"], ())
    assert strict.dropped["patient: hospital stay of unknown order"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("22:00:00,-120", "late,-120", "'late' is not a time of day"),
        ("22:00:00,-120", "22:00:00,", "hospitaladmitoffset.* is missing"),
        ("12,1,a", "11,1,a", "Unit stay '11' has two rows"),
    ],
)
def test_a_patient_table_that_cannot_be_timed_is_refused(tmp_path, old, new, message):
    with pytest.raises(mpvaa.InputError, match=message):
        read_files(tmp_path, patient=PATIENT.replace(old, new))


def test_a_store_holds_what_the_folder_does(tmp_path):
    cohort = read_files(tmp_path / "records", **TABLES)
    store = mpvaa.prepare(tmp_path / "records", tmp_path / "store", shard_rows=1)
    assert store.shard_count == 2
    assert_same_cohort(store, cohort)


def test_the_demo_agrees_with_its_patient_table_and_splits_by_hospital(data):
    cohort = mpvaa.read(data / "eicu-demo")
    units = pd.read_csv(data / "eicu-demo/patient.csv.gz", dtype={"patienthealthsystemstayid": str})
    assert (cohort.format, len(cohort), len(cohort.visits)) == ("eicu", 1841, 2174)
    visits = cohort.visits.set_index("visit_id").loc[units.patienthealthsystemstayid].reset_index()
    is_usual = units.groupby("patienthealthsystemstayid").hospitaladmitoffset.transform("max") <= 0
    minutes = units.hospitaldischargeoffset - units.hospitaladmitoffset
    np.testing.assert_array_equal(((visits.end - visits.start) / 60)[is_usual], minutes[is_usual])
    assert visits.died[units.hospitaldischargestatus == "Expired"].all()
    assert not cohort.events.code.cat.categories.str.contains("expired|death", case=False).any()

    part = units.uniquepid.map(split_patients(cohort, SplitConfig(by="hospital")))
    assert part.nunique() == 3
    only_there = units.groupby("uniquepid").hospitalid.transform("nunique") == 1
    assert set(units.hospitalid[part == "train"]).isdisjoint(units.hospitalid[only_there & (part != "train")])


def test_a_split_by_hospital_needs_hospitals(cohort):
    with pytest.raises(mpvaa.InputError, match="needs each patient's hospital, and 300 have none"):
        split_patients(cohort, SplitConfig(by="hospital"))
