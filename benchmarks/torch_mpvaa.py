"""The `paper` model in PyTorch, as the baseline of train_step.py."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


@dataclass
class Patient:
    """One history, with its graph already grouped as mpvaa_jax groups it."""

    code: Tensor
    group: Tensor
    member: Tensor
    repeats: Tensor
    size: Tensor
    adjacency: Tensor
    similarity: Tensor

    @classmethod
    def of(cls, columns: dict[str, np.ndarray]) -> "Patient":
        groups = len(columns["groups.size"])
        adjacency = np.zeros((groups, groups), np.float32)
        adjacency[columns["edges.receiver"], columns["edges.sender"]] = columns["edges.weight"]
        tokens = (torch.tensor(columns[f"tokens.{name}"]).long() for name in ("code", "group", "class", "repeats"))
        similarity = columns["pairs.weight"].reshape(groups, -1, 3)
        return cls(*tokens, *map(torch.tensor, (columns["groups.size"], adjacency, similarity)))


def _linear(weights: dict[str, Any]) -> nn.Linear:
    layer = nn.Linear(*weights["kernel"].shape, bias="bias" in weights)
    layer.load_state_dict({"weight" if k == "kernel" else k: torch.tensor(v.T) for k, v in weights.items()})
    return layer


def _norm(weights: dict[str, Any]) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights["scale"]), eps=1e-6)
    layer.load_state_dict({"weight": torch.tensor(weights["scale"]), "bias": torch.tensor(weights["bias"])})
    return layer


class Attention(nn.Module):
    def __init__(self, weights: dict[str, Any], heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (_linear(weights[n]) for n in ("query", "key", "value", "out"))

    def forward(self, x: Tensor, memory: Tensor, real: Tensor | None) -> Tensor:
        """Causal when there is no mask: padding comes last, so no real token sees it."""
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for t in (self.query(x), self.key(memory), self.value(memory))
        )
        out = F.scaled_dot_product_attention(
            q, k, v, None if real is None else real[:, None, None], is_causal=real is None
        )
        return self.out(out.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, weights: dict[str, Any], heads: int) -> None:
        super().__init__()
        self.attention, self.attention_norm = (
            Attention(weights["attention"], heads),
            _norm(weights["attention_norm"]),
        )
        if "view_attention" in weights:
            self.view_attention, self.view_norm = (
                Attention(weights["view_attention"], heads),
                _norm(weights["view_norm"]),
            )
        self.feedforward = nn.Sequential(
            _linear(weights["expand"]), nn.ReLU(inplace=True), _linear(weights["contract"])
        )
        self.feedforward_norm = _norm(weights["feedforward_norm"])

    def forward(self, x: Tensor, real: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        x = self.attention_norm(x + self.attention(x, x, real))
        if gate is not None:
            x = self.view_norm(x + self.view_attention(x, gate[:, None] * x, None))
        return self.feedforward_norm(x + self.feedforward(x))


def _view(tree: Any, number: int) -> Any:
    return {key: _view(value, number) for key, value in tree.items()} if isinstance(tree, dict) else tree[number]


class TorchMPVAA(nn.Module):
    """Built from mpvaa_jax's parameters."""

    def __init__(self, params: dict[str, Any], heads: int) -> None:
        super().__init__()

        def stack(weights: dict[str, Any]) -> nn.ModuleList:
            return nn.ModuleList(Layer(weights[name], heads) for name in sorted(weights))

        self.w0, self.w1 = (torch.tensor(params["graph"][name]) for name in ("w0", "w1"))
        self.encoders = nn.ModuleList(stack(_view(params["encoders"], view)) for view in range(3))
        self.fusion = nn.Parameter(torch.tensor(params["fusion"]))
        self.decoder, self.head = stack(params["decoder"]), _linear(params["head"])

    @torch.no_grad()
    def graph(self, p: Patient) -> Tensor:
        classes = torch.zeros(p.similarity.shape[1], *self.w0.shape[1:])
        classes.index_add_(0, p.member, self.w0[p.code] / p.repeats[:, None, None])
        hidden = (p.adjacency @ torch.einsum("gcv,cvd->vgd", p.similarity, classes)).relu()
        return (p.adjacency @ (hidden * p.size[:, None]) @ self.w1).softmax(-1).transpose(0, 1)[p.group]

    def forward(self, patients: list[Patient], mix: Tensor, length: int, *, head_on_real: bool) -> Tensor:
        """The summed loss of patients padded to `length`."""
        x = pad_sequence([self.graph(p) for p in patients], batch_first=True)
        target = pad_sequence([p.code for p in patients], batch_first=True, padding_value=-100)
        x, target = (
            F.pad(x, (0, 0, 0, 0, 0, length - x.shape[1])),
            F.pad(target, (0, length - x.shape[1]), value=-100),
        )
        real, fused = target >= 0, 0
        for view, encoder in enumerate(self.encoders):
            h = x[:, :, view]
            for layer in encoder:
                h = layer(h, real)
            peak = h.masked_fill(~real[..., None], -torch.inf).amax(1)
            mean = (h * real[..., None]).sum(1) / real.sum(1, keepdim=True)
            fused = fused + (mix[:, None] * peak + (1 - mix[:, None]) * mean) @ self.fusion[view]
        h, gate = F.pad(x[:, :-1, 0], (0, 0, 1, 0)), fused.tanh().softmax(-1)
        for layer in self.decoder:
            h = layer(h, gate=gate)
        h, target = (h[real], target[real]) if head_on_real else (h.flatten(0, 1), target.flatten())
        return F.cross_entropy(self.head(h), target, reduction="sum")
