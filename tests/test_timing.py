"""The one rule for when an event is known, in every format, with hindsight and without."""

import numpy as np
import pandas as pd
import pytest
from helpers import MIMIC, OMOP, PLAIN, doubt_with, read_files, read_meds, spelled
from test_stream import timeline_of

import mpvaa_jax as mpvaa

ADMISSION = "2021-03-01 10:00"
DISCHARGE = "2021-03-09 12:00"
MID_STAY = "2021-03-03 09:00"
MEDS_STAY = [(ADMISSION, "HOSPITAL_ADMISSION", 1), (DISCHARGE, "HOSPITAL_DISCHARGE", 1)]


def known(cohort, ending):
    """When the event whose key ends so is known. The two networks must agree on it."""
    stream = timeline_of(cohort).stream
    (key,) = (place for place, key in enumerate(stream.keys) if key.lower().endswith(ending))
    (time,) = spelled(stream.time[stream.key == key])
    with_hindsight = [
        *cohort.codes.time[cohort.codes.code.astype(str).str.lower().str.endswith(ending)],
        *cohort.labs.time[cohort.labs.item.astype(str).str.endswith(ending)],
    ]
    assert spelled(with_hindsight) == [time]
    return time


def lab_in(format, folder, time, visit="1", **options):
    """One result of item 77 in the stay."""
    if format == "meds":
        rows = [(*row, None) for row in MEDS_STAY] + [(time, "LAB//77", int(visit) if visit else None, 1.0)]
        return read_meds(folder, rows, "time code visit_id numeric_value", **options)
    tables = {
        "plain": PLAIN | {"labs": f"patient_id,visit_id,time,item,value\n1,{visit},{time},77,1\n"},
        "mimic": MIMIC | {"labevents": f"subject_id,hadm_id,charttime,itemid,valuenum\n1,{visit},{time},77,1\n"},
        "omop": OMOP
        | {
            "measurement": "person_id,visit_occurrence_id,measurement_date,measurement_concept_id,value_as_number\n"
            f"1,{visit},{time},77,1\n"
        },
    }
    return read_files(folder, options, **tables[format])


@pytest.mark.parametrize("format", ["plain", "mimic", "omop", "meds"])
@pytest.mark.parametrize(
    ("written", "visit", "expected"),
    [
        (MID_STAY, "1", MID_STAY),
        ("2021-03-01", "", "2021-03-01 23:59"),
        ("2021-03-03 00:00:00", "1", "2021-03-03 23:59"),
        ("2021-03-09", "1", DISCHARGE),
        ("2021-03-09", "", DISCHARGE),
        ("2021-03-10", "1", "2021-03-10 23:59"),
    ],
)
def test_a_date_is_known_when_its_day_or_its_visit_ends(tmp_path, format, written, visit, expected):
    assert known(lab_in(format, tmp_path, written, visit), "77") == expected


def test_a_lone_midnight_is_a_day_unless_the_setting_says_otherwise(tmp_path):
    labs = "visit_id,time,item,value\n1,2021-03-03 00:00,clock,1\n1,2021-03-03,day,1\n1,2021-03-04 09:30,other,1\n"
    times = {}
    for midnight in ("auto", "exact", "unknown"):
        cohort = read_files(tmp_path, {"midnight": midnight}, **PLAIN, labs=labs)
        times[midnight] = [known(cohort, item)[-5:] for item in ("clock", "day")]
        assert any("timed at 00:00" in doubt for doubt in cohort.doubts) == (midnight == "auto")
    assert times == {"auto": ["23:59", "23:59"], "exact": ["00:00", "00:00"], "unknown": ["23:59", "23:59"]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (f"1,{MID_STAY},diagnosis,LOCAL", DISCHARGE),
        (",2021-03-01,diagnosis,ICD9", DISCHARGE),
        (",2021-02-28 22:00,diagnosis,ICD9", DISCHARGE),
        (f"1,{MID_STAY},procedure,ICD-10-PCS", DISCHARGE),
        (f"1,{MID_STAY},procedure,CPT4", DISCHARGE),
        (f",{MID_STAY},medication,HCPCS", DISCHARGE),
        (f"1,{MID_STAY},procedure,SNOMED", MID_STAY),
        (f"1,{MID_STAY},medication,NDC", MID_STAY),
        ("1,2021-04-01 09:00,diagnosis,ICD9", "2021-04-01 09:00"),
    ],
)
def test_a_plain_billing_code_waits_for_discharge(tmp_path, row, expected):
    codes = f"patient_id,visit_id,time,kind,system,code\n1,{row},777\n"
    assert known(read_files(tmp_path, visits=PLAIN["visits"], codes=codes), "777") == expected


def test_a_table_can_be_trusted(tmp_path):
    files = PLAIN | {"codes": f"visit_id,time,kind,code\n1,{MID_STAY},diagnosis,777\n"}
    assert known(read_files(tmp_path, {"trusted_times": "codes"}, **files), "777") == MID_STAY
    with pytest.raises(mpvaa.InputError, match=r"data.trusted_times: 'code'. Did you mean 'codes'"):
        read_files(tmp_path, {"trusted_times": "code"}, **files)


@pytest.mark.parametrize(
    ("type_concept", "expected"),
    [*((claim, DISCHARGE) for claim in (32810, 32846, 32855, 32873, 38000251, 32824, 123)), (32817, MID_STAY)],
)
def test_an_omop_row_from_a_claim_waits_for_discharge(tmp_path, type_concept, expected):
    procedures = "person_id,visit_occurrence_id,procedure_concept_id,procedure_datetime,procedure_type_concept_id\n"
    cohort = read_files(tmp_path, **OMOP | {"procedure_occurrence": f"{procedures}1,1,777,{MID_STAY},{type_concept}"})
    assert known(cohort, "777") == expected
    assert ["'123' (1)" in doubt for doubt in cohort.doubts] == [True] * (type_concept == 123)


def test_an_omop_discharge_summary_waits_and_other_notes_do_not(tmp_path):
    note = "person_id,visit_occurrence_id,note_datetime,note_type_concept_id,note_text\n"
    note += f"1,1,{MID_STAY},32831,progress\n1,1,{MID_STAY},32824,summary\n"
    assert spelled(read_files(tmp_path, **OMOP, note=note).notes.time) == [MID_STAY, DISCHARGE]


@pytest.mark.parametrize("code", ["CPT4/777", "PROCEDURE//CPT//777", "ICD9Proc/777", "SNOMED/777"])
def test_a_meds_billing_code_waits_for_the_end_column(tmp_path, code):
    rows = [(ADMISSION, "Visit/IP", 1, DISCHARGE), (ADMISSION, code, 1, "2021-03-02 10:00")]
    cohort = read_meds(tmp_path, rows, "time code visit_id end")
    assert (spelled(cohort.visits.end), known(cohort, "777")) == ([DISCHARGE], DISCHARGE)


def test_a_mimic_result_is_known_when_it_is_stored(tmp_path):
    labs = "subject_id,hadm_id,itemid,charttime,storetime,valuenum\n"
    labs += f"1,,77,{MID_STAY},2021-03-11 15:00,9\n1,1,88,{MID_STAY},,9\n1,1,99,{MID_STAY},2021-03-03 08:00,9\n"
    cohort = read_files(tmp_path, **MIMIC, labevents=labs)
    assert [known(cohort, item) for item in ("77", "88", "99")] == ["2021-03-11 15:00", MID_STAY, MID_STAY]
    assert known(read_files(tmp_path, {"trusted_times": "labevents"}), "77") == MID_STAY
    labs += "1,1,66,2021-03-04 00:00,2021-03-04 00:40,9\n"
    assert known(read_files(tmp_path, labevents=labs), "66") == "2021-03-04 00:40"


def test_a_discharge_without_its_time_of_day(tmp_path):
    visits = "patient_id,visit_id,start,end\n1,1,2021-03-01 10:00,2021-03-09\n1,2,2021-04-01 10:00,2021-04-01 00:00\n"
    visits += "1,3,2021-05-01 10:00,2021-05-03 00:00\n1,4,2021-06-01 10:00,2021-06-03 09:00\n"
    cohort = read_files(tmp_path, **PLAIN | {"visits": visits})
    assert [end[-5:] for end in spelled(cohort.visits.end)] == ["23:59", "23:59", "23:59", "09:00"]
    assert doubt_with(cohort, "3 visits have a time of day at their start", "data.midnight")
    settled = read_files(tmp_path, {"midnight": "unknown"})
    assert (spelled(settled.visits.end)[2], settled.doubts) == ("2021-05-03 23:59", ())


def test_a_label_at_the_start_of_a_visit_without_an_end_draws_a_warning(model, recwarn):
    visits = pd.DataFrame({"patient_id": 1, "visit_id": [1], "start": ADMISSION})
    cohort = mpvaa.Cohort.from_frames(visits, pd.DataFrame({"visit_id": [1], "kind": "diagnosis", "code": "x"}))
    labels = pd.DataFrame({"patient_id": 1, "time": ["2021-03-01 09:59:59", ADMISSION], "label": 1})
    assert len(model.batches(cohort, labels[:1]).ids) == 1
    assert not [warning for warning in recwarn if "very start" in str(warning.message)]
    with pytest.warns(mpvaa.DataWarning, match="1 of 2 times are at the very start.*give it its end"):
        model.batches(cohort, labels)


@pytest.mark.parametrize("seed", range(3))
def test_no_event_is_known_before_its_own_time_and_no_bill_before_its_discharge(seed):
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2021-03-01") + pd.to_timedelta(rng.integers(0, 900, 60), "h")
    end = start + pd.to_timedelta(rng.integers(1, 200, 60), "h")
    visits = pd.DataFrame({"patient_id": np.arange(60) % 9, "visit_id": np.arange(60), "start": start, "end": end})
    rows = visits.sample(400, replace=True, random_state=seed).reset_index(drop=True)
    time = rows.start + pd.to_timedelta(rng.integers(-30, 230, 400), "h")
    is_day = rng.random(400) < 0.4
    written = time.dt.strftime("%Y-%m-%d %H:%M").mask(is_day, time.dt.strftime("%Y-%m-%d"))
    kind = rng.choice(["diagnosis", "medication"], 400)
    codes = rows[["patient_id", "visit_id"]].assign(time=written, kind=kind, code=[f"{n:03}" for n in range(400)])
    stream = timeline_of(mpvaa.Cohort.from_frames(visits, codes)).stream

    times = dict(zip(np.array(stream.keys)[stream.key], stream.time, strict=True))
    ends = rows.end.mask((rows.end.dt.hour == 0) & (rows.start.dt.hour > 0), rows.end + pd.Timedelta("23:59:59"))
    for row in codes.assign(end=ends, is_day=is_day).itertuples():
        expected = pd.Timestamp(row.time)
        if row.is_day or expected.hour == 0:
            last_moment = expected + pd.Timedelta("23:59:59.999")
            expected = row.end if expected <= row.end < last_moment else last_moment
        if row.kind == "diagnosis":
            expected = max(expected, row.end)
        assert times[f"{row.kind}//{row.code}"] == pytest.approx(expected.timestamp(), abs=1e-4, rel=0)
