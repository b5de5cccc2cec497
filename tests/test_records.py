"""The rules that every format shares, on plain tables."""

import dataclasses
import gzip

import numpy as np
import pandas as pd
import pytest
from helpers import codes_by_visit, frames_of, python, write_files

import mpvaa_jax as mpvaa
from mpvaa_jax.readers.tables import dates

VISITS = """patient_id,visit_id,start,end
1,10,2020-01-13,2020-01-15
1,11,2020-03-04,2020-03-06
2,20,2020-02-01,2020-02-02
"""
CODES = "visit_id,kind,system,code\n10,diagnosis,ICD9,428.0\n11,diagnosis,ICD9,38.9\n20,procedure,ICD9,42.81\n"


def read(tmp_path, options=None, **files):
    return mpvaa.read(write_files(tmp_path / "data", **{"visits": VISITS, "codes": CODES} | files), **(options or {}))


@pytest.mark.parametrize(
    ("kind", "system", "typed", "key"),
    [
        ("diagnosis", "ICD9", "428.0", "ICD9/4280"),
        ("diagnosis", "icd-9-cm", " 4280 ", "ICD9/4280"),
        ("diagnosis", "ICD9", "4280.0", "ICD9/4280"),
        ("diagnosis", "ICD9", "38.9", "ICD9/0389"),
        ("diagnosis", "ICD9", "389", "ICD9/389"),
        ("diagnosis", "ICD9", "38", "ICD9/038"),
        ("diagnosis", "ICD9", "v58.61", "ICD9/V5861"),
        ("diagnosis", "ICD9", '="0389"', "ICD9/0389"),
        ("diagnosis", "ICD10", "E88.09", "ICD10/E8809"),
        ("procedure", "ICD9", "3.31", "ICD9/0331"),
        ("medication", "NDC", "00006494300", "NDC/00006494300"),
        ("diagnosis", "", "038.9", "/038.9"),
    ],
)
def test_a_code_has_one_spelling(tmp_path, kind, system, typed, key):
    assert codes_by_visit(read(tmp_path, codes=f"visit_id,kind,system,code\n10,{kind},{system},{typed}\n")) == {
        ("10", f"{kind}/{key}")
    }


def saved(
    frames,
    folder,
    encoding="utf-8",
    before="",
    after="",
    suffix="csv",
    change=lambda name, frame: frame,
    **options,
):
    folder.mkdir()
    for name, frame in frames.items():
        content = (before + change(name, frame).to_csv(index=False, **options) + after).encode(encoding)
        (folder / f"{name}.{suffix}").write_bytes(gzip.compress(content) if suffix.lower().endswith("gz") else content)
    return folder


def padded(name, frame):
    return frame if name == "notes" else frame.astype("string").map(lambda cell: f" {cell} ", na_action="ignore")


def respelled(name, frame):
    return frame.assign(gender=frame.gender.map({"M": "male", "F": "Female"})) if name == "visits" else frame


def zoned(name, frame):
    if name != "visits":
        return frame
    return frame.assign(
        **{c: frame[c].dt.tz_localize("UTC").dt.tz_convert("America/New_York") for c in ("start", "end")}
    )


SAVED = {
    "byte-order mark": {"encoding": "utf-8-sig"},
    "crlf": {"lineterminator": "\r\n"},
    "utf-16 with tabs": {"encoding": "utf-16", "sep": "\t"},
    "utf-16 without a mark": {"encoding": "utf-16-le"},
    "decimal commas": {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"},
    "gzipped tabs": {"sep": "\t", "suffix": "TSV.GZ"},
    "title rows": {"before": 'sep=,\n"Export, all wards"\n\n'},
    "blank rows": {"after": "\n,,,\n  \n\n"},
    "upper case": {"change": lambda name, frame: frame.rename(columns=lambda c: c.upper().replace("_", " "))},
    "padded": {"change": padded},
    "all quoted": {"quoting": 1},
    "us dates": {"date_format": "%m/%d/%Y %I:%M %p"},
    "named months": {"date_format": "%d-%b-%Y"},
    "long dates": {"date_format": "%B %d, %Y"},
    "compact dates": {"date_format": "%Y%m%d"},
    "zulu": {"date_format": "%Y-%m-%dT%H:%M:%S.%fZ"},
    "offsets": {"change": zoned},
    "genders": {"change": respelled},
    "ids as floats": {"change": lambda name, frame: frame.astype({"visit_id": float})},
}


@pytest.mark.parametrize("variant", SAVED)
def test_files_as_people_save_them_give_the_same_cohort(tmp_path, variant):
    frames = frames_of(12, 0)
    numbers = {visit: 142_345 + n for n, visit in enumerate(frames["visits"].visit_id)}
    frames = {name: frame.assign(visit_id=frame.visit_id.map(numbers)) for name, frame in frames.items()}
    frames["codes"].loc[frames["codes"].code == "4280", "name"] = "Ménière’s"
    frames["notes"].loc[0, "text"] = 'said "café", then; left'
    clean = mpvaa.Cohort.from_frames(**frames)
    untidy = mpvaa.read(saved(frames, tmp_path / "data", **SAVED[variant]))
    assert (untidy.fingerprint, untidy.names) == (clean.fingerprint, clean.names)


def test_parquet_parts_and_frames_give_the_same_cohort(tmp_path, frames, cohort):
    for name, frame in frames.items():
        (tmp_path / name.upper()).mkdir()
        frame[:50].to_parquet(tmp_path / name.upper() / "a.parquet")
        frame[50:].to_csv(tmp_path / name.upper() / "b.csv.gz", index=False)
    assert mpvaa.read(tmp_path).fingerprint == cohort.fingerprint == mpvaa.Cohort.from_frames(**frames).fingerprint


@pytest.mark.parametrize(
    ("files", "message", "options", "check"),
    [
        (
            {"visits": "patient_id,visit_id,start\n1,10,03/04/2020\n"},
            r"row 1, column start: '03/04/2020' is ambiguous.*data.date_order",
            {"date_order": "dmy"},
            lambda c: str(dates.timestamps(c.visits.start.to_numpy())[0]).startswith("2020-04-03"),
        ),
        (
            {"visits": "patient_id,visit_id,start\n1,10,13/04/20\n"},
            "four-digit year.*data.date_format",
            {"date_format": "%d/%m/%y"},
            lambda c: c.visits.start[0] == pd.Timestamp("2020-04-13").timestamp(),
        ),
        (
            {"visits": VISITS.replace("2,20,", "1.2E+10,20,")},
            r"row 3, column patient_id: '1.2E\+10'.*spreadsheet.*data.literal_ids",
            {"literal_ids": True},
            lambda c: "1.2E+10" in c.patient_ids,
        ),
        (
            {"labs": 'visit_id,item,value\n10,ck,"1,234"\n'},
            "'1,234' is ambiguous.*data.decimal",
            {"decimal": "."},
            lambda c: c.labs.value[0] == 1234,
        ),
        (
            {"labs": "visit_id;item;value\n10;ck;1.234\n"},
            "'1.234' is ambiguous",
            {"decimal": ","},
            lambda c: c.labs.value[0] == 1234,
        ),
        (
            {"notes": f"visit_id,text\n10,{'word ' * 500_000}\n"},
            "longer than data.max_field_bytes",
            {"max_field_bytes": 3_000_000},
            lambda c: len(c.notes),
        ),
        (
            {"codes": "visit_id,kind,code\n" + "".join(f"10,diagnosis,c{n}\n" for n in range(5001))},
            "5,001 distinct codes.*data.max_codes_per_visit",
            {"max_codes_per_visit": 6000},
            lambda c: len(c.codes) == 5001,
        ),
    ],
)
def test_a_refusal_names_the_option_that_settles_it(tmp_path, files, message, options, check):
    with pytest.raises(mpvaa.InputError, match=message):
        read(tmp_path, **files)
    assert check(read(tmp_path, options, **files))


def test_other_values_settle_an_ambiguous_date_or_number(tmp_path):
    cohort = read(
        tmp_path,
        visits="patient_id,visit_id,start,end\n1,10,03/04/2020,25/04/2020\n",
        labs="visit_id;item;value;time\n10;ck;1.234;05/04/2020\n10;ck;7,5;\n",
    )
    assert cohort.labs.value.tolist() == [1234, 7.5]
    assert np.datetime_as_string(dates.timestamps(cohort.labs.time.to_numpy()), "D").tolist() == [
        "2020-04-05",
        "2020-04-25",
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"codes": gzip.compress((CODES + CODES[26:] * 50_000).encode())[:-200]}, r"codes\.csv is truncated"),
        (
            {"codes": CODES + "10,diagnosis,ICD9,1,extra\n"},
            r"codes\.csv, row 5: 5 fields where the header has 4",
        ),
        ({"codes": CODES + "10,diag"}, "2 fields where the header has 4"),
        ({"codes": CODES.replace("428.0", '"428.0')}, "quote"),
        ({"notes": 'visit_id,text\n10,"a secret that never ends\n11,more\n'}, "ends inside a quoted value"),
        ({"notes": "visit_id,text\n10,a secret, unquoted\n"}, "3 fields"),
        (
            {"codes": "visit_id,kind\n10,diagnosis\n"},
            r"codes\.csv has no column code\. Its columns are: visit_id, kind",
        ),
        ({"codes": "kind,code\ndiagnosis,1\n"}, "no column visit_id"),
        ({"codes": CODES.replace("procedure", "surgery")}, "row 3, column kind: 'surgery' is not diagnosis"),
        ({"codes": "visit_id,kind,code\n99,diagnosis,1\n"}, r"cohort is empty.*unknown visit \(1\)"),
        ({"codes": ""}, "is empty"),
        ({"visits": "patient_id,visit_id,start\n"}, "cohort is empty"),
        ({"visits": VISITS + "3,10,2021-01-01,\n"}, "repeats visit id '10'"),
        ({"visits": VISITS + ",30,2021-01-01,\n"}, "row 4, column patient_id: '' is missing"),
        ({"visits": VISITS + "3,30,2021-13-01,\n"}, "'2021-13-01' is not a date"),
        ({"visits": VISITS + "3,30,May 2021,\n"}, "'May 2021' is not a date"),
        ({"visits": "patient_id,visit_id,start\n1,10,13/04/2020\n1,11,04/13/2020\n"}, "written both ways"),
        ({"visits": "patient_id,visit_id,start,age\n1,10,1,old\n"}, "column age: 'old' is not a number"),
    ],
)
def test_bad_files_get_a_message_that_names_the_cause_and_no_note(tmp_path, files, message):
    with pytest.raises(mpvaa.InputError, match=message) as caught:
        read(tmp_path, **files)
    assert "secret" not in str(caught.value)


def test_a_program_ends_cleanly_after_a_large_file_is_refused_at_its_top(tmp_path):
    write_files(tmp_path, visits=VISITS)
    rows = CODES + "10,diagnosis,ICD9,4280,stray\n" + "10,diagnosis,ICD9,4280\n" * 3_000_000
    (tmp_path / "codes.csv.gz").write_bytes(gzip.compress(rows.encode(), 1))
    done = python("-m", "mpvaa_jax", "inspect", tmp_path, check=False)
    assert done.returncode == 2
    assert "5 fields where the header has 4" in done.stderr


def test_rows_left_out_are_counted(tmp_path):
    cohort = read(
        tmp_path,
        visits=VISITS + "3,30,2020-05-20,2020-05-01\n4,40,,\n",
        codes=CODES + "99,diagnosis,ICD9,1\n30,diagnosis,ICD9,1\n10,diagnosis,ICD9,4280\n10,diagnosis,ICD9,NULL\n",
    )
    assert cohort.dropped == {
        "codes: its visit was left out": 1,
        "codes: no code": 1,
        "codes: repeat of a code within its visit": 1,
        "codes: unknown visit": 1,
        "visits: discharge before admission": 1,
        "visits: no start": 1,
    }
    assert cohort.rows["codes"] == len(cohort.codes) + sum(
        n for reason, n in cohort.dropped.items() if reason.startswith("codes")
    )


def test_an_event_without_a_visit_joins_the_one_around_or_just_after_it(tmp_path):
    labs = "patient_id,time,item,value\n1,2020-01-14,in,1\n1,2020-03-03 06:00,before,1\n"
    labs += "1,2020-02-01,far,1\n2,2020-01-14,other,1\n1,2020-01-14 20:00,outer,1\n"
    cohort = read(tmp_path, visits=VISITS + "1,12,2020-01-14 10:00,2020-01-14 11:00\n", labs=labs)
    assert dict(zip(cohort.labs.item, cohort.visits.visit_id[cohort.labs.visit], strict=True)) == {
        "in": "10",
        "before": "11",
        "outer": "10",
    }
    assert (cohort.dropped, cohort.timeline_only) == ({}, {"labs: no visit id, and no visit at its time": 2})
    assert len(read(tmp_path, {"join_hours": 0}, labs=labs).labs) == 2


def test_visits_are_ordered_by_start_end_and_id(tmp_path):
    cohort = read(tmp_path, visits="patient_id,visit_id,start,end\n1,11,2,9\n1,10,2,3\n1,9,2,3\n1,20,1,\n")
    assert (cohort.visits.visit_id.tolist(), cohort.dated) == (["20", "9", "10", "11"], False)


def test_floats_that_lost_digits_are_refused(frames):
    with pytest.raises(mpvaa.InputError, match="stored as a float"):
        mpvaa.Cohort.from_frames(frames["visits"], frames["codes"].assign(code=250.1))
    with pytest.raises(mpvaa.InputError, match="stored as a float"):
        mpvaa.Cohort.from_frames(frames["visits"].assign(patient_id=np.float64(2**60)), frames["codes"])


def test_every_way_to_a_cohort_gives_the_public_class(cohort, frames):
    built = mpvaa.Cohort.from_frames(**frames)
    for made in (cohort, built, cohort.select("pt0003x"), dataclasses.replace(cohort, names={})):
        assert type(made) is mpvaa.Cohort


def test_lab_items_and_values_as_spreadsheets_leave_them(tmp_path):
    cohort = read(tmp_path, labs="visit_id,item,value\n10,Urea,１２\n11,UREA,1 200\n20,urea,#DIV/0!\n")
    assert (cohort.labs.item.tolist(), cohort.labs.value.fillna(0).tolist()) == (["urea"] * 3, [12, 1200, 0])
    assert cohort.labs.text.isna().all()


def test_spreadsheet_serials_are_not_taken_as_an_order_silently(tmp_path):
    visits = "patient_id,visit_id,start\n1,10,43831.5\n"
    with pytest.warns(mpvaa.DataWarning, match="data.date_format=excel"):
        read(tmp_path, visits=visits)
    assert (
        read(tmp_path, {"date_format": "excel"}, visits=visits).visits.start[0]
        == pd.Timestamp("2020-01-01 12:00").timestamp()
    )
