import queue

import pytest

from trainer import storage
from trainer.errors import UserError
from trainer.training import lease


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)


def test_a_second_writer_is_refused_until_the_first_leaves(folder):
    first = lease.acquire(folder, "one", print)
    with pytest.raises(UserError, match="is writing to"):
        lease.acquire(folder, "two", print)
    first.confirm()
    first.release()
    lease.acquire(folder, "two", print).release()


def test_a_dead_writers_lease_goes_stale(cloud, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.3)
    folder = storage.path("gs://runs/a")
    storage.write_json(folder / "writer.json", {"writer": "dead"})
    held = lease.acquire(folder, None, print)
    assert b"dead" not in storage.read(folder / "writer.json")
    held.release()
    assert storage.children(folder) == []


def test_a_supervisor_takes_over_and_its_old_trainer_is_told(cloud):
    folder, lost = storage.path("gs://runs/a"), queue.Queue()
    old = lease.acquire(folder, "stack", lost.put)
    new = lease.acquire(folder, "stack", print)
    assert "is writing to" in lost.get(timeout=60).message
    old.release()
    new.confirm()
    assert storage.children(folder) == ["writer.json"]
    new.release()


def test_a_lost_lease_can_neither_be_won_back_nor_release_its_successors(cloud, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 600)
    folder = storage.path("gs://runs/a")
    old, new = (lease.acquire(folder, "stack", print) for _ in range(2))
    for _ in range(2):
        with pytest.raises(UserError, match="is writing to"):
            old.confirm()
    old.release()
    new.confirm()
    new.release()
