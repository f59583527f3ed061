import pytest

from trainer import storage
from trainer.config import CheckpointConfig
from trainer.errors import UserError
from trainer.parallel.cluster import Cluster
from trainer.parallel.placement import Placement
from trainer.runs import MANIFEST, Run
from trainer.training.checkpoint_store import CheckpointStore


@pytest.fixture
def run(folder):
    return Run(folder)


@pytest.fixture
def store(run):
    return CheckpointStore(run, Cluster(Placement()))


def begin(store, step):
    store.mark_disposable(step)
    storage.write(store.arrays_folder(step) / "d/shard", b"weights")


def save(store, step, **config):
    begin(store, step)
    store.commit(step, CheckpointConfig(**config), files=store.list_files(step))


def test_the_newest_and_the_permanent_are_kept(run, store):
    for step in range(1, 8):
        save(store, step, keep=2, keep_every=3)
    assert run.begun_checkpoints() == run.checkpoints() == [3, 6, 7]
    for step in (8, 9, 10):
        save(store, step, keep=1)
    assert run.checkpoints() == [3, 6, 10]


def test_our_own_half_written_checkpoint_is_removed(run, store, capsys):
    save(store, 1)
    begin(store, 2)
    assert run.checkpoints() == [1]
    assert store.newest_sound() == 1
    assert run.begun_checkpoints() == [1]
    assert "step 2: it was left half-written" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "content", "fault"),
    [
        ("state/d/shard", b"weight", "wrong size"),
        ("state/d/shard", b"Weights", "fails its checksum"),
        ("state/d/shard", None, "is missing"),
        (MANIFEST, b'{"form', "no readable"),
        (MANIFEST, None, "no readable"),
    ],
)
def test_a_doubtful_checkpoint_is_set_aside_whole(run, store, capsys, file, content, fault):
    save(store, 1), save(store, 2)
    target = run.checkpoint_folder(2) / file
    storage.remove(target) if content is None else storage.write(target, content)
    left = storage.sizes(run.checkpoint_folder(2))
    with pytest.raises(UserError, match=fault):
        store.require_sound(2)
    assert store.newest_sound() == 1
    assert fault in capsys.readouterr().err
    (aside,) = storage.children(run.folder / "set-aside")
    assert storage.sizes(run.folder / "set-aside" / aside) == left


def test_a_later_format_is_refused_and_left_alone(run, store):
    storage.write_json(run.checkpoint_folder(1) / MANIFEST, {"format": 2})
    with pytest.raises(UserError, match="Upgrade meshpod"):
        store.newest_sound()
    assert run.begun_checkpoints() == [1]
