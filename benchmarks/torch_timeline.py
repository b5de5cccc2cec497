"""The timeline network and its losses in PyTorch, on the same packed rows and from the same weights.

It does the same work in the same way, with blocks of attention and every view in one batched product. Where PyTorch
has a quicker tool, such as fused attention, `cummax` or `embedding_bag`, it uses that.
"""

import numpy as np
import torch
from flax import traverse_util
from torch.nn import functional

from mpvaa_jax.recipes.timeline.decoder import PAST, SPEEDUP
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.views.events import KNOTS

POSITION_STEPS = 64
TIME_KNOTS = torch.arange(14.0)
MASKED = -1e30
APART = 256.0
"""More than the range of a normalised state, so that a running max starts again at each patient."""


def as_tensors(row: TimelineBatch) -> TimelineBatch:
    return TimelineBatch(
        *(torch.as_tensor(column.astype(np.int64) if column.dtype.kind in "iu" else column) for column in row)
    )


def between_knots(position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    lower = position.floor().clamp(0, KNOTS - 2)
    return lower.long(), position - lower


def shares(weights: torch.Tensor) -> torch.Tensor:
    return weights / weights.sum(1, keepdim=True).clamp(min=1)


class TorchTimeline(torch.nn.Module):
    def __init__(self, network: TimelineNetwork, params: dict) -> None:
        super().__init__()
        self.config = network.config
        self.tokens = network.tokens
        self.heads = network.heads
        flat = traverse_util.flatten_dict(params, sep="/")
        trained = {path: weights for path, weights in flat.items() if not path.startswith(("readout", "sketch"))}
        self.weights = torch.nn.ParameterDict(
            {
                path: torch.nn.Parameter(torch.tensor(np.array(weights)), path != "graph")
                for path, weights in trained.items()
            }
        )
        self.view, self.measure, self.target, self.target_measure = (
            torch.as_tensor(getattr(self.tokens, name)).long()
            for name in ("view", "measure", "target", "target_measure")
        )
        self.in_view = torch.as_tensor(np.arange(len(self.tokens.views))[:, None] == self.tokens.column_view)

    def dense(self, x: torch.Tensor, path: str) -> torch.Tensor:
        kernel = self.weights[f"{path}/kernel"]
        bias = self.weights.get(f"{path}/bias")
        if bias is None:
            return x @ kernel
        return torch.addmm(bias, x, kernel) if x.ndim == 2 else torch.baddbmm(bias[:, None], x, kernel)

    def norm(self, x: torch.Tensor, path: str) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6) * self.weights[f"{path}/scale"][:, None]

    def split(self, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        targets, knots = columns.split([self.tokens.targets, columns.shape[1] - self.tokens.targets], 1)
        return targets, knots.reshape(len(columns), KNOTS, len(self.tokens.measure_targets))

    def tallies(self, row: TimelineBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each place's own counts, and those of the moments before each moment."""
        tokens = self.tokens
        places = len(row.first)
        measures = len(tokens.measure_targets)
        target = self.target[row.token]
        measure = self.target_measure[row.token]
        lower, upper_share = between_knots(row.mean)
        upper_steps = (upper_share * POSITION_STEPS).round()
        knot = tokens.targets + lower * measures + measure
        is_target = (target >= 0) & (row.place < places)
        has_number = (measure >= 0) & (row.mean >= 0)
        cell = row.place * tokens.columns
        own = torch.zeros(places * tokens.columns)
        own.index_add_(0, (cell + target)[is_target], row.count[is_target])
        own.index_add_(0, (cell + knot)[has_number], (POSITION_STEPS - upper_steps)[has_number])
        own.index_add_(0, (cell + knot + measures)[has_number], upper_steps[has_number])
        own = own.view(places, -1)
        return own, functional.pad(own[: len(row.moment_patient)].cumsum(0), (0, 0, 1, 0))

    def last_knots(self, row: TimelineBatch) -> torch.Tensor:
        measure = self.target_measure[row.token]
        numbered = torch.nonzero((measure >= 0) & (row.last >= 0))[:, 0]
        own = torch.full((len(row.first), len(self.tokens.measure_targets)), -1)
        own[row.place[numbered], measure[numbered]] = numbered
        running = own[: len(row.moment_patient)].cummax(0).values
        earlier = functional.pad(running, (0, 0, 1, 0), value=-1)[row.stop]
        entry = own.maximum(torch.where((earlier >= 0) & (row.place[earlier] >= row.first[:, None]), earlier, -1))
        distance = (row.last[entry][:, None] - torch.arange(KNOTS)[:, None]).abs()
        return (1 - distance).clamp(min=0) * (entry[:, None] >= 0)

    def summaries(self, row: TimelineBatch, own: torch.Tensor, so_far: torch.Tensor) -> tuple[torch.Tensor, ...]:
        counts, knot_weights = self.split(so_far)
        ever = torch.cat([counts.log1p(), shares(knot_weights).sqrt().flatten(1)], 1)
        places = len(row.first)
        holds_events = torch.bincount(row.place, minlength=places + 1)[:places] > 0
        latest_place = torch.where(holds_events | (row.stop == row.first), torch.arange(places), row.stop - 1)
        in_latest = own[latest_place, : self.tokens.targets] > 0
        return ever, torch.cat([in_latest.float(), self.last_knots(row).flatten(1)], 1)

    def event_inputs(self, row: TimelineBatch) -> torch.Tensor:
        tokens = self.tokens
        places = len(row.first)
        views = len(tokens.views)
        graph = self.weights["graph"]
        table = self.weights["inputs"] + functional.pad(
            self.config.graph.scale * graph, (0, 0, 0, tokens.inputs - len(graph))
        )
        measures = len(tokens.events.quantiles)
        lower, upper_share = between_knots(row.mean)
        has_number = row.mean >= 0
        knot = (len(tokens.keys) + lower * measures + self.measure[row.token]) * has_number
        rows = torch.stack([row.token, knot, knot + measures], 1)
        factors = torch.stack(
            [1 + row.count.clamp(min=1).log(), (1 - upper_share) * has_number, upper_share * has_number], 1
        )
        if not measures:
            rows, factors = rows[:, :1], factors[:, :1]

        real = torch.nonzero(row.place < places)[:, 0]
        segment, order = (self.view[row.token[real]] * places + row.place[real]).sort()
        entries = torch.bincount(segment, minlength=views * places)
        first = (entries.cumsum(0) - entries) * rows.shape[1]
        chosen = real[order]
        sums = functional.embedding_bag(
            rows[chosen].flatten(), table, first, mode="sum", per_sample_weights=factors[chosen].flatten()
        )
        return (sums * entries.clamp(min=1).rsqrt()[:, None]).view(views, places, -1)

    def attention(self, x: torch.Tensor, row: TimelineBatch, path: str) -> torch.Tensor:
        views, places, width = x.shape
        heads = self.config.model.heads
        window = self.config.timeline.window
        moments = len(row.moment_patient)
        projected = self.dense(x, f"{path}/query_key_value").view(views, places, 3, heads, -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4).flatten(1, 2)
        slopes = (SPEEDUP * self.weights[f"{path}/slopes"]).view(-1, 1, 1, 1)

        def bias(hours_ago: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            return torch.where(seen, -slopes * hours_ago.clamp(min=0).log1p(), MASKED)

        def blocks(heads_first: torch.Tensor) -> torch.Tensor:
            return heads_first[:, :moments].unflatten(1, (-1, window))

        def with_block_before(heads_first: torch.Tensor) -> torch.Tensor:
            own = blocks(heads_first)
            return torch.cat([own.roll(1, 1), own], 2)

        number = torch.arange(moments).view(-1, window, 1)
        key_number = number[:, :1] + torch.arange(-window, window)
        seen = (key_number <= number) & (key_number >= (number - window).maximum(row.first[number]))
        from_moments = functional.scaled_dot_product_attention(
            blocks(query),
            with_block_before(key),
            with_block_before(value),
            bias(row.hours[number] - row.hours[key_number], seen),
        )
        number = torch.arange(places)
        first, stop, hours = (column[moments:, None] for column in (row.first, row.stop, row.hours))
        seen = ((number >= first.maximum(stop - window)) & (number < stop)) | (number == number[moments:, None])
        from_queries = functional.scaled_dot_product_attention(
            query[:, None, moments:], key[:, None], value[:, None], bias(hours - row.hours, seen)
        )
        attended = torch.cat([from_moments.flatten(1, 2), from_queries[:, 0]], 1).view(views, heads, places, -1)
        return self.dense(attended.transpose(1, 2).reshape(views, places, width), f"{path}/out")

    def pool(self, x: torch.Tensor, row: TimelineBatch, mix: torch.Tensor) -> torch.Tensor:
        moments = len(row.moment_patient)
        own, queries = x.split([moments, x.shape[1] - moments], 1)
        lifted = own.detach().double() + APART * row.first[:moments, None]
        peak = own.gather(1, lifted.cummax(1).indices)
        follows_any = (row.stop > row.first)[moments:, None]
        query_peak = torch.where(
            follows_any, queries.maximum(peak.index_select(1, (row.stop[moments:] - 1).clamp(min=0))), queries
        )
        before = functional.pad(own.cumsum(1), (0, 0, 1, 0))
        mean = (x + before.index_select(1, row.stop) - before.index_select(1, row.first)) / (row.stop - row.first + 1)[
            :, None
        ]
        return torch.lerp(mean, torch.cat([peak, query_peak], 1), mix[:, None])

    def encode(self, row: TimelineBatch, ever: torch.Tensor, latest: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        x = self.event_inputs(row)
        for known, name in ((ever, "ever"), (latest, "latest")):
            x = x + known @ (self.weights[name] * self.in_view[:, :, None])
        since_moment = (row.hours - row.hours[row.stop - 1]) * (row.stop > row.first)
        lengths = torch.stack([row.hours, since_moment, row.idle], 1).clamp(min=0).log1p().clamp(max=TIME_KNOTS[-1])
        x = x + 0.3 * self.dense(
            (1 - (lengths[:, :, None] - TIME_KNOTS).abs()).clamp(min=0).flatten(1), "encoders/time"
        )
        x = functional.dropout(x, self.config.model.dropout, self.training)
        for number in range(self.config.model.layers):
            layer = f"encoders/layer_{number}"
            x = x + self.attention(self.norm(x, f"{layer}/attention_norm"), row, f"{layer}/attention")
            x = x + self.dense(
                self.dense(self.norm(x, f"{layer}/feedforward_norm"), f"{layer}/up").relu(), f"{layer}/down"
            )
        x = self.norm(x, "encoders/norm")
        return self.dense(torch.cat([x, self.pool(x, row, mix)], 2), "encoders/fusion").sum(0) / 2

    def place_losses(self, logits: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        target_logits, knot_logits = self.split(logits)
        target_counts, knot_weights = self.split(counts)
        presence = functional.binary_cross_entropy_with_logits(
            target_logits, (target_counts > 0).float(), reduction="none"
        )
        return presence.sum(1) - (shares(knot_weights) * knot_logits.log_softmax(1)).sum((1, 2))

    def forward(self, row: TimelineBatch, mix: torch.Tensor) -> dict[str, torch.Tensor]:
        """The row's summed losses, by name."""
        weights = self.weights
        own, before = self.tallies(row)
        so_far = before[row.stop] - before[row.first] + own
        ever, latest = self.summaries(row, own, so_far)
        state = functional.dropout(self.encode(row, ever, latest, mix), self.config.model.dropout, self.training).tanh()
        state = state + self.dense(self.dense(state, "decoder/up").relu(), "decoder/down")

        def logits(head: str) -> torch.Tensor:
            projected = self.dense(state, f"decoder/{head}/projection")
            return functional.linear(
                projected, weights["decoder/column_vectors"], SPEEDUP * weights[f"decoder/{head}/bias"]
            )

        forecast = torch.zeros(())
        for number, head in enumerate(self.heads[1:]):
            first, stop = row.futures[:, number].T
            gate = weights[f"decoder/{head}/gate"]
            copied = logits(head).addcmul(ever, SPEEDUP * (gate[0] + weights[f"decoder/{head}/ever_gate"]))
            copied = copied.addcmul(latest, SPEEDUP * (gate[1] + weights[f"decoder/{head}/latest_gate"]))
            forecast = forecast + (self.place_losses(copied, before[stop] - before[first]) * (first >= 0)).sum()
        past = (self.place_losses(logits(PAST), so_far) * row.is_real).sum()
        settings = self.config.timeline
        return {
            "reconstruction": 0.1 * settings.past_weight * past,
            "forecast": 0.1 * settings.forecast_weight * forecast,
        }
