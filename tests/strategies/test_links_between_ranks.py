import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlpolicy import links
from rlpolicy.links import Links


def on_three_ranks(work, timeout=20):
    """What `work(rank, links)` gives in each of three threads."""
    barrier, values = threading.Barrier(3, timeout=20), [None] * 3

    def run(rank):
        def gather(value):
            barrier.wait()
            values[rank] = value
            barrier.wait()
            return list(values)

        own = Links.open(rank, gather, timeout)
        try:
            return work(rank, own)
        except RuntimeError as error:
            return str(error)
        finally:
            if own is not None:
                own.close()

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run, range(3)))


def test_every_rank_gets_all_values_in_order_and_the_same_sum():
    def work(rank, own):
        vector = np.full(300_000, 10.0**rank, np.float32)  # larger than a socket's buffer
        own.add_up(vector)
        return own.gather({"rank": rank}), set(vector.tolist())

    assert on_three_ranks(work) == [([{"rank": 0}, {"rank": 1}, {"rank": 2}], {111})] * 3


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_leaves_stops_the_others(leaver):
    results = on_three_ranks(lambda rank, own: rank == leaver or own.gather(rank))
    assert results.pop(leaver) is True
    assert all("another rank has ended" in result for result in results)


def test_a_rank_that_hangs_is_given_up_on():
    done = threading.Event()

    def work(rank, own):
        try:
            return done.wait(20) if rank else own.gather(rank)
        finally:
            done.set()

    assert "has not answered for 0.05 seconds" in on_three_ranks(work, timeout=0.05)[0]


def test_no_rank_links_if_one_cannot_connect(monkeypatch):
    refusals, connect = [FileNotFoundError()], links.Client

    def client(*arguments):
        try:
            raise refusals.pop()
        except IndexError:
            return connect(*arguments)

    monkeypatch.setattr(links, "Client", client)
    assert on_three_ranks(lambda rank, own: own) == [None] * 3


def test_no_rank_links_if_the_sockets_name_is_too_long(monkeypatch, tmp_path):
    (folder := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert on_three_ranks(lambda rank, own: own) == [None] * 3
    assert list(folder.iterdir()) == []
