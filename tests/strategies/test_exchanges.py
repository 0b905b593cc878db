"""The exchanges of `rlpolicy.ranks`, among three forked processes that meet through a file."""

import multiprocessing
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rlpolicy import ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback")]
FORK = multiprocessing.get_context("fork") if sys.platform == "linux" else None


def on_three_ranks(work):
    """What `work(rank)` returns on each rank, or the message of its error. A rank that exits gives `None`."""

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore("store", 3)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timedelta(seconds=120))
        store.set(f"ready{rank}", "")
        store.wait([f"ready{other}" for other in range(3)])  # no rank may leave while another is connecting
        try:
            result = work(rank)
        except RuntimeError as error:
            result = str(error)
        torch.save(result, f"{rank}.pt")

    processes = [FORK.Process(target=run, args=[rank]) for rank in range(3)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
            assert process.exitcode is not None
    finally:
        for process in processes:
            process.kill()
    return [torch.load(f"{rank}.pt") if Path(f"{rank}.pt").exists() else None for rank in range(3)]


def test_every_rank_gets_all_values_in_order_and_the_same_sum():
    def work(rank):
        powers, noise = torch.full((300_000,), 10.0**rank), torch.manual_seed(rank)
        noise = torch.randn(1000, generator=noise)
        ranks.add_up_over_ranks(powers)
        ranks.add_up_over_ranks(noise)
        return ranks.from_all_ranks({"rank": rank}), set(powers.tolist()), noise.tolist()

    results = on_three_ranks(work)
    assert results[0][:2] == ([{"rank": 0}, {"rank": 1}, {"rank": 2}], {111})
    assert results[0] == results[1] == results[2]


def test_tensors_of_several_types_are_copied_from_the_first_rank():
    def work(rank):
        tensors = [torch.tensor(rank == 0), torch.tensor([0.5, rank], dtype=torch.float64), torch.zeros(0)]
        ranks.copy_from_first_rank(tensors)
        return [tensor.tolist() for tensor in tensors]

    assert on_three_ranks(work) == [[True, [0.5, 0], []]] * 3


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_leaves_stops_the_others(leaver):
    results = on_three_ranks(lambda rank: os._exit(1) if rank == leaver else ranks.from_all_ranks(rank))
    assert results.pop(leaver) is None
    assert all("another rank has ended" in result for result in results)


def test_a_rank_that_hangs_is_given_up_on():
    def work(rank):
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=50))
            return ranks.from_all_ranks(rank)
        while not Path("0.pt").exists():
            time.sleep(0.05)

    assert "Timed out waiting 50ms" in on_three_ranks(work)[0]
