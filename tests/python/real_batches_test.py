"""Pipelines of a transformers model, on padded batches, against that model in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import fusecomm
from fusecomm.torch import DataParallel, Grid, Pipeline, ShardedOptimizer, parts_of, split_layers
from torch_ranks import on_ranks

WORDS = 50
SCHEDULES = [("1f1b", 1), ("1f1b", 2), ("afab", 1), ("zb-h1", 1), ("zb-h1", 2), ("zb-v", 2)]


class Embed(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.wte, self.wpe = body.wte, body.wpe

    def forward(self, input_ids, attention_mask):
        length = input_ids.shape[1]
        visible = torch.ones(length, length).tril().bool() & attention_mask[:, None, None].bool()
        return self.wte(input_ids) + self.wpe(torch.arange(length)), visible


class Block(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, hidden, visible):
        return {"hidden": self.block(hidden, attention_mask=visible), "visible": visible}


class Head(nn.Sequential):
    def forward(self, hidden, visible):
        return super().forward(hidden)


def layers_of(model):
    body = model.transformer
    return [Embed(body), *map(Block, body.h), Head(body.ln_f, model.lm_head)]


def loss_of(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def padded_batch(rows):
    lengths = torch.randint(2, 12, (rows, 1))
    mask = torch.arange(lengths.max()) < lengths
    ids = torch.randint(WORDS, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long()}, ids.where(mask, -100)


def tokens_of(labels):
    return int((labels[:, 1:] != -100).sum())


def mean_loss(model, batches):
    total = sum(model(**given, labels=labels).loss * tokens_of(labels) for given, labels in batches)
    return total / sum(tokens_of(labels) for _, labels in batches)


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 8, "n_layer": 6, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def train_beside_one_process(whole, grid, schedule, chunks, reduce_scatter):
    twin, stages = copy.deepcopy(whole), grid.pp.size
    numbers = parts_of(grid.pp.rank, stages, chunks, schedule)
    parts, expected = (split_layers(layers_of(each), stages * chunks) for each in (twin, whole))
    own = [DataParallel(parts[number], grid.dp, bucket_size=2000) for number in numbers]
    settings = {"lr": 0.5, "momentum": 0.9}
    optimizer = ShardedOptimizer(own, torch.optim.SGD, reduce_scatter=reduce_scatter, **settings)
    alone = torch.optim.SGD(whole.parameters(), **settings)
    pipeline = Pipeline(
        own, grid.pp, loss=loss_of, schedule=schedule, tied=True, tied_parameter=twin.lm_head.weight
    )
    for rows in ([2] * 5, [3, 2, 1, 2, 2, 2, 3, 1], [1]):
        batches = [list(map(padded_batch, rows)) for _ in range(grid.dp.size)]
        inputs, targets = zip(*batches[grid.dp.rank], strict=True)
        loss = pipeline.train(inputs, targets, tokens=list(map(tokens_of, targets)))
        if grid.pp.rank in (0, stages - 1):
            assert loss == pytest.approx(mean_loss(whole, batches[grid.dp.rank]).item(), rel=1e-5)
        alone.zero_grad()
        mean_loss(whole, sum(batches, [])).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.5).item()
        assert optimizer.clip_grad_norm_(0.5) == pytest.approx(norm, rel=1e-4)
        optimizer.step()
        alone.step()
    for number in numbers:
        assert_close(
            parts[number].state_dict(), expected[number].state_dict(), rtol=1e-4, atol=1e-5
        )
    loss, outputs = pipeline.evaluate(inputs, return_outputs=True)
    is_last = len(parts) - 1 in numbers
    assert loss is None
    assert_close(
        outputs, [whole(**each).logits for each in inputs if is_last], rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("stages", [2, 4])
def test_every_schedule_gives_one_process_its_losses_and_weights(stages):
    model = tiny_gpt2()

    @on_ranks(2 * stages)
    def _(rank, size):
        grid = Grid(pp=stages)
        for number, (schedule, chunks) in enumerate(SCHEDULES):
            scatters = (number + stages // 2) % 2 == 0
            train_beside_one_process(copy.deepcopy(model), grid, schedule, chunks, scatters)


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, _):
        return self.value


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        (torch.ones(2, 4), r"float32\[2, 4\]"),
        (torch.ones(2, 5).double(), r"float64\[2, 5\]"),
        ((torch.ones(2, 5), torch.ones(1).long()), r"\(float32\[2, 5\], int64\[1\]\)"),
    ],
)
def test_what_does_not_suit_the_next_stage_is_an_error_that_names_both(sent, shown):
    @on_ranks(3)
    def _(rank, size):
        chunk = (nn.Identity(), Returns(sent), nn.Linear(5, 5))[rank]
        pipeline = Pipeline([chunk], None, loss=lambda output, _: output.sum())
        with pytest.raises(fusecomm.Error, match=f"on stage 2 failed on {shown} from .* stage 1"):
            pipeline.train([torch.ones(1)], [None])


def test_counts_that_do_not_fit_are_refused_on_all_stages_and_harm_nothing():
    @on_ranks(3)
    def _(rank, size):
        pipeline = Pipeline([nn.Identity()], None, loss=lambda output, _: output.mean())
        inputs = [torch.ones(2), torch.ones(0)]
        for words, keywords in {
            "1 targets for 2": {"targets": [None]},
            "3 token counts": {"targets": inputs, "tokens": [1, 2, 3]},
            "negative": {"targets": inputs, "tokens": [1, -2]},
            "1 dicts": {"targets": inputs, "keywords": [{}] * (1 if rank == 1 else 2)},
        }.items():
            with pytest.raises(ValueError, match=words):
                pipeline.train(inputs, **keywords)
        assert pipeline.evaluate(inputs, inputs, tokens=[2, 0]) == 1


def test_with_activation_shape_an_input_is_unpacked_as_without_it():
    class First(nn.Module):
        def forward(self, left, right):
            return left + right

    @on_ranks(2)
    def _(rank, size):
        options = {"micro_batches": 1, "activation_shape": (), "loss": lambda output, _: output}
        pipeline = Pipeline([(First(), nn.Identity())[rank]], None, **options)
        assert pipeline.evaluate([(torch.tensor(1.0), torch.tensor(2.0))], [None]) == 3


def test_buckets_start_with_a_chunks_last_weight_step():
    @on_ranks(2)
    def _(rank, size):
        grid, seen = Grid(), []
        chunks = [DataParallel(nn.Linear(3, 3), grid.dp) for _ in range(2)]
        pipeline = Pipeline(chunks, grid.pp, loss=lambda output, _: output.sum(), schedule="zb-v")
        pipeline.train([torch.ones(3)] * 3, [None] * 3)
        chunks[0].module.weight.register_hook(lambda _: seen.append(chunks[1].collectives))
        pipeline.train([torch.ones(3)] * 3, [None] * 3)
        assert seen == [1, 1, 2]


def test_layers_are_cut_as_well_as_trying_every_cut():
    random = torch.Generator().manual_seed(0)
    for _ in range(100):
        costs = torch.randint(20, (7,), generator=random).tolist()
        parts = split_layers([nn.Identity() for _ in costs], 3, costs)
        numbers = [[int(name) for name, _ in part.named_children()] for part in parts]
        assert sum(numbers, []) == list(range(7)) and all(numbers)
        assert max(sum(costs[i] for i in each) for each in numbers) == min(
            max(sum(costs[:a]), sum(costs[a:b]), sum(costs[b:]))
            for a in range(1, 6)
            for b in range(a + 1, 7)
        )
    with pytest.raises(ValueError, match="2 layers cannot be cut into 3"):
        split_layers([nn.Tanh(), nn.Tanh()], 3)


@pytest.mark.parametrize("how", ["compiled", "autocast"])
def test_a_split_backward_pass_gives_the_whole_ones_gradients(how):
    @on_ranks(2)
    def _(rank, size):
        whole = nn.Sequential(
            nn.Conv1d(2, 2, 1),
            nn.Sequential(nn.ReLU(True), nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.Linear(4, 3)),
        )
        own, inputs = copy.deepcopy(whole[rank]), torch.randn(3, 6, 2, 5)
        chunk = torch.compile(own, backend="aot_eager") if how == "compiled" else own
        loss = lambda output, _: output.float().square().mean()  # noqa: E731
        pipeline = Pipeline([chunk], None, loss=loss, schedule="zb-h1")
        with torch.autocast("cpu", enabled=how == "autocast"):
            pipeline.train(inputs, inputs)
            for each in inputs:
                (loss(whole(each), None) / 3).backward()
        assert_close([p.grad for p in own.parameters()], [p.grad for p in whole[rank].parameters()])
