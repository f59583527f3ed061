"""What `submit` and `move` check and copy. The stacks are only their buckets; nothing runs."""

import dataclasses
import json

import pytest

from infra import program
from infra.config import queue_specs, specs
from infra.config.target import resolve_target
from infra.gcp import copying
from infra.operations import submission
from infra.operations.deployment import Deployment
from infra.preflight.submitted import check_submitted
from infra.rehearsal.cloud import Cloud
from infra.rehearsal.server import ApiError
from infra.runtime import protocol, serialization
from infra.setup.files import write_project
from tests.stacks import IMAGE, PROJECT, job
from tests.stored_runs import stored_run
from trainer.config.catalog import egress_dollars_per_gib
from trainer.config.job import load_job
from trainer.errors import UserError
from trainer.training.resolve import resolve


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with Cloud(tmp_path / "cloud", PROJECT, tick=0.05) as cloud:
        for name, value in cloud.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield cloud


@pytest.fixture
def deploy(cloud, tmp_path):
    def make(name, *jobs, **settings):
        config = {"project": PROJECT, "image": IMAGE, "check_quota": False, "jobs": list(jobs)}
        write_project(tmp_path, name, config | settings)
        target = resolve_target(name, config | settings)
        own, control = (
            cloud.storage.create_bucket(bucket, target.region)
            for bucket in (target.bucket, target.names.control_bucket)
        )
        staged, _ = program.staged_stack(name, config | settings, tmp_path)
        spec = queue_specs.queue(target, staged.queued, {queue_specs.pins_of(target): IMAGE})
        control.put(protocol.JOB, serialization.dumps(spec).encode())
        control.put(protocol.POD, serialization.dumps(specs.pod_with_fallbacks(target)).encode())
        state = protocol.ControllerState(runs_queues=True, updated=4e9)
        own.put(protocol.PodPaths(target.names.pod).state, serialization.dumps(state).encode())
        return Deployment(target)

    return make


def submit(deployment, folder, *entries, replace=False):
    return submission.submit(deployment, entries, folder, replace, print)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "a", "command": ["x"]}, "name is taken"),
        ({"train": job("gs://BUCKET/data/none")}, "no file at"),
        ({"train": job(batch_per_device=None, batch=3)}, "batch of 3"),
        ({"train": job(output="taken")}, "holds files"),
        ({"train": job(init_from="gs://BUCKET/runs/a", model={"layers": 9})}, "model.layers"),
        ({"train": job("gs://far/x")}, "every byte between regions"),
        ({"train": job("gs://near/x")}, "needs gs://near, and only `pulumi up`"),
        ({"command": ["x", "--data=gs://near/x"]}, "needs gs://near"),
        ({"command": ["x"], "secrets": {"A": "other"}}, "needs the secret other"),
        ({"export": {"model": "gs://BUCKET/runs/a", "output": "taken"}}, "not empty"),
        ({"export": {"model": "gs://BUCKET/taken"}}, "config.json"),
        ({"train": job("gs://")}, "not a bucket"),
        ({"eval": {"model": "gs://BUCKET/runs/none", "part": "test"}}, "no file at"),
    ],
)
def test_a_submitted_job_passes_the_preflight(cloud, deploy, tmp_path, meshpod, entry, message):
    stack = deploy("v3-8", {"name": "a", "train": job()})
    cloud.storage.bucket(stack.target.bucket).put("taken/file", b"")
    for name, region in {"far": "us-east5", "near": stack.target.region}.items():
        cloud.storage.create_bucket(name, region).put("x", b"words")
    (tmp_path / "new.yaml").write_text(json.dumps({"name": "new", **entry}))
    assert message in meshpod("submit", "--stack=v3-8", "new.yaml", status=2)
    assert list(stack.snapshot().standings) == ["a"]


def test_it_may_read_what_a_queued_job_will_write_and_its_files_are_uploaded(
    deploy, meshpod, cloud
):
    stack = deploy("v3-8", {"name": "a", "train": job()})
    (cloud.folder.parent / "notes.txt").write_text("words")
    words = "data.train=notes.txt", "init_from=gs://BUCKET/runs/a", "batch=8"
    meshpod("submit", "--stack=v3-8", "--name=b", "--train=tiny", *words)
    added = stack.snapshot().queue.jobs["b"]
    [name] = cloud.storage.bucket(stack.target.bucket).below("uploads/")
    assert added.after == ["a"] and added.config["data"]["train"][0].endswith(name)
    assert (cloud.folder.parent / "notes.txt").read_text() == "words"


def test_two_people_who_submit_at_once_both_keep_their_jobs(cloud, deploy, tmp_path):
    stack, pending = deploy("v3-8"), [{"name": "theirs", "command": ["x"]}]

    def colleague(request):
        if pending and protocol.SUBMITTED.encode() in request.body:
            submit(Deployment(stack.target), tmp_path, pending.pop())

    cloud.storage.interceptors.append(colleague)
    submit(stack, tmp_path, {"name": "mine", "command": ["x"]})
    assert list(stack.snapshot().standings) == ["theirs", "mine"]


def test_a_replaced_job_keeps_what_follows_it_behind_it(deploy, tmp_path):
    stack = deploy("v3-8")
    names = {"a": [], "b": ["a"], "c": []}
    submit(stack, tmp_path, *({"name": n, "after": a, "command": ["x"]} for n, a in names.items()))
    submit(stack, tmp_path, {"name": "a", "after": "c", "command": ["y"]}, replace=True)
    assert stack.snapshot().standings == {"c": "ready", "a": "waiting", "b": "waiting"}
    with pytest.raises(UserError, match="comes after it"):
        submit(stack, tmp_path, {"name": "c", "after": "b", "command": ["x"]}, replace=True)
    with pytest.raises(UserError, match="b comes after a, whose outputs would change"):
        submit(stack, tmp_path, {"name": "a", "sweep": {"n": [1]}, "command": ["x"]}, replace=True)


def finish(stack, *names):
    now = stack.snapshot()
    now.state.finished += [now.queue.jobs[name].job_hash for name in names]
    stack.records.objects.write(stack.records.folder.state, serialization.dumps(now.state))


def test_an_export_runs_again_when_its_run_is_replaced_by_a_longer_one(deploy, tmp_path):
    stack, export = deploy("v3-8"), {"name": "e", "after": "a", "export": {}}
    submit(stack, tmp_path, {"name": "a", "train": job(steps=5)}, export)
    finish(stack, "a", "e")
    submit(stack, tmp_path, {"name": "a", "train": job(steps=9)}, replace=True)
    assert stack.snapshot().standings == {"a": "ready", "e": "waiting"}


def test_a_branch_waits_for_its_parent_unless_that_was_cancelled(deploy, tmp_path, meshpod):
    stack = deploy("v3-8", {"name": "a", "train": job(steps=1000)})
    parent = stack.snapshot().queue.jobs["a"]
    stored_run(parent.run, resolve(load_job(parent.config))[0].to_dict(), steps=[137])

    def branch(name, step):
        work = job(steps=1100, branch_from=f"{parent.run}/checkpoints/{step}")
        submit(stack, tmp_path, {"name": name, "train": work})
        return stack.snapshot().standings[name]

    assert branch("b", 1000) == "waiting"
    with pytest.raises(UserError, match="a will not keep a checkpoint of step 137"):
        branch("c", 137)
    meshpod("cancel", "-s", "v3-8", "a")
    with pytest.raises(UserError, match="no checkpoint of step 1000"):
        branch("c", 1000)
    assert branch("c", 137) == "ready"


def test_no_job_of_a_sweep_takes_over_the_folder_of_other_values(cloud, deploy, tmp_path):
    stack, entry = deploy("v3-8"), {"name": "a", "command": ["x"]}
    submit(stack, tmp_path, entry | {"sweep": {"lr": [1, 2]}})
    cloud.storage.bucket(stack.target.bucket).put("runs/a-1/state", b"")
    submit(stack, tmp_path, entry | {"sweep": {"lr": [1, 2, 3]}}, replace=True)
    with pytest.raises(UserError, match="was begun with lr=2, and this job has lr=1"):
        submit(stack, tmp_path, entry | {"sweep": {"lr": [0, 1, 2]}}, replace=True)


def test_up_minds_the_submitted_jobs(deploy, tmp_path):
    stack = deploy("v3-8", secrets={"A": "key"})
    submit(stack, tmp_path, {"name": "a", "command": ["x"]})
    assert check_submitted(stack.target, []) == []
    changed = resolve_target("v3-8", {"project": PROJECT, "accelerator": "v3-32"})
    secret, pod = check_submitted(changed, [])
    assert "needs the secret key" in secret and "--replace" in pod
    with pytest.raises(UserError, match="so does the submitted job a"):
        check_submitted(changed, [dataclasses.replace(stack.snapshot().queue.jobs["a"], name="b")])


@pytest.mark.parametrize("words", [["jobs.yaml"], ["steps=1"], ["python", "x", "--name=b"]])
def test_only_words_after_two_dashes_are_a_command(meshpod, words):
    assert "after `--`" in meshpod("submit", "--stack=v3-8", "--name=a", *words, status=2)


def test_a_stack_file_that_is_not_the_deployed_one_is_refused(deploy, tmp_path, meshpod):
    deploy("v3-8")
    write_project(tmp_path, "v3-8", {"project": PROJECT, "accelerator": "v3-32", "jobs": []})
    assert "not those that" in meshpod("submit", "-s", "v3-8", "--name=a", "--", "x", status=2)


@pytest.fixture
def stacks(cloud, deploy, monkeypatch):
    work = job("gs://BUCKET/data/wiki", steps=9)
    later = {"name": "score", "after": "a", "eval": {"data": "gs://BUCKET/held/*.txt"}}
    source = deploy("v3-8", {"name": "a", "train": work, "max_dollars": 50}, later)
    destination = deploy("v5p-8")
    bucket = cloud.storage.bucket(source.target.bucket)
    for name in ("data/wiki.bin", "data/wiki.idx", "data/wiki2.bin", "held/a.txt", "held/b.csv"):
        bucket.put(name, name.encode())
    stored_run(f"gs://{bucket.name}/runs/a", source.snapshot().queue.jobs["a"].config, steps=[2, 4])
    bucket.put("runs/a/writer.json", b"{}")
    monkeypatch.setattr("infra.cli.queue.stop_and_release", lambda *_, **__: True)
    return source, destination, cloud.storage.bucket(destination.target.bucket)


def test_a_move_asks_first_resumes_and_can_be_undone(cloud, stacks, meshpod):
    source, destination, there = stacks
    move = "move", "--stack=v3-8", "--to=v5p-8"
    asked = meshpod(*move, input="n\n", status=1)
    assert "europe-west4 to us-east5" in asked and "for egress" in asked
    assert [name for name in there.objects if not name.startswith("pods/")] == []

    copied, refusing = [], True

    def watch(request):
        if "/rewriteTo/" in request.path:
            if refusing and request.path.endswith(".idx"):
                raise ApiError(403, "An injected error.")
            copied.append(request.path)

    cloud.storage.interceptors.append(watch)
    meshpod(*move, "--yes", status=2)
    assert destination.snapshot().standings == {} and source.snapshot().standings["a"] == "ready"
    refusing = False
    meshpod(*move, "--yes")
    assert len(set(copied)) == len(copied)
    assert {name for name in there.objects if not name.startswith("pods/")} == {
        *("data/wiki.bin", "data/wiki.idx", "held/a.txt"),
        *("runs/a/run.json", "runs/a/checkpoints/4/complete.json"),
    }
    moved = destination.snapshot()
    assert moved.standings == {"a": "ready", "score": "waiting"}
    assert source.target.bucket not in f"{moved.queue.jobs} {there.get('runs/a/run.json').content}"
    assert set(source.snapshot().standings.values()) == {"cancelled"}

    stored_run(f"gs://{there.name}/runs/a", moved.queue.jobs["a"].config, steps=[6])
    finish(destination, "a")
    meshpod("move", "--stack=v5p-8", "--to=v3-8", "--yes")
    assert source.snapshot().standings == {"a": "ready", "score": "waiting"}
    assert cloud.storage.bucket(source.target.bucket).below("runs/a/checkpoints/6/")


def test_a_move_overwrites_nothing_and_keeps_nothing_that_arrives_damaged(
    cloud, stacks, meshpod, monkeypatch
):
    *_, there = stacks
    move = "move", "--stack=v3-8", "--to=v5p-8", "--yes"
    there.put("runs/a/checkpoints/20/complete.json", b"{}")
    there.put("runs/a/other", b"")
    assert "not this job's" in meshpod(*move, "--overwrite", status=2)
    there.delete("runs/a/other"), there.delete("runs/a/checkpoints/20/complete.json")
    there.put("held/a.txt", b"a colleague's")
    assert "--overwrite" in meshpod(*move, status=2)
    put = there.put
    monkeypatch.setattr(copying, "_AT_ONCE", 1)
    monkeypatch.setattr(
        there, "put", lambda n, c, *a: put(n, c + b"!") if "bin" in n else put(n, c, *a)
    )
    assert "another checksum" in meshpod(*move, "--overwrite", status=1)
    assert not there.below("data/") and not there.below("runs/a/checkpoints/")


def test_a_move_does_not_take_a_fresh_copy_of_the_job_for_itself(stacks, tmp_path, meshpod):
    _, destination, there = stacks
    for name in ("data/wiki.bin", "data/wiki.idx"):
        there.put(name, name.encode())
    submit(destination, tmp_path, {"name": "a", "train": job("gs://BUCKET/data/wiki", steps=9)})
    move = "move", "--stack=v3-8", "--to=v5p-8", "--yes"
    assert "meshpod cancel -s v5p-8 a" in meshpod(*move, status=2)
    meshpod("cancel", "-s", "v5p-8", "a")
    meshpod(*move)
    assert there.below("runs/a/checkpoints/4/") and destination.snapshot().standings["a"] == "ready"


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_branch_takes_its_parent_along_until_it_has_saved(
    cloud, deploy, meshpod, monkeypatch, has_saved
):
    work = job(steps=9, branch_from="gs://BUCKET/runs/old/checkpoints/2")
    source, destination = deploy("v3-8", {"name": "a", "train": work}), deploy("v5p-8")
    runs, config = f"gs://{source.target.bucket}/runs", source.snapshot().queue.jobs["a"].config
    stored_run(f"{runs}/old", config, steps=[2, 4, 6])
    stored_run(f"{runs}/a", config, steps=[2] * has_saved)
    monkeypatch.setattr("infra.cli.queue.stop_and_release", lambda *_, **__: True)
    meshpod("move", "--stack=v3-8", "--to=v5p-8", "--yes")
    there = cloud.storage.bucket(destination.target.bucket)
    assert bool(there.below("runs/a/checkpoints/2/")) == has_saved
    assert bool(there.below("runs/old/checkpoints/2/")) != has_saved
    assert there.name in destination.snapshot().queue.jobs["a"].config["branch_from"]


def test_a_run_whose_batch_the_other_pod_cannot_take_stays(stacks, deploy, tmp_path, meshpod):
    deploy("v3-2048")
    assert "cannot run on v3-2048" in meshpod("move", "-s", "v3-8", "--to=v3-2048", "-y", status=2)


def test_egress_is_priced_by_continents():
    pairs = {"us-east1": 0.02, "europe-west4": 0.05, "asia-east1": 0.08, "southamerica-west1": 0.14}
    assert {region: egress_dollars_per_gib("us-east5", region) for region in pairs} == pairs
    assert egress_dollars_per_gib("us-east5", "us-east5") == 0


def test_a_move_takes_frozen_weights_templates_and_tasks_along(cloud, deploy, meshpod, monkeypatch):
    keys = {"lora.rank": 2, "eval.tasks": "quiz", "eval.include_path": "gs://BUCKET/tasks"}
    work = job(**keys, init_from="gs://BUCKET/base", **{"data.chat_template": "a/instruct"})
    overrides = {"data.chat_template": "gs://BUCKET/own.jinja"}
    later = {"name": "b", "after": "a", "eval": {"data": "synthetic", "overrides": overrides}}
    source, destination = deploy("v3-8", {"name": "a", "train": work}, later), deploy("v5p-8")
    here, there = (cloud.storage.bucket(each.target.bucket) for each in (source, destination))
    needed = {"runs/a/frozen/state/d/0", "runs/a/frozen/complete.json", "own.jinja"}
    needed |= {"tasks/quiz.yaml", "tasks/data/quiz.jsonl", "hub/a--instruct/copy.json"}
    for name in (*needed, "base/model.safetensors"):
        here.put(name, b"{}")
    stored_run(f"gs://{here.name}/runs/a", source.snapshot().queue.jobs["a"].config, steps=[2, 4])
    monkeypatch.setattr("infra.cli.queue.stop_and_release", lambda *_, **__: True)
    meshpod("move", "--stack=v3-8", "--to=v5p-8", "--yes")
    arrived = {name for name in there.objects if not name.startswith("pods/")}
    assert arrived == needed | {"runs/a/run.json", "runs/a/checkpoints/4/complete.json"}
