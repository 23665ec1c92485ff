"""Lightning and the Trainer through a rank's death, against their own resume from a checkpoint."""

import os
import socket

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close

from dying_job import run
from fusecomm.torch import restartable
from fusecomm.torch.accelerate import use_data_parallel
from fusecomm.torch.lightning import FusecommStrategy
from fusecomm.torch.transformers import SurvivalCallback

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def samples():
    random = torch.Generator().manual_seed(1)
    return [
        {"x": torch.randn(8, generator=random), "labels": torch.randn(3, generator=random)}
        for _ in range(48)
    ]


def as_under_torchrun(job, port):
    os.environ.update(
        LOCAL_WORLD_SIZE=str(job.size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="none",
    )


@pytest.fixture
def port():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def state_of(model):
    return {
        "size": dist.get_world_size(),
        "state": {name: each.clone() for name, each in model.state_dict().items()},
    }


class Task(lightning.LightningModule):
    def __init__(self, job, death):
        super().__init__()
        self.model, self.job, self.death = Model(), job, death

    def _loss(self, name, batch):
        if (name, self.global_step, self.global_rank) == self.death:
            self.job.die_once("")
        self.log(name, loss := self.model(**batch)["loss"], sync_dist=True, batch_size=2)
        return loss

    def training_step(self, batch):
        return self._loss("training", batch)

    def validation_step(self, batch):
        self._loss("validation", batch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(job, port, folder, death=None, checkpoint=None, is_decorated=False, **options):
    def function():
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        trainer = lightning.Trainer(
            strategy=FusecommStrategy(commit_every=1, **options),
            accelerator="cpu",
            devices=job.size,
            max_epochs=3,
            accumulate_grad_batches=2,
            logger=False,
            enable_progress_bar=False,
            callbacks=saver,
        )
        loaders = [torch.utils.data.DataLoader(samples(), 2) for _ in range(2)]
        trainer.fit(task := Task(job, death), *loaders, ckpt_path=checkpoint)
        return state_of(task) | {"steps": trainer.global_step}

    as_under_torchrun(job, port)
    return restartable(function)() if is_decorated else function()


def resumed_at(step, size, port, folder):
    run(3, fit, port=port, folder=folder / "undisturbed")
    return run(
        size,
        fit,
        port=port,
        folder=folder / "resumed",
        checkpoint=folder / f"undisturbed/step={step}.ckpt",
    )


@pytest.mark.parametrize("death", [("training", 6, 0), ("validation", 8, 2)])
@pytest.mark.parametrize("how", ["survive", "is_decorated"])
def test_lightning_ends_as_its_own_resume_does(how, death, port, tmp_path):
    got = run(3, fit, port=port, folder=tmp_path, death=death, **{how: True})
    assert_close(got, resumed_at(death[1], 3, port, tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["survive", "is_decorated"])
def test_lightning_goes_on_with_fewer_ranks(how, port, tmp_path):
    options = {how: True, "death": ("training", 5, 0), "variables": {"FUSECOMM_SECRET": ""}}
    got = run(3, fit, replaces=False, port=port, folder=tmp_path, **options)
    assert_close(got, resumed_at(5, 2, port, tmp_path), rtol=0, atol=0)


def train(job, port, folder, death=None, checkpoint=None, is_ours=False):
    class Killer(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, arguments, state, *_, **__):
            if (state.global_step, dist.get_rank()) == death:
                job.die_once("")

    def function():
        arguments = transformers.TrainingArguments(
            folder,
            ddp_backend="fusecomm",
            use_cpu=True,
            num_train_epochs=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            save_steps=1,
            eval_strategy="epoch",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            Model(),
            arguments,
            train_dataset=samples(),
            eval_dataset=samples(),
            callbacks=[Killer()],
        )
        if is_ours:
            use_data_parallel(trainer.accelerator)
        if checkpoint is None:
            trainer.add_callback(SurvivalCallback(trainer, commit_every=1))
        trainer.train(checkpoint)
        return state_of(trainer.model) | {"steps": trainer.state.global_step}

    as_under_torchrun(job, port)
    return function() if checkpoint else restartable(function)()


@pytest.mark.parametrize(("death", "is_ours"), [((6, 0), False), ((5, 2), True), ((4, 1), True)])
def test_the_trainer_ends_as_its_own_resume_does(death, is_ours, port, tmp_path):
    options = {"port": port, "folder": tmp_path, "is_ours": is_ours}
    got = run(3, train, death=death, **options)
    # At an epoch's end its checkpoint is older than the evaluation, which draws a random number.
    if death[0] % 4:
        resumed = run(3, train, checkpoint=str(tmp_path / f"checkpoint-{death[0]}"), **options)
        assert_close(got, resumed, rtol=0, atol=0)
    assert_close(got, run(3, train, **options), rtol=0, atol=0)


def test_the_trainer_goes_on_with_fewer_ranks(port, tmp_path):
    options = {"death": (2, 0), "variables": {"FUSECOMM_SECRET": ""}}
    first, _ = run(3, train, replaces=False, port=port, folder=tmp_path, **options)
    assert (first["size"], first["steps"]) == (2, 18)
