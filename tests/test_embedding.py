import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cli, frames_of

import mpvaa_jax as mpvaa
from mpvaa_jax.model import MPVAA
from mpvaa_jax.recipes.history.histories import build_histories
from mpvaa_jax.recipes.history.losses import reconstruction_loss
from mpvaa_jax.recipes.history.sketch import _counts


def embed(model, frames, at="visits", **options):
    return model.embed(mpvaa.Cohort.from_frames(**frames), at, **options)


def assert_same(left, right):
    np.testing.assert_allclose(left, right.loc[left.index], atol=2e-5)


def of_visits(frames, visits):
    return {name: frame[frame.visit_id.isin(visits)] for name, frame in frames.items()}


def test_tables_have_the_promised_shape(either, cohort):
    patients, visits = either.embed(cohort), either.embed(cohort, at="visits")
    assert (patients.index.name, visits.index.names) == ("patient_id", ["patient_id", "visit_id"])
    assert list(patients.columns) == [f"e{n}" for n in range(16)]
    assert set(patients.dtypes) == {np.dtype("float32")}
    assert_same(patients, visits.groupby(level=0).last())
    pd.testing.assert_frame_equal(mpvaa.load_embeddings(either.path), patients, check_exact=True)


def test_later_visits_do_not_change_an_embedding(either, frames):
    whole = embed(either, frames)
    early = frames["visits"].visit_id[lambda ids: ids.str.endswith(("-0", "-1"))]
    before = embed(either, of_visits(frames, early))
    assert len(before) < len(whole)
    assert_same(before, whole)
    for name, column, value in (
        ("codes", "code", "4280"),
        ("labs", "value", 99.0),
        ("notes", "text", "heart failure worse"),
        ("visits", "age", 3),
    ):
        frames[name].loc[~frames[name].visit_id.isin(early), column] = value
    assert_same(before, embed(either, frames))


def test_row_order_and_batch_mates_do_not_change_an_embedding(either, frames, cohort):
    whole = embed(either, frames)
    shuffled = embed(either, {name: frame.sample(frac=1, random_state=0) for name, frame in frames.items()})
    pd.testing.assert_frame_equal(shuffled, whole, check_exact=True)
    assert_same(either.embed(cohort.select(cohort.patient_ids[::7]), "visits"), whole)
    key = jax.random.key(3)
    assert_same(either.embed(cohort.select(cohort.patient_ids[5]), key=key), either.embed(cohort, key=key))


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [("visits", "age", 35), ("labs", "value", 99.0), ("notes", "text", "worse severe")],
)
def test_each_views_values_change_the_embedding_even_with_one_visit(either, frames, table, column, value):
    frames = of_visits(frames, frames[table].visit_id[lambda ids: ids.str.endswith("-0")])
    before = embed(either, frames)
    frames[table] = frames[table].assign(**{column: value})
    assert np.median(np.abs(embed(either, frames) - before).max(axis=1)) > 1e-2


def test_swapping_pooled_vectors_between_patients_raises_the_loss(sketch, cohort):
    @jax.jit
    def loss(batch, order):
        encoded = sketch.encode(sketch.params, batch)
        swapped = encoded._replace(learned=encoded.learned[order])
        return reconstruction_loss(
            sketch.network.apply({"params": sketch.params}, batch, swapped, method=MPVAA.decode), batch
        ).sum()

    own = others = 0
    for batch in sketch.batches(cohort):
        slots, filled = np.arange(len(batch.mask)), batch.mask.sum()
        own, others = (
            own + loss(batch, slots),
            others + loss(batch, np.where(batch.mask, (slots + 1) % filled, slots)),
        )
    assert others > 1.02 * own


def test_the_sketch_is_applied_to_the_counts_that_it_was_fitted_on(sketch, cohort):
    batches, weights = sketch.batches(cohort), sketch.params["sketch"]
    histories = build_histories(batches.encoded, batches.cuts, graphs=False)
    counts = _counts(histories, len(weights["codes"]), len(weights["features"]))
    parts = sketch.collect(batches, lambda batch: sketch.compiled(sketch.params, batch, key=None).parts)
    expected = counts @ np.vstack([weights[name] for name in ("codes", "features", "length")])
    np.testing.assert_allclose(parts[:, :-1, sketch.config.model.learned :].sum(axis=1), expected, atol=1e-5)


def test_a_time_sees_only_what_was_known_by_then(sketch):
    visits = pd.DataFrame({"patient_id": "a", "visit_id": ["1"], "start": "2020-03-01", "end": "2020-03-10", "age": 50})
    codes = pd.DataFrame(
        {
            "visit_id": "1",
            "kind": ["medication", "diagnosis"],
            "system": ["NDC", "ICD9"],
            "code": ["00000000001", "4280"],
            "time": ["2020-03-01 18:00", None],
        }
    )
    labs = pd.DataFrame(
        {
            "visit_id": "1",
            "item": ["urea", "sodium"],
            "value": 9,
            "low": 4,
            "high": 6,
            "time": ["2020-03-03 09:00", "2020-03-19 09:00"],
        }
    )
    frames = {"visits": visits, "codes": codes, "labs": labs}
    times = pd.DataFrame(
        {
            "patient_id": ["a"] * 6 + ["nobody"],
            "time": [f"2020-03-{day:02d}" for day in (1, 2, 3, 4, 10, 20, 20)],
        }
    )
    with pytest.warns(mpvaa.DataWarning, match="2 of 7 histories get no vector"):
        found = embed(sketch, frames, times)
    assert [time.day for time in found.index.get_level_values("time")] == [2, 3, 4, 10, 20]
    assert (np.abs(np.diff(found, axis=0)).max(axis=1) > 1e-4).tolist() == [False, True, True, True]
    at_discharge = embed(sketch, frames | {"labs": labs[:1]})
    np.testing.assert_allclose(found.iloc[3], at_discharge.iloc[0], atol=1e-5)
    assert_same(embed(sketch, frames), at_discharge)


def test_bare_patients_get_finite_vectors_and_unseen_codes_are_counted(either):
    visits = pd.DataFrame({"patient_id": ["one code", "unseen"], "visit_id": ["1", "2"], "start": 0})
    codes = pd.DataFrame(
        {
            "visit_id": ["1", "2", "2"],
            "kind": "diagnosis",
            "system": "ICD9",
            "code": ["4280", "999.1", "999.2"],
        }
    )
    with pytest.warns(mpvaa.DataWarning) as caught:
        found = embed(either, {"visits": visits, "codes": codes}, "patients")
    said = " ".join(str(warning.message) for warning in caught)
    assert "knows 1 of the cohort's 3 distinct codes. 2 unseen" in said
    assert "trained with the lab view" in said
    assert found.shape == (2, 16)
    assert np.isfinite(found).all(axis=None)


def test_a_long_history_keeps_its_latest_visits(sketch):
    rng, known = (
        np.random.default_rng(0),
        [key.split("/")[2] for key in sketch.vocabulary.codes if key.startswith("diagnosis")],
    )
    visits = pd.DataFrame({"patient_id": "a", "visit_id": range(40), "start": range(40)})
    codes = pd.DataFrame(
        [(v, "diagnosis", "ICD9", c) for v in range(40) for c in rng.choice(known, 10, False)],
        columns=["visit_id", "kind", "system", "code"],
    )
    frames = {"visits": visits, "codes": codes}
    with pytest.warns(mpvaa.DataWarning, match=r"1 of 1 histories are longer than views.max_tokens \(256\)"):
        found = embed(sketch, frames, "patients")
    assert_same(found, embed(sketch, of_visits(frames, range(15, 40)), "patients"))


def test_batches_cover_everyone_once_and_apply_is_pure(either, cohort):
    expected, apply = either.embed(cohort), jax.jit(either.apply)
    batches, seen = either.batches(cohort, batch_size=20, shuffle=1), []
    for batch in batches:
        z, ids = np.asarray(apply(either.params, batch)), batches.ids[batch.index[batch.mask]]
        assert batch.index.dtype == np.int32
        assert z.shape == (20, 16)
        assert not z[~batch.mask].any()
        np.testing.assert_allclose(z[batch.mask], expected.loc[ids], atol=2e-5)
        seen += list(ids)
    assert sorted(seen) == list(expected.index) != seen
    assert len(batches) == 15
    with pytest.raises(mpvaa.InputError, match=r"jax\.pmap or jax\.vmap"):
        either.apply(either.params, next(iter(either.batches(cohort, devices=2))))


def test_embedding_a_new_cohort_compiles_nothing_new(model, cohort):
    fresh = mpvaa.restore(model.path)
    fresh.embed(cohort.select(cohort.patient_ids[:2]))
    for seed, at in ((1, "patients"), (2, "visits")):
        embed(fresh, frames_of(150, seed), at)
    assert fresh.compiled_apply._cache_size() == 1


def test_a_vector_is_the_same_alone_among_a_few_and_in_bulk(model, cohort, monkeypatch):
    usual = model.embed(cohort)
    for patient in cohort.patient_ids[:3]:
        np.testing.assert_allclose(model.embed(cohort.select(patient)), usual.loc[[patient]], atol=1e-4)
    monkeypatch.setattr("mpvaa_jax.recipes.timeline.batches._FEWEST_IN_BULK", 100)
    assert len(model.batches(cohort).snug()) < len(model.batches(cohort))
    np.testing.assert_allclose(model.embed(cohort), usual, atol=1e-4)


def test_keys_views_spread_and_code_vectors(either, cohort):
    few, key = cohort.select(cohort.patient_ids[:30]), jax.random.key(0)
    drawn = [either.embed(few, key=one) for one in jax.random.split(key, 3)]
    pd.testing.assert_frame_equal(drawn[0], either.embed(few, key=jax.random.split(key, 3)[0]), check_exact=True)
    assert not np.allclose(drawn[0], drawn[1])
    np.testing.assert_allclose(either.embed_spread(few, key=key, draws=3), np.std(drawn, axis=0, ddof=1), atol=1e-5)
    assert either.embed(few, view="lab").shape == (30, 8)
    assert not np.allclose(either.embed(few, view="lab"), either.embed(few, view="dem"))
    assert ("diagnosis", "ICD9", "4280", "heart failure") in either.embed_codes().index


def test_a_moved_run_gives_the_same_vectors(model, cohort, tmp_path):
    shutil.copytree(model.path, tmp_path / "a")
    moved = mpvaa.restore((tmp_path / "a").rename(tmp_path / "else where"))
    pd.testing.assert_frame_equal(moved.embed(cohort), model.embed(cohort), check_exact=True)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_the_embed_command_writes_ids_as_leading_columns(model, cohort, folder, tmp_path, suffix):
    out, expected = tmp_path / f"vectors.{suffix}", model.embed(cohort, "visits")
    assert cli("embed", model.path, "--data", folder, "--out", out, "--at", "visits") == 0
    if suffix == "npz":
        stored = np.load(out)
        found = pd.DataFrame(stored["vectors"], pd.MultiIndex.from_arrays([stored["patient_id"], stored["visit_id"]]))
    else:
        found = (pd.read_csv if suffix == "csv" else pd.read_parquet)(out)
        found = found.set_index(list(found.columns[:2]))
    assert list(found.index) == list(expected.index)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("run", sorted((ROOT / "tests" / "stored").glob("v*")), ids=lambda path: path.name)
def test_runs_stored_by_earlier_releases_open_whole(run, tmp_path):
    """Never regenerate these. A new format version adds a folder, and the old ones stay."""
    cohort, stored = mpvaa.read(ROOT / "tests" / "stored" / "records"), mpvaa.load_embeddings(run)
    old = mpvaa.restore(run)
    np.testing.assert_allclose(old.embed(cohort), stored, atol=1e-4)
    assert list(stored.index) == list(cohort.patient_ids)
    shutil.copytree(run, tmp_path / "run")
    longer = {"epochs": old.config.train.epochs + 1}
    if run.name != "v2":
        mpvaa.train(cohort, old.config, tmp_path / "run", train=longer)
        assert max(int(path.name) for path in (tmp_path / "run" / "checkpoints").iterdir()) > old.step
        return
    assert mpvaa.train(cohort, old.config, tmp_path / "run").step == old.step
    with pytest.raises(mpvaa.InputError, match=r"train\.init_from"):
        mpvaa.train(cohort, old.config, tmp_path / "run", train=longer)
    new = mpvaa.train(
        cohort, old.config, tmp_path / "new", train={"init_from": run, "epochs": 1, "learning_rate": 1e-9}
    )
    before, after = (
        pd.DataFrame(own.params["inputs"], own.vocabulary.events.input_names(own.vocabulary.codes))
        for own in (old, new)
    )
    np.testing.assert_allclose(after.loc[before.index], before, atol=1e-6)
    assert new.risk(cohort, "visit/start", "30d").gt(0).all(axis=None)


def test_the_history_network_gives_no_vector_for_a_visit_without_a_code(sketch, frames):
    later = frames["visits"].visit_id[frames["visits"].patient_id.duplicated()]
    frames["codes"] = frames["codes"][~frames["codes"].visit_id.isin(later)]
    ids = sketch.batches(mpvaa.Cohort.from_frames(**frames), "visits").ids
    assert set(ids.get_level_values("visit_id")) == set(frames["codes"].visit_id)
