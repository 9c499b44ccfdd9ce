"""The reference for models whose results depend on how a batch is split: DistributedDataParallel."""

import tempfile
from pathlib import Path

import eager
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Replica(torch.nn.Module):
    """Takes whole batches, and returns the loss over all of their rows."""

    def __init__(self, module):
        super().__init__()
        self.ddp = DistributedDataParallel(module)

    def forward(self, *batch):
        own = [tensor.tensor_split(dist.get_world_size())[dist.get_rank()] for tensor in batch]
        share = eager.loss_of(self.ddp(*own)) * len(own[0]) / len(batch[0])
        mean = share.detach().clone()
        dist.all_reduce(mean)
        return mean + (share - share.detach()) * dist.get_world_size()

    def state_dict(self):
        return self.ddp.module.state_dict()


def run_rank(rank, count, model, settings, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    training = eager.train(Replica(model.load()), model.batches("cpu"), settings)
    if rank == 0:
        torch.save(training, folder / "training.pt")
    dist.destroy_process_group()


def train(model, settings, count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])  # Each takes seconds.
        torch.multiprocessing.start_processes(
            run_rank, (count, model, settings, folder), count, start_method="forkserver"
        )
        return torch.load(folder / "training.pt", weights_only=False)
