"""Kinds of file, spellings of dates and numbers, and the naming of what is not read."""

import io

import pandas as pd
import pyarrow as pa
import pytest
from helpers import OMOP, PLAIN, doubt_with, frames_of, plant, read_files, spelled, write_files, write_frames

import mpvaa_jax as mpvaa
from mpvaa_jax.tasks.label_table import read_labels

LABS = "visit_id,item,value\n1,urea,5\n"


@pytest.fixture(scope="module")
def few():
    return frames_of(12, 0)


@pytest.mark.parametrize(("suffix", "codec"), [("bz2", "bz2"), ("ZST", "zstd"), ("lz4", "lz4"), ("br", "brotli")])
def test_every_compression_of_arrow_is_read_as_a_table_and_as_a_part(tmp_path, suffix, codec):
    write_files(tmp_path, visits=PLAIN["visits"])
    write_files(tmp_path / "codes", a=PLAIN["codes"])
    files = {"labs": LABS, "codes/a": PLAIN["codes"], "codes/b": PLAIN["codes"].replace("4019", "4280")}
    for name, content in files.items():
        with pa.output_stream(tmp_path / f"{name}.csv.{suffix}", compression=codec) as file:
            file.write(content.encode())
    cohort = mpvaa.read(tmp_path)
    assert (cohort.rows, cohort.doubts) == ({"visits": 1, "codes": 2, "labs": 1}, ())


def test_partitioned_parquet_keeps_the_columns_in_its_folders(tmp_path, few):
    write_frames({name: frame for name, frame in few.items() if name != "codes"}, tmp_path)
    few["codes"].to_parquet(tmp_path / "codes.parquet", partition_cols=["kind", "system", "code"])
    assert mpvaa.read(tmp_path).fingerprint == mpvaa.Cohort.from_frames(**few).fingerprint


def test_workbooks_are_read_under_their_titles_and_other_sheets_are_named(tmp_path, few):
    for name, frame in few.items():
        with pd.ExcelWriter(tmp_path / f"{name}.xlsx") as book:
            if name == "labs":
                pd.DataFrame({"About": ["made up"]}).to_excel(book, sheet_name="Cover", index=False)
            frame.to_excel(book, sheet_name="Rows", index=False, startrow=2)
            book.sheets["Rows"]["A1"] = "An export"
    cohort = mpvaa.read(tmp_path)
    assert cohort.fingerprint == mpvaa.Cohort.from_frames(**few).fingerprint
    assert cohort.doubts == (doubt_with(cohort, "labs.xlsx", "and not 'Cover'"),)

    labels = pd.DataFrame({"patient_id": [7, "007"], "time": pd.Timestamp("2021-03-04 05:06"), "label": [True, False]})
    labels.to_excel(tmp_path / "labels.xlsx", index=False)
    found = read_labels(tmp_path / "labels.xlsx", cohort)
    assert (found.queries.patient_id.tolist(), found.truth.tolist()) == (["7", "007"], [[1], [0]])
    assert spelled(found.queries.time) == ["2021-03-04 05:06"] * 2
    (tmp_path / "labels.xlsx").write_text("patient_id,time,label\n")
    with pytest.raises(mpvaa.InputError, match=r"labels\.xlsx is damaged"):
        read_labels(tmp_path / "labels.xlsx", cohort)


@pytest.mark.parametrize(
    "name", ["labs.txt", "labs.csv.zip", "labs_2020.csv", "lab.csv", "codes/b.csv.xz", "notes.dta"]
)
def test_a_file_that_seems_to_be_a_table_of_ours_draws_a_warning(tmp_path, name):
    plant(tmp_path, name, "README.txt", "labels.csv", "plot.png")
    cohort = read_files(tmp_path, visits=PLAIN["visits"], codes__a=PLAIN["codes"])
    assert set(cohort.unread) == {name, "labels.csv"}
    assert cohort.doubts == (doubt_with(cohort, f"not read: {name}."),)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cdm/person.csv": OMOP["person"], "cdm/visit_occurrence.csv": ""}, r"There is one in .*cdm: give that"),
        ({"visits.txt": "", "codes.csv": ""}, r"no visits table.*not read: .*visits\.txt"),
        ({"visits.csv": "", "codes.sas7bdat": ""}, r"no codes table.*not read: .*codes\.sas7bdat"),
        ({"export.zip": ""}, r"no data set.*It holds export\.zip"),
    ],
)
def test_a_folder_that_cannot_be_read_is_told_what_it_holds(tmp_path, files, message):
    for name, content in files.items():
        plant(tmp_path, name, text=content)
    with pytest.raises(mpvaa.InputError, match=message):
        mpvaa.read(tmp_path)


def test_a_column_of_lists_is_refused_by_name(tmp_path, few):
    codes = few["codes"].assign(code=[[code] for code in few["codes"].code])
    codes.to_parquet(write_frames({"visits": few["visits"]}, tmp_path) / "codes.parquet")
    for read in (lambda: mpvaa.read(tmp_path), lambda: mpvaa.Cohort.from_frames(few["visits"], codes)):
        with pytest.raises(mpvaa.InputError, match="the column code holds lists"):
            read()


@pytest.mark.parametrize("save", ["to_csv labs.csv", "to_excel labs.xlsx", "to_parquet labs.parquet"])
def test_two_columns_of_one_name_are_refused_in_every_kind_of_file(tmp_path, save):
    method, name = save.split()
    labs = pd.DataFrame({"visit_id": [1], "item": "urea", "value": 5, "Value": 6})
    getattr(labs, method)(write_files(tmp_path, **PLAIN) / name, index=False)
    with pytest.raises(mpvaa.InputError, match=f"{name} has two columns named value"):
        mpvaa.read(tmp_path)


def test_stray_quotes_lose_no_concept_and_no_row_silently(tmp_path):
    concept = 'concept_id\tconcept_name\tconcept_code\n4\t"oddamine\t1\n5\tHigh pressure\t2\n7\tPad 5" wide\t3\n'
    assert read_files(tmp_path / "omop", **OMOP, concept=concept).names == {"diagnosis/OMOP/5": "High pressure"}
    codes = 'visit_id,kind,code,name\n1,procedure,a,"odd\n1,procedure,b,plain\n1,procedure,c,pad 5" wide\n'
    with pytest.raises(mpvaa.InputError, match="name seems to hold whole rows"):
        read_files(tmp_path / "plain", **PLAIN | {"codes": codes})


def test_bounds_and_sas_missing_values_are_read(tmp_path):
    visits = "patient_id,visit_id,start,age,weight_kg\n1,1,1,90+,.\n2,2,1,>89,70\n3,3,1,.,\n4,4,1,<1,\n5,5,1,≥ 85,\n"
    labs = "visit_id,item,value,low,high\n1,crp,0.4,.,<0.5\n1,crp,0.6,.,<0.5\n1,gfr,50,>=60,\n1,gfr,.,,\n"
    cohort = read_files(tmp_path, visits=visits, labs=labs)
    assert cohort.visits.age.fillna(-1).tolist() == [90, 90, -1, 0, 85]
    assert (cohort.labs.level.tolist(), cohort.dropped) == ([1, 2, 0, -1], {})


def test_values_as_other_programs_print_them(tmp_path):
    visits = "patient_id,visit_id,start,weight_kg,died\n1,1,1,inf,1.0E+00\n"
    cohort = read_files(tmp_path, visits=visits, labs="visit_id,item,value\n1,base\xa0excess,1\n1,Base excess,2\n")
    assert (cohort.visits.died[0], set(cohort.labs.item)) == (True, {"base excess"})
    assert cohort.dropped == {"visits: impossible weight_kg (the value only)": 1}


def times_of(*values):
    """Reads each value as the start of a visit, and gives it in seconds since 1970."""
    ids = [f"{number:04}" for number in range(len(values))]
    visits = pd.DataFrame({"patient_id": ids, "visit_id": ids, "start": values})
    codes = visits[["visit_id"]].assign(kind="diagnosis", system="ICD9", code="4019")
    return mpvaa.Cohort.from_frames(visits, codes).visits.start


@pytest.mark.parametrize(
    "written",
    [
        "15JAN2020:20:30:00",
        "15jan2020 20:30:00",
        "15-Jan-2020 20:30",
        "15-JAN-2020 08.30.00.000000 PM",
        "2020-01-15 8:30 p.m.",
        "Wed Jan 15 20:30:00 2020",
        "Wednesday, 15th January 2020 at 8:30 pm",
        "Jan 15, 2020, 8:30:00.000 PM",
        "1/15/2020 20:30",
        "15.1.2020, 20:30",
        "2020/01/15 22:30 GMT+2",
        "2020-01-15T15:00:00,000-05:30",
        "Wed, 15 Jan 2020 20:30:00 +0000",
        "20200115T203000Z",
        "20200115203000",
    ],
)
def test_an_unambiguous_date_reads_in_any_usual_spelling(written):
    assert times_of(written).tolist() == [pd.Timestamp("2020-01-15 20:30").timestamp()]


@pytest.mark.parametrize(
    "written", ["15JAN20", "Jan 2020", "15 January", "2020", "2020-15-01", "20201501", "2020-01-15 20:30 CST", "20:30"]
)
def test_a_date_that_would_need_a_guess_names_the_setting(written):
    with pytest.raises(mpvaa.InputError, match=r"data\.date_format"):
        times_of("2020-01-15", written)


@pytest.mark.parametrize("pattern", ["%d%b%Y:%H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%c"])
def test_random_times_come_back_as_they_were_written(pattern):
    seconds = pd.Series(range(-(10**9), 6 * 10**9, 23_456_789))
    assert times_of(*pd.to_datetime(seconds, unit="s").dt.strftime(pattern)).tolist() == seconds.tolist()


def test_a_late_byte_of_windows_1252_is_refused_until_the_encoding_is_named(tmp_path):
    notes = io.StringIO()
    pd.DataFrame({"visit_id": 1, "text": ["plain " * 100] * 600 + ["café"]}).to_csv(notes, index=False)
    with pytest.raises(mpvaa.InputError, match=r"notes.csv is not in UTF-8.*data.encoding"):
        read_files(tmp_path, **PLAIN, notes=notes.getvalue().encode("cp1252"))
    assert "café" in set(read_files(tmp_path, {"encoding": "cp1252"}).notes.text)
