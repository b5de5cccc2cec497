"""The timeline network for one history, in plain NumPy with loops. It knows nothing of rows, blocks or queries.

A history is a list of (hours since the first event, key, number or NaN), and it is asked about at the hour `now`.
"""

import collections

import numpy as np

from mpvaa_jax.views.events import KNOTS, ancestors_of, knot_positions, view_of


def softmax(x):
    exponentials = np.exp(x - x.max())
    return exponentials / exponentials.sum()


def rms_norm(x, params):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-6) * params["scale"]


def dense(x, params):
    return x @ params["kernel"] + params.get("bias", 0)


def tent(position, knots):
    return np.maximum(0, 1 - np.abs(position - np.arange(knots)))


def of_view(params, view):
    return {name: of_view(value, view) if isinstance(value, dict) else value[view] for name, value in params.items()}


class Reference:
    def __init__(self, config, vocabulary, resolution, params):
        self.config, self.resolution, self.params = config, resolution, params
        self.codes, self.events = vocabulary.codes, vocabulary.events
        self.input_row = {name: row for row, name in enumerate(self.events.input_names(self.codes))}
        self.column = {name: column for column, name in enumerate(self.events.column_names)}

    def moments(self, history, now):
        """Gives (hours, {token: the positions of its events}) for each moment. The last is the one that `now` is in."""
        hours, held = {}, collections.defaultdict(lambda: collections.defaultdict(list))
        for time, key, value in history:
            number = time // self.resolution
            hours[number] = time
            quantiles = self.events.quantiles.get(key)
            position = knot_positions(np.array([value]), quantiles)[0] if quantiles else np.nan
            for token in (key, *ancestors_of(key)):
                held[number][token].append(position)
        hours[now // self.resolution] = now
        return [(hours[number], held[number]) for number in sorted(hours)]

    def counts(self, moments):
        """Counts the targets' events, and lays each moment's mean of a measure over the knots in 64ths."""
        counts = np.zeros(len(self.column))
        for _, held in moments:
            for token in held.keys() & self.column.keys():
                counts[self.column[token]] += len(held[token])
                if token in self.events.quantiles:
                    counts[self.knot_columns(token)] += np.round(64 * tent(np.mean(held[token]), KNOTS))
        for token in self.events.target_measures:
            counts[self.knot_columns(token)] /= max(1, counts[self.knot_columns(token)].sum())
        return counts

    def knot_columns(self, token):
        return [self.column[f"knot {knot} of {token}"] for knot in range(KNOTS)]

    def summaries(self, moments):
        counts, targets = self.counts(moments), len(self.events.targets)
        ever = np.concatenate([np.log1p(counts[:targets]), np.sqrt(counts[targets:])])
        latest = np.zeros(len(self.column))
        for _, held in moments:
            if held:
                latest[:targets] = [token in held for token in self.events.targets]
            for token in held.keys() & set(self.events.target_measures):
                latest[self.knot_columns(token)] = tent(held[token][-1], KNOTS)
        return ever, latest

    def event_input(self, held, view):
        vectors = []
        for token, positions in held.items():
            if view_of(token) != view:
                continue
            vector = self.params["inputs"][self.input_row[token]].astype(float)
            if token in self.codes:
                vector += self.config.graph.scale * self.params["graph"][self.codes.index(token)]
            vector *= 1 + np.log(len(positions))
            if token in self.events.quantiles:
                rows = [self.input_row[f"knot {knot} of {token}"] for knot in range(KNOTS)]
                vector += tent(np.mean(positions), KNOTS) @ self.params["inputs"][rows]
            vectors.append(vector)
        return sum(vectors) / np.sqrt(max(1, len(vectors)))

    def inputs(self, moments, view, params, idle):
        in_view = np.array(
            [view_of(name.split(" of ", 1)[-1] if name.startswith("knot") else name) == view for name in self.column]
        )
        rows = []
        for number, (hours, held) in enumerate(moments):
            ever, latest = self.summaries(moments[: number + 1])
            row = self.event_input(held, view) + (ever * in_view) @ self.params["ever"]
            row += (latest * in_view) @ self.params["latest"]
            lengths = [hours, hours - moments[number - 1][0] if number else 0, idle * (number == len(moments) - 1)]
            rows.append(
                row + 0.3 * dense(np.concatenate([tent(np.log1p(length), 14) for length in lengths]), params["time"])
            )
        return np.array(rows)

    def attention(self, x, hours, params):
        heads = self.config.model.heads
        query, key, value = np.split(dense(x, params["query_key_value"]), 3, axis=1)
        attended = np.zeros_like(x)
        for place in range(len(x)):
            seen = slice(max(0, place - self.config.timeline.window), place + 1)
            for head, columns in enumerate(np.split(np.arange(x.shape[1]), heads)):
                scores = key[seen, columns] @ query[place, columns] / np.sqrt(len(columns))
                scores -= 5 * params["slopes"][head] * np.log1p(hours[place] - hours[seen])
                attended[place, columns] = softmax(scores) @ value[seen, columns]
        return dense(attended, params["out"])

    def fused(self, history, now, mix):
        """The sum in eq. 18."""
        moments = self.moments(history, now)
        hours = np.array([time for time, _ in moments])
        total = 0
        for number, view in enumerate(self.events.views):
            params = of_view(self.params["encoders"], number)
            x = self.inputs(moments, view, params, idle=now - history[-1][0])
            for layer in (params[f"layer_{depth}"] for depth in range(self.config.model.layers)):
                x = x + self.attention(rms_norm(x, layer["attention_norm"]), hours, layer["attention"])
                x = x + dense(np.maximum(0, dense(rms_norm(x, layer["feedforward_norm"]), layer["up"])), layer["down"])
            x = rms_norm(x, params["norm"])
            pooled = mix * x.max(axis=0) + (1 - mix) * x.mean(axis=0)
            total += dense(np.concatenate([x[-1], pooled]), params["fusion"]) / 2
        return total

    def logits(self, history, now, mix, head):
        decoder, own = self.params["decoder"], self.params["decoder"][head]
        state = np.tanh(self.fused(history, now, mix))
        state = state + dense(np.maximum(0, dense(state, decoder["up"])), decoder["down"])
        logits = decoder["column_vectors"] @ dense(state, own["projection"]) + 5 * own["bias"]
        if head == "past":
            return logits
        ever, latest = self.summaries(self.moments(history, now))
        return logits + 5 * (
            (own["gate"][0] + own["ever_gate"]) * ever + (own["gate"][1] + own["latest_gate"]) * latest
        )

    def loss(self, logits, moments):
        """The negative log likelihood of these moments' targets and numbers."""
        counts, loss = self.counts(moments), 0
        for column in range(len(self.events.targets)):
            loss += np.logaddexp(0, -logits[column] if counts[column] else logits[column])
        for columns in map(self.knot_columns, self.events.target_measures):
            loss -= counts[columns] @ np.log(softmax(logits[columns]))
        return loss
