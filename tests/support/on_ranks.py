"""What each rank runs in test_distributed.py. With no layout, the same runs in one process."""

import functools
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shampoo_ref.adapters import torch as adapter
from shampoo_ref.adapters.torch.backend import TorchBackend
from shampoo_ref.adapters.torch.distributed.ranks import local, whole
from shampoo_ref.backend import Backend
from tests.support.interfaces import contents, method_of, supported
from tests.support.research import example

# Well conditioned, since the ranks sum their gradients in another order than one process does.
OPTIONS = {"lr": 0.05, "eps": 1e-3, "delta": 1e-2, "block_size": 4, "weight_decay": 0.1}


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[: len(shape)])


class Job:
    """An MLP whose lengths no world size divides. Its last layer has fewer rows than ranks."""

    def __init__(self, layout, algorithm="AdamWShampoo", **options):
        torch.manual_seed(0)
        layers = nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 5), nn.Tanh(), nn.Linear(5, 1)
        self.model = self.forward = nn.Sequential(*layers).double()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if layout else (0, 1)
        if layout in ("ddp", "divided"):
            self.forward = nn.parallel.DistributedDataParallel(self.model)
        elif layout == "fsdp":
            fully_shard(self.model, mesh=mesh(self.size))
        elif layout == "hsdp":
            fully_shard(self.model, mesh=mesh(2, 2))
        elif layout in ("tp", "fsdp+tp"):
            grid = mesh(self.size // 2, 2)
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.model, grid["tensor"], plan)
            self.rank, self.size = 0, 1
            if layout == "fsdp+tp":
                fully_shard(self.model, mesh=grid["data"])
                self.rank, self.size = grid["data"].get_local_rank(), 2
        options = supported(algorithm, **(OPTIONS | {"refresh_every": 2} | options))
        self.optimizer = adapter.from_method(method_of(algorithm))(
            self.model.named_parameters(), **options
        )
        if layout == "divided":
            self.optimizer.distribute()

    def backward(self, step):
        data = torch.randn(48, 8, generator=torch.Generator().manual_seed(step)).double()
        batch = data[self.rank :: self.size]
        self.optimizer.zero_grad()
        (self.forward(batch[:, 1:]) - batch[:, :1]).square().mean().backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
        return self

    def values(self):
        return {n: whole(p).detach().numpy().copy() for n, p in self.model.named_parameters()}


def train(layout, algorithm, steps=5):
    options = {"block_size": 3} if algorithm == "SOAP" else {}
    return Job(layout, algorithm, **options).train(range(steps)).values()


def train_example(layout, name):
    """The parameters, an entry of the state, and the metrics."""
    job = Job(layout, example(name), log_metrics=True).train(range(6))
    metrics = {key: np.array(value) for key, value in job.optimizer.metrics().items()}
    return job.values() | metrics | {"M": job.optimizer.read("0.weight", "momentum").numpy()}


def save(layout, folder):
    job = Job(layout, graft="adam").train(range(3))
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder, no_dist=not layout)


def resume(layout, folder):
    job = Job(layout, graft="adam")
    model, optimizer = get_state_dict(job.model, job.optimizer)
    saved = {"model": model, "optimizer": optimizer}
    dcp.load(saved, checkpoint_id=folder, no_dist=not layout)
    set_state_dict(
        job.model, job.optimizer, model_state_dict=model, optim_state_dict=saved["optimizer"]
    )
    return job.train(range(3, 6)).values()


def resume_by_name(layout, path):
    job, saved = Job(layout, graft="adam"), torch.load(path, weights_only=True)
    set_model_state_dict(job.model, saved["model"], options=StateDictOptions(full_state_dict=True))
    adapter.load_by_name(job.model, job.optimizer, saved["optimizer"])
    return job.train(range(3, 6)).values()


def through_a_portable_checkpoint(layout):
    job = Job(layout).train(range(3))
    saved = job.optimizer.checkpoint()
    job.optimizer.state.clear()
    job.optimizer.restore(saved)
    return job.train(range(3, 5)).values()


def with_a_parameter_that_rests(layout):
    job = Job(layout)
    for step in range(5):
        job.backward(step)
        if step in (0, 2):
            job.model[0].weight.grad = None
        job.optimizer.step()
    return job.values()


def spoil_one_rank(layout, fault, on_nonfinite):
    """The error, the state before and after the bad step, the count, and the run's end."""
    job = Job(layout, on_nonfinite=on_nonfinite).train(range(2))
    before = job.values(), contents(job.optimizer.checkpoint())
    job.backward(99)
    weight = job.model[2].weight
    if fault == "overflow":  # The gradient is finite. Only the rank that owns the block can tell.
        local(weight.grad)[:1, 0] = 1e200
    elif dist.get_rank() == 1 and fault == "nan":
        local(weight.grad)[0, 0] = torch.nan
    elif dist.get_rank() == 1:
        weight.grad = weight.grad.to_sparse() if fault == "sparse" else None
    message = None
    try:
        job.optimizer.step()
    except (RuntimeError, TypeError, ValueError) as error:
        message = str(error)
    after = job.values(), contents(job.optimizer.checkpoint())
    return message, before, after, job.optimizer.skipped_steps, job.train(range(2, 5)).values()


def state_bytes(divided):
    """What this process really holds for a small transformer, and what its summary said."""
    shapes = [(16, 16)] * 4 + [(64, 16), (16, 64), (16,), (64,), (37, 16)]
    params = [nn.Parameter(torch.ones(shape)) for shape in shapes * 3]
    optimizer = adapter.AdamWShampoo(params, block_size=16, refresh_every=2)
    if divided:
        optimizer.distribute()
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    arrays = [
        x for flat in optimizer.state.values() for x in flat.values() if x.is_floating_point()
    ]
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in arrays}
    return sum(sizes.values()), optimizer.summary().state_bytes


def refusal_of_fsdp1(use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(
        nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    try:
        adapter.AdamWShampoo(model.parameters())
    except TypeError as error:
        return str(error)
    return ""


def screened(function, *args):
    """Run `function` with the step of a large model."""
    with mock.patch.object(Backend, "small_model", return_value=0):
        return function(*args)


def run_out_of_memory_on_one_rank():
    """The errors of the step that fails, and of the next."""
    job, errors = Job("divided").train(range(2)), []
    job.backward(2)
    failing = mock.patch.object(TorchBackend, "blend_gram", side_effect=MemoryError)
    for scope in (failing if dist.get_rank() == 1 else nullcontext(), nullcontext()):
        try:
            with scope:
                job.optimizer.step()
        except (MemoryError, RuntimeError) as error:
            errors.append(str(error))
    return errors
