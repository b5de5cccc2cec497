"""What the `sketch` recipe adds around the paper's model: paths from counts, and the next-visit forecast."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Bool, Float

from mpvaa_jax.config import VIEWS
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.views.batch import Batch

LATEST_BONUS = 0.2
"""What a code's being in the latest visit adds to its log(1 + count)."""

_SCALAR_SPEEDUP = 5.0
"""Adam moves a weight by about its learning rate a step. Lone scalars are multiplied by this to keep up."""
_VARIANCE_LOSS_WEIGHT = 0.01
_SMALL_WEIGHTS = nn.initializers.normal(0.03)


class Counts(NamedTuple):
    """How much each token counts. A code has one token for each visit that it is in.

    Attributes:
        ever: The token's share of its code's log(1 + count) / sqrt(visits), or 0 on padding, [tokens].
        latest: 1 / sqrt(visits) if the token is in its history's latest visit, and else 0, [tokens].
        visits: How many visits each history has, or 1 in an empty slot, [slots].
    """

    ever: Float[Array, " tokens"]
    latest: Float[Array, " tokens"]
    visits: Float[Array, " slots"]

    @classmethod
    def of(cls, batch: Batch) -> "Counts":
        """Counts the codes and the visits of a row."""
        visits = jraph.segment_sum(jnp.ones(len(batch.recency)), batch.visit_slot, len(batch.index)).clip(1)
        # Padding points one past the last slot, and so reads the zero.
        scale = jnp.append(visits**-0.5, 0)[batch.slot]
        ever = scale * jnp.log1p(batch.repeats) / batch.repeats
        in_latest_visit = batch.recency[batch.visit] == 0
        return cls(ever, scale * in_latest_visit, visits)


class CountPath(nn.Module):
    """A linear map of a history's counts. Pooling blurs which codes it has, and that predicts the most.

    Attributes:
        codes: How many codes the vocabulary has.
        features: How many features its three views have together.
        width: How many columns the counts are mapped to.
        views: The places in `VIEWS` of the views whose features are read.
    """

    codes: int
    features: int
    width: int
    views: tuple[int, ...]

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "slots parts width"]:
        """Maps each history's counts to vectors, which are kept apart by where they come from."""
        counts = Counts.of(batch)
        code_vectors = self.param("codes", _SMALL_WEIGHTS, (self.codes, self.width))
        feature_vectors = self.param("features", _SMALL_WEIGHTS, (self.features, self.width))
        length_vector = self.param("length", _SMALL_WEIGHTS, (1, self.width))

        token_weight = counts.ever + LATEST_BONUS * counts.latest
        token_vectors = code_vectors[batch.code] * token_weight[:, None]
        code_part = jraph.segment_sum(token_vectors, batch.slot, len(batch.index))
        code_part += jnp.log(counts.visits)[:, None] * length_vector
        feature_sums = _history_feature_sums(batch, feature_vectors)[:, jnp.array(self.views)]
        view_parts = feature_sums / counts.visits[:, None, None]
        return jnp.concatenate([view_parts, code_part[:, None]], axis=1)


def _history_feature_sums(
    batch: Batch, feature_vectors: Float[Array, "features width"]
) -> Float[Array, "slots all_views width"]:
    """Sums the vectors of the features of all of a history's visits, in each of the three views."""
    slots = len(batch.index)
    # Edges go straight to their history's slot, so that nothing this wide is held for each visit.
    view, visit = jnp.divmod(batch.features.receivers, len(batch.recency))
    edges = batch.features._replace(receivers=batch.visit_slot[visit] * len(VIEWS) + view)
    sums = gather_sum(feature_vectors[:, None], edges, slots * len(VIEWS))
    return sums.reshape(slots, len(VIEWS), -1)


class Forecast(nn.Module):
    """Predicts the next visit's codes. A gate copies the history's own, so the vector need not store them.

    A linear head on the learned vector gives every code a logit. A code of the history gets a bonus in proportion to
    sqrt(log(1 + count) / sqrt(visits)), and another in proportion to 1 / sqrt(visits) if it is in the latest visit.
    The parameter `gate` holds the two factors, and `code_gate` each code's correction to the first.

    Attributes:
        codes: How many codes the vocabulary has.
    """

    codes: int

    @nn.compact
    def __call__(self, learned: Float[AnyArray, "slots learned"], batch: Batch) -> Float[Array, "slots codes"]:
        """Scores each code for each history's next visit."""
        counts = Counts.of(batch)
        shared_gate = _SCALAR_SPEEDUP * self.param("gate", nn.initializers.constant(0.3), (2,))
        code_gate = _SCALAR_SPEEDUP * self.param("code_gate", nn.initializers.zeros, (self.codes,))
        ever_gate = shared_gate[0] + code_gate[batch.code]
        # Summed over a code's tokens, these roots make the root of the sum of its `ever`.
        ever_bonus = ever_gate * jnp.sqrt(counts.ever / batch.repeats)
        latest_gate = shared_gate[1]
        bonus = ever_bonus + latest_gate * counts.latest
        logits = nn.Dense(self.codes, kernel_init=_SMALL_WEIGHTS, name="head")(learned)
        return logits.at[batch.slot, batch.code].add(bonus, mode="drop")


def root_shares(logits: Float[Array, "slots codes"]) -> Float[Array, "slots codes"]:
    """Takes the square root of a forecast's shares, which evens out how much common and rare codes vary."""
    return jnp.exp(nn.log_softmax(logits) / 2)


def within_unit_length(rows: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    """Scales all rows alike, so that the longest has a length of 1."""
    # The root comes last, because the length of a zero row, such as the unknown code's, has no gradient.
    longest_squared = jnp.square(rows).sum(axis=-1).max()
    return rows / jnp.sqrt(jnp.where(longest_squared > 0, longest_squared, 1))


class VarianceScaler(nn.Module):
    """Scales vectors to a total variance of about 1, so that the parts of the patient vector weigh as configured.

    The variance is fitted by gradient descent beside the model, and changes nothing else that is learned.

    Attributes:
        width: How many features the vectors have.
    """

    width: int

    def setup(self) -> None:
        """Starts from a mean of 0 and a factor of 1."""
        self.mean = self.param("mean", nn.initializers.zeros, (self.width,))
        self.log_deviation = self.param("log_deviation", nn.initializers.zeros, ())

    def factor(self) -> Float[Array, ""]:
        """Gives the number to multiply the vectors by."""
        return jnp.exp(-_SCALAR_SPEEDUP * self.log_deviation)

    def loss(self, x: Float[AnyArray, "slots width"], mask: Bool[AnyArray, " slots"]) -> Float[Array, ""]:
        """Gives the term to add to the training loss, so that the mean and the variance follow the vectors."""
        scaled = (jax.lax.stop_gradient(x) - self.mean) * self.factor()
        squared_length = jnp.square(scaled).sum(axis=-1)
        negative_log_likelihood = squared_length / 2 + _SCALAR_SPEEDUP * self.log_deviation
        total = _VARIANCE_LOSS_WEIGHT * jnp.where(mask, negative_log_likelihood, 0).sum()
        return total - jax.lax.stop_gradient(total)
