"""A trained model, and the ways to get vectors from it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from mpvaa_jax.arrays import one_behind
from mpvaa_jax.config import Config, RuntimeConfig
from mpvaa_jax.embedding.devices import devices_for, on_any_device, on_local_devices
from mpvaa_jax.embedding.pieces import Piece, block_rows, join_in_memory
from mpvaa_jax.embedding.requests import Request, Requests
from mpvaa_jax.embedding.risk_tables import hours_of, listed, risk_table
from mpvaa_jax.embedding.saving import check_new_folder, new_folder
from mpvaa_jax.embedding.vector_files import vector_table
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.files import PathLike
from mpvaa_jax.model.pooling import EVEN_MIX, draw_mix
from mpvaa_jax.notebooks import facts_html
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.codes.keys import split_keys
from mpvaa_jax.readers.queries import read_queries
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import AnyBatch, AnyProfile, Encoding, Recipe
from mpvaa_jax.recipes.questions import Questions
from mpvaa_jax.records.cohort import Cohort, check_is_cohort
from mpvaa_jax.runs.folder import RunFolder, model_params
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort, encode
from mpvaa_jax.views.vocabulary import Vocabulary


def _with_mix(
    params: Params, batch: AnyBatch, key: PRNGKeyArray | None
) -> tuple[Params, AnyBatch, Float[Array, " slots"]]:
    """Gives a recipe's arguments as JAX arrays, with each slot's λ."""
    if jnp.ndim(batch.index) != 1:
        raise InputError(
            f"Expected one batch, with index of shape [slots], not {list(jnp.shape(batch.index))}. "
            "Map over a leading axis with jax.pmap or jax.vmap."
        )
    params, batch = jax.tree.map(jnp.asarray, (params, batch))
    return params, batch, jnp.full(batch.index.shape, EVEN_MIX) if key is None else draw_mix(key, batch.patient)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained network with its vocabulary. Get one from `mpvaa.train` or `mpvaa.restore`.

    Attributes:
        config: The settings that it was trained with.
        vocabulary: The codes and features that it knows.
        profile: The sizes of its training histories, which fix the shape of its batches.
        params: Its parameters, as a tree of JAX arrays.
        step: How many training steps they have had.
        path: The run folder that it came from, if there is one.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> vectors = model.embed(mpvaa.read("data/records"))
        >>> vectors.shape[1] == model.width
        True
    """

    config: Config
    vocabulary: Vocabulary
    profile: AnyProfile
    params: Params
    step: int
    path: str | None = None

    @classmethod
    def restore(cls, path: PathLike) -> "Model":
        """Opens the model of a run folder or of an export."""
        run = RunFolder.open(path)
        run.check_model_files()
        stored = run.model_item()
        if stored is None and run.holds_results:
            raise InputError(f"{path} has no checkpoint that is whole. Put back a good copy, or train a new run.")
        if stored is None:
            raise InputError(f"{path} has no checkpoint yet. Run `mpvaa train --out {path}` to make one.")
        step, item = stored
        run.check_params(item["params"])
        params = jax.tree.map(jnp.asarray, model_params(item))
        return cls(run.config, run.vocabulary, run.profile, params, step, str(run.path))

    def __repr__(self) -> str:
        return f"Model(width {self.width}, {len(self.vocabulary.codes) - 1:,} codes, step {self.step:,})"

    def _repr_html_(self) -> str:
        facts = {"Training steps": self.step, "Folder": self.path}
        return facts_html(f"A model that gives vectors of width {self.width}", self.recipe.describe() | facts)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the compiled functions, so that a model can be copied and sent to worker processes."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def width(self) -> int:
        """The number of entries in a patient vector."""
        return self.config.model.width

    @functools.cached_property
    def recipe(self) -> Recipe:
        """The recipe of its network, set to compute in float32 wherever and however the model trained."""
        config = dataclasses.replace(self.config, runtime=RuntimeConfig())
        return recipe_class(config, self.profile)(config, self.vocabulary, self.profile)

    @property
    def network(self) -> nn.Module:
        """The Flax module."""
        return self.recipe.network

    @property
    def layout(self) -> Any:
        """The usual shape of a batch."""
        return self.recipe.layout

    def with_params(self, params: Params) -> "Model":
        """Makes the same model with other parameters, such as fine-tuned ones.

        Args:
            params: A tree of the same structure as `model.params`.

        Returns:
            The new model. This one is unchanged, and so is the run folder.
        """
        return dataclasses.replace(self, params=params)

    def save(self, out: PathLike) -> "Model":
        """Writes the model, with whatever parameters it now has, as a folder that `restore` opens.

        The folder keeps its run's split, so `evaluate` and `fit` know whom it trained on. To share one, use `export`.

        Args:
            out: A new or empty folder, which may be in a bucket.

        Returns:
            The model, with that folder as its `path`.

        Raises:
            InputError: The folder is not empty or cannot be written, or a parameter is not finite.

        Examples:
            >>> model = mpvaa.restore("runs/first")
            >>> halved = model.with_params(model.params | {"inputs": model.params["inputs"] / 2}).save("runs/halved")
            >>> np.array_equal(mpvaa.restore("runs/halved").params["inputs"], halved.params["inputs"])
            True
        """
        target = check_new_folder(out)
        origin = RunFolder(self.path) if self.path else None
        with new_folder(target, last="run.json") as folder:
            run = RunFolder(folder)
            self.write_into(run)
            if origin and origin.source:
                parts = pd.Series(origin.parts, name="part").rename_axis("patient_id")
                run.write_patients(parts, origin.source | {"saved": True})
        return dataclasses.replace(self, path=str(target))

    def write_into(self, run: RunFolder) -> None:
        """Writes what `restore` needs, and nothing about patients. Most callers want `save`."""
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.params)):
            raise InputError("Some of the model's parameters are not finite, so it is not saved.")
        if not self.recipe.vocabulary_axes.fit(self.params, self.vocabulary):
            raise InputError("The model's parameters were made for another vocabulary, so it is not saved.")
        run.best.replace(self.step, {"params": self.params, "loss": np.inf})
        run.write_model(self.config, self.vocabulary, self.profile)

    def encode(self, params: Params, batch: AnyBatch, *, key: PRNGKeyArray | None = None) -> Encoding:
        """Computes what `apply` does, with the pieces that the vectors are made of. It is pure.

        Args:
            params: The parameters, usually `model.params`.
            batch: One batch from `model.batches`.
            key: A PRNG key, from which each patient's λ is drawn. Without one, λ is 0.5.

        Returns:
            `vector` [slots, width]; `parts` [slots, parts, width], which add up to it; each view's `pooled` vector
            [views, slots, pooled]; and the `forecast` logits [slots, codes], if the model forecasts.

        Raises:
            InputError: The batch has a leading axis, which `jax.pmap` or `jax.vmap` should map over.
        """
        return on_any_device(self.recipe.encode, *_with_mix(params, batch, key))

    def apply(self, params: Params, batch: AnyBatch, key: PRNGKeyArray | None = None) -> Float[Array, "slots width"]:
        """Computes the vectors of one batch. It is pure, and works under `jit`, `vmap`, `grad` and `pmap`.

        Args:
            params: The parameters, usually `model.params`.
            batch: One batch from `model.batches`.
            key: A PRNG key, from which each patient's λ is drawn. Without one, λ is 0.5.

        Returns:
            The patient vectors, [slots, width]. They are zero in the slots where `batch.mask` is false.

        Raises:
            InputError: The batch has a leading axis, which `jax.pmap` or `jax.vmap` should map over.

        Examples:
            >>> model = mpvaa.restore("runs/first")
            >>> batches = model.batches(mpvaa.read("data/records"))
            >>> batch = next(iter(batches))
            >>> vectors = jax.jit(model.apply)(model.params, batch)[batch.mask]
            >>> patients = batches.ids[batch.index[batch.mask]]
            >>> vectors.shape == (len(patients), model.width)
            True
        """
        return self.encode(params, batch, key=key).vector

    def states(self, params: Params, batch: AnyBatch) -> Float[Array, "views places hidden"]:
        """Computes each moment's hidden states. It is pure, and works under `jit`, `vmap`, `grad` and `pmap`.

        Args:
            params: The parameters, usually `model.params`.
            batch: One batch from `model.batches`.

        Returns:
            The state of each of `model.views` at each place, with zeros on padding, [views, places, hidden]. The
            places are the batch's moments, patient by patient, and then one for each slot. `batch.hours` gives their
            times, and slot `s` follows the moments from `batch.first[p]` up to `batch.stop[p]`, where `p` is its
            place. Under `paper` and `sketch` the places are the batch's tokens.

        Raises:
            InputError: The batch has a leading axis, which `jax.pmap` or `jax.vmap` should map over.
        """
        params, batch, _ = _with_mix(params, batch, None)
        return on_any_device(self.recipe.states, params, batch)

    def questions(self, events: str | Sequence[str], within: str | Sequence[str]) -> Questions:
        """Turns events and durations into the arrays that `apply_risk` takes.

        Args:
            events: One event or several, as for `risk`.
            within: One duration or several, as for `risk`.

        Returns:
            The questions, which are a tree of arrays.

        Raises:
            InputError: An event or a duration cannot be read, or the model cannot know its risk.
        """
        hours = [hours_of(duration) for duration in listed(within, "duration")]
        return self.recipe.questions(self.params, listed(events, "event"), hours)

    def apply_risk(
        self, params: Params, batch: AnyBatch, questions: Questions, key: PRNGKeyArray | None = None
    ) -> Float[Array, "slots events durations"]:
        """Computes the risks of one batch. It is pure, and works under `jit`, `vmap`, `grad` and `pmap`.

        Args:
            params: The parameters, usually `model.params`.
            batch: One batch from `model.batches`.
            questions: What `model.questions` gave.
            key: A PRNG key, from which each patient's λ is drawn. Without one, λ is 0.5.

        Returns:
            The risks, [slots, events, durations]. An empty slot or history gets the training patients' base rates.

        Raises:
            InputError: The batch has a leading axis, which `jax.pmap` or `jax.vmap` should map over.

        Examples:
            >>> model = mpvaa.restore("runs/first")
            >>> batch = next(iter(model.batches(mpvaa.read("data/records"))))
            >>> questions = model.questions("diagnosis/ICD9/428", within=["30d", "90d"])
            >>> jax.jit(model.apply_risk)(model.params, batch, questions).shape[1:]
            (1, 2)
        """
        return on_any_device(self.recipe.risks, *_with_mix(params, batch, key), jax.tree.map(jnp.asarray, questions))

    def encode_cohort(self, cohort: Cohort) -> EncodedCohort:
        """Encodes a cohort in this model's vocabulary, and warns about what the model cannot use. It loads a store."""
        encoded = encode(cohort.whole(), self.vocabulary, self.config.views)
        self.recipe.warn_about_gaps(encoded)
        return encoded

    def requests(self, cohort: Cohort, queries: pd.DataFrame) -> Requests:
        """Finds the histories of a table of queries that this model can embed."""
        return Requests(self.recipe, encode(cohort, self.vocabulary, self.config.views), queries)

    def requests_at(self, cohort: Cohort, at: TableLike, *, whole: bool = False) -> Requests:
        """Does the same for a user's `at`, and warns about the others. With `whole`, they are all of one shard."""
        check_is_cohort(cohort)
        cohort = cohort.whole() if whole else cohort
        queries = read_queries(at, cohort)
        if self.recipe.needs_codes and isinstance(at, str) and at == "visits":
            queries = queries[cohort.coded]
        requests = self.requests(cohort, queries)
        requests.warn_of_left_out()
        return requests

    def batches_at(self, encoded: EncodedCohort, cuts: Cuts, ids: pd.Index | None = None) -> Batches:
        """Packs histories that are already cut. Without `ids`, they are numbered."""
        ids = pd.RangeIndex(len(cuts)) if ids is None else ids
        return self.recipe.batches(encoded, cuts, ids)

    def batches(
        self,
        cohort: Cohort,
        at: TableLike = "patients",
        *,
        batch_size: int | None = None,
        shuffle: bool | int = False,
        devices: int | None = None,
    ) -> Batches:
        """Packs a cohort's histories for `apply`.

        Args:
            cohort: The records.
            at: Where the histories end: "patients", "visits", or a table of `patient_id` with `time` or `visit_id`,
                as a DataFrame or a file. An unknown id is left out, with a warning. So is a history with no code
                yet, under `paper` and `sketch`.
            batch_size: The most histories in a batch. A batch also ends when its tokens are full.
            shuffle: True, or a seed, to take the histories in a random order. Each pass has the same order.
            devices: If given, batches are stacked along a leading axis of this length, for `pmap` or `vmap`.

        Returns:
            The batches, which are built as they are needed.

        Raises:
            InputError: `at` names no history that gets a vector, or a size is not a whole number above 0.
        """
        for name, value in (("batch_size", batch_size), ("devices", devices)):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
        ((encoded, cuts, ids, _),) = self.requests_at(cohort, at, whole=True).of_host()
        order = None
        if shuffle is not False and shuffle is not None:
            order = np.random.default_rng(self.config.seed if shuffle is True else shuffle).permutation(len(cuts))
        return self.recipe.batches(encoded, cuts, ids, order=order, batch_size=batch_size, devices=devices)

    @functools.cached_property
    def compiled(self) -> Callable[..., Encoding]:
        """`encode` under jit, shared by every method so that each shape compiles once."""
        return jax.jit(self.encode)

    @functools.cached_property
    def compiled_apply(self) -> Callable[..., Array]:
        """`apply` under jit. It is quicker than `compiled`, which also computes the parts and the forecast."""
        return jax.jit(self.apply)

    def collect(self, batches: Batches, compute: Callable[[AnyBatch], Any]) -> Shaped[np.ndarray, "histories ..."]:
        """Calls a function on every batch, and gathers its rows for the slots that are filled.

        `compute` gives an array of shape [slots, ...] for a batch, after an axis of devices if they have one.
        """
        rows = np.zeros(0)
        done = 0
        with reporter().task("Embedding", len(batches.ids)) as advance:
            # The device works on one batch while the one before is fetched and the next is packed.
            started = ((batch, compute(batch)) for batch in batches)
            for batch, result in one_behind(started):
                filled = np.asarray(result)[batch.mask]
                if not len(rows):
                    rows = np.zeros((len(batches.ids), *filled.shape[1:]), filled.dtype)
                rows[batch.index[batch.mask]] = filled
                done += len(filled)
                advance(done, "")
        return rows

    def vectors(self, batches: Batches) -> Float[np.ndarray, "histories width"]:
        """Computes the vectors of some batches, with λ at 0.5."""
        return self.collect(batches, lambda batch: self.compiled_apply(self.params, batch, None))

    @functools.cached_property
    def compiled_risk(self) -> Callable[..., Array]:
        """`apply_risk` under jit."""
        return jax.jit(self.apply_risk)

    def risks(self, batches: Batches, questions: Questions) -> Float[np.ndarray, "histories events durations"]:
        """Computes the risks of some batches, with λ at 0.5. An empty history's are NaN."""

        def compute(batch: AnyBatch) -> Array:
            events_known = batch.pace[-len(batch.index) :, :1, None]
            return self.compiled_risk(self.params, batch, questions) + np.where(events_known, 0, np.float32(np.nan))

        return self.collect(batches, compute)

    def risk(
        self,
        cohort: Cohort,
        events: str | Sequence[str],
        within: str | Sequence[str],
        at: TableLike = "patients",
        *,
        allow_unknown: bool = False,
    ) -> pd.DataFrame:
        """Gives the chance that events are recorded within some time, and before the patient dies. It needs no labels.

        Args:
            cohort: The records.
            events: One event or several. Each is "death", a code's key or an ICD stem such as "diagnosis/ICD10/I50",
                "visit/TYPE", "lab/ITEM > X" or "lab/ITEM < X", or several of these joined by "|".
            within: One duration or several, such as "24h", "30d" or "5y".
            at: Where the histories end, as for `embed`.
            allow_unknown: Whether to go on although the model does not know most of the histories' clinical events.

        Returns:
            A table with the index of `embed`, and a column for each event. With several durations, the columns are
            (event, duration). A row is NaN if the model can read nothing of its patient by then.

        Raises:
            InputError: The model cannot know a risk: the event is unknown or too rare, the duration is beyond its
                follow-up, or it does not know most of the records' events. Or `at` names no history.

        Examples:
            >>> model = mpvaa.restore("runs/first")
            >>> risks = model.risk(mpvaa.read("data/records"), ["diagnosis/ICD9/428"], within=["30d", "90d"])
            >>> risks.columns.tolist()
            [('diagnosis/ICD9/428', '30d'), ('diagnosis/ICD9/428', '90d')]
        """
        events = listed(events, "event")
        durations = listed(within, "duration")
        questions = self.questions(events, durations)  # What cannot be known is refused before any record is read.

        def risks_of(request: Request) -> Float[np.ndarray, "histories events durations"]:
            return self.risks(self.batches_at(request.encoded, request.cuts, request.ids).snug(), questions)

        requests = self.requests_at(cohort, at)
        return risk_table(risks_of, self.vocabulary, requests, events, durations, allow_unknown=allow_unknown)

    def embed(
        self,
        cohort: Cohort,
        at: TableLike = "patients",
        *,
        view: str | None = None,
        key: PRNGKeyArray | None = None,
    ) -> pd.DataFrame:
        """Turns records into vectors.

        Args:
            cohort: The records.
            at: Where the histories end: "patients", "visits", or a table of `patient_id` with `time` or `visit_id`,
                as a DataFrame or a file. An unknown id is left out, with a warning. So is a history with no code
                yet, under `paper` and `sketch`.
            view: One of `config.model.views`, to get its pooled vector (eq. 13) in place of the patient vector.
            key: A PRNG key, from which each patient's λ is drawn. Without one, λ is 0.5.

        Returns:
            One row for each history, with the float32 columns e0, e1 and so on. The index is `patient_id`, with
            `visit_id` or `time` as a second level unless `at` is "patients".

        Raises:
            InputError: `at` names no history that gets a vector, or the model has no such view.

        Examples:
            >>> model = mpvaa.restore("runs/first")
            >>> by_visit = model.embed(mpvaa.read("data/records"), at="visits")
            >>> list(by_visit.index.names), list(by_visit.columns[:2])
            (['patient_id', 'visit_id'], ['e0', 'e1'])
        """
        count, pieces = self.pieces(cohort, at, view=view, key=key)
        return vector_table(*join_in_memory(pieces, count))

    def pieces(
        self,
        cohort: Cohort,
        at: TableLike = "patients",
        *,
        view: str | None = None,
        key: PRNGKeyArray | None = None,
        host: int = 0,
        hosts: int = 1,
    ) -> tuple[int, Iterator[Piece]]:
        """Does what `embed` does a piece at a time, for more vectors than fit in memory. It uses all local devices.

        Args:
            cohort: The records.
            at: Where the histories end, as for `embed`.
            view: The view whose pooled vector to give, as for `embed`.
            key: A PRNG key, as for `embed`.
            host: Which share of the work to do, from 0.
            hosts: How many shares there are.

        Returns:
            How many rows `embed` would give, and this share's pieces, which are computed as they are needed. Each has
            `vectors`, their `ids`, and their `places` among those rows.

        Raises:
            InputError: `at` names no history that gets a vector, or the model has no such view.
        """
        if view is not None and view not in self.config.model.views:
            raise unknown("view", view, self.config.model.views)
        requests = self.requests_at(cohort, at)
        return len(requests), self.pieces_of(requests.of_host(host, hosts), view, key)

    def rows_at(
        self, cohort: Cohort, at: TableLike, compute: Callable[[AnyBatch], Any]
    ) -> tuple[Float[np.ndarray, "histories width"], pd.Index]:
        """Gathers what a function gives for each slot, [slots, width], for the histories at `at`, and names them."""
        requests = self.requests_at(cohort, at)
        pieces = (
            Piece(places, ids, self.collect(self.batches_at(encoded, cuts, ids), compute))
            for encoded, cuts, ids, places in requests.of_host()
        )
        return join_in_memory(pieces, len(requests))

    def pieces_of(
        self, requests: Iterable[Request], view: str | None = None, key: PRNGKeyArray | None = None
    ) -> Iterator[Piece]:
        """Does the work of `pieces`, for histories that are already cut."""
        rows = block_rows(self.width)

        def of_request(request: Request) -> Iterator[Piece]:
            for first in range(0, len(request.places), rows):
                encoded, cuts, ids, places = request.take(slice(first, first + rows))
                devices = devices_for(len(cuts))
                compute = functools.partial(self._embedder(view, spread=devices is not None), key=key)
                vectors = self.collect(self.recipe.batches(encoded, cuts, ids, devices=devices).snug(), compute)
                yield Piece(places, ids, vectors)

        # A loop over the requests would hold each one's shard in memory while the next is read.
        return itertools.chain.from_iterable(map(of_request, requests))

    @functools.cached_property
    def _embedders(self) -> dict[str | None, Callable[..., Array]]:
        return {}

    def _embedder(self, view: str | None, *, spread: bool) -> Callable[..., Array]:
        """Gives a compiled function of a batch and a key, or of a batch for each device if it is to be spread."""

        def compute(params: Params, batch: AnyBatch, key: PRNGKeyArray | None) -> Array:
            if view is None:
                return self.compiled_apply(params, batch, key)
            return self.compiled(params, batch, key=key).pooled[self.config.model.views.index(view)]

        if spread and view not in self._embedders:
            self._embedders[view] = on_local_devices(compute, self.params)
        return self._embedders[view] if spread else functools.partial(compute, self.params)

    def embed_spread(
        self, cohort: Cohort, at: TableLike = "patients", *, key: PRNGKeyArray, draws: int = 16
    ) -> pd.DataFrame:
        """Measures how much the vectors depend on λ.

        Args:
            cohort: The records.
            at: Where the histories end, as for `embed`.
            key: A PRNG key, which is split into one for each draw.
            draws: How many times λ is drawn.

        Returns:
            The standard deviation of each entry over the draws, in a table like `embed`'s.

        Raises:
            InputError: There are fewer than 2 draws, or `at` names no history that gets a vector.
        """
        if draws < 2:
            raise InputError(f"draws must be at least 2, not {draws}.")
        draw_keys = jax.random.split(key, draws)

        def compute(batch: AnyBatch) -> Array:
            drawn = [self.compiled_apply(self.params, batch, draw_key) for draw_key in draw_keys]
            return jnp.stack(drawn).std(axis=0, ddof=1)

        return vector_table(*self.rows_at(cohort, at, compute))

    def embed_codes(self) -> pd.DataFrame:
        """Gives each code of the vocabulary a vector, in which codes that go together lie near each other.

        Returns:
            One row for each code, indexed by kind, system, code and name. Its width is not the patient vector's.
        """
        vectors = self.recipe.code_vectors(self.params)
        ids = split_keys(self.vocabulary.codes).assign(name=self.vocabulary.names).astype(str)
        table = vector_table(vectors, pd.MultiIndex.from_frame(ids))
        return table.iloc[1:]  # The first is the unknown code.
