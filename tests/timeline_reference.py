"""The timeline network for one history, in plain NumPy with loops. It knows nothing of rows, blocks or queries.

A history is a list of (hours since the first event, key, number or NaN), and it is asked about at the hour `now`.
"""

import collections

import numpy as np

from mpvaa_jax.views.events import KNOTS, ancestors_of, knot_positions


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
        self.code_patients = vocabulary.patients
        self.input_row = {name: row for row, name in enumerate(self.events.input_names(self.codes))}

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

    def summary(self, moments, token):
        """Gives a token's count, and the last, mean, lowest and highest position of its numbers."""
        positions = [position for _, held in moments for position in held.get(token, [])]
        numbers = [position for position in positions if not np.isnan(position)] or [np.nan]
        return len(positions), np.array([numbers[-1], np.mean(numbers), min(numbers), max(numbers)])

    def summary_input(self, moments, view):
        total = 0
        for token in {token for _, held in moments for token in held if self.events.view_of(token) == view}:
            count, statistics = self.summary(moments, token)
            scores = np.nan_to_num(statistics - 2.5)
            features = np.concatenate([[np.log1p(count), 1], scores, (scores - 0.5).clip(0), (-scores - 0.5).clip(0)])
            total += self.params["summaries"][self.input_row[token]] * dense(features, self.params["summary_shapes"])
        return total

    def pace_input(self, history, now):
        known = [(time, key) for time, key, _ in history if time <= now]
        starts = [time for time, key in known if key == "visit//start"]
        in_visit = [sum(time >= starts[-1] for time, _ in known), now - starts[-1]] if starts else [0, 0]
        spread = [tent(np.log1p(amount), 14) for amount in (len(known), len(starts), *in_visit)]
        return 0.3 * dense(np.concatenate(spread), self.params["pace"])

    def event_input(self, held, view):
        vectors = []
        for token, positions in held.items():
            if self.events.view_of(token) != view:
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

    def inputs(self, history, moments, view, params, idle):
        rows = []
        for number, (hours, held) in enumerate(moments):
            row = self.event_input(held, view) + self.summary_input(moments[: number + 1], view)
            row += self.pace_input(history, hours)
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
            x = self.inputs(history, moments, view, params, idle=now - history[-1][0])
            for layer in (params[f"layer_{depth}"] for depth in range(self.config.model.layers)):
                x = x + self.attention(rms_norm(x, layer["attention_norm"]), hours, layer["attention"])
                x = x + dense(np.maximum(0, dense(rms_norm(x, layer["feedforward_norm"]), layer["up"])), layer["down"])
            x = rms_norm(x, params["norm"])
            pooled = mix * x.max(axis=0) + (1 - mix) * x.mean(axis=0)
            total += dense(np.concatenate([x[-1], pooled]), params["fusion"]) / 2
        return total

    def facts(self, history, now, token, side, position):
        count, (last, mean, lowest, highest) = self.summary(self.moments(history, now), token)
        if not count:
            return np.zeros(12)
        # A token's time is that of the last event of the latest moment that has it.
        number = max(time for time, key, _ in history if token in (key, *ancestors_of(key))) // self.resolution
        age = (now - max(time for time, _, _ in history if time // self.resolution == number)) / self.resolution
        fresh = 1 / (1 + age / 2)
        last, mean, extreme = np.nan_to_num(side * (np.array([last, mean, highest if side > 0 else lowest]) - position))
        of_numbers = [last / 2, np.tanh(3 * last), last * fresh / 2, mean / 2, extreme / 2, np.tanh(3 * extreme)]
        occurred = not side or extreme > 1e-6
        counted = np.log1p(count) / 2
        return np.array([1, counted, np.log1p(age) / 4, fresh, *of_numbers, counted * (not occurred), occurred])

    def log_rates(self, history, now, fused, row_names, token, side=0, value=None):
        """A target's log rate in each bin, less its base rate's."""
        decoder = self.params["hazards"]
        state = np.tanh(fused)
        state = state + dense(np.maximum(0, dense(state, decoder["up"])), decoder["down"])
        rows, shares, position = [row_names.index(token)], np.ones(1), 0
        if side:
            (position,) = knot_positions(np.array([value]), self.events.quantiles[token])
            rows = [row_names.index(f"{'>' if side > 0 else '<'} knot {knot} of {token}") for knot in range(KNOTS)]
            shares = tent(position, KNOTS)
        patients = dict(zip(self.codes, self.code_patients, strict=True)).get(token) or self.events.patients[token]
        shares = shares * patients / (patients + 30)
        vector = shares @ decoder["vectors"][rows] + decoder["shared_vectors"][abs(side)]
        gates = 5 * (shares @ decoder["gates"][rows] + decoder["shared_gates"][abs(side)])
        _, of_repeat, *terms = dense(state, decoder["terms"]).reshape(5, -1) @ vector
        facts = self.facts(history, now, token, side, position)
        terms = np.array(terms) + of_repeat * facts[-1] + np.append(facts, 1) @ gates[:-1].reshape(-1, 3)
        biases = 5 * shares @ decoder["bin_biases"][rows]
        return np.interp(np.linspace(0, 2, len(biases)), [0, 1, 2], terms) + biases
