"""The reader of FHIR R4: a worked example as NDJSON and as a bundle, and the open demos."""

import base64
import copy
import gzip
import json

import pandas as pd
import pytest
from helpers import assert_same_cohort, spelled

import mpvaa_jax as mpvaa

LOINC = "http://loinc.org"


def concept(system, code, display=None):
    return {"coding": [{"system": system, "code": code} | ({"display": display} if display else {})]}


def event(kind, name, visit="stay", **fields):
    references = {"subject": {"reference": "Patient/ann"}, "encounter": {"reference": f"Encounter/{visit}"}}
    return {"resourceType": kind, "id": name} | references | fields


def encounter(name, kind, start, end, **fields):
    facts = {"class": {"code": kind}, "period": {"start": start, "end": end}, "subject": {"reference": "Patient/ann"}}
    return {"resourceType": "Encounter", "id": name} | facts | fields


def day(number, hour):
    return f"2021-03-{number:02}T{hour:02}:00:00+01:00"


def pressure(code, value):
    return {"code": concept(LOINC, code), "valueQuantity": {"value": value, "code": "mm[Hg]"}}


def drug(code):
    return concept("http://www.nlm.nih.gov/research/umls/rxnorm", code)


FAILURE = concept("http://hl7.org/fhir/sid/icd-10-cm", "I50.9", "Heart failure")
FAILURE["coding"].insert(0, {"system": "urn:oid:1.2.3", "code": "local"})
NOTE = {"contentType": "text/plain; charset=latin-1", "data": base64.b64encode("Sjögren".encode("latin-1")).decode()}
RESOURCES = [
    {"resourceType": "Patient", "id": "ann", "gender": "female", "birthDate": "1950", "deceasedDateTime": "2022-02"},
    {"resourceType": "Patient", "id": "bob", "gender": "unknown"},
    encounter("stay", "IMP", day(1, 10), day(9, 12)),
    encounter("ward", "ACUTE", day(2, 10), day(3, 12), partOf={"reference": "Encounter/stay"}),
    encounter("never", "AMB", day(20, 10), day(20, 11), status="cancelled"),
    encounter("check", "AMB", day(5, 10), day(5, 11), subject={"reference": "Patient/bob"}),
    event("Condition", "c1", "ward", code=FAILURE, onsetDateTime="2001"),
    event("Condition", "c2", code=FAILURE, verificationStatus=concept("", "refuted")),
    event("Procedure", "p1", code=concept("http://snomed.info/sct", "40701008"), performedDateTime=day(2, 11)),
    event("Procedure", "p2", code=concept("http://snomed.info/sct", "1"), status="not-done"),
    event("Observation", "o1", component=[pressure("8480-6", 150), pressure("8462-4", 90)], issued=day(2, 15))
    | {"effectiveDateTime": day(2, 14), "code": concept(LOINC, "85354-9")},
    event("Observation", "o2", code=concept(LOINC, "2160-0"), status="entered-in-error", valueInteger=9),
    event("Observation", "o3", code=concept(LOINC, "29463-7"), valueQuantity={"value": 110, "code": "[lb_av]"})
    | {"effectiveDateTime": day(1, 11)},
    event("Observation", "o4", code=concept(LOINC, "1988-5"), valueQuantity={"value": 5, "comparator": "<"})
    | {"effectiveDateTime": day(1, 12)},
    {"resourceType": "Medication", "id": "one", "code": drug("1191")},
    {"resourceType": "Medication", "id": "mix"}
    | {"ingredient": [{"itemReference": {"reference": "Medication/one"}}, {"itemCodeableConcept": drug("161")}]},
    event("MedicationRequest", "m1", medicationReference={"reference": "Medication/mix"}, authoredOn=day(3, 9)),
    event("MedicationRequest", "m2", medicationReference={"reference": "#own"}, authoredOn=day(4, 9))
    | {"contained": [{"resourceType": "Medication", "id": "own", "code": drug("4603")}]},
    event(
        "Immunization", "i1", vaccineCode=concept("http://hl7.org/fhir/sid/cvx", "140"), occurrenceDateTime=day(5, 9)
    ),
    {"resourceType": "DocumentReference", "id": "d1", "subject": {"reference": "Patient/ann"}, "date": day(1, 11)}
    | {"context": {"encounter": [{"reference": "Encounter/stay"}]}, "type": concept(LOINC, "18842-5")}
    | {"content": [{"attachment": {"contentType": "application/pdf", "data": "AAAA"}}, {"attachment": NOTE}]},
    {"resourceType": "Claim", "id": "x"},
]


def write_export(folder, resources=RESOURCES):
    folder.mkdir(exist_ok=True)
    for kind in {resource["resourceType"] for resource in resources}:
        lines = [json.dumps(resource) + "\n" for resource in resources if resource["resourceType"] == kind]
        (folder / f"{kind}.ndjson").write_text("".join(lines))
    return folder


def test_the_worked_example(tmp_path):
    cohort = mpvaa.read(write_export(tmp_path))
    events = cohort.events
    assert sorted(
        zip(spelled(events.time), events.code, events.value.astype(float).round(1).fillna(0), strict=True)
    ) == [
        ("2021-03-01 10:00", "patient//weight_kg", 49.9),
        ("2021-03-01 11:00", "lab//1988-5=text:<5", 0),
        ("2021-03-02 10:00", "procedure/SNOMED/40701008", 0),
        ("2021-03-02 14:00", "lab//8462-4", 90),
        ("2021-03-02 14:00", "lab//8480-6", 150),
        ("2021-03-03 08:00", "medication/RXNORM/1191", 0),
        ("2021-03-03 08:00", "medication/RXNORM/161", 0),
        ("2021-03-04 08:00", "medication/RXNORM/4603", 0),
        ("2021-03-05 08:00", "medication/CVX/140", 0),
        ("2021-03-09 11:00", "diagnosis/ICD10/I509", 0),
    ]
    assert set(events.visit_id) == {"stay"}
    assert cohort.visits[["visit_id", "type"]].to_numpy().tolist() == [["stay", "inpatient"], ["check", "outpatient"]]
    assert (int(cohort.visits.age[0]), spelled(cohort.death[:1])) == (70, ["2022-02-28 23:59"])
    assert (list(cohort.documents.text), spelled(cohort.documents.time)) == (["Sjögren"], ["2021-03-09 11:00"])
    assert cohort.names["diagnosis/ICD10/I509"] == "Heart failure"
    assert cohort.dropped == {
        "condition: marked as refuted": 1,
        "encounter: marked as cancelled": 1,
        "observation: marked as entered-in-error": 1,
        "procedure: marked as not-done": 1,
        "resources: not a type that is read (Claim)": 1,
    }


def test_bundles_a_store_and_repeated_resources_give_the_same_cohort(tmp_path):
    cohort = mpvaa.read(write_export(tmp_path / "export"))
    store = mpvaa.prepare(tmp_path / "export", tmp_path / "store", shard_rows=1)
    assert store.shard_count == 2
    assert_same_cohort(store, cohort)

    entries = [{"fullUrl": f"urn:uuid:url-{resource['id']}", "resource": resource} for resource in RESOURCES]
    text = json.dumps({"resourceType": "Bundle", "type": "transaction", "entry": entries}, indent=1)
    for kind in ("Patient", "Encounter", "Medication"):
        text = text.replace(f'"{kind}/', '"urn:uuid:url-')
    (tmp_path / "bundles").mkdir()
    (tmp_path / "bundles/first.json").write_text(text, encoding="utf-8-sig")
    (tmp_path / "bundles/again.json.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "bundles/manifest.json").write_text("{}")
    twice = mpvaa.read(tmp_path / "bundles")
    assert twice.fingerprint == cohort.fingerprint
    assert twice.dropped["observation: repeat of a resource"] == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"performedDateTime": "soon"}, "Procedure/p1, column time: 'soon' is not a date"),
        ({"code": "40701008"}, r"Procedure\.ndjson, from line 1, holds a resource that is not valid FHIR R4"),
        ({"resourceType": "procedure"}, "not valid FHIR R4"),
        ({"id": "p2"}, "Procedure/p2 is in the files twice, in two versions"),
    ],
)
def test_a_bad_resource_is_refused_by_its_place(tmp_path, change, message):
    resources = [resource | change if resource["id"] == "p1" else resource for resource in copy.deepcopy(RESOURCES)]
    with pytest.raises(mpvaa.InputError, match=message):
        mpvaa.read(write_export(tmp_path, resources))


def test_a_file_that_is_cut_off_is_refused(tmp_path):
    file = write_export(tmp_path) / "Procedure.ndjson"
    file.write_text(file.read_text()[:-20])
    with pytest.raises(mpvaa.InputError, match=r"Procedure\.ndjson, line 2, is not valid JSON"):
        mpvaa.read(tmp_path)


def test_the_mimic_demo_agrees_with_its_own_tables(data, tmp_path):
    numbers = {}
    for name in ("Patient", "Encounter", "EncounterED", "EncounterICU", "Condition", "ConditionED", "ProcedureICU"):
        file = tmp_path / f"{name}.ndjson.gz"
        file.symlink_to(data / f"mimic-iv-demo-fhir/fhir/Mimic{name}.ndjson.gz")
        if name in ("Patient", "Encounter"):
            numbers |= {row["id"]: row["identifier"][0]["value"] for row in map(json.loads, gzip.open(file))}  # noqa: SIM115
    fhir, tables = mpvaa.read(tmp_path, timezone="America/New_York"), mpvaa.read(data / "mimic-iv-demo")
    assert sorted(fhir.patient_ids.map(numbers)) == sorted(tables.patient_ids)
    stays = fhir.visits[fhir.visits.type == "inpatient"]
    stays = stays.assign(patient_id=stays.patient_id.map(numbers), visit_id=stays.visit_id.map(numbers))
    both = tables.visits.merge(stays, on=["patient_id", "visit_id", "gender", "died"])
    assert len(both) == len(stays) == len(tables.visits) == 275
    # The export's rules for summer time are not New York's in every year.
    assert (both.start_x - both.start_y).abs().isin([0, 3600]).all()

    def diagnoses(cohort, ids):
        rows = pd.DataFrame(
            {"visit": ids.to_numpy()[cohort.codes.visit], "code": cohort.codes.code.astype(str)}
        ).dropna()
        return set(map(tuple, rows[rows.code.str.startswith("diagnosis/")].to_numpy()))

    assert diagnoses(fhir, fhir.visits.visit_id.map(numbers)) == diagnoses(tables, tables.visits.visit_id)


def test_a_bulk_export_of_synthea_is_read_whole(data):
    cohort = mpvaa.read(data / "synthea-fhir")
    assert (len(cohort), len(cohort.visits), len(cohort.documents), cohort.patients.death.count()) == (
        13,
        1215,
        1215,
        3,
    )
    kinds = cohort.events.code.astype(str).str.rpartition("/")[0].value_counts().to_dict()
    assert kinds == {
        "procedure/SNOMED": 2056,
        "medication/RXNORM": 1745,
        "diagnosis/SNOMED": 555,
        "medication/CVX": 161,
    }
    assert (cohort.notes.time.to_numpy() >= cohort.visits.end.to_numpy()[cohort.notes.visit]).all()
