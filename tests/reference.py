"""Equations 2-21 for one patient, in float64 NumPy with full N×N matrices. It uses nothing from mpvaa_jax."""

import numpy as np


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def view_features(visits, view):
    """For each concept, its set of raw features (§2.1.3). A visit is a dict of codes, names, dem, lab and words."""
    concepts = {code for visit in visits for code in visit["codes"]}
    if view != "notes":
        return {c: set().union(*(visit[view] for visit in visits if c in visit["codes"])) for c in concepts}

    def context(visit, code):
        words = visit["words"]
        at = [i for i, word in enumerate(words) if word == visit["names"][code]]
        return {words[j] for i in at for j in (i - 2, i - 1, i + 1, i + 2) if 0 <= j < len(words)}

    features = {}
    for c in concepts:
        own = [visit for visit in visits if c in visit["codes"]]
        features[c] = set().union(*(context(visit, c) for visit in own))
        if not features[c]:
            features[c] = set().union(*(context(visit, other) for visit in own for other in visit["codes"]))
    return features


def graph_logits(visits, view, w0, w1):
    n = len(w0)
    x, a, features = np.zeros((n, n)), np.zeros((n, n)), view_features(visits, view)
    for i, left in features.items():
        for j, right in features.items():
            x[i, j] = 1 if i == j else 2 * len(left & right) / max(len(left) + len(right), 1)  # eq. 2
            a[i, j] = i != j and any(i in visit["codes"] and j in visit["codes"] for visit in visits)
    a += np.eye(n)
    d = np.diag(a.sum(axis=1) ** -0.5)
    return d @ a @ d @ np.maximum(d @ a @ d @ x @ w0, 0) @ w1  # eq. 3, before its softmax


def multi_head(queries, memory, p, heads, causal):  # eqs. 4-6
    out, depth = [], queries.shape[1] // heads
    for head in range(heads):
        own = slice(head * depth, (head + 1) * depth)
        q, k, v = (
            x @ p[name]["kernel"][:, own] for x, name in ((queries, "query"), (memory, "key"), (memory, "value"))
        )
        scores = q @ k.T / np.sqrt(depth)
        out.append(softmax(np.where(np.tri(len(q)) > 0, scores, -np.inf) if causal else scores) @ v)
    return np.hstack(out) @ p["out"]["kernel"]


def layer_norm(x, p):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]


def feed_forward(x, p):  # eqs. 9-10 and 16-17
    inner = np.maximum(x @ p["expand"]["kernel"] + p["expand"]["bias"], 0)
    return layer_norm(inner @ p["contract"]["kernel"] + p["contract"]["bias"] + x, p["feedforward_norm"])


def pick(tree, index):
    return {key: pick(value, index) for key, value in tree.items()} if isinstance(tree, dict) else tree[index]


def mpvaa(visits, params, heads, mix):
    """The graph logits of each token in each view, the patient vector, and each token's log probability."""
    sequence = [code for visit in visits for code in sorted(visit["codes"])]
    logits, fused = [], 0
    for number, view in enumerate(("dem", "lab", "notes")):
        logits.append(
            graph_logits(visits, view, params["graph"]["w0"][:, number], params["graph"]["w1"][number])[sequence]
        )
        h = softmax(logits[-1])
        for _, p in sorted(pick(params["encoders"], number).items()):
            h = feed_forward(
                layer_norm(multi_head(h, h, p["attention"], heads, False) + h, p["attention_norm"]), p
            )  # eqs. 7-10
        fused = fused + (mix * h.max(axis=0) + (1 - mix) * h.mean(axis=0)) @ params["fusion"][number]  # eqs. 11-13, 18

    h = np.vstack([np.zeros(len(fused)), softmax(logits[0])[:-1]])
    for _, p in sorted(params["decoder"].items()):
        own = layer_norm(multi_head(h, h, p["attention"], heads, True) + h, p["attention_norm"])
        c = softmax(np.tanh(fused)) * own  # eqs. 18-19
        h = feed_forward(
            layer_norm(multi_head(own, c, p["view_attention"], heads, True) + own, p["view_norm"]), p
        )  # eqs. 14-17
    probabilities = softmax(h @ params["head"]["kernel"] + params["head"]["bias"])  # eq. 20
    return (
        np.stack(logits, axis=1),
        fused,
        np.log(probabilities[np.arange(len(sequence)), sequence]),
    )  # eq. 21
