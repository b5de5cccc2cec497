"""The converters in examples/, on made-up files and on the real ones."""

import io
import runpy
import shutil
import sys
import tarfile

import pandas as pd
import pytest
from helpers import ROOT, contents, plant

import mpvaa_jax as mpvaa


@pytest.fixture
def convert(monkeypatch, capsys):
    """Runs a converter as a script, and gives the lines that it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, source, out, *options):
        monkeypatch.setattr(sys, "argv", [name, str(source), str(out), *options])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture
def refusal(convert, capsys, tmp_path):
    """Runs a converter that must refuse and write nothing, and gives its message."""

    def run(name, source):
        before = contents(tmp_path / "out")
        with pytest.raises(SystemExit, match="2"):
            convert(name, source, tmp_path / "out")
        assert contents(tmp_path / "out") == before
        return capsys.readouterr().err

    return run


def lines(out, name):
    return (out / f"{name}.csv").read_text().splitlines()


def tally(printed):
    return {line for line in printed if not line.endswith(" rows")}


def cases_and_positives(out):
    labels = {path.stem: pd.read_csv(path).label for path in (out / "labels").iterdir()}
    return {name: (len(label), label.sum()) for name, label in labels.items()}


RECORDS = {
    "set-a/101.txt": "00:00,Age,54 00:00,Gender,0 00:00,Height,-1 00:00,ICUType,4 00:00,Weight,80.5 "
    "00:07,HR,73 25:30,Weight,82 48:00,Temp,-17.8",
    "set-a/102.txt": "00:00,Age,90 00:00,Gender,-1 00:00,Height,170.2 00:00,ICUType,1 01:00,,3 48:01,HR,60",
    "set-b/201.txt": "00:00,Age,33 00:00,Gender,1 00:00,ICUType,2 03:05,Na,140",
    "set-c/301.txt": "00:00,Age,61 00:00,Gender,1 00:00,ICUType,3",
}
OUTCOMES = {"a": "101,6,1,14,-1,0\n102,20,9,15,16,1\n", "b": "201,-1,-1,-1,2,1\n202,3,3,30,-1,0\n"}


@pytest.fixture
def icu(tmp_path):
    source = tmp_path / "icu"
    for name, rows in RECORDS.items():
        text = "\n".join(["Time,Parameter,Value", f"00:00,RecordID,{name[6:9]}", *rows.split()])
        plant(source, name, text=text)
    for letter, rows in OUTCOMES.items():
        header = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n"
        plant(source, f"Outcomes-{letter}.txt", text=header + rows)
    return source


def test_physionet_gives_the_tables_worked_by_hand(convert, icu, tmp_path):
    out = tmp_path / "out"
    printed = convert("physionet2012", icu, out)
    assert lines(out, "visits") == [
        "patient_id,visit_id,start,end,age,gender,type",
        "101,101,2000-01-01 08:00:00,2000-01-03 08:00:00,54,F,inpatient",
        "102,102,2000-01-01 08:00:00,2000-01-03 08:00:00,90,,inpatient",
        "201,201,2000-01-01 08:00:00,2000-01-03 08:00:00,33,M,inpatient",
        "301,301,2000-01-01 08:00:00,2000-01-03 08:00:00,61,M,inpatient",
    ]
    assert lines(out, "codes") == [
        "visit_id,time,kind,system,code,name",
        "101,2000-01-01 08:00:00,procedure,ICUType,4,Surgical ICU",
        "102,2000-01-01 08:00:00,procedure,ICUType,1,Coronary care unit",
        "201,2000-01-01 08:00:00,procedure,ICUType,2,Cardiac surgery recovery unit",
        "301,2000-01-01 08:00:00,procedure,ICUType,3,Medical ICU",
    ]
    assert lines(out, "labs") == [
        "visit_id,time,item,value",
        "101,2000-01-01 08:00:00,Weight,80.5",
        "101,2000-01-01 08:07:00,HR,73.0",
        "101,2000-01-02 09:30:00,Weight,82.0",
        "101,2000-01-03 08:00:00,Temp,-17.8",
        "102,2000-01-01 08:00:00,Height,170.2",
        "201,2000-01-01 11:05:00,Na,140.0",
    ]
    header = "patient_id,time,label"
    assert lines(out, "labels/death") == [
        header,
        "101,2000-01-03 08:00:00,0",
        "102,2000-01-03 08:00:00,1",
        "201,2000-01-03 08:00:00,1",
    ]
    assert lines(out, "labels/long_stay") == [header, "101,2000-01-03 08:00:00,0", "102,2000-01-03 08:00:00,1"]
    assert tally(printed) == {
        "Left out rows without a time, a parameter or a value: 1",
        "Left out rows after hour 48: 1",
        "Left out unknown values (-1) of Height: 1",
        "Left out unknown values (-1) of Gender: 1",
        "Left out outcomes without a record: 1",
        "Left out labels of records without outcomes: 1",
        "Left out long_stay labels of stays of unknown length: 1",
    }
    cohort = mpvaa.read(out)
    assert (len(cohort), len(cohort.labs), cohort.dropped) == (4, 6, {})
    assert cohort.codes.time.tolist() == cohort.visits.start.tolist()


def test_physionet_reads_archives_as_it_reads_folders(convert, icu, tmp_path):
    convert("physionet2012", icu, tmp_path / "unpacked")
    for name in ["set-a", "set-b"]:
        with tarfile.open(icu / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(icu / name, name)
    shutil.rmtree(icu / "set-a")
    convert("physionet2012", icu, tmp_path / "packed")
    assert contents(tmp_path / "packed") == contents(tmp_path / "unpacked")


def test_physionet_outcomes_change_only_the_labels(convert, icu, tmp_path):
    convert("physionet2012", icu, tmp_path / "first")
    outcomes = icu / "Outcomes-a.txt"
    outcomes.write_text(outcomes.read_text().replace("101,6,1,14,-1,0", "101,30,20,40,41,1"))
    convert("physionet2012", icu, tmp_path / "second")
    first = contents(tmp_path / "first")
    changed = {name for name, content in contents(tmp_path / "second").items() if content != first[name]}
    assert changed == {"labels/death.csv", "labels/long_stay.csv"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("set-a/103.txt", "Hello", "103.txt does not start with Time,Parameter,Value"),
        ("set-a/103.txt", "Time,Parameter,Value\n00:00,HR,fast", "not HH:MM, a name and a number"),
        ("set-a/103.txt", "Time,Parameter,Value\nnoon,HR,70", "not HH:MM, a name and a number"),
        ("set-b/101.txt", "Time,Parameter,Value\n00:00,HR,70", "Record 101 is in"),
        ("set-a.tar.gz", "Hello", "set-a.tar.gz is not a whole archive"),
        ("Outcomes-c.txt", "RecordID\n301", "Outcomes-c.txt needs whole numbers"),
        ("Outcomes-c.txt", "RecordID,Length_of_stay,In-hospital_death\n101,3,0", "Record 101 has two rows"),
    ],
)
def test_physionet_refuses_a_damaged_file(refusal, icu, name, text, message):
    assert message in refusal("physionet2012", plant(icu, name, text=text))


PERSONS = "DUPERSID,PANEL,AGE{yy}X,SEX,RTHLTH53,IPDIS{yy},TOTEXP{yy}"
STAYS = "DUPERSID,PANEL,EVNTIDX,IPBEGYR,IPBEGMM,IPENDYR,IPENDMM,RSNINHOS,ANYOPER,IPCCC1X"
EMERGENCIES = "DUPERSID,PANEL,EVNTIDX,ERDATEYR,ERDATEMM,VSTCTGRY,XRAYS,ERCCC1X"
CLINICS = "DUPERSID,PANEL,EVNTIDX,OPDATEYR,OPDATEMM,MEDPTYPE,OPCCC1X"
OFFICES = "DUPERSID,PANEL,EVNTIDX,OBDATEYR,OBDATEMM,DRSPLTY,LABTEST,EKG,OBCCC1X,OBCCC2X"
HEADERS = {"persons": PERSONS, "inpatient": STAYS, "emergency": EMERGENCIES, "outpatient": CLINICS, "office": OFFICES}
SURVEY = {
    # Both panels have a person 1. In panel 17, person 2 has no second year, and person 3 no first-year visit.
    "persons_2012": "1,17,40,1,1,0,0 2,17,-1,2,5,1,90000 3,17,70,2,2,0,0",
    "persons_2013": "1,17,41,1,4,1,12000 3,17,71,2,5,1,50000 1,18,8,2,5,2,30000 4,18,25,1,1,0,10",
    "persons_2014": "1,18,9,2,3,0,11999 4,18,26,1,-9,0,0",
    # Stay a began before the panel. Stays b and c cross the cut, d has no month, and e ends before it starts.
    "inpatient_2012": "2,17,a,2011,12,2012,2,1,1,108",
    "inpatient_2013": "1,17,b,2012,12,2013,1,2,2,122 3,17,c,2012,11,2013,2,-1,2,-1 "
    "1,18,d,2013,5,2013,-9,1,1,122 1,18,e,2013,6,2013,5,1,1,122",
    "emergency_2013": "1,18,f,2013,12,2,1,-9",
    "outpatient_2013": "4,18,g,2013,1,7,-1",
    # Visit i has no month, j is of nobody, and l is dated in the year before its file's.
    "office_2012": "1,17,h,2012,3,8,1,95,007,007 3,17,i,2012,-8,8,1,1,049,-1 9,17,j,2012,3,8,1,1,049,-1",
    "office_2014": "1,18,k,2014,7,-1,2,2,128,049 1,18,l,2013,7,-1,2,2,128,-1",
}


@pytest.fixture
def survey(tmp_path):
    source = tmp_path / "survey"
    source.mkdir()
    for name, header in HEADERS.items():
        for year in [2012, 2013, 2014]:
            columns = header.format(yy=year % 100)
            types = {column: str if "CCC" in column or "ID" in column else int for column in columns.split(",")}
            text = "\n".join([columns, *SURVEY.get(f"{name}_{year}", "").split()])
            pd.read_csv(io.StringIO(text), dtype=types).to_parquet(source / f"{name}_{year}.parquet")
    return source


def rewrite(path, change):
    change(pd.read_parquet(path)).to_parquet(path)


def test_meps_gives_the_tables_worked_by_hand(convert, survey, tmp_path):
    out = tmp_path / "out"
    printed = convert("meps", survey, out)
    assert lines(out, "visits") == [
        "patient_id,visit_id,start,end,age,gender,type",
        "17-2,17-2012-a,2012-01-15,2012-02-15,,F,inpatient",
        "17-1,17-2012-h,2012-03-15,2012-03-15,40,M,outpatient",
        "17-1,17-2013-b,2013-01-15,2013-01-15,41,M,inpatient",
        "17-3,17-2013-c,2013-01-15,2013-02-15,71,F,inpatient",
        "18-1,18-2013-f,2013-12-15,2013-12-15,8,F,emergency",
        "18-4,18-2013-g,2013-01-15,2013-01-15,25,M,outpatient",
        "18-1,18-2014-k,2014-07-15,2014-07-15,9,F,outpatient",
    ]
    codes = pd.read_csv(out / "codes.csv", dtype=str)
    assert codes.groupby(["kind", "system", codes.visit_id.str[-1]]).code.agg(" ".join).to_dict() == {
        ("diagnosis", "CCS", "a"): "108",
        ("diagnosis", "CCS", "b"): "122",
        ("diagnosis", "CCS", "h"): "007",
        ("diagnosis", "CCS", "k"): "128 049",
        ("procedure", "MEPS", "a"): "SETTING_inpatient RSNINHOS_1 ANYOPER",
        ("procedure", "MEPS", "b"): "SETTING_inpatient RSNINHOS_2",
        ("procedure", "MEPS", "c"): "SETTING_inpatient",
        ("procedure", "MEPS", "f"): "SETTING_emergency VSTCTGRY_2 XRAYS",
        ("procedure", "MEPS", "g"): "SETTING_outpatient MEDPTYPE_7",
        ("procedure", "MEPS", "h"): "SETTING_office DRSPLTY_8 LABTEST",
        ("procedure", "MEPS", "k"): "SETTING_office",
    }
    labelled = ["patient_id,time,label", "17-1,2012-12-31,1", "18-1,2013-12-31,0", "18-4,2013-12-31,0"]
    assert lines(out, "labels/admitted") == lines(out, "labels/costly") == labelled
    assert lines(out, "labels/poor_health") == labelled[:3]
    assert tally(printed) == {
        "Left out inpatient visits without a year or a month: 1",
        "Left out office visits without a year or a month: 1",
        "Left out stays that end before they start: 1",
        "Left out visits that end outside their file's year: 1",
        "Left out visits of people not in that year's file: 1",
        "Stays whose start was moved up to January of the year of discharge: 3",
        "Left out codes that were refused or not known: 1",
        "Left out labels of people with no first-year visit: 1",
        "Left out labels of people with no second year: 1",
        "Left out poor_health labels whose answer is missing: 1",
    }
    cohort = mpvaa.read(out)
    assert (len(cohort), len(cohort.codes), cohort.dropped) == (5, len(codes), {})


@pytest.mark.parametrize(
    ("column", "value", "label"),
    [("IPDIS14", 1, "admitted"), ("TOTEXP14", 12_000, "costly"), ("RTHLTH53", 4, "poor_health")],
)
def test_a_meps_outcome_changes_only_its_own_labels(convert, survey, tmp_path, column, value, label):
    convert("meps", survey, tmp_path / "first")
    rewrite(survey / "persons_2014.parquet", lambda rows: rows.assign(**{column: value}))
    convert("meps", survey, tmp_path / "second")
    first = contents(tmp_path / "first")
    changed = {name for name, content in contents(tmp_path / "second").items() if content != first[name]}
    assert changed == {f"labels/{label}.csv"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("persons_2012", lambda rows: rows.drop(columns="TOTEXP12"), "persons_2012.parquet has no column TOTEXP12"),
        ("persons_2012", lambda rows: rows.assign(DUPERSID="1"), "two rows for one PANEL and DUPERSID"),
        ("office_2012", lambda rows: rows.assign(OBCCC1X="flu"), "office file has a code that is not a whole number"),
    ],
)
def test_meps_refuses_a_damaged_table(refusal, survey, name, change, message):
    rewrite(survey / f"{name}.parquet", change)
    assert message in refusal("meps", survey)


def test_the_converters_name_a_missing_or_unreadable_file(refusal, icu, survey, tmp_path):
    assert "has no MEPS files" in refusal("meps", icu)
    assert "has no outcome file" in refusal("physionet2012", survey)
    shutil.copy(icu / "Outcomes-a.txt", survey)
    assert "has no records" in refusal("physionet2012", survey)
    (survey / "office_2013.parquet").unlink()
    assert f"There is no {survey / 'office_2013.parquet'}" in refusal("meps", survey)
    assert "office_2013.parquet cannot be read" in refusal("meps", plant(survey, "office_2013.parquet"))


def test_a_converter_runs_again_but_overwrites_nothing_else(convert, refusal, icu, tmp_path):
    out = tmp_path / "out"
    assert convert("physionet2012", icu, out) == convert("physionet2012", icu, out)
    (out / "visits.csv").unlink()
    plant(out, "labels/long_stay.csv")
    assert "long_stay.csv holds something else" in refusal("physionet2012", icu)


@pytest.mark.slow
def test_physionet_on_the_real_set_a(convert, data, tmp_path):
    """The challenge's set A has 4,000 stays and 554 deaths."""
    for name in ["set-a.tar.gz", "Outcomes-a.txt"]:
        (tmp_path / name).symlink_to(data / "physionet-2012" / name)
    out = tmp_path / "out"
    convert("physionet2012", tmp_path, out)
    assert len(pd.read_csv(out / "visits.csv")) == len(pd.read_csv(out / "codes.csv")) == 4000
    days = pd.read_csv(tmp_path / "Outcomes-a.txt").Length_of_stay
    assert cases_and_positives(out) == {"death": (4000, 554), "long_stay": ((days >= 0).sum(), (days > 14).sum())}
    labs = pd.read_csv(out / "labs.csv", usecols=["item", "value"])
    assert labs.item.nunique() == 38, "the 37 time series, and Height"
    assert (labs.value != -1).all()


@pytest.mark.slow
def test_meps_on_the_real_files(convert, data, tmp_path):
    convert("meps", data / "meps", tmp_path)
    expected = {"admitted": (24_297, 1896), "costly": (24_297, 2403), "poor_health": (24_096, 3411)}
    assert cases_and_positives(tmp_path) == expected
    visits = pd.read_csv(tmp_path / "visits.csv")
    assert (visits.patient_id.nunique(), visits.visit_id.nunique(), len(visits)) == (31_087, 365_133, 365_133)
    # Nothing from a second year's file starts by the cut.
    cases = visits.merge(pd.read_csv(tmp_path / "labels" / "admitted.csv"))
    is_first_year = cases.visit_id.str[:7].isin(["17-2012", "18-2013"])
    assert (cases.start <= cases.time).equals(is_first_year)


def test_meps_conditions_agree_with_the_survey_files(convert, data, tmp_path):
    source = data / "meps-conditions"
    printed = convert("meps_conditions", source, tmp_path, "--panels", "21")
    assert any("Left out visits without a month" in line for line in printed)
    cohort = mpvaa.read(tmp_path)
    stays = pd.concat([pd.read_parquet(source / f"inpatient_{year}.parquet") for year in (2016, 2017)])
    assert (cohort.visits.type == "inpatient").sum() == stays.IPENDMM[stays.PANEL == 21].between(1, 12).sum()
    assert cohort.events.code.cat.categories.str.fullmatch(r"diagnosis/ICD10/[A-Z]\d\w").all()
    assert ((cohort.patients.observed_until - cohort.patients.observed_from) / 86400).round().eq(731).all()


def test_nafld_loads_with_its_follow_up_and_no_visit(convert, data, tmp_path):
    printed = convert("nafld", data / "nafld", tmp_path)
    assert "Left out diagnoses without a day: 11" in printed
    cohort = mpvaa.read(tmp_path)
    assert (len(cohort), len(cohort.visits), cohort.dropped, cohort.doubts) == (11_634, 0, {}, ())
    source = pd.read_csv(data / "nafld" / "nafld1.csv.gz", dtype={"id": str}).set_index("id").loc[cohort.patient_ids]
    patients = cohort.patients.set_index("patient_id")
    assert patients.death.count() == source.status.sum() == 914
    assert ((patients.observed_until - patients.observed_from) / 86400 == source.futime).all()
    assert ((patients.observed_from - patients.birth) // (365.25 * 86400) == source.age).all()
    assert not {"lab//chol", "lab//dbp"} & set(cohort.events.code)


def test_the_hourly_eicu_tables_match_physionets_items(convert, data, tmp_path):
    convert("eicu_yaib", data / "eicu-demo-yaib", tmp_path)
    cohort = mpvaa.read(tmp_path, matches=ROOT / "examples" / "eicu_matches.csv")
    assert (len(cohort), cohort.doubts, cohort.dropped) == (2267, (), {})
    first = cohort.select("141765")
    rates = first.labs.query("item == 'hr'").sort_values("time")
    assert (rates.value.iloc[0], rates.time.iloc[0] - first.visits.start[0]) == (83, 3600)
    assert cohort.labs.query("item == 'fio2'").value.median() == pytest.approx(0.4)
