"""MIMIC-III, MIMIC-IV, MEDS and OMOP: the open demos, and one made-up cohort written in each."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import cli, codes_by_visit, frames_of, write_frames

import mpvaa_jax as mpvaa
from mpvaa_jax.readers.synthetic import synthetic_tables


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mimic-iii-demo", ["mimic3", 100, 14, 129, 1761, 486, 4816]),
        ("mimic-iv-demo", ["mimic4", 100, 48, 275, 4506, 667, 9019]),
        ("mimic-iv-demo-meds", ["meds", 100, 48, 275, 4506, 667]),
        ("mimic-iv-demo-omop", ["omop", 100]),
        ("synthea-omop", ["omop", 28]),
    ],
)
def test_inspect_reproduces_counts_made_with_pandas(data, capsys, name, expected):
    assert cli("inspect", data / name, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    counts = [report[key] for key in ("format", "patients", "returning_patients", "visits")]
    # A drug counts each time that it is prescribed, so drugs are compared as (visit, code) pairs.
    drugs = mpvaa.read(data / name).codes.code.str.startswith("medication").sum()
    counts += [report["codes"]["diagnosis"], report["codes"]["procedure"], drugs]
    assert report["codes"]["medication"] >= drugs
    assert counts[: len(expected)] == expected
    assert cli("inspect", data / name) == 0
    assert "Commonest codes" in capsys.readouterr().out


def test_mimic3_details(data):
    cohort = mpvaa.read(data / "mimic-iii-demo")
    assert cohort.dropped["prescriptions: no NDC"] == 1478
    assert cohort.visits.age.max() == 91.4
    assert 30 < cohort.visits.weight_kg.min() < cohort.visits.weight_kg.max() < 300
    assert cohort.names["diagnosis/ICD9/4280"] == "Congestive heart failure, unspecified"
    assert cohort.rows["labevents"] == len(cohort.labs) + sum(
        n for why, n in [*cohort.dropped.items(), *cohort.timeline_only.items()] if why.startswith("labevents")
    )


def test_mimic4_and_its_meds_copy_agree(data):
    tables, events = (mpvaa.read(data / name) for name in ("mimic-iv-demo", "mimic-iv-demo-meds"))
    for kind in ("diagnosis", "procedure"):
        assert codes_by_visit(tables, kind) == codes_by_visit(events, kind)
    columns = ["patient_id", "visit_id", "start", "end", "gender"]
    pd.testing.assert_frame_equal(tables.visits[columns], events.visits[columns])
    assert pd.Series(events.parts).value_counts().to_dict() == {"train": 80, "validation": 10, "test": 10}


def test_omop_filters(data):
    cohort = mpvaa.read(data / "mimic-iv-demo-omop", exclude_type_concepts=[32817])
    assert cohort.dropped["condition_occurrence: type concept filtered out"] == 12_608
    assert (~mpvaa.read(data / "mimic-iv-demo-omop").coded).sum() == 574
    inpatient = mpvaa.read(data / "synthea-omop", visit_types=["inpatient", "emergency"])
    assert inpatient.dropped["visit_occurrence: type not in data.visit_types"] == 1722


def as_mimic(frames, version):
    visits, codes, labs, notes = (
        frames[name].rename(columns={"patient_id": "subject_id", "visit_id": "hadm_id"}) for name in frames
    )
    people = visits.groupby("subject_id").first().reset_index()
    icd = {"icd9_code": codes.code} if version == 3 else {"icd_code": codes.code, "icd_version": 9}
    hosp = {
        "admissions": visits.rename(columns={"start": "admittime", "end": "dischtime"}),
        "patients": people.assign(
            **({"dob": "1950-01-01"} if version == 3 else {"anchor_age": 70, "anchor_year": 2020})
        ),
        "diagnoses_icd": codes.assign(**icd)[codes.kind == "diagnosis"],
        "procedures_icd": codes.assign(**icd)[codes.kind == "procedure"],
        "prescriptions": codes.assign(ndc=codes.code.str.lstrip("0"))[codes.kind == "medication"],
        "labevents": labs.assign(itemid=labs.item, valuenum=labs.value, charttime=None),
    }
    if version == 3:
        all_notes = pd.concat([notes.assign(category="Discharge summary"), notes.assign(category="Nursing")])
        return {"": hosp | {"noteevents": all_notes}}
    return {"hosp": hosp, "note": {"discharge": notes}}


def as_meds(frames, dialect):
    visits = frames["visits"]
    codes, labs, notes = (frames[name].merge(visits, on="visit_id") for name in ("codes", "labs", "notes"))
    prefix = {"diagnosis": "DIAGNOSIS//ICD//9//", "procedure": "PROCEDURE//ICD//9//", "medication": "NDC/"}
    spelled = codes.kind.map(prefix) + codes.code
    if dialect == "slash":
        dotted = {
            "diagnosis": "ICD9CM/" + codes.code.str[:3] + "." + codes.code.str[3:],
            "procedure": "ICD9Proc/" + codes.code.str[:2] + "." + codes.code.str[2:],
        }
        spelled = spelled.case_when([(codes.kind == kind, value) for kind, value in dotted.items()])
    people = visits.drop_duplicates("patient_id").drop(columns="visit_id")
    events = pd.concat(
        [
            people.assign(code="MEDS_BIRTH", time=pd.Timestamp("1950-01-01")),
            people.assign(code="GENDER//" + people.gender),
            visits.assign(code="HOSPITAL_ADMISSION//URGENT", time=visits.start),
            visits.assign(code="HOSPITAL_DISCHARGE//HOME", time=visits.end),
            codes.assign(code=spelled, time=codes.end),
            labs.assign(code="LAB//" + labs.item, time=labs.end, numeric_value=labs.value),
            notes.assign(code="NOTE", time=notes.end, text_value=notes.text),
        ]
    ).rename(columns={"patient_id": "subject_id"})
    columns = ["subject_id", "time", "code", "numeric_value", "text_value"]
    if dialect != "slash":
        columns.append("visit_id")
    return {"data/train": {"0": events[columns]}}


def as_omop(frames):
    visits, codes, labs, notes = (
        frames[name].rename(columns={"patient_id": "person_id", "visit_id": "visit_occurrence_id"}) for name in frames
    )
    codes, labs, notes = (frame.merge(visits, on="visit_occurrence_id") for frame in (codes, labs, notes))
    people = visits.drop_duplicates("person_id")
    tables = {
        "person": people.assign(
            year_of_birth=1950,
            month_of_birth=1,
            day_of_birth=1,
            gender_concept_id=people.gender.map({"M": 8507, "F": 8532}),
        ),
        "visit_occurrence": visits.assign(
            visit_start_date=visits.start, visit_end_datetime=visits.end, visit_concept_id=9201
        ),
        "measurement": labs.assign(
            measurement_concept_id=0, measurement_source_value=labs.item, value_as_number=labs.value
        ),
        "note": notes.assign(note_text=notes.text, note_id=np.arange(len(notes))),
    }
    for kind, table in (
        ("diagnosis", "condition_occurrence"),
        ("procedure", "procedure_occurrence"),
        ("medication", "drug_exposure"),
    ):
        stem = table.split("_")[0]
        tables[table] = codes.assign(**{f"{stem}_concept_id": 0, f"{stem}_source_value": codes.code})[
            codes.kind == kind
        ]
    return {"": tables}


def write(folders, root):
    for name, tables in folders.items():
        write_frames(tables, root / name)
    return root


def essence(cohort):
    visits = cohort.visits[["patient_id", "start", "end", "gender", "type"]]
    codes = sorted((v, key.split("/")[0], key.split("/")[2], t) for v, key, t in cohort.codes.itertuples(index=False))
    labs = sorted(cohort.labs[["visit", "item", "value", "time"]].itertuples(index=False, name=None))
    return visits.to_dict("list"), codes, labs, cohort.notes[["visit", "text", "time"]].to_dict("list")


WRITERS = {
    "mimic3": lambda frames: as_mimic(frames, 3),
    "mimic4": lambda frames: as_mimic(frames, 4),
    "meds with visit ids": lambda frames: as_meds(frames, "double"),
    "meds with admissions": lambda frames: as_meds(frames, "slash"),
    "omop": as_omop,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", WRITERS)
def test_one_cohort_reads_back_the_same_from_each_format(tmp_path, writer, seed):
    frames = frames_of(15, seed)
    cohort = mpvaa.read(write(WRITERS[writer](frames), tmp_path))
    assert cohort.format == writer.split()[0]
    assert essence(cohort) == essence(mpvaa.Cohort.from_frames(**frames))
    assert cohort.visits.age.between(70, 73).all()


def test_meds_without_visits_has_one_a_day_and_takes_a_users_prefixes(tmp_path):
    times = pd.to_datetime(["2020-01-01 08:00", "2020-01-01 17:00", "2020-01-03 09:00"])
    (tmp_path / "data").mkdir()
    pd.DataFrame({"subject_id": 1, "time": times, "code": ["ICD10CM/I50.9", "RX//aspirin", "RX//aspirin"]}).to_parquet(
        tmp_path / "data" / "0.parquet"
    )
    assert mpvaa.read(tmp_path).timeline_only == {"data: no rule for prefix RX": 2}
    cohort = mpvaa.read(tmp_path, meds_prefixes=["RX//=medication:LOCAL"])
    assert list(zip(cohort.codes.visit, cohort.codes.code, strict=True)) == [
        (0, "diagnosis/ICD10/I509"), (0, "medication/LOCAL/aspirin"), (1, "medication/LOCAL/aspirin"),
    ]  # fmt: skip


def test_omop_note_nlp_gives_the_notes_concepts(tmp_path):
    folders = as_omop(frames_of(5, 0))
    columns = {
        "note_id": 0,
        "offset": [8, 16],
        "lexical_variant": ["arrived", "feeling"],
        "note_nlp_concept_id": [77, 78],
        "term_exists": ["Y", "N"],
    }
    folders[""]["note_nlp"] = pd.DataFrame(columns)
    cohort = mpvaa.read(write(folders, tmp_path))
    assert cohort.spans[["start", "stop", "concept"]].to_numpy().tolist() == [[1, 2, "77"]]
    assert cohort.dropped["note_nlp: negated term"] == 1


@pytest.mark.parametrize("writer", ["mimic4", "meds with admissions", "omop"])
def test_a_model_knows_its_codes_in_another_format(tmp_path, model, frames, writer):
    cohort = mpvaa.read(write(WRITERS[writer](frames), tmp_path))
    assert len(model.encode_cohort(cohort).unknown) == 0
    assert np.isfinite(model.embed(cohort)).all(axis=None)


def test_the_synthetic_cohort_is_seeded_labelled_and_shaped_like_mimic(tmp_path):
    first, again, other = (synthetic_tables(30, seed) for seed in (1, 1, 2))
    assert all(first[name].equals(again[name]) for name in first)
    assert not first["DIAGNOSES_ICD"].equals(other["DIAGNOSES_ICD"])
    assert cli("synth", tmp_path / "synthetic", "--patients", 500) == 0
    cohort = mpvaa.read(tmp_path / "synthetic")
    sizes = np.bincount(cohort.visit_patient[cohort.codes.visit])
    assert (cohort.synthetic, cohort.format, len(cohort), cohort.dropped) == (True, "mimic3", 500, {})
    assert 50 < len(cohort.codes) / len(cohort.visits) < 60
    assert sizes.max() > 3 * np.median(sizes)
    assert len(cohort.notes) == len(cohort.visits)
    assert cli("synth", tmp_path) == 2
