"""Two gloo ranks on loopback end with the parameters of one eager process, in every way."""

import os
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch.distributed as dist
from replaying import compiled, ones, warmed

WAYS = [
    "compiled forward",
    "compiled forward with unused parameters",
    "compiled autograd",
    "compiled autograd with unused parameters",
    "both",
    "compiled wrapper",
    "whole step",
    "other collectives",
    "branch after a collective",
    "callback of a collective",
]


def run_two_ranks(script):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.run(
        [*torchrun, *address, Path(__file__).with_name(script)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


@pytest.fixture(scope="module")
def ranks():
    return run_two_ranks("distributed_ranks.py")


@pytest.mark.parametrize("way", WAYS)
def test_both_ranks_pass(ranks, way):
    expected = {f"rank {rank} passed {way}" for rank in range(2)}
    assert expected <= set(ranks.stdout.splitlines()), ranks.stderr


def test_the_ranks_exit_cleanly(ranks):
    assert ranks.returncode == 0, ranks.stderr


def test_descent_gives_eagers_results_under_every_wrapper():
    ranks = run_two_ranks("descent_ranks.py")
    assert ranks.returncode == 0, ranks.stdout + ranks.stderr
    assert all(f"rank {rank} passed" in ranks.stdout for rank in range(2))


def test_buckets_leave_during_a_compiled_backward_and_hold_eagers_gradients():
    ranks = run_two_ranks("overlap_ranks.py")
    assert ranks.returncode == 0, ranks.stdout + ranks.stderr
    assert all(f"rank {rank} passed" in ranks.stdout for rank in range(2))


def test_a_destroyed_group_is_freed_while_its_step_lives(tmp_path, monkeypatch):
    @compiled
    def step(x):
        dist.all_reduce(total := x * dist.get_world_size())
        return total

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for attempt in "ab":
        store = (tmp_path / attempt).as_uri()
        dist.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        group = weakref.ref(dist.group.WORLD)
        try:
            warmed(step, ones())
        finally:
            dist.destroy_process_group()
        assert group() is None
