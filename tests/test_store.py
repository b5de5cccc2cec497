"""A store against one reading of its folder: its records, what is fitted on it, and its vectors."""

import dataclasses
import gc
import json
import pickle
import shutil
import warnings
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import OMOP, ROOT, TINY, assert_same_cohort, cli, contents, frames_of, plant, write_files, write_frames
from sklearn.metrics import adjusted_rand_score

import mpvaa_jax as mpvaa
from mpvaa_jax.evaluation.run import in_memory
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.stores import preparing
from mpvaa_jax.stores.stored_cohort import StoredCohort
from mpvaa_jax.training.start import prepare
from mpvaa_jax.views.histogram import Histogram


@pytest.fixture(scope="module")
def stored(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "re[c]ords=*"
    assert mpvaa.prepare(folder, path, shard_rows=1500).shard_count == 4
    return path


@pytest.fixture
def store(stored, monkeypatch):
    """The store, which must not be loaded whole."""
    monkeypatch.setattr(StoredCohort, "whole", lambda store: pytest.fail("the whole store was loaded"))
    return mpvaa.read(stored)


def same_as_its_folder(folder, shards, shard_rows=1, **options):
    store = mpvaa.prepare(folder, folder.parent / "store", shard_rows=shard_rows, **options)
    assert store.shard_count == shards
    assert_same_cohort(store, mpvaa.read(folder, cache=False, **options))
    return store


def test_a_store_holds_what_its_folder_does(stored, cohort):
    assert_same_cohort(mpvaa.read(stored), cohort)


@pytest.mark.parametrize("name", ["store-1", "store-2"])
def test_a_store_of_an_earlier_release_opens_whole(name):
    old = mpvaa.read(ROOT / "tests" / "stored" / name).whole()
    assert old.fingerprint == mpvaa.read(ROOT / "tests" / "stored" / "records").fingerprint
    stored = mpvaa.load_embeddings(ROOT / "tests" / "stored" / "v2")
    np.testing.assert_allclose(mpvaa.restore(ROOT / "tests" / "stored" / "v2").embed(old), stored, atol=1e-4)


def test_a_run_of_an_earlier_release_knows_its_records_in_any_store(tmp_path):
    stored = ROOT / "tests" / "stored"
    run = shutil.copytree(stored / "v2", tmp_path / "run")
    config = mpvaa.restore(run).config
    for name in ("store-1", "store-2"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*read differently")
            assert mpvaa.train(mpvaa.read(stored / name), config, run).step == mpvaa.restore(stored / "v2").step
    with pytest.raises(mpvaa.InputError, match="differs in its visits, codes, labs, notes"):
        mpvaa.train(mpvaa.read(stored / "store-1").select("pt0000x"), config, run)


def test_patients_are_selected_from_their_shards_alone(store, cohort):
    ids = cohort.patient_ids[[299, 0, 150]]
    assert store.select(ids).fingerprint == cohort.select(ids).fingerprint
    assert len(store.select([])) == 0
    assert len(pickle.dumps(store)) < 1500


@pytest.mark.parametrize("seed", range(2))
def test_rows_in_any_order_with_stray_ids_read_as_in_the_folder(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frames = {name: frame.sample(frac=1, random_state=rng) for name, frame in frames_of(24, seed).items()}
    frames["codes"].iloc[0, 0] = "no such visit"
    visits = frames["visits"].sample(6, random_state=rng)
    patient_ids = ["a, who has no visit", *visits.patient_id[:-1]]
    outside = {"patient_id": patient_ids, "time": visits.start.to_numpy() + pd.Timedelta(hours=30)}
    # The first three name another patient's visit, and the rest name none.
    outside["visit_id"] = [*visits.visit_id[:3], None, None, None]
    frames["labs"] = pd.concat([frames["labs"], pd.DataFrame(outside).assign(item="urea", value=3)])
    frames["notes"] = pd.concat([frames["notes"], pd.DataFrame(outside).assign(text="worse again")])
    lexicon = write_files(tmp_path / "terms", terms="term,concept\nworse,C1\nsevere,C2\nthe,C3\n") / "terms.csv"
    folder = write_frames(frames, tmp_path / "records", sep=";", decimal=",", date_format="%d/%m/%Y %H:%M")
    store = mpvaa.prepare(folder, tmp_path / "store", shard_rows=150, lexicon=str(lexicon))
    assert store.shard_count > 2
    assert_same_cohort(store, mpvaa.read(folder, lexicon=str(lexicon)))


def test_what_only_a_later_shard_shows_holds_for_the_earlier_ones(tmp_path):
    """Patient 1 has no visit id and no time of day, and the two files store ids and zones differently."""
    (tmp_path / "meds" / "data").mkdir(parents=True)
    first = pd.DataFrame({"subject_id": 1, "time": pd.to_datetime(["2020-01-13", "2020-01-14"]), "visit_id": None})
    times = pd.to_datetime(["2020-01-13 09:30:00.000000001", "2020-01-13 11:00:00.0"]).tz_localize("Asia/Tokyo")
    second = pd.DataFrame({"subject_id": "2", "time": times, "visit_id": 7.0})
    for number, events in enumerate([first, second]):
        events.assign(code="LAB//urea", numeric_value=2.5).to_parquet(tmp_path / "meds" / "data" / f"{number}.parquet")
    assert same_as_its_folder(tmp_path / "meds", shards=2, timezone="Asia/Tokyo").patient_ids.tolist() == ["2", "1"]


def test_annotations_follow_their_notes_and_dictionaries_count_once(tmp_path):
    tables = OMOP | {
        "person": OMOP["person"] + "2,1970,8532\n",
        "visit_occurrence": OMOP["visit_occurrence"] + "2,0,9201,2021-03-01 10:00,2021-03-09 12:00\n",
        "note": "person_id,visit_occurrence_id,note_id,note_text,note_date\n"
        "1,0,8,cough,2021-03-02\n2,0,9,rash,2021-03-02\n",
        "note_nlp": "note_id,offset,note_nlp_concept_id\n9,0,5\n8,0,6\n10,0,7\n",
        "concept": "concept_id,concept_name\n5,Rash\n",
    }
    assert len(same_as_its_folder(write_files(tmp_path / "omop", **tables), shards=2).spans) == 2


@pytest.mark.parametrize(("name", "shard_rows"), [("mimic-iii-demo", 60_000), ("synthea-omop", 8000)])
def test_open_data_sets(data, tmp_path, name, shard_rows):
    store = mpvaa.prepare(data / name, tmp_path / "store", shard_rows=shard_rows)
    assert store.shard_count > 1
    assert_same_cohort(store, mpvaa.read(data / name))


def test_a_bad_value_is_refused_by_its_row_in_the_file(tmp_path):
    frames = frames_of(6, 0)
    frames["visits"]["age"] = [*frames["visits"].age[:-1], "old"]
    folder = write_frames(frames, tmp_path / "records")
    with pytest.raises(mpvaa.InputError, match=rf"visits.csv, data row {len(frames['visits'])}, column age: 'old'"):
        mpvaa.prepare(folder, tmp_path / "store", shard_rows=40)
    with pytest.raises(mpvaa.InputError, match="is an unfinished store"):
        mpvaa.read(tmp_path / "store")
    write_frames(frames_of(6, 0), folder)
    assert_same_cohort(mpvaa.prepare(folder, tmp_path / "store", shard_rows=40), mpvaa.read(folder))


def test_preparing_goes_on_after_each_interruption_and_does_nothing_twice(tmp_path, monkeypatch):
    folder = write_frames(frames_of(9, 0), tmp_path / "records")
    finished = []

    def once_then_interrupted(module, name):
        step = getattr(module, name)

        def interrupted(*args, **options):
            if finished[-1:] not in ([], ["stop"]):
                finished.append("stop")
                raise KeyboardInterrupt
            finished.append(name)
            return step(*args, **options)

        monkeypatch.setattr(module, name, interrupted)

    for name in ("spool_table", "sort_into_shards", "write_index"):
        once_then_interrupted(preparing, name)
    once_then_interrupted(preparing.layout, "write_shard")
    while cli("prepare", folder, "--out", tmp_path / "store", "--shard-rows", 90):
        with pytest.raises(mpvaa.InputError, match="unfinished"):
            mpvaa.read(tmp_path / "store")
    expected = [*["spool_table"] * 4, "sort_into_shards", *["write_shard"] * 2, "write_index"]
    assert [name for name in finished if name != "stop"] == expected
    assert_same_cohort(mpvaa.read(tmp_path / "store"), mpvaa.read(folder, cache=False))
    assert {path.name for path in (tmp_path / "store").iterdir()} == {
        ".lock",
        "mpvaa-store.json",
        "patients.arrow",
        "shards",
    }


def test_preparing_overwrites_nothing(folder, stored, tmp_path):
    before = contents(stored)
    mpvaa.prepare(folder, stored)
    for arguments, options, message in [
        ((folder, stored), {"join_hours": 1}, "prepared from other files or settings"),
        ((folder, plant(tmp_path, "shards/mine.txt")), {}, "is not empty and is not a store"),
        ((folder, folder / "store"), {}, "is inside the data folder"),
        ((stored, tmp_path / "other"), {}, "is a store already"),
        ((folder, tmp_path / "other"), {"shard_rows": 0}, "at least 1 row"),
    ]:
        with pytest.raises(mpvaa.InputError, match=message):
            mpvaa.prepare(*arguments, **options)
    assert contents(stored) == before
    assert contents(tmp_path) == {"shards/mine.txt": b"mine"}


def test_other_settings_damage_and_a_newer_format_are_refused(stored, tmp_path):
    with pytest.raises(mpvaa.InputError, match=r"prepared with data\.join_hours=24\.0"):
        mpvaa.read(stored, join_hours=1)
    copy = shutil.copytree(stored, tmp_path / "moved")
    labs = copy / "shards" / "00001" / "events.arrow"
    content = bytearray(labs.read_bytes())
    content[len(content) // 2] ^= 1
    labs.write_bytes(content)
    assert len(mpvaa.read(copy, format="plain").select("pt0000x")) == 1
    with pytest.raises(mpvaa.InputError, match=r"events\.arrow is missing or damaged"):
        mpvaa.read(copy).whole()
    (copy / "mpvaa-store.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(mpvaa.InputError, match=r"format version 99\. Upgrade"):
        mpvaa.read(copy)


@pytest.mark.parametrize("seed", range(5))
def test_a_histogram_of_pieces_gives_numpys_quantiles(seed):
    rng = np.random.default_rng(seed)
    pieces = [rng.normal(size=rng.integers(700)).round(seed).astype(np.float32) for _ in range(12)]
    histogram = Histogram()
    for piece in pieces:
        histogram.add(piece)
    np.testing.assert_array_equal(histogram.sorted_at(np.arange(len(histogram))), np.sort(np.concatenate(pieces)))


def test_a_store_gives_the_vocabulary_and_the_steps_of_its_folder(store, cohort):
    config = mpvaa.load_config(TINY, views={"grouping": "icd3"})
    found = []
    for records in (store, cohort):
        start = prepare(records, config)
        recipe = recipe_class(config)(config, start.encoded.vocabulary, start.profile)
        feed = recipe.feed(start.encoded, start.parts.to_numpy(), Topology(2))
        works = [feed.training_work(3, 3), feed.validation_work(0)]
        found.append(
            (json.dumps(dataclasses.asdict(start.encoded.vocabulary)), start.profile, [work[:3] for work in works])
        )
    assert found[0][:2] == found[1][:2]
    jax.tree.map(np.testing.assert_array_equal, found[0][2], found[1][2])


def test_training_on_a_store_gives_the_model_of_its_folder_and_either_resumes_the_other(store, model, run, tmp_path):
    trained = mpvaa.train(store, TINY, tmp_path / "from-store")
    jax.tree.map(np.testing.assert_array_equal, trained.params, model.params)
    pd.testing.assert_frame_equal(mpvaa.load_embeddings(trained.path), mpvaa.load_embeddings(run), atol=1e-5)
    assert mpvaa.train(store, TINY, run).step == model.step


@pytest.mark.parametrize("at", ["patients", "visits", "time", "visit_id"])
def test_a_store_gives_the_vectors_of_its_folder_in_their_order(store, cohort, model, frames, at):
    if at in ("time", "visit_id"):
        asked = frames["visits"].assign(time=frames["visits"].end).sample(60, random_state=0, replace=True)
        asked.iloc[3, :2] = "nobody"
        at = asked[["patient_id", at]]
        with pytest.warns(mpvaa.DataWarning, match="1 of 60 histories get no vector"):
            vectors = model.embed(store, at)
    else:
        vectors = model.embed(store, at)
    pd.testing.assert_frame_equal(vectors, model.embed(cohort, at), atol=1e-5)


def test_embedding_lets_go_of_each_shard_before_it_reads_the_next(store, model, monkeypatch):
    read = StoredCohort.shard
    alive = weakref.WeakValueDictionary()
    held = []

    def watched(store, number):
        gc.collect()
        held.append(len(alive))
        alive[number] = shard = read(store, number)
        return shard

    monkeypatch.setattr(StoredCohort, "shard", watched)
    model.embed(store)
    assert held == [0] * 4


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npz"])
def test_embed_writes_a_store_a_few_rows_at_a_time(store, stored, cohort, model, tmp_path, monkeypatch, suffix):
    expected = model.embed(cohort, "visits")
    monkeypatch.setattr("mpvaa_jax.embedding.pieces._BLOCK_BYTES", 100 * 4 * model.width)
    monkeypatch.setattr("mpvaa_jax.embedding.vector_files._TABLE_BYTES", 40 * 4 * model.width)
    monkeypatch.setattr(mpvaa, "restore", lambda path: model, raising=False)
    out = tmp_path / f"vectors.{suffix}"
    assert cli("embed", model.path, "--data", stored, "--at", "visits", "--out", out) == 0
    assert list(tmp_path.iterdir()) == [out]
    table = {"parquet": pd.read_parquet, "csv": pd.read_csv, "npz": np.load}[suffix](out)
    assert list(table["visit_id"]) == list(expected.index.get_level_values("visit_id"))
    np.testing.assert_allclose(table["vectors"] if suffix == "npz" else table[expected.columns], expected, atol=1e-5)


def test_the_history_network_takes_a_store(stored, cohort, sketch):
    pd.testing.assert_frame_equal(sketch.embed(mpvaa.read(stored)), sketch.embed(cohort))


def test_the_analyses_read_a_store_a_shard_at_a_time(store, cohort, model):
    for at in ("patients", "visits"):
        found, expected = (mpvaa.similar(model, records, "pt0150x", at=at) for records in (store, cohort))
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)
    found, expected = (mpvaa.reconstruction_score(model, records).loss for records in (store, cohort))
    pd.testing.assert_series_equal(found, expected, atol=1e-4)
    found, expected = (mpvaa.cluster(model, records, k=4) for records in (store, cohort))
    assert adjusted_rand_score(found.assignments.cluster, expected.assignments.cluster) > 0.7
    assert len(set(found.traits.key) & set(expected.traits.key)) > 0.7 * expected.traits.key.nunique()


def test_inspect_reads_a_store_a_shard_at_a_time(store, stored, folder, capsys):
    described = []
    for records in (stored, folder):
        assert cli("inspect", records, "--json") == 0
        described.append(json.loads(capsys.readouterr().out))
    assert described[0] == described[1]


def test_evaluation_samples_a_large_store_and_takes_labelled_patients_first(store, frames):
    config = mpvaa.load_config(TINY, eval={"store_rows": 1500})
    labels = frames["visits"].drop_duplicates("patient_id")[::10].assign(label=1)
    with pytest.warns(mpvaa.DataWarning, match=r"of the store's 300 patients, and 30 of the 30 with labels"):
        sample = in_memory(store, config, [labels[["visit_id", "label"]]])
    assert set(labels.patient_id) < set(sample.patient_ids)
    assert 1400 < sum(map(len, (sample.visits, sample.events, sample.documents))) <= 1500
