"""A GPT over bytes, which can be cut into consecutive parts."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

BYTES = 256
HEAD_WIDTH = 32


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    context: int


class Embedding(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, config.width)
        self.positions = nn.Embedding(config.context, config.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return torch.add(self.tokens(tokens), self.positions(places))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.before_attention(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.after_attention(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Part(nn.Sequential):
    """Each layer has a seed of its own, so its weights do not depend on the cuts."""

    def __init__(self, config: Config, part: int = 0, parts: int = 1) -> None:
        super().__init__()
        if part == 0:
            torch.manual_seed(0)
            self.append(Embedding(config))
        for layer in range(config.layers * part // parts, config.layers * (part + 1) // parts):
            torch.manual_seed(1 + layer)
            self.append(Block(config.width))
        if part == parts - 1:
            torch.manual_seed(1 + config.layers)
            self.extend([nn.LayerNorm(config.width), nn.Linear(config.width, BYTES)])


def loss_of(logits: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), following.flatten())
