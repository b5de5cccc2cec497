"""The timeline network and its losses in PyTorch, on the same packed rows and from the same weights.

It does the same work in the same way, with blocks of attention and every view in one batched product. Where PyTorch
has a quicker tool, such as fused attention, `cummax` or `embedding_bag`, it uses that.
"""

import jax
import numpy as np
import torch
from flax import traverse_util
from torch.nn import functional

from mpvaa_jax.recipes.timeline.fitting import FITTED
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.outcomes import Outcomes
from mpvaa_jax.recipes.timeline.packing import TrainingRow
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.views.events import KNOTS

SPEEDUP = 5.0
TERMS = 3
LOG_KNOTS = torch.arange(14.0)
MASKED = -1e30
APART = 256.0
"""More than the range of a normalised state, so that a running max starts again at each patient."""


def tensor(array: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(np.array(array, np.int64 if array.dtype.kind in "iu" else array.dtype))


def as_tensors(row: TrainingRow) -> TrainingRow:
    return jax.tree.map(tensor, row)


def between_knots(position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    lower = position.floor().clamp(0, KNOTS - 2)
    return lower.long(), position - lower


def spread_over_logs(amounts: torch.Tensor) -> torch.Tensor:
    logs = amounts.clamp(min=0).log1p().clamp(max=LOG_KNOTS[-1])
    return (1 - (logs[:, :, None] - LOG_KNOTS).abs()).clamp(min=0).flatten(1)


def running_sum(x: torch.Tensor, row: TimelineBatch) -> torch.Tensor:
    before = functional.pad(x[:, : len(row.moment_patient)].cumsum(1), (0, 0, 1, 0))
    return x + before.index_select(1, row.stop) - before.index_select(1, row.first)


def seats(block: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Seats queries in tiles that each serve one block. Gives each one's seat, and who has each seat."""
    gaps = -block.bincount() % size
    seat = block.argsort(stable=True).argsort() + (gaps.cumsum(0) - gaps)[block]
    sitter = torch.zeros(len(block) + gaps.sum(), dtype=torch.long)
    sitter[seat] = torch.arange(len(block))
    return seat, sitter.view(-1, size)


class TorchTimeline(torch.nn.Module):
    def __init__(self, network: TimelineNetwork, params: dict) -> None:
        super().__init__()
        self.config = network.config
        self.tokens = network.tokens
        self.resolution = network.clock.resolution_hours
        self.edges = torch.tensor([0.0, *network.bin_hours])
        bins = torch.linspace(0, TERMS - 1, len(network.bin_hours))
        self.term_shares = (1 - (bins[:, None] - torch.arange(TERMS)).abs()).clamp(min=0)
        flat = traverse_util.flatten_dict(params, sep="/")
        trained = {path: weights for path, weights in flat.items() if not path.startswith(FITTED)}
        self.weights = torch.nn.ParameterDict(
            {
                path: torch.nn.Parameter(torch.tensor(np.array(weights)), path != "graph")
                for path, weights in trained.items()
            }
        )
        self.base = jax.tree.map(tensor, params["base"])
        self.view, self.measure = tensor(self.tokens.view), tensor(self.tokens.measure)
        targets = network.targets
        self.token, self.side, self.position = map(tensor, (targets.token, targets.side, targets.position))
        self.rows, self.shares = map(tensor, targets.rows)

    def dense(self, x: torch.Tensor, path: str) -> torch.Tensor:
        kernel = self.weights[f"{path}/kernel"]
        bias = self.weights.get(f"{path}/bias")
        if bias is None:
            return x @ kernel
        return torch.addmm(bias, x, kernel) if x.ndim == 2 else torch.baddbmm(bias[:, None], x, kernel)

    def norm(self, x: torch.Tensor, path: str) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6) * self.weights[f"{path}/scale"][:, None]

    def summary_inputs(self, row: TimelineBatch) -> torch.Tensor:
        places = len(row.first)
        real = torch.nonzero(row.place < places)[:, 0]
        count, positions = row.so_far[real].split([1, 4], 1)
        scores = (positions - (KNOTS - 1) / 2) * (positions >= 0)
        features = torch.cat([count.log1p(), count > 0, scores, (scores - 0.5).relu(), (-scores - 0.5).relu()], 1)
        changes = features - features[row.previous[real]] * (row.previous[real] >= 0)[:, None]
        added = functional.embedding(row.token[real], self.weights["summaries"]) * self.dense(changes, "summary_shapes")
        segment = self.view[row.token[real]] * places + row.place[real]
        by_place = torch.zeros(len(self.tokens.views) * places, added.shape[1]).index_add(0, segment, added)
        return running_sum(by_place.unflatten(0, (-1, places)), row) + 0.3 * self.dense(
            spread_over_logs(row.pace), "pace"
        )

    def event_inputs(self, row: TimelineBatch) -> torch.Tensor:
        tokens = self.tokens
        places = len(row.first)
        views = len(tokens.views)
        graph = self.weights["graph"]
        table = self.weights["inputs"] + functional.pad(
            self.config.graph.scale * graph, (0, 0, 0, len(self.weights["inputs"]) - len(graph))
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
            return functional.pad(heads_first[:, :moments], (0, 0, 0, -moments % window)).unflatten(1, (-1, window))

        def with_block_before(heads_first: torch.Tensor) -> torch.Tensor:
            own = blocks(heads_first)
            return torch.cat([own.roll(1, 1), own], 2)

        number = torch.arange(moments + -moments % window).view(-1, window, 1)
        key_number = number[:, :1] + torch.arange(-window, window)
        seen = (key_number <= number) & (key_number >= (number - window).maximum(row.first[number]))
        keys, values = with_block_before(key), with_block_before(value)
        from_moments = functional.scaled_dot_product_attention(
            blocks(query), keys, values, bias(row.hours[number] - row.hours[key_number], seen)
        )

        block = (row.stop[moments:] - 1).clamp(min=0) // window
        seat, sitter = seats(block, window // 4)
        tile_block, place = block[sitter[:, 0]], moments + sitter
        first, stop, hours = (column[place, None] for column in (row.first, row.stop, row.hours))
        key_number = key_number[tile_block]
        seen = (key_number >= first.maximum(stop - window)) & (key_number < stop)
        own_bias = torch.where(torch.eye(sitter.shape[1], dtype=bool), 0, MASKED)
        tile_query, own_key, own_value = (
            part.index_select(1, place.flatten()).unflatten(1, place.shape) for part in (query, key, value)
        )
        from_queries = functional.scaled_dot_product_attention(
            tile_query,
            torch.cat([keys.index_select(1, tile_block), own_key], 2),
            torch.cat([values.index_select(1, tile_block), own_value], 2),
            torch.cat([bias(hours - row.hours[key_number], seen), own_bias.expand(*tile_query.shape[:2], -1, -1)], 3),
        )
        attended = [from_moments.flatten(1, 2)[:, :moments], from_queries.flatten(1, 2).index_select(1, seat)]
        attended = torch.cat(attended, 1).view(views, heads, places, -1)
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
        mean = (running_sum(x, row) / (row.stop - row.first + 1)[:, None])[:, moments:]
        return torch.lerp(mean, query_peak, mix[:, None])

    def encode(self, row: TimelineBatch, mix: torch.Tensor) -> torch.Tensor:
        since_moment = (row.hours - row.hours[row.stop - 1]) * (row.stop > row.first)
        time = self.dense(spread_over_logs(torch.stack([row.hours, since_moment, row.idle], 1)), "encoders/time")
        x = self.event_inputs(row) + self.summary_inputs(row) + 0.3 * time
        x = functional.dropout(x, self.config.model.dropout, self.training)
        for number in range(self.config.model.layers):
            layer = f"encoders/layer_{number}"
            x = x + self.attention(self.norm(x, f"{layer}/attention_norm"), row, f"{layer}/attention")
            x = x + self.dense(
                self.dense(self.norm(x, f"{layer}/feedforward_norm"), f"{layer}/up").relu(), f"{layer}/down"
            )
        x = self.norm(x, "encoders/norm")
        of_slots = x[:, len(row.moment_patient) :]
        return self.dense(torch.cat([of_slots, self.pool(x, row, mix)], 2), "encoders/fusion").sum(0) / 2

    def latest_entries(self, row: TimelineBatch, token: torch.Tensor) -> torch.Tensor:
        moments = len(row.moment_patient)
        distinct, column_of_target = token.unique(return_inverse=True)
        entry = torch.nonzero(torch.isin(row.token, distinct) & (row.place < len(row.first)))[:, 0]
        own = torch.full((len(row.first), len(distinct)), -1)
        own[row.place[entry], torch.searchsorted(distinct, row.token[entry])] = entry
        earlier = functional.pad(own[:moments].cummax(0).values, (0, 0, 1, 0), value=-1)[row.stop[moments:]]
        is_own_patient = earlier >= torch.searchsorted(row.place, row.first[moments:])[:, None]
        return own[moments:].maximum(torch.where(is_own_patient, earlier, -1))[:, column_of_target]

    def facts(self, row: TimelineBatch, target: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        entry = self.latest_entries(row, self.token[target])
        entry_hours = functional.pad(row.hours - row.idle, (0, 1))[row.place]
        count, last, mean, lowest, highest, hours = torch.cat([row.so_far.T, entry_hours[None]])[:, entry]
        is_seen = (entry >= 0).float()
        age = (row.hours[len(row.moment_patient) :, None] - hours).relu() / self.resolution
        fresh = is_seen / (1 + age / 2)
        side, position = self.side[target], self.position[target]
        extreme = torch.where(side > 0, highest, lowest)
        last, mean, extreme = (side * (value - position) * is_seen * (value >= 0) for value in (last, mean, extreme))
        facts = [is_seen, is_seen * count.log1p() / 2, is_seen * age.log1p() / 4, fresh]
        facts += [last / 2, (3 * last).tanh(), last * fresh / 2, mean / 2, extreme / 2, (3 * extreme).tanh()]
        has_occurred = torch.where(side == 0, is_seen, extreme > 0)
        return [*facts, (1 - has_occurred) * facts[1], has_occurred], has_occurred

    def of(self, target: torch.Tensor, name: str, *, shared: bool = False) -> torch.Tensor:
        rows = functional.embedding(self.rows[target], self.weights[f"hazards/{name}"])
        own = (self.shares[target][..., None] * rows).sum(-2)
        return (
            own + functional.embedding(self.side[target].abs(), self.weights[f"hazards/shared_{name}"])
            if shared
            else own
        )

    def hazard_losses(self, log_rates: torch.Tensor, wait: torch.Tensor, followed: torch.Tensor) -> torch.Tensor:
        edges = self.edges[:, None, None]
        log_rates = log_rates.clamp(max=10)
        expected = (
            log_rates.exp() * (wait.minimum(followed[:, None]) - edges[:-1]).relu().minimum(edges.diff(dim=0))
        ).sum(0)
        expected = expected.clamp(max=20) + 20 * (expected / 20).clamp(min=1).log()
        is_in_bin = (wait > edges[:-1]) & (wait <= edges[1:])
        return expected - (log_rates * is_in_bin).sum(0) - torch.where(is_in_bin.any(0), wait, 1).log()

    def waits(self, outcomes: Outcomes) -> torch.Tensor:
        """Finds each target's next occurrence by its number, since the occurrences are in the order of their slots."""
        padding = len(outcomes.slot)
        listed = torch.full((len(outcomes.target) + 1, len(outcomes.span)), padding, dtype=torch.int32)
        listed[outcomes.column, -1 - outcomes.slot] = torch.arange(padding, dtype=torch.int32)
        following = listed[:-1].cummin(1).values.flip(1).T.contiguous()
        columns = functional.pad(torch.column_stack([outcomes.time, outcomes.span[outcomes.slot]]).T, (0, 1), value=-1)
        whole, part, span = columns.index_select(1, following.flatten()).unflatten(1, following.shape)
        wait = ((whole - outcomes.asked[:, :1]) + (part - outcomes.asked[:, 1:])).minimum(outcomes.followed[:, None])
        return wait.masked_fill(span != outcomes.span[:, None], torch.inf)

    def union_losses(self, log_rates: torch.Tensor, wait: torch.Tensor, outcomes: Outcomes) -> torch.Tensor:
        member = outcomes.unions
        target = outcomes.target[member]
        own = SPEEDUP * self.of(target, "overlaps")
        shared = SPEEDUP * self.weights["hazards/shared_overlap"]
        vectors = functional.normalize(self.of(target, "vectors").detach(), dim=-1)
        logits = own[:, :, :1] + own[:, None, :, 0] + own[..., 1:] @ own[..., 1:].mT + shared[0] * vectors @ vectors.mT
        log_apart = functional.logsigmoid(2 - logits - (self.term_shares @ shared[1:])[:, None, None, None])
        is_repeat = (member[:, :, None] == member[:, None]).tril(-1).any(-1)
        rates = log_rates.detach()[:, :, member].masked_fill(is_repeat, -torch.inf)
        apart = ((rates[..., None, :] > rates[..., None]) * log_apart[:, None]).sum(-1)
        return self.hazard_losses((rates + apart).logsumexp(-1), wait[:, member].amin(-1), outcomes.followed).sum()

    def forward(self, training_row: TrainingRow, mix: torch.Tensor) -> dict[str, torch.Tensor]:
        """The row's summed losses, by name."""
        row, outcomes = training_row
        target = outcomes.target
        state = functional.dropout(self.encode(row, mix), self.config.model.dropout, self.training).tanh()
        state = state + self.dense(self.dense(state, "hazards/up").relu(), "hazards/down")
        projected = self.dense(state, "hazards/terms").unflatten(1, (2 + TERMS, -1)).transpose(0, 1)
        past, of_repeat, terms = (projected @ self.of(target, "vectors", shared=True).T).split([1, 1, TERMS])
        gates = SPEEDUP * self.of(target, "gates", shared=True).T.contiguous()
        facts, has_occurred = self.facts(row, target)
        terms = terms.addcmul(of_repeat, has_occurred)
        *fact_gates, bias = gates[:-1].reshape(-1, TERMS, 1, len(target))
        for gate, fact in zip(fact_gates, facts, strict=True):
            terms = terms.addcmul(gate, fact)
        by_bin = (SPEEDUP * self.of(target, "bin_biases") + self.base["log_rates"][target]).T[:, None]
        log_rates = torch.tensordot(self.term_shares, terms + bias, 1) + by_bin

        past = past[0] + gates[-1] + self.base["past"][target]
        past_losses = functional.binary_cross_entropy_with_logits(past, has_occurred, reduction="none")
        wait = self.waits(outcomes)
        losses = self.hazard_losses(log_rates, wait, outcomes.followed)
        forecast = losses.sum(0) @ outcomes.weight + self.union_losses(log_rates, wait, outcomes)
        settings = self.config.timeline
        return {
            "reconstruction": 0.1 * settings.past_weight * (row.index >= 0).float() @ past_losses @ outcomes.weight,
            "forecast": 0.1 * settings.forecast_weight * forecast,
        }
