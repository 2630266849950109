"""Two ranks under DistributedDataParallel, each a process of this file, against one that sees the whole batch."""

import os
import socket
import subprocess
import sys
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import nn

import tensorkiln as kiln
import tensorkiln.torch
from tests.torch.twins import assert_near, batch, plain_step

RANKS, STEPS = 2, 3


class Layers(nn.Sequential):
    def forward(self, x):
        """Inside DistributedDataParallel, Dynamo compiles only code that is not PyTorch's own."""
        for layer in self:
            x = layer(x)
        return x


def start():
    torch.manual_seed(0)
    model = Layers(nn.Linear(5, 576), nn.Tanh(), nn.Linear(576, 576), nn.Tanh(), nn.Linear(576, 3))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), [batch(16) for _ in range(STEPS)]


def be_rank(rank, folder):
    warnings.simplefilter("error", tensorkiln.torch.FallbackWarning)
    meeting = (folder / "meeting").as_uri()
    distributed.init_process_group("gloo", meeting, timedelta(minutes=5), RANKS, rank)
    model, optimizer, batches = start()
    # The middle layer fills a bucket, so Dynamo cuts the graph there, as it does for a real model.
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    with pytest.raises(kiln.UnsupportedError, match=r"DistributedDataParallel.*torch\.compile"):
        tensorkiln.torch.train_step(parallel, F.cross_entropy, optimizer)
    compiled = torch.compile(parallel, backend="tensorkiln", options={"threads": 1})
    with tensorkiln.torch.trace() as trace:
        for inputs, targets in batches:
            first, second = zip(inputs.chunk(RANKS)[rank].chunk(2), targets.chunk(RANKS)[rank].chunk(2), strict=True)
            optimizer.zero_grad()
            with parallel.no_sync():
                (F.cross_entropy(compiled(first[0]), first[1]) / 2).backward()
            (F.cross_entropy(compiled(second[0]), second[1]) / 2).backward()
            optimizer.step()
    products = Counter(each.name for each in trace.dispatches if "matmul" in each.kind or each.kind == "gemv")
    assert products.total() == STEPS * 2 * 8, products
    distributed.barrier()
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.extended
def test_two_ranks_that_accumulate_gradients_train_as_one(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    command, root = [sys.executable, "-m", "tests.torch.test_data_parallel"], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(x), tmp_path], cwd=root, env=environment) for x in range(RANKS)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    model, optimizer, batches = start()
    for inputs, targets in batches:
        plain_step(model, optimizer, inputs, targets)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_near(first, model.state_dict())


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), Path(sys.argv[2]))
