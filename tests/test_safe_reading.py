"""Records that are easy to misread give the right value with no setting, or are refused by name."""

import numpy as np
import pandas as pd
import pytest
from helpers import MIMIC, OMOP, PLAIN, assert_same_cohort, doubt_with, read_files, read_meds, spelled, write_files

import mpvaa_jax as mpvaa

START = "2021-03-01 10:00"
MID_STAY = "2021-03-03 09:00"
END = "2021-03-09 12:00"
STAY = [(START, "HOSPITAL_ADMISSION", 1), (END, "HOSPITAL_DISCHARGE", 1)]
MEASUREMENT = "person_id,visit_occurrence_id,measurement_concept_id,"


def labs_in(format, folder, rows, **options):
    """Results of item 77 in the stay, each as (time, value, unit)."""
    if format.startswith("meds"):
        events = [("1960-05-20", "MEDS_BIRTH", None, None, None), *((*row, None, None) for row in STAY)]
        for time, value, unit in rows:
            code, unit = (f"LAB//77//{unit}", None) if format == "meds codes" else ("LAB//77", unit)
            events.append((time, code, 1, str(value) or None, unit))
        return read_meds(folder, events, "time code visit_id text_value unit", **options)
    lines = "".join(f"1,1,77,{time},{value},{unit},\n" for time, value, unit in rows)
    visits = f"patient_id,visit_id,start,end,age\n1,1,{START},{END},60\n"
    tables = {
        "plain": PLAIN | {"visits": visits, "labs": "patient_id,visit_id,item,time,value,unit,low\n" + lines},
        "mimic": MIMIC | {"labevents": "subject_id,hadm_id,itemid,charttime,value,valueuom,valuenum\n" + lines},
        "omop": OMOP
        | {
            "measurement": f"{MEASUREMENT}measurement_datetime,value_source_value,unit_source_value,value_as_number\n"
            + lines
        },
    }
    return read_files(folder, options, **tables[format])


every_format = pytest.mark.parametrize("format", ["plain", "mimic", "omop", "meds", "meds codes"])


@every_format
def test_a_result_dated_before_birth_waits_for_discharge(tmp_path, format):
    cohort = labs_in(format, tmp_path, [("1900-01-01 10:15", 3, "u")])
    assert (spelled(cohort.labs.time), spelled(cohort.stays.start)) == ([END], [START])
    assert [count for reason, count in cohort.dropped.items() if "before birth" in reason] == [1]


def test_a_stay_from_before_birth_is_left_out_and_a_newborn_is_not(tmp_path):
    person = OMOP["person"] + "2,2021,8532\n"
    visits = OMOP["visit_occurrence"] + "1,2,9201,1900-01-01,2020-01-09\n2,3,9201,2021-02-01,2021-02-03\n"
    cohort = read_files(tmp_path, **OMOP | {"person": person, "visit_occurrence": visits})
    assert (cohort.visits.visit_id.tolist(), cohort.dropped) == (["1", "3"], {"visit_occurrence: no start": 1})


def test_dates_that_stand_for_none_make_no_endless_stay(tmp_path):
    visits = PLAIN["visits"] + "1,2,1900-01-01,2020-01-09,inpatient\n1,3,2021-06-01,9999-12-31,inpatient\n"
    cohort = read_files(tmp_path, **PLAIN | {"visits": visits})
    assert (cohort.visits.visit_id.tolist(), cohort.open.tolist()) == (["1", "3"], [False, True])


@pytest.mark.parametrize(
    ("columns", "written", "expected"),
    [
        ("measurement_date,measurement_datetime", "2021-03-07,1900-01-01 10:15", "2021-03-07 23:59"),
        ("measurement_date,measurement_datetime", "2021-03-07,2021-03-02 10:15", "2021-03-07 23:59"),
        ("measurement_date,measurement_time", "2021-03-03,06:15:00", "2021-03-03 06:15"),
        ("measurement_date,measurement_time", "2021-03-03,2021-03-03", "2021-03-03 23:59"),
        ("measurement_datetime,measurement_time", "2021-03-03 00:00,6:40 PM", "2021-03-03 18:40"),
    ],
)
def test_an_omop_result_is_known_on_its_own_date(tmp_path, columns, written, expected):
    cohort = read_files(tmp_path, **OMOP, measurement=f"{MEASUREMENT}{columns},value_as_number\n1,1,77,{written},3\n")
    assert spelled(cohort.labs.time) == [expected]


@pytest.mark.parametrize("spelling", ["text", "pattern", "typed"])
def test_a_local_midnight_is_a_day_and_midnight_in_utc_is_not(spelling):
    times = pd.to_datetime([START, END, "2021-03-03 00:00", "2021-03-04 16:00"]).tz_localize("America/Los_Angeles")
    pattern = "%d.%m.%y %H:%M %z" if spelling == "pattern" else "%Y-%m-%dT%H:%M:%S%z"
    times = times if spelling == "typed" else times.strftime(pattern)
    visits = pd.DataFrame({"patient_id": 1, "visit_id": 1, "start": times[:1], "end": times[1:2]})
    labs = pd.DataFrame({"visit_id": 1, "item": "lactate", "value": 2.0, "time": times[2:]})
    cohort = mpvaa.Cohort.from_frames(visits, labs=labs, date_format=pattern * (spelling == "pattern"))
    assert sorted(spelled(cohort.labs.time)) == ["2021-03-04 07:59", "2021-03-05 00:00"]


def test_times_with_and_without_an_offset_need_a_zone(tmp_path):
    labs = "visit_id,item,value,time\n1,a,1,2021-03-03T17:00:00Z\n"
    with pytest.raises(mpvaa.InputError, match=r"UTC offset.*data.timezone"):
        read_files(tmp_path, **PLAIN, labs=labs)
    assert spelled(read_files(tmp_path, {"timezone": "America/Los_Angeles"}).labs.time) == [MID_STAY]


@every_format
def test_only_the_evening_before_shows_that_a_midnight_is_real(tmp_path, format):
    times = ["2021-03-02 23:00", "2021-03-03 00:00", "2021-03-05 00:00", "2021-03-05 01:00"]
    labs = labs_in(format, tmp_path, [(time, value, "u") for value, time in enumerate(times)]).labs
    assert spelled(labs.sort_values("value").time) == [*times[:2], "2021-03-05 23:59", times[3]]


@pytest.mark.parametrize("seed", range(3))
def test_no_patient_changes_when_another_is_known(seed):
    rng = np.random.default_rng(seed)
    visits = pd.DataFrame({"patient_id": range(6), "visit_id": range(6), "start": "2021-03-01", "end": "2021-03-09"})
    visit = rng.integers(6, size=200)
    hours = np.where(visit % 2, rng.integers(24, 120, 200), 24 * rng.integers(1, 5, 200))
    time = pd.Timestamp("2021-03-01") + pd.to_timedelta(hours, "h")
    labs = pd.DataFrame({"visit_id": visit, "item": "a", "value": np.arange(200), "time": time})
    together = mpvaa.Cohort.from_frames(visits, labs=labs).labs.set_index("value").time
    for own in range(6):
        alone = mpvaa.Cohort.from_frames(visits, labs=labs[visit == own]).labs.set_index("value").time
        assert together[alone.index].equals(alone)


def omop_stay(column, value):
    header, row = OMOP["visit_occurrence"].splitlines()
    return OMOP | {"visit_occurrence": f"{header},{column}\n{row},{value}\n"}


@pytest.mark.parametrize(
    "files",
    [
        omop_stay("discharged_to_concept_id", 4216643),
        omop_stay("discharge_to_concept_id", 4216643),
        OMOP | {"person": f"person_id,year_of_birth,death_datetime\n1,1960,{END}\n"},
        MIMIC | {"admissions": f"subject_id,hadm_id,admittime,dischtime,deathtime\n1,1,{START},{END},{END}\n"},
        MIMIC | {"patients": "subject_id,gender,anchor_age,anchor_year,dod\n1,F,60,2021,2021-03-09\n"},
        None,
    ],
)
def test_a_death_counts_wherever_it_is_recorded(tmp_path, files):
    meds = [STAY[0], (END, "HOSPITAL_DISCHARGE//DIED", 1)]
    cohort = read_files(tmp_path, **files) if files else read_meds(tmp_path, meds)
    assert (cohort.visits.died.tolist(), spelled(cohort.patients.death)[0][:10]) == ([True], END[:10])


def test_a_death_before_birth_has_no_date(tmp_path):
    cohort = read_files(tmp_path, **OMOP, death="person_id,death_date\n1,1900-01-01\n")
    assert (cohort.patients.death.count(), cohort.dropped, cohort.after_death.any()) == (
        0,
        {"deaths: no date": 1},
        False,
    )


def test_a_death_of_nobody_is_counted_and_a_stay_under_way_is_open(tmp_path):
    cohort = read_files(
        tmp_path, **omop_stay("visit_type_concept_id", 32220), death="person_id,death_date\n9,2021-03-08"
    )
    assert (cohort.patients.death.count(), cohort.dropped, cohort.open.tolist()) == (
        0,
        {"death: unknown patient": 1},
        [True],
    )


@pytest.mark.parametrize(
    ("concept", "source", "expected"), [(71, 0, END), (73, 72, END), (2788038, 0, END), (73, 73, MID_STAY)]
)
def test_an_omop_procedure_of_a_billing_vocabulary_waits_for_discharge(tmp_path, concept, source, expected):
    concepts = "concept_id,concept_name,vocabulary_id\n71,a,ICD10PCS\n72,b,CPT4\n73,c,SNOMED\n"
    procedures = "person_id,visit_occurrence_id,procedure_concept_id,procedure_source_concept_id,procedure_datetime,"
    procedures += f"procedure_type_concept_id\n1,1,{concept},{source},{MID_STAY},32817\n"
    cohort = read_files(tmp_path, **OMOP | {"procedure_occurrence": procedures}, concept=concepts)
    assert spelled(cohort.codes.time[cohort.codes.code.str.startswith("procedure")]) == [expected]


@every_format
def test_units_are_kept_apart_and_their_spellings_are_not(tmp_path, format):
    cohort = labs_in(format, tmp_path / "two", [(MID_STAY, 98.6, "degF"), (MID_STAY, 37, "Cel")])
    assert dict(zip(cohort.labs.item, cohort.labs.value.round(), strict=True)) == {"77 [degf]": 99, "77 [degc]": 37}
    cohort = labs_in(format, tmp_path / "one", [(MID_STAY, 80, "mm Hg"), (MID_STAY, 90, "mm[Hg]"), (MID_STAY, "", "x")])
    assert (cohort.labs.item.tolist(), cohort.units, cohort.dropped) == (["77"] * 3, {"lab//77": "mmhg"}, {})
    np.testing.assert_array_equal(cohort.labs.value, [80, 90, np.nan])


@every_format
def test_a_number_in_text_is_a_number_however_it_is_spelled(tmp_path, format):
    values = ["1250.5", "1.2505e+03", "1 250.5", "1250.5 mg/dL", "1250.5mg/dL", "1:8"]
    labs = labs_in(format, tmp_path, [(MID_STAY, value, "mg/dl") for value in values]).labs
    assert (labs.value.fillna(0).tolist(), set(labs.item)) == ([1250.5] * 5 + [0], {"77"})


def test_an_item_is_one_in_any_form_of_its_letters(tmp_path):
    labs = "visit_id,item,value\n1,Ur\u00e9e,1\n1,ure\u0301e,2\n1,\uff35r\u00e9e,3\n"
    assert read_files(tmp_path, **PLAIN, labs=labs).labs.item.tolist() == ["ur\u00e9e"] * 3


def test_a_unit_counts_in_the_value_under_another_name_and_on_any_meds_event(tmp_path):
    labs = "visit_id,item,value\n1,glucose,90 mg/dL\n1,glucose,5.4 mmol/L\n1,glucose,2 plus\n"
    found = read_files(tmp_path / "value", **PLAIN, labs=labs).labs
    assert found.item.tolist() == ["glucose [mg/dl]", "glucose [mmol/l]", "glucose"]
    np.testing.assert_allclose(found.value, [90, 5.4, np.nan])
    with pytest.raises(mpvaa.InputError, match=r"data.columns=labs.units=unit"):
        read_files(tmp_path / "name", **PLAIN, labs="visit_id,item,value,units\n1,a,1,g\n")
    rows = [(START, "DRIP", 1.0, "mL/hour"), (END, "DRIP", 2.0, "mcg/min")]
    events = read_meds(tmp_path / "meds", rows, "time code numeric_value unit").events
    assert set(events.code) == {"event/MEDS/DRIP [ml/hour]", "event/MEDS/DRIP [ug/min]"}


def test_a_store_parts_units_and_picks_names_as_its_folder_does(tmp_path):
    visits = "patient_id,visit_id,start\n" + "".join(f"{n},{n},{START}\n" for n in range(6))
    labs = "visit_id,item,value,unit\n" + "".join(f"{n},sugar,5,{'gm'[n == 5]}\n{n},urea,2,g\n" for n in range(6))
    names = ["A slip", *["Usual"] * 5]
    codes = "visit_id,kind,code,name\n" + "".join(f"{n},diagnosis,x,{name}\n" for n, name in enumerate(names))
    cohort = read_files(tmp_path / "data", visits=visits, labs=labs, codes=codes)
    store = mpvaa.prepare(tmp_path / "data", tmp_path / "store", shard_rows=4)
    assert_same_cohort(store, cohort)
    assert (store.shard_count > 2, store.units, store.names["diagnosis//x"]) == (True, cohort.units, "Usual")
    assert set(store.labs.item) == {"sugar [g]", "sugar [m]", "urea"}


def test_a_stand_in_is_no_number_where_the_range_rules_it_out(tmp_path):
    labs = "visit_id,item,value,low,high\n1,ph,-1,7.35,7.45\n1,ph,9999,7.35,7.45\n1,ph,7.3,7.35,7.45\n1,be,-1,-2,2\n"
    cohort = read_files(tmp_path, **PLAIN, labs=labs)
    np.testing.assert_allclose(cohort.labs.value, [np.nan, np.nan, 7.3, -1])
    assert (cohort.labs.level.tolist(), list(cohort.dropped.values())) == ([-1, -1, 0, 1], [2])


@every_format
def test_a_stand_in_without_a_range_is_refused_until_it_is_listed(tmp_path, format):
    def numbers(values, **options):
        cohort = labs_in(format, tmp_path, [(MID_STAY, value, "u") for value in values], **options)
        return cohort.labs.value.dropna().tolist()

    with pytest.raises(mpvaa.InputError, match=r"data.missing_values=77=-1"):
        numbers([-1, 7, -1, 8, 9])
    assert numbers([-1, 7, -1, 8, 9], missing_values="77=-1") == [7, 8, 9]
    assert numbers([-1, 7, -1, 8, 9], missing_values="77=") == [-1, 7, -1, 8, 9]
    assert numbers([-1, -3, -1, 2, 4]) == [-1, -3, -1, 2, 4]


def test_meds_text_and_static_facts(tmp_path):
    rows = [("1960-05-20", code, None) for code in ("MEDS_BIRTH", "Race/5", "Eyes/brown")]
    rows += [(None, code, None) for code in ("ETHNICITY//X", "OUTCOME//bad", "BLOOD//A")]
    rows += [(START, "CULTURE", "Positive"), (END, "CULTURE", "negative"), (END, "STATUS", "Expired")]
    cohort = read_meds(tmp_path, rows, "time code text_value", meds_static="BLOOD//")
    keys = cohort.events.code.astype(str).str.removeprefix("event/MEDS/")
    assert set(keys[cohort.events.time == -np.inf]) == {"Race/5", "Eyes/brown", "ETHNICITY//X", "BLOOD//A"}
    assert set(keys[cohort.events.time > 0]) == {"CULTURE", "CULTURE=text:positive", "CULTURE=text:negative"}
    assert doubt_with(cohort, "'OUTCOME' (1)", "data.meds_static")
    assert sum(cohort.dropped.values()) == 2


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        ("medication/NDC/00123045607", "NDC:00123-0456-07 NDC:0123-0456-07 NDC:00123-456-07 NDC:00123-0456-7"),
        ("medication/NDC/00123045607", "NDC:0123045607 NDC:123045607 NDC:123045607.0"),
        ("diagnosis/ICD10/I10", "ICD10:I10X ICD-10:i10.x ICD10:I10.- ICD10:I10†"),
        ("diagnosis/ICD10/W19XXXA", "ICD10CM:W19.XXXA"),
        ("diagnosis/ICD10GM/E1190", "ICD-10-GM:E11.90 ICD10GM:e1190"),
        ("procedure/CPT4/00100", "CPT:100 CPT-4:00100 cpt4:100.0"),
        ("procedure/HCPCS/J1100", "HCPCS:j1100"),
        ("procedure/MSDRG/064", "MS-DRG:64 MSDRG:064"),
        ("procedure/REVENUECODE/0450", "Revenue_Code:450"),
        ("procedure/OPCS4/K401", "OPCS-4:K40.1 OPCS:k401"),
        ("procedure/OPS/547011", "OPS:5-470.11"),
    ],
)
def test_a_code_has_one_key_in_all_its_spellings(key, spellings):
    codes = pd.DataFrame([spelling.split(":") for spelling in spellings.split()], columns=["system", "code"])
    visits = pd.DataFrame({"patient_id": [1], "visit_id": 1, "start": 1})
    cohort = mpvaa.Cohort.from_frames(visits, codes.assign(visit_id=1, kind=key.partition("/")[0]))
    assert cohort.codes.code.tolist() == [key]


def test_an_end_of_follow_up_is_not_taken_for_the_end_of_a_visit(tmp_path):
    cohort = read_files(tmp_path, **PLAIN | {"visits": f"patient_id,visit_id,start,followup_end\n1,1,{START},{END}\n"})
    assert doubt_with(cohort, "followup_end").endswith("visits.followup_end=")
    write_files(tmp_path, visits=f"patient_id,visit_id,start,Discharge Date\n1,1,{START},{END}\n")
    with pytest.raises(mpvaa.InputError, match=r"data.columns=visits.discharge_date=end"):
        read_files(tmp_path)
    assert spelled(read_files(tmp_path, {"columns": "visits.discharge_date=end"}).codes.time) == [END]


def test_a_table_on_two_sheets_is_refused(tmp_path):
    with pd.ExcelWriter(write_files(tmp_path, **PLAIN) / "labs.xlsx") as workbook:
        for year in ("2020", "2021"):
            pd.DataFrame({"visit_id": [1], "item": "a", "value": 1}).to_excel(workbook, sheet_name=year, index=False)
    with pytest.raises(mpvaa.InputError, match="both '2020' and '2021'"):
        read_files(tmp_path)
