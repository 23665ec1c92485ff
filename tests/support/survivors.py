"""A job with survive=True, and its replay in one process."""

import torch
from torch import nn, optim
from torch.testing import assert_close

import dying_job
from dying_job import FORK, NEVER
from fusecomm.torch import DataParallel, ShardedOptimizer


class Model(nn.Sequential):
    def __init__(self, width=200):
        torch.manual_seed(0)
        super().__init__(
            nn.Linear(20, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3)
        )
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.zeros(()))
        self.double()

    def forward(self, x):
        self.calls += 1
        return (self.scale * super().forward(x) - x[:, :3]).square().mean()


def batch_of(step, rank):
    return torch.randn(4, 20, generator=torch.Generator().manual_seed(step * 100 + rank)).double()


def scheduled(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 100))


class History(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.clear()
        self.update(state)


def train(job, sharding=None, device="cpu", width=200, keywords=None):
    job.init_process_group()
    model = DataParallel(Model(width).to(device), bucket_size=100_000, survive=True)
    if sharding is None:
        optimizer = optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    else:
        optimizer = ShardedOptimizer(model, optim.Adam, sharding=sharding, lr=0.01, eps=1e-3)
    scheduler, history = scheduled(optimizer), History()
    for step, rank, size in model.steps(NEVER, optimizer, scheduler, history, **keywords or {}):
        if not job.goes_on(step, size):
            break
        optimizer.zero_grad()
        model(batch_of(step, rank).to(device)).backward()
        if sharding is not None:
            optimizer.clip_grad_norm_(0.5)
        optimizer.step()
        scheduler.step()
        history[step] = size
    return dict(history), {name: each.cpu() for name, each in model.module.state_dict().items()}


class Job(dying_job.Job):
    def __init__(self, size, **options):
        super().__init__(size, train, **options)

    def history(self):
        """How many took each step. All must have the same bits, and one process nearly those."""
        self.stop.value = self.step.value + 50
        results = self.finish(replaces=False)
        history, weights = results[0]
        for theirs in results:
            assert theirs[0] == history
            assert_close(theirs[1], weights, rtol=0, atol=0)
        # Apart, since a process that has run backward beside a GPU can no longer fork ranks.
        replay = FORK.Process(target=self._compare_with_replay, args=(history, weights))
        replay.start()
        replay.join()
        assert replay.exitcode == 0
        return history

    def _compare_with_replay(self, history, weights):
        model = Model(self.keywords.get("width", 200))
        optimizer = optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
        scheduler = scheduled(optimizer)
        assert list(history) == list(range(len(history)))
        for step, size in history.items():
            optimizer.zero_grad()
            for rank in range(size):
                (model(batch_of(step, rank)) / size).backward()
            model.calls -= size - 1
            if self.keywords.get("sharding"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
        assert_close(weights, model.state_dict(), rtol=1e-6, atol=1e-8)
