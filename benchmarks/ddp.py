"""A step on two gloo ranks of one thread each, under eager's DDP and with a compiled forward.

    python benchmarks/ddp.py gpt2 resnet18

Times are the median milliseconds of the slower rank, with the modes taking turns. Each mode is also
timed under `no_sync()`, which leaves out the exchange of gradients.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

# Optimizers import this on first use. Imported once a group exists, it holds that group for good.
import torch._dynamo
import torch.distributed as dist
import workloads
from tables import Ratio, Row, markdown
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

import stoker

RANKS = 2
WARM_UP_STEPS = 4


class Loss(nn.Module):
    def __init__(self, workload: workloads.Workload) -> None:
        super().__init__()
        self.model, self.loss = workload.model, workload.loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(*batch)


class Trainer:
    def __init__(self, name: str, compiles: bool) -> None:
        self.workload = workloads.build(name)
        loss, update = Loss(self.workload), self.workload.update
        self.ddp = DistributedDataParallel(
            stoker.compile(loss, fullgraph=True) if compiles else loss
        )
        self.update = stoker.compile(update, fullgraph=True) if compiles else update

    def step(self, exchanges: bool) -> float:
        batch = self.workload.batch()
        dist.barrier()
        start = time.perf_counter()
        self.workload.optimizer.zero_grad()
        with contextlib.nullcontext() if exchanges else self.ddp.no_sync():
            self.ddp(*batch).backward()
        self.update()
        elapsed = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item() * 1e3


def measure(name: str, rounds: int) -> Row:
    trainers = {mode: Trainer(name, mode == "stoker") for mode in ("eager", "stoker")}
    torch.manual_seed(dist.get_rank())
    for trainer in trainers.values():
        for _ in range(WARM_UP_STEPS):
            trainer.step(exchanges=True)
    samples: dict[str, list[float]] = {}
    before = stoker.stats()
    for _ in range(rounds):
        for suffix, exchanges in ("", True), (", no_sync", False):
            for mode, trainer in trainers.items():
                samples.setdefault(mode + suffix, []).append(trainer.step(exchanges))
    # Two steps a round, each with a forward, a backward and an update.
    if stoker.stats().replays - before.replays < 6 * rounds:
        raise RuntimeError(f"{name} did not replay")
    return {column: statistics.median(times) for column, times in samples.items()}


def run_rank(rank: int, store: str, names: list[str], rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    rows = {name: measure(name, rounds) for name in names}
    if rank == 0:
        print(markdown(rows, [Ratio("speed-up", ("eager",), "stoker")], {}))
    gc.collect()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["gpt2"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = (Path(folder) / "store").as_uri()
        spawn(run_rank, (store, options.workloads, options.rounds), RANKS)


if __name__ == "__main__":
    main()
