"""The checkpoints of the Trainer, accelerate and Lightning, judged as in resume_test.py."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from resume_test import APART, OPTIMIZERS, assert_same_bits
from torch import nn
from transformers import Trainer

from fusecomm.torch import DataParallel
from fusecomm.torch.accelerate import use_data_parallel
from fusecomm.torch.lightning import FusecommStrategy
from torch_ranks import on_ranks
from training import make, train


class Model(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(40, 30)

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def samples():
    torch.manual_seed(1)
    return [{"x": torch.randn(40), "labels": torch.randn(30)} for _ in range(16)]


def as_under_torchrun(rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test")


def arguments_for(folder, **more):
    return transformers.TrainingArguments(
        folder, ddp_backend="fusecomm", use_cpu=True, max_steps=6, disable_tqdm=True, **more
    )


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_transformers_trainer(kind, tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        def run(checkpoint):
            model = DataParallel(Model(), wire_dtype=torch.int8)
            arguments = arguments_for(tmp_path, save_steps=4, per_device_train_batch_size=2)
            optimizers = OPTIMIZERS[kind](model), None
            trainer = Trainer(model, arguments, train_dataset=samples(), optimizers=optimizers)
            use_data_parallel(trainer.accelerator)
            trainer.train(checkpoint)
            dist.barrier()
            return model

        as_under_torchrun(rank, size)
        assert_same_bits(run(None), run(str(tmp_path / "checkpoint-4")))


def test_the_trainer_with_its_own_optimizer_and_local_buffers(tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        def run(checkpoint):
            model = Model()
            model.register_buffer("own", torch.tensor(rank), persistent=False)
            arguments = arguments_for(
                tmp_path, save_steps=4, per_device_train_batch_size=2, ddp_broadcast_buffers=False
            )
            trainer = Trainer(model, arguments, train_dataset=samples())
            use_data_parallel(trainer.accelerator, wire_dtype=torch.int8)
            trainer.train(checkpoint)
            dist.barrier()
            assert model.own == rank and isinstance(trainer.model_wrapped, DataParallel)
            return model

        as_under_torchrun(rank, size)
        assert_same_bits(run(None), run(str(tmp_path / "checkpoint-4")))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_accelerate(kind, tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        def prepared():
            use_data_parallel(accelerator := Accelerator(cpu=True), wire_dtype=torch.int8)
            model = accelerator.prepare(make())
            return accelerator, model, accelerator.prepare(OPTIMIZERS[kind](model))

        as_under_torchrun(rank, size)
        accelerator, *unbroken = prepared()
        train(*unbroken, rank, size)
        accelerator.save_state(tmp_path)
        train(*unbroken, rank, size)
        accelerator, *resumed = prepared()
        accelerator.load_state(tmp_path)
        train(*resumed, rank, size)
        assert_same_bits(unbroken[0], resumed[0])


class Task(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.model = kind, Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return OPTIMIZERS[self.kind](self.trainer.model)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_lightning(kind, tmp_path):
    @on_ranks(2, **APART)
    def _(rank, size):
        def run(checkpoint):
            saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
            trainer = lightning.Trainer(
                strategy=FusecommStrategy(wire_dtype=torch.int8),
                devices=2,
                max_epochs=2,
                logger=False,
                callbacks=saver,
            )
            batches = torch.utils.data.DataLoader(samples(), 2)
            trainer.fit(task := Task(kind), batches, ckpt_path=checkpoint)
            return task

        as_under_torchrun(rank, size)
        assert_same_bits(run(None), run(tmp_path / "epoch=0.ckpt"))
