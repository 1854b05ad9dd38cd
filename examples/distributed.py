"""Train on several processes, then save a checkpoint that any number of them can resume.

torchrun --nproc-per-node 2 examples/distributed.py [--fsdp] [--checkpoint DIR]
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shampoo_ref.adapters.torch import AdamWShampoo

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true", help="shard the parameters, in place of DDP")
parser.add_argument("--checkpoint", type=Path, help="resume from this folder, and save to it")
arguments = parser.parse_args()

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)
teacher = nn.Linear(32, 8, device=device).requires_grad_(False)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 8)).to(device)
if arguments.fsdp:
    fully_shard(model, mesh=mesh)
    optimizer = AdamWShampoo(model.named_parameters(), lr=0.02, block_size=32)
else:
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = AdamWShampoo(model.named_parameters(), lr=0.02, block_size=32).distribute()


def saved_state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if arguments.checkpoint and (arguments.checkpoint / ".metadata").exists():
    saved = saved_state()
    dcp.load(saved, checkpoint_id=arguments.checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

torch.manual_seed(1 + dist.get_rank())
for step in range(31):
    inputs = torch.randn(64, 32, device=device)
    loss = nn.functional.mse_loss(model(inputs), teacher(inputs))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

if arguments.checkpoint:
    dcp.save(saved_state(), checkpoint_id=arguments.checkpoint)
dist.barrier()
dist.destroy_process_group()
time.sleep(0.5)  # Gloo aborts if Python exits while its threads are still releasing tensors.
