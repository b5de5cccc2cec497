"""What comes next: overlaps, transfers and death, in the tasks, the floors and the training targets."""

import numpy as np
import pandas as pd
import pytest
from helpers import MIMIC, OMOP, doubt_with, read_files, read_meds

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.floors.counts import count_vectors
from mpvaa_jax.tasks.built_in import TASKS
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Unsupported, label_task
from mpvaa_jax.views.cuts import Cuts, next_visits


def study_of(cohort):
    return Study(cohort, np.full(len(cohort), "train"), mpvaa.load_config("default"), needs_codes=False)


def one_patient(*visits, died=(), **options):
    """Each visit is its first day, its last day, its type and its diagnosis."""
    rows = pd.DataFrame(visits, columns=["start", "end", "type", "code"])
    for column in ("start", "end"):
        rows[column] = pd.Timestamp("2021-01-01 10:00") + pd.to_timedelta(rows[column], "D")
    rows = rows.assign(patient_id=1, visit_id=rows.index, died=rows.index.isin(died))
    codes = rows[["visit_id", "code"]].assign(kind="diagnosis", system="ICD9")
    return mpvaa.Cohort.from_frames(rows.drop(columns="code"), codes, **options)


def answers(cohort, name):
    task = TASKS[name](study_of(cohort))
    return dict(zip(cohort.visits.visit_id.to_numpy()[task.cuts.visit], (task.truth[:, 0] == 1).tolist(), strict=True))


def test_a_nested_visit_is_history_and_not_the_next_visit():
    cohort = one_patient((0, 20, "inpatient", "4019"), (4, 4, "outpatient", "4280"), (90, 90, "outpatient", "4019"))
    assert next_visits(cohort).tolist() == [2, 2, -1]
    assert answers(cohort, "heart_failure") == {"0": False, "1": False}
    assert answers(cohort, "heart_failure_incident") == {}
    study = study_of(cohort)
    assert TASKS["heart_failure"](study).history.tolist() == [0.5, 0.5]
    at_discharge = count_vectors(study, Cuts(np.array([0]), cohort.visits.end.to_numpy()[:1])).toarray()
    assert at_discharge[0, study.encoded.vocabulary.codes.index("diagnosis/ICD9/4280")] > 0


@pytest.mark.parametrize("second_start", [4, 3], ids=["at discharge", "before discharge"])
def test_a_transfer_is_no_readmission_and_the_last_stay_is_asked(second_start):
    stays = [(0, 4), (second_start, 8), (5, 6), (37, 40), (71, 72)]
    cohort = one_patient(*((*stay, "inpatient", "4019") for stay in stays))
    assert answers(cohort, "readmission") == {"1": True, "3": False, "4": False}


def test_nothing_after_a_death_is_next_or_a_case():
    visits = [(0, 4, "inpatient", "4019"), (9, 12, "inpatient", "4019"), (14, 15, "inpatient", "4280")]
    cohort = one_patient(*visits, died=[1])
    assert next_visits(cohort).tolist() == [1, -1, -1]
    assert answers(cohort, "readmission") == {"0": True}
    assert answers(cohort, "heart_failure") == {"0": False}
    assert doubt_with(cohort, "1 patients have a visit that starts after their death", "data.trust_deaths=false")
    labels = pd.DataFrame({"patient_id": 1, "time": ["2021-01-13 10:00", "2021-01-14 10:00"], "label": [1, 0]})
    task = label_task(study_of(cohort), "mine", labels)
    assert (task.truth.tolist(), task.flow["that are not after the patient's death"]) == ([[1]], 1)

    doubted = one_patient(*visits, died=[1], trust_deaths=False)
    assert (answers(doubted, "readmission"), doubted.doubts) == ({"0": True, "1": True, "2": False}, ())


@pytest.mark.parametrize(
    ("deaths", "died"),
    [
        (["2018-06-01", "2019-01-20"], [False, False, True]),
        (["2019-01-20", "2019-03-01"], [False, False, True]),
        (["2019-03-01"], [False, False, False]),
    ],
)
def test_a_death_that_a_later_visit_contradicts_gives_way_to_one_that_stands(tmp_path, deaths, died):
    stays = [("2018-01-01", "2018-01-05"), ("2019-01-01", "2019-01-05"), ("2019-01-15", "2019-01-20")]
    visits = "person_id,visit_occurrence_id,visit_start_date,visit_end_date\n"
    visits += "".join(f"1,{number},{start},{end}\n" for number, (start, end) in enumerate(stays))
    death = "person_id,death_date\n" + "".join(f"1,{day}\n" for day in deaths)
    omop = read_files(tmp_path / "omop", **OMOP | {"visit_occurrence": visits}, death=death)
    rows = [(start, "Visit/IP", number, end) for number, (start, end) in enumerate(stays)]
    meds = read_meds(
        tmp_path / "meds", rows + [(day, "MEDS_DEATH", None, None) for day in deaths], "time code visit_id end"
    )
    assert omop.visits.died.tolist() == meds.visits.died.tolist() == died


def test_mimics_date_of_death_counts(tmp_path):
    patients = "subject_id,gender,anchor_age,anchor_year,dod\n1,F,60,2021,2021-03-09\n"
    admissions = MIMIC["admissions"] + "1,2,2021-03-09 18:00,2021-03-09 20:00\n1,3,2021-03-10 01:00,2021-03-10 09:00\n"
    cohort = read_files(tmp_path, **MIMIC | {"patients": patients, "admissions": admissions})
    assert cohort.after_death.tolist() == [False, False, True]


@pytest.mark.parametrize("seed", range(3))
def test_the_next_visit_and_readmission_agree_with_plain_loops(seed):
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2021-01-01 10:00") + pd.to_timedelta(5 * rng.integers(0, 30, 200), "D")
    visits = pd.DataFrame({"patient_id": rng.integers(0, 25, 200), "visit_id": np.arange(200), "start": start})
    visits["end"] = start + pd.to_timedelta(5 * rng.integers(0, 4, 200), "D")
    visits = visits.assign(type=rng.choice(["inpatient", "outpatient"], 200), died=rng.random(200) < 0.05)
    cohort = mpvaa.Cohort.from_frames(visits, visits[["visit_id"]].assign(kind="diagnosis", code="x"))

    following = []
    readmitted = {}
    rows = list(cohort.visits.itertuples())
    for visit in rows:
        own = [other for other in rows if other.patient_id == visit.patient_id]
        death = min([other.end for other in own if other.died], default=np.inf)
        others = [other for other in own if other is not visit and other.start <= death]
        later = [other for other in others if other.start >= visit.end and other.Index > visit.Index]
        following.append(later[0].Index if later else -1)
        stays = [other for other in others if other.type == "inpatient"]
        goes_on = any(
            other.start <= visit.end and (other.end, other.Index) > (visit.end, visit.Index) for other in stays
        )
        if visit.type == "inpatient" and visit.start <= death and not visit.died and not goes_on:
            comes_back = any(0 < other.start - visit.end <= 30 * 86_400 for other in stays)
            if comes_back or death - visit.end > 30 * 86_400:
                readmitted[visit.visit_id] = comes_back
    assert next_visits(cohort).tolist() == following
    assert answers(cohort, "readmission") == readmitted
    assert 5 < sum(readmitted.values()) < len(readmitted) - 5


def test_three_copies_of_mimic_iv_give_the_same_readmissions_or_say_why_not(data):
    tables = answers(mpvaa.read(data / "mimic-iv-demo"), "readmission")
    assert answers(mpvaa.read(data / "mimic-iv-demo-meds"), "readmission") == tables
    assert (len(tables), sum(tables.values())) == (254, 52)
    with pytest.raises(Unsupported, match="readmissions cannot be counted") as refusal:
        answers(mpvaa.read(data / "mimic-iv-demo-omop"), "readmission")
    rules = str(refusal.value).partition("data.visit_type_rules=")[2].partition(". ")[0].split(",")
    settled = answers(mpvaa.read(data / "mimic-iv-demo-omop", visit_type_rules=rules), "readmission")
    # The OMOP copy lacks five of the 275 admissions.
    assert (len(settled), sum(settled.values())) == (253, 51)
