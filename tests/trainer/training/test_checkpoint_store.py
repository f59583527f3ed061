import json
import shutil

import pytest

from tests.processes import ROOT
from trainer.checkpoint.store import CheckpointStore
from trainer.config.job import CheckpointConfig
from trainer.distributed.cluster import Cluster
from trainer.distributed.placement import Placement
from trainer.errors import UserError
from trainer.io import storage
from trainer.runs import MANIFEST, Run


@pytest.fixture
def run(folder):
    return Run(folder)


@pytest.fixture
def store(run):
    return attempt(run)


def attempt(run):
    return CheckpointStore(run, Cluster(Placement()))


def resume(store):
    start = store.newest_valid() or 0
    store.clear_after(start)
    return start


def begin(store, step):
    store.mark_incomplete(step)
    storage.write(store.arrays_folder(step) / "d/shard", b"weights")


def save(store, step, **config):
    begin(store, step)
    settings = CheckpointConfig(**config)
    store.commit(step, settings, {"weights.w": step}, store.list_files(step))
    store.delete_outdated(settings.keep)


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
    assert resume(attempt(run)) == 1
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
        store.require_valid(2)
    assert resume(attempt(run)) == 1
    assert fault in capsys.readouterr().err
    (aside,) = storage.children(run.folder / "set-aside")
    assert storage.sizes(run.folder / "set-aside" / aside) == left


def test_a_later_format_is_refused_and_left_alone(run, store):
    storage.write_json(run.checkpoint_folder(1) / MANIFEST, {"format": 3})
    with pytest.raises(UserError, match="Upgrade meshpod"):
        store.newest_valid()
    assert run.begun_checkpoints() == [1]


def damaged_copies(record):
    """The record cut short, and with each key in turn missing or of another type."""
    text = json.dumps(record).encode()
    yield from (b"", b"null", b"[]", b"\xff\x00", b"[" * 10**5, text[: len(text) // 2])
    for key in record:
        yield json.dumps({k: value for k, value in record.items() if k != key}).encode()
        for wrong in [1.5], None if key != "data" else 3:
            yield json.dumps(record | {key: wrong}).encode()


def test_no_damage_to_a_manifest_costs_a_checkpoint(tmp_path):
    run = Run(tmp_path / "sound")
    for step in 1, 2:
        save(attempt(run), step)
    sound = {key: value for key, value in run.manifest(2).items() if key != "hashes"}
    others = [{"step": 1}, {"step": 9}, {"permanent": "false"}, {"files": {"d/shard": {}}}]
    contents = [*damaged_copies(sound), *(json.dumps(sound | other).encode() for other in others)]
    for number, content in enumerate(contents):
        copy = Run(shutil.copytree(run.folder, tmp_path / str(number)))
        storage.write(copy.checkpoint_folder(2) / MANIFEST, content)
        assert copy.checkpoints() == [1] == [copy.find_checkpoint(None)]
        with pytest.raises(UserError, match="missing or damaged"):
            copy.find_checkpoint(2)
        save(attempt(copy), 3, keep=2)
        assert copy.begun_checkpoints() == [1, 2, 3]


def test_a_damaged_description_is_named_and_a_damaged_status_ignored(tmp_path):
    released, run = Run(ROOT / "tests/released/format-1/run"), Run(tmp_path)
    jobless = json.dumps(released.description() | {"job": {}}).encode()
    for content in *damaged_copies(released.description()), jobless:
        storage.write(run.description_file, content)
        with pytest.raises(UserError, match=r"run\.json is damaged"):
            run.job()
    needed = {key: released.status()[key] for key in ("format", "state", "step", "updated")}
    for content in damaged_copies(needed):
        storage.write(run.status_file, content)
        assert run.status() == {}


def say_saved(run, step):
    status = {"format": 1, "state": "running", "step": 3, "updated": 0, "checkpoint": step}
    storage.write_json(run.status_file, status)


@pytest.mark.parametrize("lost", [MANIFEST, "state", ""])
def test_a_run_with_no_sound_checkpoint_is_stopped_and_left_as_it_is(run, store, lost):
    save(store, 1), save(store, 2), begin(store, 3), say_saved(run, 2)
    for step in 1, 2:
        storage.remove(run.checkpoint_folder(step) / lost)
    before = storage.sizes(run.folder)
    with pytest.raises(UserError, match=r"Step 2: .* choose another output"):
        resume(attempt(run))
    assert storage.sizes(run.folder) == before


@pytest.mark.parametrize("linked", [False, True])
def test_an_emptied_or_unreachable_checkpoint_is_no_reason_to_start_again(tmp_path, linked):
    run, folder = Run(tmp_path), tmp_path / "checkpoints/2"
    folder.parent.mkdir()
    folder.symlink_to(tmp_path / "unmounted") if linked else folder.mkdir()
    say_saved(run, 2)
    with pytest.raises(UserError, match="No checkpoint of"):
        resume(attempt(run))


@pytest.mark.parametrize("marked", [True, False])
def test_a_first_checkpoint_that_was_cut_short_is_no_damage(run, store, marked):
    begin(store, 1), store.list_files(1), say_saved(run, None)
    if not marked:  # as the first release could leave it
        storage.remove(run.checkpoint_folder(1) / "incomplete")
    assert resume(attempt(run)) == 0
    assert run.begun_checkpoints() == []


def test_a_later_attempt_finishes_the_clean_up_of_an_earlier_one(run, store):
    for step in range(1, 9):
        save(store, step, keep=8, keep_every=3)
    store.mark_incomplete(1)
    storage.remove(run.checkpoint_folder(1) / MANIFEST)
    storage.write(run.checkpoints_folder / "007/notes", b"not ours")
    later = attempt(run)
    assert resume(later) == 8
    save(later, 10, keep=2)
    assert run.begun_checkpoints() == [3, 6, 8, 10]


def test_requests_do_not_grow_with_the_permanent_checkpoints(cloud):
    def requests(count):
        run, seen = Run(f"gs://runs/{count}"), []
        save(attempt(run), count, keep_every=1)
        newest = run.manifest(count)
        for step in range(1, count):
            manifest = json.dumps(newest | {"step": step}).encode()
            cloud.bucket("runs").put(f"{count}/checkpoints/{step}/{MANIFEST}", manifest)
            cloud.bucket("runs").put(f"{count}/checkpoints/{step}/state/d/shard", b"weights")
        cloud.interceptors[:] = [seen.append]
        assert run.checkpoints() == list(range(1, count + 1))
        assert (run.find_checkpoint(None), run.find_checkpoint(1)) == (count, 1)
        store = attempt(run)
        assert resume(store) == count
        for step in range(count + 1, count + 4):
            save(store, step, keep=1)
        cloud.interceptors.clear()
        return len(seen)

    assert requests(300) < 1.2 * requests(40)
