"""A trained model."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray

from mpvaa_jax.batching.batches import Batches
from mpvaa_jax.batching.cuts import Cuts, cuts_at
from mpvaa_jax.batching.histories import warn_about_long
from mpvaa_jax.config import Config, RuntimeConfig
from mpvaa_jax.embedding.tables import vector_table
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.files import PathLike
from mpvaa_jax.model.pooling import draw_mix
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import AnyBatch, AnyProfile, Encoding, Recipe
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.codes.keys import split_keys
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.views.timeline import Timeline, encode
from mpvaa_jax.views.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Get one from `mpvaa_jax.train` or `mpvaa_jax.restore`."""

    config: Config
    vocabulary: Vocabulary
    profile: AnyProfile
    params: Params
    step: int
    path: str | None = None
    """The run folder that it came from."""

    @classmethod
    def restore(cls, path: PathLike) -> "Model":
        run = RunFolder.open(path)
        config, vocabulary, profile = run.config, run.vocabulary, run.profile
        found = run.model_item()
        if found is None and run.holds_results:
            raise InputError(f"{path} has no checkpoint that is whole. Put back a good copy, or train a new run.")
        if found is None:
            raise InputError(f"{path} has no checkpoint yet. Run `mpvaa train --out {path}` to make one.")
        step, item = found
        run.check_params(item["params"])
        params = jax.tree.map(jnp.asarray, item.get("average", item["params"]))
        return cls(config, vocabulary, profile, params, step, str(run.path))

    def __repr__(self) -> str:
        return f"Model(width {self.width}, {len(self.vocabulary.codes) - 1:,} codes, step {self.step:,})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the compiled functions, so that a model can be copied and sent to worker processes."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def width(self) -> int:
        return self.config.model.width

    @functools.cached_property
    def recipe(self) -> Recipe:
        """Vectors are computed in float32, wherever and however the model trained."""
        config = dataclasses.replace(self.config, runtime=RuntimeConfig())
        return recipe_class(config)(config, self.vocabulary, self.profile)

    @property
    def network(self) -> nn.Module:
        return self.recipe.network

    @property
    def layout(self) -> Any:
        return self.recipe.layout

    def with_params(self, params: Params) -> "Model":
        """The same model with other parameters, such as fine-tuned ones."""
        return dataclasses.replace(self, params=params)

    def encode(self, params: Params, batch: AnyBatch, *, key: PRNGKeyArray | None = None) -> Encoding:
        """As `apply`, with each view's pooled vector and share beside the patient vector."""
        if jnp.ndim(batch.index) != 1:
            raise InputError(
                f"Expected one batch, with index of shape [slots], not {list(jnp.shape(batch.index))}. "
                "Map over a leading axis with jax.pmap or jax.vmap."
            )
        params, batch = jax.tree.map(jnp.asarray, (params, batch))
        mix = jnp.full(batch.index.shape, 0.5) if key is None else draw_mix(key, batch.patient)
        return self.recipe.encode(params, batch, mix)

    def apply(self, params: Params, batch: AnyBatch, key: PRNGKeyArray | None = None) -> Float[Array, "slots width"]:
        """Patient vectors, zero in empty slots. Pure. With a key λ is drawn; without one it is 0.5."""
        return self.encode(params, batch, key=key).vector

    def timeline(self, cohort: Cohort) -> Timeline:
        """The cohort in this model's vocabulary, with warnings about what it cannot use."""
        if not isinstance(cohort, Cohort):
            raise InputError(f"Expected a Cohort, not {type(cohort).__name__}. Use mpvaa.read or Cohort.from_frames.")
        timeline = encode(cohort, self.vocabulary, self.config.views)
        timeline.warn_about_gaps(self.config.model.views)
        return timeline

    def batches_at(self, timeline: Timeline, cuts: Cuts, ids: pd.Index | None = None) -> Batches:
        ids = pd.RangeIndex(len(cuts)) if ids is None else ids
        return self.recipe.batches(timeline, cuts, ids)

    def batches(
        self,
        cohort: Cohort,
        at: TableLike = "patients",
        *,
        batch_size: int | None = None,
        shuffle: bool | int = False,
        devices: int | None = None,
    ) -> Batches:
        """Batches for `apply`, with at most `batch_size` histories each.

        `shuffle` is True or a seed. `devices` adds a leading axis of that length, for pmap or vmap.
        """
        for name, value in (("batch_size", batch_size), ("devices", devices)):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
        timeline = self.timeline(cohort)
        cuts, ids = cuts_at(cohort, at)
        warn_about_long(timeline, cuts)
        order = None
        if shuffle is not False and shuffle is not None:
            order = np.random.default_rng(self.config.seed if shuffle is True else shuffle).permutation(len(cuts))
        return self.recipe.batches(timeline, cuts, ids, order=order, batch_size=batch_size, devices=devices)

    @functools.cached_property
    def compiled(self) -> Callable[..., Encoding]:
        """`encode` under jit, shared by every method so that each shape compiles once."""
        return jax.jit(self.encode)

    def collect(self, batches: Batches, compute: Callable[[AnyBatch], Any]) -> np.ndarray:
        """`compute`'s rows for the filled slots, in the order of `batches.ids`."""
        index, rows, done = [], [], 0
        with reporter().task("Embedding", len(batches.ids)) as advance:
            pending = None
            for batch in batches:
                # The device works on one batch while the one before is fetched and the next is packed.
                pending, ready = (compute(batch), batch.mask), pending
                rows += [np.asarray(ready[0])[ready[1]]] if ready else []
                index.append(batch.index[batch.mask])
                advance(done := done + len(index[-1]), "")
            rows += [np.asarray(pending[0])[pending[1]]] if pending else []
        return np.concatenate(rows)[np.argsort(np.concatenate(index))]

    def vectors(self, batches: Batches) -> Float[np.ndarray, "histories width"]:
        return self.collect(batches, lambda batch: self.compiled(self.params, batch, key=None).vector)

    def embed(
        self,
        cohort: Cohort,
        at: TableLike = "patients",
        *,
        view: str | None = None,
        key: PRNGKeyArray | None = None,
    ) -> pd.DataFrame:
        """One row for each patient, for each visit, or for each row of a table of times.

        With `view`, that view's pooled vector (eq. 13) in place of the patient vector.
        """
        views = self.config.model.views
        if view is not None and view not in views:
            raise unknown("view", view, views)

        def compute(batch: AnyBatch) -> Array:
            encoded = self.compiled(self.params, batch, key=key)
            return encoded.vector if view is None else encoded.pooled[views.index(view)]

        batches = self.batches(cohort, at)
        return vector_table(self.collect(batches, compute), batches.ids)

    def embed_spread(
        self, cohort: Cohort, at: TableLike = "patients", *, key: PRNGKeyArray, draws: int = 16
    ) -> pd.DataFrame:
        """The standard deviation of each entry of `embed` over draws of λ."""
        if draws < 2:
            raise InputError(f"draws must be at least 2, not {draws}.")
        batches, keys = self.batches(cohort, at), jax.random.split(key, draws)

        def compute(batch: AnyBatch) -> Array:
            return jnp.stack([self.compiled(self.params, batch, key=one).vector for one in keys]).std(axis=0, ddof=1)

        return vector_table(self.collect(batches, compute), batches.ids)

    def embed_codes(self) -> pd.DataFrame:
        """A vector for each code of the vocabulary, indexed by kind, system, code and name."""
        vectors = self.recipe.code_vectors(self.params)
        ids = split_keys(self.vocabulary.codes).assign(name=self.vocabulary.names).astype(str)
        return vector_table(np.asarray(vectors), pd.MultiIndex.from_frame(ids)).iloc[1:]
