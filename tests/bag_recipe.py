"""The smallest recipe: a linear autoencoder of code counts. It shares no network, batch or loss with the package's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mpvaa_jax.recipes.axes import VocabularyAxes, code_names
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.optimizer import build_optimizer
from mpvaa_jax.recipes.protocol import Feed, Phase, Recipe, Round, Work
from mpvaa_jax.views.cuts import at_patients
from mpvaa_jax.views.visit_tokens import count_matrix


@dataclass
class BagProfile:
    slots: int


class Bag(NamedTuple):
    index: np.ndarray
    mask: np.ndarray
    patient: np.ndarray
    counts: np.ndarray

    def arrays(self):
        return self._asdict()

    @classmethod
    def from_arrays(cls, flat):
        return cls(**flat)


def bag_of(encoded, cuts, index, slots):
    counts = count_matrix(encoded, cuts[index], encoded.tokens, len(encoded.vocabulary.codes)).toarray()
    counts = np.pad(counts, ((0, slots - len(index)), (0, 0))).astype(np.float32)
    index = np.pad(index, (0, slots - len(index)), constant_values=-1).astype(np.int32)
    return Bag(index, index >= 0, np.zeros(slots, np.uint32), counts)


@dataclass(frozen=True, eq=False)
class Bags(Batches):
    slots: int

    def __iter__(self):
        for first in range(0, len(self.cuts), self.slots):
            yield bag_of(self.encoded, self.cuts, np.arange(len(self.cuts))[first : first + self.slots], self.slots)


class BagFeed(Feed):
    """For one device, with the patients in their own order."""

    def __init__(self, encoded, parts, slots):
        self.encoded, self.slots, self.cuts = encoded, slots, at_patients(encoded.cohort)
        self.training, self.validation = np.flatnonzero(parts == "train"), np.flatnonzero(parts == "validation")
        self.patients, self.validation_patients = len(self.training), len(self.validation)
        self.epoch_steps = math.ceil(self.patients / slots)

    def work(self, patients, first):
        bag = bag_of(self.encoded, self.cuts, patients[first : first + self.slots], self.slots)
        rows = Round(jax.tree.map(lambda leaf: leaf[None, None], bag), np.zeros((1, 1), np.int32))
        return Work([rows], dict.fromkeys(("error", "size"), bag.mask.sum()), int(bag.counts.sum()))

    def training_work(self, step, phase_step, run):
        return self.work(self.training, phase_step % self.epoch_steps * self.slots)

    @property
    def validation_parts(self):
        return -(-len(self.validation) // self.slots)

    def validation_work(self, part, run):
        return self.work(self.validation, part * self.slots)

    def warn_about_left_out(self):
        pass


class BagEncoding(NamedTuple):
    vector: jax.Array


class BagRecipe(Recipe):
    profile_type = BagProfile
    vocabulary_axes = VocabularyAxes({code_names: {"kernel": 0}})
    needs_codes = True
    forecasts = False

    def __init__(self, config, vocabulary, profile):
        self.config, self.codes, self.layout = config, len(vocabulary.codes), profile.slots
        self.network = nn.Dense(config.model.width, use_bias=False)

    @staticmethod
    def measure(config, encoded, training):
        return BagProfile(config.train.batch_size)

    def feed(self, encoded, parts, topology):
        return BagFeed(encoded, parts, self.layout)

    def phases(self, epoch_steps):
        def row_losses(params, batch, keys):
            size = 0.01 * jnp.square(self.encode(params, batch, None).vector).sum()
            return {"error": self.reconstruction_losses(params, batch).sum(), "size": size}

        steps = range(self.config.train.epochs * epoch_steps)
        optimizer = build_optimizer(self.config.train, len(steps))
        average = self.config.train.average
        return [Phase("bags", "Bags", steps, ("error", "size"), row_losses, optimizer, lambda name: True, average)]

    def initial_params(self, encoded, training, donor, log):
        params = self.network.init(jax.random.key(self.config.seed), np.zeros(self.codes))["params"]
        if donor is None:
            return params
        return self.vocabulary_axes.carry_over(donor.params, donor.vocabulary, encoded.vocabulary, params)

    def batches(self, encoded, cuts, ids, **options):
        return Bags(encoded, cuts, ids, self.layout)

    def blank_batch(self):
        index = np.full(self.layout, -1, np.int32)
        return Bag(index, index >= 0, np.zeros(self.layout, np.uint32), np.zeros((self.layout, self.codes), np.float32))

    def encode(self, params, batch, mix):
        return BagEncoding(self.network.apply({"params": params}, batch.counts))

    def reconstruction_losses(self, params, batch):
        return jnp.square(self.encode(params, batch, None).vector @ params["kernel"].T - batch.counts).sum(axis=-1)

    def code_vectors(self, params):
        return np.asarray(params["kernel"])
