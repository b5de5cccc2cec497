"""A model at another site: names, matches, what `inspect` says of them, and adaptation."""

import dataclasses
import json
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import MIMIC, PLAIN, ROOT, TINY, assert_same_cohort, cli, doubt_with, frames_of, read_files, write_frames

import mpvaa_jax as mpvaa

ENCODER = "Xenova/all-MiniLM-L6-v2"
PAGE = ROOT / "docs" / "sites.md"


def recoded(frames):
    """The same records, with diagnoses in another system and their names spelled otherwise."""
    codes = frames["codes"].copy()
    rows = codes.kind == "diagnosis"
    codes.loc[rows, ["system", "code"]] = pd.DataFrame({"system": "LOCAL", "code": "L" + codes.code[rows]})
    codes.loc[rows, "name"] = codes.name[rows].str.upper() + ", unspecified"
    return frames | {"codes": codes}


def site_of(capsys, folder, model, *settings):
    assert cli("inspect", folder, "--model", model.path, "--json", *(["--set", *settings] if settings else [])) == 0
    return json.loads(capsys.readouterr().out)["model"]


def test_codes_of_another_system_are_read_by_name_and_their_risks_are_refused(model, cohort, frames):
    site = mpvaa.Cohort.from_frames(**recoded(frames))
    with pytest.warns(mpvaa.DataWarning, match="25 unseen codes and labs.* are read by name"):
        vectors = model.embed(site)
    np.testing.assert_allclose(vectors, model.embed(cohort), atol=1e-4)
    np.testing.assert_allclose(model.embed(site.select("pt0003x")), vectors.loc[["pt0003x"]], atol=1e-4)
    asked = ("diagnosis/ICD9/428", "90d")
    np.testing.assert_allclose(model.risk(site, *asked), model.risk(cohort, *asked), atol=1e-5)
    with pytest.raises(mpvaa.InputError, match=r"adapt the model with train\.init_from"):
        model.risk(site, "diagnosis/LOCAL/L4280", "90d")


def test_a_model_of_the_last_release_reads_nothing_by_name(frames):
    old = mpvaa.restore(ROOT / "tests" / "stored" / "v2")
    site = recoded({name: frames[name] for name in ("visits", "codes")})
    unnamed = site | {"codes": site["codes"].drop(columns="name")}
    vectors = [old.embed(mpvaa.Cohort.from_frames(**tables).select("pt0003x")) for tables in (site, unnamed)]
    pd.testing.assert_frame_equal(*vectors)


def test_inspect_says_what_is_read_as_what_and_a_table_of_matches_overrides_it(model, frames, tmp_path, capsys):
    site = recoded(frames)
    site["codes"].loc[site["codes"].code == "L5001", "name"] = "Zygomatic fracture"
    labs = site["labs"]
    site["labs"] = labs.assign(item=labs.item.replace("urea", "bun"), value=labs.value * 100)
    folder = write_frames(site, tmp_path / "site")
    found = site_of(capsys, folder, model)
    assert {row["code"]: row["read_as"] for row in found["by_name"]}["diagnosis/LOCAL/L4280"] == "diagnosis/ICD9/4280"
    assert [row["code"] for row in found["unread"]] == ["lab/bun", "diagnosis/LOCAL/L5001"]
    assert [(row["code"], row["differs_in"]) for row in found["differing_labs"]] == [("lab/sodium", "range")]
    assert sum(way["events"] for way in found["totals"].values()) == len(site["codes"]) + len(labs)

    matches = tmp_path / "matches.csv"
    matches.write_text(
        "code,match,factor\nlab/BUN,lab/urea,0.01\nlab/sodium,lab/sodium,0.01\n"
        "diagnosis/local/L5001,diagnosis/ICD-9/500.1,\ndiagnosis/LOCAL/L4280,,\n"
    )
    found = site_of(capsys, folder, model, f"data.matches={matches}")
    assert ([row["code"] for row in found["unread"]], found["differing_labs"]) == (["diagnosis/LOCAL/L4280"], [])
    assert [row["known"] for row in found["matched"]] == [True, True, True, False]
    assert cli("inspect", folder, "--model", model.path) == 0
    assert re.search(r"diagnosis/LOCAL/L4280 +HEART FAILURE.* diagnosis/ICD9/4280 +heart", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ({"Sodium.": "mmol/L"}, {"lab//sodium.": "lab//sodium"}),
        ({"Sodium.": "mg/dL"}, {}),
        ({"Sodium.": None}, {}),
        ({"Sodium.": "mmol/L", "(Sodium)": "mmol/L"}, {}),
        ({"Sodium.": "mmol/L", "sodium": "mmol/L"}, {}),
        ({"Sodium in urine": "mmol/L"}, {}),
    ],
)
def test_a_lab_is_read_by_name_only_in_the_same_unit_and_without_a_rival(model, items, expected):
    vocabulary = dataclasses.replace(model.vocabulary, units={"lab//sodium": "mmol/l"})
    labs = pd.DataFrame({"item": list(items), "unit": list(items.values())})
    site = mpvaa.Cohort.from_frames(labs=labs.assign(patient_id="a", time="2020-01-01 10:00", value=5))
    read = dataclasses.replace(model, vocabulary=vocabulary).encode_cohort(site).by_name
    assert {key: match.key for key, match in read.items()} == expected


def test_a_sentence_encoder_reads_a_synonym_that_letters_miss(model, frames, tmp_path, capsys):
    from huggingface_hub import hf_hub_download

    site = recoded(frames)
    site["codes"].loc[site["codes"].code == "L4280", "name"] = "Cardiac insufficiency"
    folder = write_frames(site, tmp_path / "site")

    def read_as(*settings):
        rows = site_of(capsys, folder, model, *settings)["by_name"]
        return {row["code"]: row["read_as"] for row in rows}.get("diagnosis/LOCAL/L4280")

    assert read_as() is None
    assert read_as(f"data.name_encoder={ENCODER}") == "diagnosis/ICD9/4280"
    (tmp_path / "encoder/onnx").mkdir(parents=True)
    for name in ("tokenizer.json", "onnx/model.onnx"):
        (tmp_path / "encoder" / name).symlink_to(hf_hub_download(ENCODER, name))
    assert read_as(f"data.name_encoder={tmp_path / 'encoder'}") == "diagnosis/ICD9/4280"


def test_a_missing_encoder_is_named_and_is_needed_only_for_unseen_names(model, frames, tmp_path, monkeypatch):
    site = mpvaa.Cohort.from_frames(**recoded(frames), name_encoder=str(tmp_path))
    with pytest.raises(mpvaa.InputError, match=r"needs tokenizer\.json and onnx/model\.onnx"):
        model.embed(site)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(mpvaa.InputError, match=r"pip install 'mpvaa-jax\[names\]'"):
        model.embed(site)
    assert len(model.embed(mpvaa.Cohort.from_frames(**frames, name_encoder=str(tmp_path)))) == 300


def test_the_page_adapts_a_model_that_then_knows_the_sites_codes(model, tmp_path, monkeypatch):
    site = recoded(frames_of(patients=200, seed=1))
    site["labs"] = site["labs"].replace({"item": {"urea": "bun"}})
    named = site["codes"].query("system == 'LOCAL'")[["code", "name"]].drop_duplicates()
    site["codes"] = site["codes"].drop(columns="name")
    write_frames(site, tmp_path / "data/site")
    named.to_csv(tmp_path / "names.csv", index=False)
    shutil.copytree(model.path, tmp_path / "runs/first")
    monkeypatch.chdir(tmp_path)
    page = PAGE.read_text()
    (tmp_path / "matches.csv").write_text(re.search(r"`matches.csv`:\n\n```csv\n(.*?)```", page, re.DOTALL)[1])
    commands = [
        line.split() for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in block.splitlines()
    ]
    for _, command, *arguments in commands:
        # A step this small changes no weight, so what follows is owed to the names alone.
        small = ["--config", TINY, "--set", "train.epochs=1", "train.learning_rate=1e-30"] * (command == "train")
        assert cli(command, *arguments, *small) == 0

    adapted = mpvaa.restore("runs/site")
    cohort = mpvaa.read("data/site", names="names.csv", matches="matches.csv")
    at_home = model.risk(cohort, "diagnosis/ICD9/5001", "90d").iloc[:, 0]
    assert adapted.risk(cohort, "diagnosis/LOCAL/L5001", "90d").iloc[:, 0].corr(at_home, "spearman") > 0.9
    assert len(pd.read_csv("risks.csv")) == 200
    with pytest.raises(mpvaa.InputError, match="Too few training patients had"):
        adapted.risk(cohort, "diagnosis/ICD9/428", "90d")


BOTH_VERSIONS = "visit_id,kind,system,code\n1,diagnosis,ICD9,V10.1\n1,diagnosis,ICD10,V10.1\n1,diagnosis,CCS,98\n"


def test_the_publishers_tables_name_only_their_own_system(data, tmp_path):
    names = f"{data}/terms/icd10cm_2019.csv.gz:{data}/terms/ccs_multi_dx_tool_2015.csv"
    cohort = read_files(tmp_path, {"names": names}, visits=PLAIN["visits"], codes=BOTH_VERSIONS)
    assert cohort.names.keys() == {"diagnosis/ICD10/V101", "diagnosis/CCS/098"}
    assert cohort.names["diagnosis/CCS/098"] == "Essential hypertension"
    assert cohort.names["diagnosis/ICD10/V101"].startswith("Pedal cycle passenger injured")


def test_names_and_matches_hold_in_a_store_and_a_changed_table_is_read_again(tmp_path):
    folder = write_frames(frames_of(patients=6, seed=0), tmp_path / "records")
    (tmp_path / "names.csv").write_text("kind,code,name\ndiagnosis,428.0,Weak heart\nlab,Sodium,Salt\n")
    (tmp_path / "matches.csv").write_text("code,match,factor\nlab/urea,lab/bun,2\nlab/ureaa,lab/bun,\n")
    options = {"names": tmp_path / "names.csv", "matches": tmp_path / "matches.csv"}
    cohort = mpvaa.read(folder, **options)
    assert (cohort.names["diagnosis/ICD9/4280"], cohort.names["lab/sodium"]) == ("Weak heart", "Salt")
    before = mpvaa.read(folder).labs.query("item == 'urea'").value
    np.testing.assert_allclose(cohort.labs.query("item == 'bun'").value, 2 * before)
    assert doubt_with(cohort, "data.matches lists keys that the records lack: lab//ureaa.")
    assert_same_cohort(mpvaa.prepare(folder, tmp_path / "store", shard_rows=20, **options), cohort)
    (tmp_path / "names.csv").write_text("code,name\nX,Nothing\n")
    assert doubt_with(mpvaa.read(folder, **options), "names none of the records' codes")


@pytest.mark.parametrize(
    ("setting", "table", "message"),
    [
        ("names", "code,name\n4019,One\n4019,Two\n", "gives code '4019' two names"),
        ("names", "code,meaning\n4019,One\n", "has no column name"),
        ("matches", "code,match\n4019,lab/x\n", "row 1, column code: '4019' is no key"),
        ("matches", "code,match\ndiagnosis/ICD9/4019,lab/x\n", "is a lab where the code is none"),
        ("matches", "code,match,factor\nlab/x,lab/y,0\n", "is not a number above 0"),
        ("matches", "code,match,factor\nlab/x,lab/y,n/a\n", "is not a number above 0"),
        ("matches", "code,match\nlab/x,lab/y\nlab/X,lab/z\n", "gives lab//x two matches"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, setting, table, message):
    (tmp_path / "table.csv").write_text(table)
    with pytest.raises(mpvaa.InputError, match=message):
        read_files(tmp_path / "records", {setting: tmp_path / "table.csv"}, **PLAIN)


def test_mimics_vital_signs_are_known_when_stored_under_one_name_and_unit(tmp_path):
    charts = (
        "subject_id,hadm_id,itemid,charttime,storetime,valuenum\n1,1,223761,2021-03-02 10:00,2021-03-02 11:30,100.4\n"
        "1,1,676,2021-03-02 12:00,2021-03-02 12:00,37\n1,1,220046,2021-03-02 12:00,2021-03-02 12:00,120\n"
    )
    cohort = read_files(tmp_path, **MIMIC, chartevents=charts)
    signs = cohort.events[cohort.events.code == "lab//temperature"]
    np.testing.assert_allclose(signs.value, [38, 37])
    assert ((signs.time - cohort.visits.start[0]) / 3600).tolist() == [25.5, 26]
    assert (len(cohort.events), len(cohort.labs), cohort.units) == (3, 0, {"lab//temperature": "degc"})
    assert len(mpvaa.read(tmp_path, chart_vitals=False).events) == 1
