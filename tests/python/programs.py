"""Training programs, which run alike on real ranks and in one process with plain PyTorch."""

import contextlib
import copy
import dataclasses
import functools
import multiprocessing
import warnings

import torch
from dadaptation import DAdaptSGD
from hypothesis import strategies as st
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusecomm.torch import DataParallel, ShardedOptimizer

OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1},
    # A large epsilon, since rounding decides the sign of a gradient that should be zero.
    **{
        name: {"lr": 0.02, "eps": 1e-4}
        for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta")
    },
    "Adagrad": {"lr": 0.05, "initial_accumulator_value": 0.1},
    "ASGD": {"lr": 0.05},
    "Rprop": {"lr": 0.01},
    "Adafactor": {"lr": 0.02},
    "Lion": {"lr": 0.01},
    "AdamWScheduleFree": {"lr": 0.02, "eps": 1e-4},
    "DAdaptSGD": {"d0": 0.01},
    "Prodigy": {"d0": 0.01, "eps": 1e-4},
}
THIRD_PARTY = {each.__name__: each for each in (Lion, AdamWScheduleFree, DAdaptSGD, Prodigy)}
# Their step size comes from all parameters, so no user can say that they may be sharded.
JOINT = ("DAdaptSGD", "Prodigy")
warnings.filterwarnings("ignore", "every rank keeps")


class Model(nn.Module):
    def __init__(self, traits):
        super().__init__()
        torch.manual_seed(len(traits))
        self.traits = traits
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.first, self.middle, self.rare, self.last = (nn.Linear(9, 9) for _ in range(4))
        self.register_buffer("offset", torch.randn(9))
        if "unused" in traits:
            self.unused = nn.Linear(3, 50)
        if "tied" in traits:
            self.last.weight = self.first.weight
        if "frozen" in traits:
            self.first.requires_grad_(False)
        if "transposed" in traits:
            self.middle.weight.data = self.middle.weight.data.t()
        if "expert" in traits:
            self._ddp_params_and_buffers_to_ignore = ["expert"]
            self.expert = nn.Parameter(torch.randn(9))
        self.double()

    def forward(self, x, use_rare):
        x = self.first(x * self.scale + self.offset).tanh()
        if "checkpoint" in self.traits:
            x = checkpoint(self.middle, x, use_reentrant=False)
        if "selective" in self.traits:
            saved = [torch.ops.aten.addmm.default]
            contexts = functools.partial(create_selective_checkpoint_contexts, saved)
            x = checkpoint(self.middle, x, use_reentrant=False, context_fn=contexts)
        x = self.middle(x).tanh()
        loss = self.last(self.rare(x) if use_rare else x).square().mean()
        # Its own gradient is the same on all ranks, so that one process can be the oracle.
        return loss + self.expert.sin().sum() if "expert" in self.traits else loss


class Failure(Exception):
    pass


class Run:
    """With a `rank` of None it is the oracle, which takes all ranks' batches."""

    def __init__(self, program, rank, size):
        self.program, self.rank, self.size = program, rank, size
        self.module = self.model = Model(program.traits)
        if rank is not None:
            self.model = DataParallel(self.module, bucket_size=program.bucket_size)
        self.kept, self.seen, self.batches = [], [], 0
        self.make_optimizers()

    def parameters(self):
        return list(self.module.parameters())

    def make_optimizers(self):
        """They take the parameters in turns, and one is left for add_group()."""
        *listed, self.spare = self.parameters()
        self.optimizers = []
        for number, (name, options) in enumerate(self.program.optimizers):
            own = listed[number :: len(self.program.optimizers)]
            kind = THIRD_PARTY.get(name) or getattr(optim, name)
            if options and name in JOINT:
                options = options | {"whole_tensors": None}
            if self.rank is None or options is None:
                self.optimizers.append(kind(own, **OPTIMIZERS[name]))
            else:
                self.optimizers.append(
                    ShardedOptimizer(self.model, kind, own, **options, **OPTIMIZERS[name])
                )
        self.call_optimizers("train")

    def call_optimizers(self, method):
        """Schedule-free optimizers have train() and eval()."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, method):
                getattr(optimizer, method)()

    def loss(self, model, rank):
        generator = torch.Generator().manual_seed(10 * self.batches + rank)
        x = torch.randn(3, 9, generator=generator, dtype=torch.float64)
        return model(x, use_rare=(self.batches + rank) % 4 == 0)

    def mean_loss(self, model):
        self.batches += 1
        ranks = range(self.size) if self.rank is None else [self.rank]
        return sum(self.loss(model, rank) for rank in ranks) / len(ranks)

    def each_gradient(self, edit):
        for parameter in self.parameters():
            if parameter.grad is not None:
                edit(parameter)

    def is_first(self):
        return self.rank in (0, None)


ACTIONS = {}


def action(body):
    ACTIONS[body.__name__] = body
    return body


@action
def backward(run):
    run.mean_loss(run.model).backward()


@action
def backward_without_sync(run):
    with contextlib.nullcontext() if run.rank is None else run.model.no_sync():
        backward(run)


@action
def backward_through_module(run):
    run.mean_loss(run.module).backward()


@action
def two_forwards_then_two_backwards(run):
    for loss in [run.mean_loss(run.model) for _ in range(2)]:
        loss.backward()


@action
def backward_of_penalty(run):
    sum(parameter.square().sum() for parameter in run.parameters()).mul(0.01).backward()


@action
def failing_backward(run):
    def fail(_):
        raise Failure

    loss = run.mean_loss(run.model)
    loss.register_hook(fail)
    with contextlib.suppress(Failure):
        loss.backward()


@action
def step(run):
    for optimizer in run.optimizers:
        optimizer.step()
    run.seen.append([parameter.detach().clone() for parameter in run.parameters()[::-1]])


@action
def train(run):
    run.model.zero_grad()
    backward(run)
    step(run)


@action
def train_with_closure(run):
    def closure():
        run.model.zero_grad()
        backward(run)

    run.optimizers[0].step(closure)


@action
def zero_grad(run):
    run.optimizers[-1].zero_grad()


@action
def zero_grad_in_place(run):
    run.model.zero_grad(set_to_none=False)


@action
def scale_gradients(run):
    run.each_gradient(lambda parameter: parameter.grad.mul_(0.5))


@action
def clamp_gradients_through_data(run):
    run.each_gradient(lambda parameter: parameter.grad.data.clamp_(-0.01, 0.01))


@action
def replace_gradients(run):
    run.each_gradient(lambda parameter: setattr(parameter, "grad", parameter.grad.sin()))


@action
def drop_a_gradient(run):
    run.module.middle.weight.grad = None


@action
def clip(run):
    nn.utils.clip_grad_norm_(run.parameters(), 0.05)


@action
def clip_by_optimizer(run):
    if run.program.optimizers[0][1] is None:
        return clip(run)
    if run.rank is not None:
        return run.optimizers[0].clip_grad_norm_(0.05)
    # Every rank's expert counts.
    experts = [run.module.expert] * (run.size - 1) if "expert" in run.program.traits else []
    gradients = [each.grad for each in run.parameters() + experts if each.grad is not None]
    nn.utils.clip_grads_with_norm_(run.parameters(), 0.05, nn.utils.get_total_norm(gradients))


@action
def keep_averaged_gradients(run):
    run.model.zero_grad()
    backward(run)
    run.each_gradient(lambda parameter: run.kept.append(parameter.grad.detach()))
    run.model.zero_grad()


@action
def keep_arrays_of_gradients(run):
    run.model.zero_grad()
    backward(run)
    run.each_gradient(lambda parameter: run.kept.append(torch.from_numpy(parameter.grad.numpy())))
    run.model.zero_grad()


@action
def evaluate_by_the_optimizers_weights(run):
    run.call_optimizers("eval")
    run.seen.append([parameter.detach().clone() for parameter in run.parameters()])
    run.call_optimizers("train")


@action
def train_beside_a_forked_writer(run):
    def write():
        theirs.recv()
        theirs.send([parameter.tolist() for parameter in run.parameters()])

    ours, theirs = multiprocessing.Pipe()
    writer = multiprocessing.get_context("fork").Process(target=write)
    writer.start()
    theirs.close()
    try:
        train(run)
    finally:
        ours.send(None)
        run.seen.append(list(map(torch.tensor, ours.recv())))
        writer.join()


@action
def keep_weights(run):
    run.kept.append(run.module.middle.weight.data)


@action
def clone_storage(run):
    for parameter in run.parameters():
        parameter.data = parameter.data.clone()


@action
def through_one_vector(run):
    vector = parameters_to_vector(each.contiguous() for each in run.parameters()).detach() * 0.9
    vector_to_parameters(vector, run.parameters())
    run.kept.append(vector)


@action
def convert_and_back(run):
    run.model.zero_grad()
    run.model.float().double()


@action
def load_weights(run):
    run.module.load_state_dict(Model(run.program.traits).state_dict())


@action
def assign_weights(run):
    run.module.load_state_dict(copy.deepcopy(run.module.state_dict()), assign=True)
    run.make_optimizers()


@action
def toggle_freezing(run):
    run.module.first.requires_grad_(not run.module.first.bias.requires_grad)


@action
def add_group(run):
    if run.spare is not None:
        run.optimizers[0].add_param_group({"params": [run.spare], "lr": 0.03})
    run.spare = None


@action
def halve_the_rate(run):
    for group in run.optimizers[0].param_groups:
        group["lr"] /= 2


@action
def reload_state(run):
    for optimizer in run.optimizers:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@action
def reload_own_shard(run):
    for optimizer in run.optimizers:
        save = getattr(optimizer, "local_state_dict", optimizer.state_dict)
        optimizer.load_state_dict(copy.deepcopy(save()))


@action
def saliency_on_one_rank(run):
    if run.is_first():
        torch.autograd.grad(run.loss(run.model, 0), run.module.scale)


@action
def backward_on_one_rank(run):
    if run.is_first():
        run.loss(run.module, 0).backward()
    run.model.zero_grad()


@action
def copy_and_evaluate_on_one_rank(run):
    if run.is_first():
        with torch.no_grad():
            run.loss(copy.deepcopy(run.model), 0)


@dataclasses.dataclass
class Program:
    traits: tuple
    bucket_size: object
    optimizers: list
    actions: list

    def run(self, rank, size):
        """Yields after each action."""
        run = Run(self, rank, size)
        for name in [*self.actions, "train"]:
            ACTIONS[name](run)
            yield run


_SHARDED = st.fixed_dictionaries(
    {}, optional={"overlap": st.just(True), "whole_tensors": st.just(True), "sharding": st.just(1)}
)
PROGRAMS = st.builds(
    Program,
    traits=st.lists(
        st.sampled_from(
            ["unused", "tied", "frozen", "transposed", "checkpoint", "selective", "expert"]
        ),
        unique=True,
    ).map(tuple),
    bucket_size=st.sampled_from([1, 1000, 1 << 20, "auto"]),
    optimizers=st.lists(
        st.tuples(st.sampled_from(list(OPTIMIZERS)), st.one_of(_SHARDED, st.none())),
        min_size=1,
        max_size=2,
    ),
    actions=st.lists(
        st.sampled_from([*ACTIONS, *["backward", "step", "train"] * 3]), min_size=3, max_size=14
    ),
)
