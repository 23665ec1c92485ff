import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from torch_ranks import on_ranks

sys.path.append("examples")
import gpt  # noqa: E402
import train_gpt  # noqa: E402

SMALL = "--steps 12 --width 32 --context 16 --global-batch 16"


def options_of(flags):
    sys.argv[1:] = f"{SMALL} {flags}".split()
    return train_gpt.parse_arguments()


def losses_on_8_ranks(flags, file):
    options = options_of(flags)

    @on_ranks(8)
    def _(rank, size):
        trainer = train_gpt.Trainer(options)
        losses = [trainer.step(step) for step in range(options.steps)]
        if dist.get_rank() == 0:
            file.write_text(json.dumps(losses))

    return json.loads(file.read_text())


def losses_of_plain_pytorch(file):
    options = options_of("")

    @on_ranks(1)
    def _(rank, size):
        samples = train_gpt.Trainer(options).samples
        model = gpt.Part(gpt.Config(options.layers, options.width, options.context))
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
        for step in range(options.steps):
            batch = torch.cat(samples(step))
            optimizer.zero_grad()
            loss = gpt.loss_of(model(batch[:, :-1]), batch[:, 1:])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        file.write_text(json.dumps(losses))

    return json.loads(file.read_text())


@pytest.mark.parametrize(
    "layout", ["--dp 8 --sharding 2 --micro-batch 1", "--dp 4 --sharding 2 --pp 2 --chunks 2"]
)
def test_fusion_does_not_move_the_loss_curve(layout, tmp_path):
    file = tmp_path / "losses.json"
    fused = losses_on_8_ranks(layout, file)
    assert fused == losses_on_8_ranks(f"{layout} --bucket-size 1 --no-overlap --batch", file)
    assert fused == pytest.approx(losses_of_plain_pytorch(file), rel=1e-5)
    assert fused[-1] < fused[0] - 0.3


def test_the_script_starts_its_own_ranks_and_plots(tmp_path):
    (tmp_path / "text").write_text("to be or not to be " * 10)
    flags = f"{SMALL} --dp 2 --json --text {tmp_path}/text --plot {tmp_path}/loss.png".split()
    printed = subprocess.run(
        [sys.executable, Path("examples/train_gpt.py"), *flags], check=True, stdout=subprocess.PIPE
    ).stdout
    assert json.loads(printed)["collectives"] == 1
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
