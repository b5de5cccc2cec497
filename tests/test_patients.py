"""Patients' own facts and follow-up, in every format, and records that have no visits."""

import numpy as np
import pandas as pd
import pytest
from helpers import (
    MIMIC,
    OMOP,
    PLAIN,
    ROOT,
    TINY,
    TINY_SKETCH,
    assert_same_cohort,
    cli,
    read_files,
    read_meds,
    write_frames,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import mpvaa_jax as mpvaa

ENTRY = pd.Timestamp("2010-01-01 12:00")
CODES = "patient_id,time,kind,code\n1,2021-03-01 10:00,diagnosis,a\n"


def facts(cohort):
    """Spells the first patient's birth, gender, death and follow-up."""
    row = cohort.patients.iloc[0][["birth", "gender", "death", "observed_from", "observed_until"]]
    return [None if pd.isna(x) else x if x in ("F", "M") else f"{pd.Timestamp(x, unit='s'):%Y-%m-%d}" for x in row]


def test_plain_patients_give_visits_their_age_gender_and_death(tmp_path):
    patients = (
        "Patient ID,birth,gender,death,observed_from,observed_until\n1,1961-03-01,female,2021-03-09,2015-01-01,\n"
    )
    cohort = read_files(tmp_path, **PLAIN, patients=patients + "2,1950,,,,2020-05-20\n")
    assert facts(cohort) == ["1961-03-01", "F", "2021-03-09", "2015-01-01", None]
    assert facts(cohort.select("2")) == ["1950-07-01", None, None, None, "2020-05-20"]
    (visit,) = cohort.visits.itertuples()
    assert (visit.age, visit.gender, visit.died) == (pytest.approx(60, abs=0.01), "F", True)
    assert (cohort.dropped, cohort.doubts) == ({}, ())


def test_each_format_fills_the_table_of_patients(tmp_path):
    periods = "person_id,observation_period_start_date,observation_period_end_date\n1,2019-01-01,2019-06-30\n"
    periods += "1,2019-07-01,2019-12-31\n1,2021-01-01,2021-12-31\n9,2019-01-01,2019-12-31\n"
    omop = read_files(tmp_path / "a", **OMOP, observation_period=periods, death="person_id,death_date\n1,2021-12-31\n")
    assert facts(omop) == ["1960-07-01", "M", "2021-12-31", "2019-01-01", "2021-12-31"]
    assert np.diff(omop.gaps[["start", "end"]]).ravel() / 86400 == pytest.approx([366])
    assert omop.dropped == {"observation_period: unknown patient": 1}

    mimic = read_files(tmp_path / "b", **MIMIC | {"patients": MIMIC["patients"] + "2,M,40,2021\n"})
    assert facts(mimic) == ["1961-07-02", "F", None, "2021-03-01", "2022-03-09"]
    assert (len(mimic), mimic.dropped) == (1, {"patients: no visit and no event": 1})

    rows = [
        ("1950-02-03", "MEDS_BIRTH"),
        (None, "GENDER//M"),
        ("2021-03-01", "ICD10CM/I10"),
        ("2022-01-02", "MEDS_DEATH"),
    ]
    assert facts(read_meds(tmp_path / "c", rows, "time code")) == ["1950-02-03", "M", "2022-01-02", None, None]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"patients": "patient_id,gender\n1,F\n1,M\n"}, "Patient '1' has two rows that disagree"),
        ({"patients": "patient_id,observed_from,observed_until\n1,2020-02-01,2020-01-01\n"}, "before observed_from"),
        ({"patients": "patient_id,date_of_death\n1,2022-01-01\n"}, r"data.columns=patients.date_of_death=death"),
        ({"patients": "patient_id,followup_end\n1,2022-01-01\n"}, r"patients.followup_end=observed_until"),
        ({"patients": "patient_id,birth\n1,1950\n", "visits": "patient_id,visit_id,start\n1,1,3\n"}, "only an order"),
        ({"codes": PLAIN["codes"]}, "no visits table, so the codes table needs patient_id and time"),
        ({"codes": CODES.replace("code\n", "code,visit_id\n").replace("a\n", "a,7\n")}, r"codes.visit_id=$"),
        ({"codes": CODES.replace("2021-03-01 10:00", "12")}, "column time: '12'"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, files, message):
    with pytest.raises(mpvaa.InputError, match=message):
        read_files(tmp_path, **{"codes": CODES} | files)


def test_without_visits_a_row_is_known_at_its_own_time_or_when_its_day_ends(tmp_path):
    cohort = read_files(tmp_path, codes=CODES + "1,2021-03-05,diagnosis,b\n1,,diagnosis,c\n")
    known = pd.to_datetime(cohort.events.time, unit="s").dt.strftime("%d %H:%M")
    assert dict(zip(cohort.events.code, known, strict=True)) == {"diagnosis//a": "01 10:00", "diagnosis//b": "05 23:59"}
    assert (len(cohort.visits), cohort.dropped) == (0, {"codes: no patient or no time": 1})


@pytest.fixture(scope="module")
def tables():
    """People whose records say nothing of their age or gender. Those with a high marker die sooner."""
    rng = np.random.default_rng(0)
    ids = np.arange(240)
    marker = rng.normal(size=len(ids))
    days = pd.to_timedelta(np.ceil(rng.exponential(2000 / np.exp(1.5 * marker))).clip(max=3000), unit="D")
    patients = pd.DataFrame({"patient_id": ids, "birth": rng.integers(1920, 1990, len(ids)), "observed_from": ENTRY})
    patients = patients.assign(gender=rng.choice(["F", "M"], len(ids)), observed_until=ENTRY + days)
    patients["death"] = patients.observed_until.where(days.days < 3000)
    whose = ids[1:].repeat(3)  # The first has no event at all.
    rows = pd.DataFrame({"patient_id": whose, "time": ENTRY - pd.to_timedelta(rng.integers(900, size=len(whose)), "D")})
    return {
        "patients": patients,
        "codes": rows.assign(kind="diagnosis", code=rng.choice(list("abcdef"), len(rows))),
        "labs": rows.assign(item="marker", value=10 + marker[whose] + rng.normal(size=len(rows)) / 10),
        "notes": rows[::3].assign(text=rng.choice(["tired", "walking well"], len(ids) - 1)),
    }


@pytest.fixture(scope="module")
def people(tables):
    return mpvaa.Cohort.from_frames(**tables)


@pytest.fixture(scope="module")
def trained(people, tmp_path_factory):
    return mpvaa.train(people, TINY, tmp_path_factory.mktemp("runs") / "no-visits")


def at_entry(tables):
    return tables["patients"][["patient_id"]].assign(time=ENTRY)


@pytest.mark.slow
def test_age_and_gender_are_known_without_a_visit(trained, people, tables):
    vectors = trained.embed(people, at_entry(tables))
    assert vectors.any(axis=1).all()
    for truth in (tables["patients"].gender == "F", tables["patients"].birth < 1955):
        assert cross_val_score(LogisticRegression(C=100, max_iter=999), vectors, truth, scoring="roc_auc").mean() > 0.9


@pytest.mark.slow
def test_death_the_end_of_follow_up_and_later_rows_reach_no_vector(trained, people, tables):
    time = ENTRY - pd.Timedelta(days=400)
    early = {name: table[table.time <= time] for name, table in tables.items() if name != "patients"}
    alive = tables["patients"].drop(columns=["death", "observed_until"])
    for at, others in ((time, early | {"patients": alive}), (None, tables | {"patients": alive})):
        at = at_entry(tables).assign(time=at) if at else "patients"
        expected = trained.embed(mpvaa.Cohort.from_frames(**others), at)
        pd.testing.assert_frame_equal(trained.embed(people, at), expected, atol=1e-5)


@pytest.mark.slow
def test_every_command_takes_records_without_visits(trained, people, tables, tmp_path, capsys):
    folder = write_frames(tables, tmp_path / "records")
    store = mpvaa.prepare(folder, tmp_path / "store", shard_rows=700)
    assert store.shard_count > 1
    assert_same_cohort(store, mpvaa.read(folder))
    pd.testing.assert_frame_equal(trained.embed(store), trained.embed(people), atol=1e-5)
    assert cli("inspect", tmp_path / "store") == 0
    assert "240 patients" in capsys.readouterr().out

    patients = tables["patients"]
    labels = at_entry(tables).assign(duration=(patients.observed_until - ENTRY).dt.days, event=patients.death.notna())
    results = mpvaa.evaluate(trained, people, labels={"death": labels}, out=tmp_path / "eval")
    assert results["tasks"]["death"]["mpvaa"]["c_index"]["value"] > 0.65
    predictor = mpvaa.fit(trained, people, labels)
    assert len(predictor.predict(store, at_entry(tables))) == 240
    found = mpvaa.explain(trained, people, "7", probe=predictor, at=ENTRY)
    assert found.baseline + found.events.contribution.sum() == pytest.approx(found.score, abs=1e-3)
    found.to_html(tmp_path / "page.html")
    assert "marker" in (tmp_path / "page.html").read_text()
    assert len(mpvaa.similar(trained, store, "7", top=3)) == 3
    assert len(mpvaa.cluster(trained, store, k=2).assignments) == 240

    with pytest.raises(mpvaa.InputError, match="no visits"):
        trained.embed(people, "visits")
    with pytest.raises(mpvaa.InputError, match="no visits"):
        mpvaa.train(people, TINY_SKETCH, tmp_path / "sketch")


@pytest.mark.slow
def test_a_model_of_an_earlier_format_reads_age_and_gender_from_visits_alone(frames):
    patients = frames["visits"].drop_duplicates("patient_id")[["patient_id"]]
    patients = patients.assign(birth=1900, gender="F", observed_from="1990-01-01")
    frames["visits"] = frames["visits"].fillna({"age": 50, "gender": "M"})
    old = mpvaa.restore(ROOT / "tests" / "stored" / "v2")
    with_patients = mpvaa.Cohort.from_frames(**frames, patients=patients)
    pd.testing.assert_frame_equal(old.embed(with_patients), old.embed(mpvaa.Cohort.from_frames(**frames)))


def copies(table, times=40):
    """Gives each person of a CSV table many twins. Every id becomes a number of its own."""
    header, *rows = table.splitlines()
    ids = [name in ("person_id", "visit_occurrence_id") for name in header.split(",")]
    twins = [
        ",".join(f"{twin}0{cell}" if is_id else cell for cell, is_id in zip(row.split(","), ids, strict=True))
        for twin in range(1, times + 1)
        for row in rows
    ]
    return "\n".join([header, *twins]) + "\n"


@pytest.mark.slow
def test_whoever_was_not_followed_until_the_answer_is_no_case(model, tmp_path):
    periods = {
        1: ["2020-01-01,2021-03-25"],  # Readmitted while followed, and then lost a day after the second stay.
        2: ["2020-01-01,2022-12-31"],
        3: ["2020-01-01,2021-03-10"],  # Lost two days after discharge.
        4: ["2020-01-01,2021-03-15", "2021-06-01,2022-12-31"],  # Not followed for most of the 30 days.
        5: ["2020-01-01,2021-03-15", "2021-03-16,2022-12-31"],  # Followed without a break.
        6: ["2020-01-01,2021-03-04"],  # Lost while in hospital.
    }
    visits = "person_id,visit_occurrence_id,visit_concept_id,visit_start_date,visit_end_date\n"
    visits += "".join(f"{person},{person}1,9201,2021-03-02,2021-03-08\n" for person in periods)
    files = {
        "person": "person_id,year_of_birth\n" + "".join(f"{person},1960\n" for person in periods),
        "visit_occurrence": visits + "1,12,9201,2021-03-20,2021-03-24\n",
        "observation_period": "person_id,observation_period_start_date,observation_period_end_date\n"
        + "".join(f"{person},{period}\n" for person, own in periods.items() for period in own),
    }
    cohort = read_files(tmp_path / "omop", **{name: copies(table, 90) for name, table in files.items()})
    options = {"tasks": ["readmission", "long_stay"], "shots": [], "long_stay_days": 6, "out": tmp_path / "eval"}
    flow = {name: task["flow"] for name, task in mpvaa.evaluate(model, cohort, **options)["cases"].items()}
    assert flow["readmission"]["followed for 30 days, or until a readmission"] == 3 * 90
    assert flow["long_stay"]["followed from then until discharge"] == 6 * 90
