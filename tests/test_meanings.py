"""Lists and columns that change what a row means, and the doubts that a reading ends with."""

import json

import pandas as pd
import pytest
from helpers import MIMIC, OMOP, PLAIN, cli, doubt_with, read_files, read_meds, spelled, write_files

import mpvaa_jax as mpvaa
from mpvaa_jax.readers.notes.annotations import read_annotations
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records.schema import HIGH, LOW, NO_RANGE, NORMAL

START = "2021-03-01 10:00"
LATER = "2021-03-02 09:00"
END = "2021-03-09 12:00"
ETL_COLUMNS = "time code numeric_value text_value visit_id end unit table"


def event_keys(cohort):
    return set(cohort.events.code[cohort.events.hindsight_visit_id.isna()])


def test_meds_etl_from_omop(tmp_path):
    rows = [
        ("1961-03-01", "MEDS_BIRTH", None, None, None, None, None, "person"),
        ("1961-03-01", "Gender/F", None, None, None, None, None, "person"),
        (START, "Visit/IP", None, None, "5", END, None, "visit"),
        (END, "CMS Place of Service/31", None, None, "5", END, None, "visit"),
        ("2021-04-01 08:00", "CMS Place of Service/11", None, None, "6", None, None, "visit"),
        ("2021-05-01 08:00", "Visit/Spa", None, None, "7", "2021-05-01 09:00", None, "visit"),
        (LATER, "Visit/ER", None, None, "5", LATER, None, "visit_detail"),
        (START, "SNOMED/1", None, None, "5", None, None, "condition"),
        (LATER, "SNOMED/2", None, None, "5", None, None, "procedure"),
        (LATER, "SNOMED/3", 150.0, None, "5", None, "mg", "measurement"),
        (LATER, "SNOMED/4", None, None, "5", None, None, "observation"),
        (LATER, "CVX/5", None, None, "5", None, None, "drug_exposure"),
        (LATER, "ICD10CM/Z79.4", None, None, "5", None, None, "observation"),
        (LATER, "LOINC/29463-7", 2000.0, None, "5", None, "UCUM/[oz_av]", "measurement"),
        (LATER, "LOINC/11506-3", None, "A made-up cough.", "5", None, None, "note"),
    ]
    cohort = read_meds(tmp_path, rows, ETL_COLUMNS)
    assert cohort.visits.type.fillna("").tolist() == ["inpatient", "outpatient", ""]
    assert (spelled(cohort.visits.end)[0], cohort.open.any(), round(cohort.visits.age[0])) == (END, False, 60)
    assert dict(zip(cohort.codes.code, spelled(cohort.codes.time), strict=True)) == {
        "diagnosis/ICD10/Z794": END,
        "diagnosis/SNOMED/1": END,
        "medication/CVX/5": LATER,
        "procedure/SNOMED/2": LATER,
    }
    assert cohort.labs[["item", "value"]].to_numpy().tolist() == [["snomed/3", 150]]
    assert cohort.notes.text.tolist() == ["A made-up cough."]
    assert cohort.visits.weight_kg[0] == pytest.approx(56.7, abs=0.01)
    assert {"event/MEDS/SNOMED/4", "event/MEDS/Visit/ER"} <= event_keys(cohort)
    assert cohort.doubts == (doubt_with(cohort, "'Visit/Spa' (1)", "data.visit_type_rules"),)
    assert read_meds(tmp_path, rows, ETL_COLUMNS, visit_type_rules="Visit/Spa=other").doubts == ()


def test_meds_etl_from_mimic(tmp_path):
    rows = [
        ("1961-01-01", "MIMIC_IV_Gender/M", None, None, None, None, None, "hosp/patients"),
        (START, "MIMIC_IV_Admission/URGENT", None, None, 5, END, None, "hosp/admissions"),
        (START, "MIMIC_IV_Admission_Location/ER", None, None, 5, None, None, "hosp/admissions"),
        (END, "MIMIC_IV_Discharge_Location/DIED", None, None, 5, None, None, "hosp/admissions"),
        (LATER, "MIMIC_IV_LABITEM/50912", 1.5, None, 5, None, "mg/dL", "hosp/labevents"),
        (LATER, "MIMIC_IV_ITEM/220045", 80.0, None, 5, None, "bpm", "icu/chartevents"),
        (LATER, "MIMIC_IV_ITEM/225158/Bolus", 9.0, None, 5, END, "mL/hour", "icu/inputevents"),
        (LATER, "MIMIC_IV_Drug/Senna", 1.0, None, 5, None, "TAB", "hosp/prescriptions"),
        ("2021-03-03", "MIMIC_IV_OMR/Height (Inches)", 70.0, None, None, None, None, "hosp/omr"),
        (LATER, "HCFA/291", None, None, 5, None, None, "hosp/drgcodes"),
    ]
    cohort = read_meds(tmp_path, rows, ETL_COLUMNS)
    assert cohort.visits[["type", "gender", "height_cm"]].to_numpy().tolist() == [["inpatient", "M", 177.8]]
    assert (set(cohort.labs.item), set(cohort.codes.code)) == ({"50912", "220045"}, {"medication/NAME/senna"})
    assert spelled(cohort.events.time[cohort.events.code == "event/MEDS/HCFA/291"]) == [END]
    assert not any("DIED" in key for key in event_keys(cohort))
    assert cohort.dropped == {}


def test_the_meds_that_mimic_iv_meds_writes(tmp_path):
    rows = [
        (START, "HOSPITAL_ADMISSION//URGENT//UNK", None),
        (START, "LAB//SPECIMEN_COLLECTED//50912//STAT", None),
        (LATER, "LAB//RESULT//50912//mg/dL", 1.5),
        (LATER, "MEDICATION//Senna//Administered//00904516561", None),
        (LATER, "MEDICATION//Heparin//Not Given//63323026201", None),
        (LATER, "MEDICATION//START//UNK//00409490234", None),
        (LATER, "MEDICATION//START//UNK//UNK", None),
        (END, "HOSPITAL_DISCHARGE//HOME", None),
    ]
    cohort = read_meds(tmp_path, rows, "time code numeric_value")
    assert (cohort.labs.item.tolist(), spelled(cohort.labs.time)) == (["50912"], [LATER])
    assert set(cohort.codes.code) == {"medication/NAME/senna", "medication/NDC/00409490234"}
    assert cohort.dropped == {"data: dose not given": 1, "data: unknown drug": 1}


@pytest.mark.parametrize("birth", ["SNOMED/3950001", "SNOMED/184099003"])
def test_an_older_birth_code_is_no_diagnosis_and_no_visit(tmp_path, birth):
    cohort = read_meds(tmp_path, [("1960-01-01", birth), ("2020-01-01", "ICD10CM/I10")], "time code")
    assert (cohort.visits.age.tolist(), cohort.codes.code.tolist()) == ([60], ["diagnosis/ICD10/I10"])


def test_another_meds_split_is_held_out_and_named(tmp_path):
    write_files(tmp_path / "metadata", subject_splits="subject_id,split\n1,site_b\n2,train\n2,task_a\n3,train\n")
    write_files(tmp_path / "data", more=f"subject_id,time,code\n2,{START},X//1\n")
    cohort = read_meds(tmp_path, [(START, "ICD10CM/I10"), (START, "X//1"), (LATER, "X//2")], "time code")
    assert cohort.parts == {"1": "test", "2": "train"}
    assert cohort.dropped["subjects: no visit and no event"] == 1
    assert doubt_with(cohort, "'site_b' (1)", "split.file")
    assert doubt_with(cohort, "'X' (3)", "data.meds_prefixes")


def test_a_result_with_an_operator_is_a_bound(tmp_path):
    signs = {">": 4172704, "<=": 4171754, "<": 4171756, ">=": 4171755, "": 4172703}
    results = [(">", 6), ("<=", 6), ("<", 1), (">=", 3), ("", 6)]
    measurement = "person_id,visit_occurrence_id,measurement_concept_id,operator_concept_id,value_as_number"
    measurement += ",range_low,range_high\n" + "".join(f"1,1,11,{signs[sign]},{value},1,6\n" for sign, value in results)
    labs = "visit_id,item,value,low,high\n" + "".join(f"1,11,{sign}{value},1,6\n" for sign, value in results)
    omop = read_files(tmp_path / "omop", **OMOP, measurement=measurement).labs
    assert omop.level.tolist() == [HIGH, NO_RANGE, LOW, NO_RANGE, NORMAL]
    assert omop.text.astype(object).fillna("").tolist() == [">6", "<=6", "<1", ">=3", ""]
    pd.testing.assert_frame_equal(omop, read_files(tmp_path / "plain", **PLAIN, labs=labs).labs)


@pytest.mark.parametrize(
    ("concept", "source", "options", "kilograms"),
    [(8739, "", {}, 68.04), (9373, "", {}, 4.25), (0, "LBS", {}, 68.04), (0, "", {"units": "none=kg"}, 150)],
)
def test_a_weight_is_converted_from_its_unit(tmp_path, concept, source, options, kilograms):
    header = "person_id,visit_occurrence_id,measurement_concept_id,value_as_number,unit_concept_id,unit_source_value\n"
    cohort = read_files(tmp_path, options, **OMOP, measurement=f"{header}1,1,3025315,150,{concept},{source}\n")
    assert (cohort.visits.weight_kg[0], cohort.doubts) == (pytest.approx(kilograms, abs=0.01), ())


def test_a_weight_in_an_unknown_unit_is_not_kilograms(tmp_path):
    header = "person_id,visit_occurrence_id,measurement_concept_id,value_as_number,unit_concept_id\n"
    omop = read_files(tmp_path / "omop", **OMOP, measurement=f"{header}1,1,3025315,150,8582\n1,1,3025315,150,0\n")
    assert omop.visits.weight_kg.isna().all()
    assert omop.dropped == {"measurement: weight_kg in an unknown unit": 2}
    assert doubt_with(omop, "'8582' (1), 'none' (1)", "data.units")
    omr = "subject_id,chartdate,result_name,result_value\n1,2021-02-01,Weight (kg),70\n1,2021-02-02,Weight,150\n"
    mimic = read_files(tmp_path / "mimic", **MIMIC, omr=omr)
    assert (mimic.visits.weight_kg[0], mimic.dropped) == (70, {"omr: weight_kg in an unknown unit": 1})


def test_every_lab_item_can_be_named_with_its_unit(tmp_path):
    labs = "visit_id,item,value,unit\n1,Glucose,90,mg/dL\n1,glucose,5,mmol/L\n1,urea,4,mmol/L\n1,urea,5,\n"
    assert doubt_with(read_files(tmp_path, **PLAIN, labs=labs), "several units", ": 'lab//glucose' (2).")
    apart = read_files(tmp_path, {"split_units": True})
    assert (apart.labs.item.tolist()[1:], apart.doubts) == (["glucose [mmol/l]", "urea [mmol/l]", "urea"], ())


def test_omop_visit_concepts(tmp_path):
    concepts = {32037: "inpatient", 8971: "inpatient", 581381: "emergency", 8782: "outpatient", 8863: "", 424242: ""}
    visits = "person_id,visit_occurrence_id,visit_concept_id,visit_start_date\n"
    visits += "".join(f"1,{number},{concept},2021-03-01\n" for number, concept in enumerate(concepts))
    cohort = read_files(tmp_path, **OMOP | {"visit_occurrence": visits})
    assert cohort.visits.type.fillna("").tolist() == list(concepts.values())
    assert cohort.doubts == (doubt_with(cohort, ": '424242' (1)."),)


@pytest.mark.parametrize(
    ("cell", "codes"),
    [("401.9, 428.0", {"4019", "4280"}), ("4019;V5861|250", {"4019", "V5861", "250"}), ("428,0", {"4280"})],
)
def test_a_list_of_codes_in_a_cell_gives_each_code(tmp_path, cell, codes):
    cohort = read_files(tmp_path, **PLAIN | {"codes": f'visit_id,kind,system,code\n1,diagnosis,ICD9,"{cell}"\n'})
    assert set(cohort.codes.code) == {f"diagnosis/ICD9/{code}" for code in codes}
    assert len(cohort.doubts) == (len(codes) > 1)


UNKNOWN_VISITS = "person_id,visit_occurrence_id,condition_concept_id,condition_start_date\n1,1,5,2021-03-02\n"
DOUBTS = {
    "most of a table": (
        OMOP | {"condition_occurrence": UNKNOWN_VISITS + "1,8,6,2021-03-02\n1,9,7,2021-03-02\n"},
        "Most of the condition_occurrence table is left out: 2 of 3 rows",
        {"unknown_visits": "by_time"},
        lambda cohort: len(cohort.codes) == 3,
    ),
    "a visit before birth": (
        OMOP | {"visit_occurrence": OMOP["visit_occurrence"] + "1,2,9202,1900-01-01 08:00,1900-01-01 08:00\n"},
        "1 visits are left out, as they start before their patient's birth",
        {"missing_dates": "1900-01-01"},
        lambda cohort: cohort.dropped == {"visit_occurrence: no start": 1},
    ),
    "an endless stay": (
        PLAIN | {"visits": PLAIN["visits"] + "1,2,2021-04-01 10:00,2099-12-31 10:00,outpatient\n"},
        "1 visits end decades later",
        {"missing_dates": "2099-12-31"},
        lambda cohort: cohort.visits.end[1] == cohort.visits.start[1],
    ),
    "a malformed code": (
        PLAIN | {"codes": PLAIN["codes"] + "1,diagnosis,ICD9,I50.9\n1,diagnosis,ICD10,I50.9\n"},
        "'diagnosis/ICD9/I509' (1).",
        {"drop_malformed_codes": True},
        lambda cohort: (len(cohort.codes), sum(cohort.dropped.values())) == (2, 1),
    ),
    "a long emergency": (
        OMOP | {"visit_occurrence": OMOP["visit_occurrence"].replace("9201", "8870")},
        "data.visit_type_rules=8870=inpatient",
        {"visit_type_rules": "8870=inpatient"},
        lambda cohort: cohort.visits.type[0] == "inpatient",
    ),
    "an unused column": (
        PLAIN | {"visits": PLAIN["visits"].replace(",type", ",Type Name")},
        "type_name (nearest: type)",
        {"columns": "visits.type_name=type"},
        lambda cohort: cohort.visits.type[0] == "inpatient",
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_names_the_setting_that_settles_it(tmp_path, doubt):
    files, words, options, check = DOUBTS[doubt]
    with pytest.warns(mpvaa.DataWarning) as caught:
        cohort = read_files(tmp_path, **files)
    assert doubt_with(cohort, words, f"data.{next(iter(options))}") in [str(warning.message) for warning in caught]
    settled = read_files(tmp_path, options)
    assert settled.doubts == ()
    assert check(settled)


def test_every_real_icd9_code_is_well_formed(data):
    codes = [
        pd.DataFrame({"kind": kind, "code": (data / "terms" / file).read_text("cp1252").splitlines()})
        for kind, file in (("diagnosis", "CMS32_DESC_LONG_DX.txt"), ("procedure", "CMS32_DESC_LONG_SG.txt"))
    ]
    codes = pd.concat(codes).assign(visit_id=1, system="ICD9", code=lambda rows: rows.code.str.split().str[0])
    visits = pd.DataFrame({"patient_id": [1], "visit_id": 1, "start": 1})
    cohort = mpvaa.Cohort.from_frames(visits, codes, max_codes_per_visit=20_000)
    assert (len(cohort.codes) > 18_000, cohort.doubts) == (True, ())


def test_inspect_ends_with_the_doubts_and_tidy_records_have_none(tmp_path, capsys, cohort):
    files, words, _, _ = DOUBTS["a long emergency"]
    write_files(tmp_path, **files, observation="person_id\n1\n")
    for _ in ("read", "from the cache"):
        assert cli("inspect", tmp_path) == 0
        *_, unread, _, title, doubt = capsys.readouterr().out.splitlines()
        assert (unread.strip(), title, words in doubt) == ("observation.csv", "Doubts", True)
    assert cli("inspect", tmp_path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["doubts"] == [doubt.removeprefix("- ")]
    assert cli("synth", tmp_path / "synthetic", "--patients", 50) == 0
    assert mpvaa.read(tmp_path / "synthetic").doubts == cohort.doubts == ()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            'n1|MMI|5.1|Cough|C1|[sosy]|["Cough"-tx-2-"cough"-noun-1,"Cough"-tx-1-"cough"-noun-0]|TX|30/5;4/5|',
            ["n1", 4],
        ),
        ('n1|MMI|5.1|Cough|C1|[sosy]|["Cough"-tx-1-"cough"-noun-1]|TX|[4/5],[30/5]|', []),
        ('00000000.tx|MMI|0.9|Cough|C1|[sosy]|"Cough"-text-0-"cough"-NN-0|text|4/5|C08.618|', ["file", 4]),
        ('n1.txt|MMI|0.9|Cough|C1|[sosy]|"Cough"-text-0-"cough"--1|text|4/5||', []),
        ('n1|MM|6.2|Cough|C1|[sosy]|["Cough"-tx-2-"cough","Cough"-tx-1-"cough"]|TX|30:5|4:5|C08', ["n1", 30, "n1", 4]),
    ],
)
def test_metamap_in_its_versions_without_negated_terms(tmp_path, line, expected):
    (tmp_path / "file.mmi").write_text(line + "\n")
    reading = Reading()
    assert (
        read_annotations(tmp_path / "file.mmi", reading)[["note_id", "start"]].to_numpy().ravel().tolist() == expected
    )
    assert reading.dropped["annotations: negated term"] == line.count("-1,") + line.count("-1]") + line.count("-1|")
