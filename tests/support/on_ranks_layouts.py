"""What each rank runs in test_traffic.py: odd shards, traffic, mistakes, and trainers."""

import os
import signal
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shampoo_ref import Checkpoint
from shampoo_ref.adapters import torch as adapter
from shampoo_ref.adapters.torch.distributed import model as traffic
from shampoo_ref.adapters.torch.distributed.ranks import whole
from tests.support.on_ranks import Job, mesh

# Each parameter's shape, the axis along which it is sharded, and its options.
ODD = [
    ((5, 6, 4), 0, {"batch_axes": (0,), "block_size": 4}),
    ((5, 3, 4), 2, {"batch_axes": (1,), "block_size": 3}),
    ((4, 3, 5, 2), 2, {"merge": "first", "block_size": 7}),
    ((9, 4), 1, {"block_size": ((4, 2, 3), None)}),
    ((1, 7), 0, {"merge": 4, "diagonal": True}),
]


def seeded(seed, shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run_counting_bytes(parameters, layout, dtype=torch.float64, reload=False, steps=3):
    """The parameters after some steps, and the bytes that this rank sent to others in each."""

    def placed(tensor, axis):
        if layout in (None, "divided"):
            return tensor
        grid = mesh(2, 2) if layout == "hsdp" else mesh(dist.get_world_size())
        where = [Replicate(), Shard(axis)][-grid.ndim :]
        return distribute_tensor(tensor, grid, where, src_data_rank=None)

    params = [nn.Parameter(placed(seeded(0, shape, dtype), axis)) for shape, axis, _ in parameters]
    groups = [own | {"params": [x]} for x, (_, _, own) in zip(params, parameters, strict=True)]
    optimizer = adapter.AdamWShampoo(groups, lr=0.05, eps=1e-3, weight_decay=0.1)
    if layout == "divided":
        optimizer.distribute()
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent,
        mock.patch.object(traffic, "_BUCKET_ENTRIES", 50),
    ):
        for step in range(1, steps + 1):
            for param, (shape, axis, _) in zip(params, parameters, strict=True):
                param.grad = placed(seeded(step, shape, dtype), axis)
            optimizer.step()
            if reload and step == 1:
                optimizer.load_state_dict(optimizer.state_dict())
    calls = [call.args for call in sent.call_args_list]
    total = sum(x.itemsize * (x.numel() - counts[dist.get_rank()]) for _, x, _, counts, _ in calls)
    return [whole(param).detach().double().numpy() for param in params], total / steps


def error_of(function, *args):
    try:
        function(*args)
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return ""


def disagree(fault):
    """The error of a first step on which rank 1 has a fault."""
    named = [(name, nn.Parameter(seeded(at, (3, 3)))) for at, name in enumerate("abc")]
    for _, param in named:
        param.grad = torch.ones_like(param)
    is_odd = dist.get_rank() == 1
    if is_odd and fault not in ("lr", "steps"):
        named = named[:2] if fault == "fewer" else named[::-1]
    params = [param for _, param in named] if fault == "unnamed" else named
    optimizer = adapter.Shampoo(params, lr=0.5 if is_odd and fault == "lr" else 0.25)
    saved = optimizer.checkpoint()
    optimizer.distribute()
    if is_odd and fault == "steps":
        optimizer.restore(Checkpoint({n: x._replace(steps=3) for n, x in saved.parameters.items()}))
    return error_of(optimizer.step)


def call_alone(other_steps):
    """Rank 0 asks for the state while the others step, or rest. Then all go on."""
    job = Job("divided").train(range(2))
    job.optimizer.patience = 1.0
    job.backward(2)
    call = job.optimizer.step if other_steps else lambda: None
    message = error_of(job.optimizer.state_dict if dist.get_rank() == 0 else call)
    dist.barrier()
    job.optimizer.patience = 60
    return message, job.train(range(2, 5)).values()


def join_with_uneven_inputs():
    job = Job("divided").train(range(1))
    job.optimizer.patience, message = 1.0, ""
    with job.forward.join():
        if dist.get_rank() == 0:
            job.backward(1)
            message = error_of(job.optimizer.step)
    return message


def _pretend_to_be_launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update(names, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def with_trainer(folder, resume, strategy, preempted_in=None):
    import transformers as hf

    from shampoo_ref.adapters.torch.trainer import ConsolidateState

    _pretend_to_be_launched()
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 6))]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        save_strategy=strategy,
        save_steps=2,
        per_device_train_batch_size=2,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        enable_jit_checkpoint=bool(preempted_in),
    )
    optimizer = adapter.recommended(model, lr=0.01).distribute()
    callbacks = [ConsolidateState()]
    trainer = hf.Trainer(
        model, arguments, None, data, callbacks=callbacks, optimizers=(optimizer, None)
    )
    optimizer.patience = 20
    if preempted_in:
        trainer.add_callback(_preemption(hf, preempted_in))
    trainer.train(resume_from_checkpoint=resume and f"{folder}/checkpoint-2")
    dist.barrier()
    return {name: param.detach().numpy() for name, param in model.named_parameters()}


def _preemption(hf, event):
    """A callback in which, after two steps, SIGTERM reaches rank 1 alone."""

    def send(args, state, control, **given):
        if state.global_step == 2 and dist.get_rank() == 1:
            manager = signal.getsignal(signal.SIGTERM).__self__
            manager.kill_wait = 0
            signal.raise_signal(signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)

    callback = hf.TrainerCallback()
    setattr(callback, event, send)
    return callback


def consolidate_under_fsdp(has_plugin):
    """The error, where only accelerate's own configuration can have asked for FSDP."""
    from accelerate import Accelerator

    from shampoo_ref.adapters.torch.trainer import ConsolidateState

    _pretend_to_be_launched()
    optimizer = Job("fsdp").train(range(1)).optimizer
    args, control = mock.Mock(fsdp=[], save_only_model=False), mock.Mock(should_save=True)
    plugin = {"fsdp_plugin": object() if has_plugin else None}
    with mock.patch.dict(vars(Accelerator(cpu=True).state), plugin):
        return error_of(
            lambda: ConsolidateState().on_step_end(args, None, control, optimizer=optimizer)
        )


def replace_a_layer(before, after, same_weights):
    """How far the weights that take another's place move on a zero gradient."""

    def placed(tensor, axis):
        if axis is not None:
            tensor = distribute_tensor(tensor, mesh(2), [Shard(axis)], src_data_rank=None)
        return tensor

    old = nn.Parameter(placed(seeded(0, (1, 4)), before))  # One rank has no rows.
    optimizer = adapter.AdamWShampoo([old], lr=1.0)
    old.grad = placed(seeded(1, (1, 4)), before)
    optimizer.step()
    weights = whole(old.detach()).clone() if same_weights else seeded(2, (1, 4))
    new = nn.Parameter(placed(weights.clone(), after))
    optimizer.param_groups[0]["params"][0] = new
    new.grad = torch.zeros_like(new)
    optimizer.step()
    return float((whole(new.detach()) - weights).norm())


def with_a_late_rank():
    """Rank 0 is in more groups, and gives up on the first meeting twice. Then both go on."""
    dist.new_group([0])
    job, errors = Job("divided"), []
    for step, tries in enumerate((2, 1)):
        job.backward(step)
        job.optimizer.patience = 0.2
        if dist.get_rank() == 0:
            errors += [error_of(job.optimizer.step) for _ in range(tries)]
        dist.barrier()
        job.optimizer.patience = 20
        job.optimizer.step()
    return errors, job.train(range(2, 5)).values()


def on_part_of_the_world():
    """A step on a mesh of two axes and two ranks, of which one is in more groups."""
    dist.new_group([0])
    grid = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("stage", "data", "tensor"))
    where = grid["data", "tensor"], [Shard(0), Shard(1)]
    param = nn.Parameter(distribute_tensor(torch.zeros(2, 2), *where, src_data_rank=None))
    param.grad = distribute_tensor(torch.eye(2).flip(0), *where, src_data_rank=None)
    adapter.Shampoo([param], lr=1.0).step()
    return whole(param.detach()).numpy()


def as_accelerate_prepares_fsdp2(steps_before):
    """Its calls, in its order. Gives how many parameters had state then, and the run's end."""
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import fsdp2_switch_optimizer_parameters

    _pretend_to_be_launched()
    Accelerator(cpu=True)

    def prepared(steps):
        job = Job(None).train(range(steps))
        job.rank, job.size = dist.get_rank(), dist.get_world_size()
        job.optimizer = AcceleratedOptimizer(job.optimizer)
        held = len(job.optimizer.state_dict()["state"])
        (params,) = (group["params"] for group in job.optimizer.param_groups)
        for at in range(len(params)):
            params[at] = torch.empty(1)
            params[at].data_ptr = at
        fully_shard(job.model, mesh=mesh(job.size), offload_policy=CPUOffloadPolicy(False))
        fsdp2_switch_optimizer_parameters(job.optimizer, dict(enumerate(job.model.parameters())))
        return job, held

    job, held = prepared(steps_before)
    job.train(range(steps_before, 3))
    saved = get_optimizer_state_dict(job.model, job.optimizer)
    resumed, _ = prepared(0)
    resumed.model.load_state_dict(job.model.state_dict())
    set_optimizer_state_dict(resumed.model, resumed.optimizer, saved)
    return held, resumed.train(range(3, 5)).values()


def under_deepspeed(stage):
    import deepspeed

    _pretend_to_be_launched()
    model = nn.Linear(4, 4)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }

    def train():
        optimizer = adapter.AdamWShampoo(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()

    return error_of(train)
