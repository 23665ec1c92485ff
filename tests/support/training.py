"""A small model and its training, for comparing ranks with one process."""

import torch
from torch import nn
from torch.testing import assert_close


def make(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 3)).to(device)


def loss_of(model, step, rank=0, size=1):
    """Ranks share out one batch."""
    batch = torch.randn(12, 20, generator=torch.Generator().manual_seed(step))
    like = next(model.parameters())
    own = batch.chunk(size)[rank].to(like.device, like.dtype, non_blocking=True)
    return (model(own).float() - 1).square().mean()


def train(model, optimizer, rank=0, size=1, steps=range(3)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, rank, size).backward()
        optimizer.step()


def assert_same_weights(model, reference, **tolerance):
    assert_close(
        [p.detach().cpu() for p in model.parameters()], list(reference.parameters()), **tolerance
    )
