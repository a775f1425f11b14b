"""What each of two processes does under DistributedDataParallel."""

import copy
import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import te_runtime.torch as tert
from tests.pytorch.support import Mlp, assert_same, create, error


class Checkpointed(Mlp):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def train(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for recipe, kind, way in (
        ("current", Mlp, lambda it: it),
        ("delayed", Checkpointed, lambda it: it),
        ("delayed", Mlp, lambda it: torch.compile(it, backend="aot_eager")),
    ):
        torch.manual_seed(0)
        model = kind()
        tert.convert(model, create(recipe))
        parallel, batches = way(DistributedDataParallel(model)), torch.randn(3, 2, 16, 32)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            alone = copy.deepcopy(model)
            for share in batch:
                (alone(share).square().mean() / 2).backward()
            parallel(batch[rank]).square().mean().backward()
            for ours, mean in zip(model.parameters(), alone.parameters(), strict=True):
                assert error(ours.grad, mean.grad) < (1e-6 if recipe == "current" else 0.15)
            optimizer.step()
        values = torch.cat([it.detach().flatten() for it in model.parameters()])
        both = [torch.empty_like(values) for _ in range(2)]
        distributed.all_gather(both, values)
        assert_same(*both)
        if recipe == "delayed":
            assert model.down.quantizers.dgrad_amax_history.count_nonzero() == len(batches)
    distributed.barrier()
    os._exit(0)  # PyTorch 2.11 can deadlock as it frees a DistributedDataParallel's gloo group
