"""One attempt at a run: check the job, take the lease, start or resume, and record the outcome."""

import contextlib
import time
from collections.abc import Callable, Sequence

import jax
import psutil
from etils import epath

from trainer import runs
from trainer.checkpoint import orbax_io
from trainer.checkpoint.store import CheckpointStore
from trainer.config.job import Job
from trainer.data.tokenizers import Tokenizer
from trainer.distributed import lease
from trainer.distributed.cluster import Cluster
from trainer.distributed.placement import Placement
from trainer.distributed.signals import StopSignal
from trainer.distributed.watchdog import Watchdog
from trainer.errors import Diverged, ExitProcess, Stopped
from trainer.io import storage
from trainer.parallel.candidates import global_batch
from trainer.parallel.mesh import describe_devices
from trainer.parallel.search import choose_layout, gains_nothing, smaller_layout
from trainer.tracking import Tracker
from trainer.tracking.group import TrackerGroup, built_in_trackers
from trainer.training import changes, compilation, feed, length
from trainer.training.checkpointer import Checkpointer
from trainer.training.compiler_options import is_out_of_hbm
from trainer.training.description import describe
from trainer.training.history import History, find_history
from trainer.training.loop import Compiled, Loop, NotFinite
from trainer.training.profiling import Profiler
from trainer.training.reporter import Reporter
from trainer.training.resolve import resolve
from trainer.training.starting import Starter
from trainer.training.step import Program
from trainer.training.validation import TaskScorer

LoadTasks = Callable[[Job, Tokenizer, Watchdog], TaskScorer]


def train(
    job: Job,
    trackers: Sequence[Tracker],
    placement: Placement,
    writer: str | None,
    exit_process: ExitProcess | None,
    load_tasks: LoadTasks | None = None,
) -> epath.Path:
    """Returns the folder of the finished run."""
    assert job.output
    # The start-up time of a process that exists for this run includes its imports.
    began = psutil.Process().create_time() if exit_process else time.time()
    cluster = Cluster(placement, job.hang_seconds)
    with (
        Watchdog(cluster, job.hang_seconds, exit_process) as watchdog,
        compilation.use_cache(job, cluster),
    ):
        run = runs.Run(job.output)
        early_end = TrainingSession(run, watchdog, trackers, began).train(job, writer, load_tasks)
        if not exit_process:
            cluster.gather("end")  # so that every process reads the final status
    if early_end:
        raise early_end
    return run.folder


class TrainingSession:
    def __init__(
        self, run: runs.Run, watchdog: Watchdog, trackers: Sequence[Tracker], began: float
    ) -> None:
        self.run, self.cluster, self.watchdog, self.began = run, watchdog.cluster, watchdog, began
        self.store, self.extra_trackers = CheckpointStore(run, self.cluster), trackers
        self.trackers: TrackerGroup | None = None
        self.checkpointer: Checkpointer | None = None
        self.lease: lease.Lease | None = None
        watchdog.on_failure = lambda cause: self._end("failed", cause)

    def train(
        self, job: Job, writer: str | None, load_tasks: LoadTasks | None
    ) -> Diverged | Stopped | None:
        """Returns why the run ended early. All processes agree on that, so it is no failure."""
        # Plan before taking the lease, so that a mistake is reported at once and writes nothing.
        seen = self._history(job)
        program, tokenizer = self._plan(job, seen)
        tasks = load_tasks(program.job, tokenizer, self.watchdog) if load_tasks else None
        self.cluster.from_leader("start", lambda: self._take_lease(writer))
        if (history := self._history(job)) != seen:  # another writer came in between
            program, tokenizer = self._plan(job, history)
        program, data = self._open_data(program, tokenizer, history)

        job, batch = program.job, program.layout.batch
        earlier, steps = history.run.job() if history.stored else job, job.total_steps(batch)
        start = self.store.newest_valid() or (history.step if history.is_new_branch else 0)
        if start >= steps:
            self.cluster.say(changes.nothing_to_train(str(self.run.folder), start, earlier, job))
            self.cluster.from_leader("start", lambda: self._confirm_finished(start))
            self._end("finished")
            return None
        if start and (jump := changes.rate_jump(earlier, job, batch, start)):
            self.cluster.say(f"Warning: {jump}")
        if history.is_new_branch and (missed := changes.missed_cooldown(job, batch)):
            self.cluster.say(f"Warning: {missed}")
        self.cluster.from_leader(
            "start", lambda: describe(self.run, history, program, tokenizer, data)
        )

        if reason := gains_nothing(job, program.accelerator):
            self.cluster.say(f"Warning: {reason}")
        validates = bool(job.eval.every) and data.validation is not None
        program, compiled = self._compile(program, validates or bool(tasks))
        if tasks:
            tasks.compile(program, self.run)
        self.cluster.gather("start")
        starter = Starter(program, compiled, self.watchdog)
        saved, resumed = starter.resume(self.store, 0 if history.is_new_branch else start)
        if history.is_new_branch:
            resumed = starter.branch(history.run, start)
        else:
            start = saved
        self.cluster.from_leader("start", lambda: self.store.clear_after(saved))
        loop = self._build_loop(program, compiled, data, tasks, start, saved)
        state = resumed or starter.new_state()
        with loop.stop_signal.listening(self.watchdog.exit_process):
            try:
                reached = loop.run(state, start)
            except NotFinite as error:
                cause = _diverged(error, loop.checkpointer.newest, job)
                self._end("diverged", cause)
                return Diverged(cause)
            if reached < steps:
                self._end("stopped", "A signal asked it to stop.")
                self.cluster.say(f"Stopped at step {reached}. The same command resumes.")
                return Stopped(f"Stopped at step {reached}. The same call resumes.")
            self._end("finished")
        self.cluster.say(f"Finished {steps} steps in {self.run.folder}.")
        if loop.stop_signal.received and not self.watchdog.exit_process:
            return Stopped("The run finished, but the program was asked to stop.")
        return None

    def _plan(self, job: Job, history: History) -> tuple[Program, Tokenizer]:
        """Every check that needs no writing."""
        stored = history.stored
        earlier = stored and history.run.job()
        if stored and earlier and job.batch_per_device == earlier.batch_per_device is not None:
            batch = stored["batch"]  # on more or fewer devices, the run keeps its batch
        elif job.batch_per_device and self.cluster.batch_devices:
            batch = global_batch(job, self.cluster.batch_devices)
        else:
            batch = None
        job, tokenizer = resolve(job, history.run if stored else None)
        accelerator = describe_devices(jax.devices())
        layout = choose_layout(job.replace({"batch": batch}) if batch else job, accelerator)
        history.require_same_job(job, layout.batch, tokenizer.fingerprint)
        history.require_length(job, layout.batch)
        self.cluster.from_leader("start", lambda: feed.check_inputs(job))
        return Program(job, layout, accelerator, jax.devices()), tokenizer

    def _history(self, job: Job) -> History:
        found = self.cluster.from_leader("start", lambda: find_history(self.run, job.branch_from))
        return History(*found)

    def _take_lease(self, writer: str | None) -> None:
        self.lease = lease.acquire(self.run.folder, writer, self.watchdog.fail_with)
        self.run.guard = self.lease.confirm

    def _open_data(
        self, program: Program, tokenizer: Tokenizer, history: History
    ) -> tuple[Program, feed.Data]:
        """The data, and the program once it knows how many steps the job's `epochs` are."""
        job = program.job.replace({"output": str(self.run.folder)})  # no `~` or `..` is left in it

        def prepare() -> None:
            if history.is_new:  # before the data's cache, so that the folder is known to be a run's
                describe(self.run, history, program, tokenizer, None)
            parent = history.folder if history.is_new_branch else None
            feed.prepare_data(job, tokenizer, parent=parent)

        self.cluster.from_leader("start", prepare)
        data = feed.open_data(job, tokenizer, batch=program.layout.batch)
        history.require_same_data(data.identity)
        if job.epochs:
            job, layout = program.job.with_epoch(len(data.train)), program.layout
            history.require_length(job, layout.batch)
            self.cluster.say(length.describe(job, len(data.train), layout.batch))
            program = Program(job, layout, program.accelerator, jax.devices())
        return program, data

    def _compile(self, program: Program, validates: bool) -> tuple[Program, Compiled]:
        """The layout came from an estimate of memory. If the compiler disagrees, take a smaller."""
        job, layout, accelerator = program.job, program.layout, program.accelerator
        size, trainable = program.architecture.parameters, program.states.trainable_parameters
        part = f" ({trainable:,} trainable)" if trainable != size else ""
        self.cluster.say(
            f"{size:,} parameters{part} on {accelerator.name}: "
            f"{layout.describe()}, {program.context.attention.kernel} attention."
        )
        self.watchdog.expect("compilation")
        try:
            return program, compilation.compile_all(program, validates)
        except jax.errors.JaxRuntimeError as error:
            smaller = smaller_layout(job.replace({"batch": layout.batch}), accelerator, layout)
            if not (smaller and is_out_of_hbm(str(error))):
                raise
        self.cluster.say("That does not fit in memory, so a smaller layout follows.")
        return self._compile(Program(job, smaller, accelerator, jax.devices()), validates)

    def _build_loop(
        self,
        program: Program,
        compiled: Compiled,
        data: feed.Data,
        tasks: TaskScorer | None,
        start: int,
        saved: int,
    ) -> Loop:
        """`saved` is the step of the run's own newest checkpoint, which a new branch lacks."""
        job, cluster = program.job, self.cluster
        steps = job.total_steps(program.layout.batch)
        trackers: list[Tracker] = []
        if cluster.is_leader:
            trackers = [*built_in_trackers(self.run, job), *self.extra_trackers]
        self.trackers = TrackerGroup(trackers, start, steps)
        if saved != start:
            self.trackers.update(checkpoint=None)
        reporter = Reporter(self.trackers, program, start, self.began)
        saver = orbax_io.Saver(self.watchdog, job.hang_seconds)
        self.checkpointer = Checkpointer(
            job.checkpoint, self.store, saver, cluster, self.trackers, saved, program.states.frozen
        )
        return Loop(
            program=program,
            compiled=compiled,
            data=data,
            cluster=cluster,
            watchdog=self.watchdog,
            stop_signal=StopSignal(program.stop_flag_sharding, job.checkpoint.minutes),
            checkpointer=self.checkpointer,
            reporter=reporter,
            profiler=Profiler(job.profile, self.run),
            tasks=tasks,
        )

    def _confirm_finished(self, step: int) -> None:
        """The last attempt may have died after its final checkpoint, before it wrote the status."""
        self.store.clear_after(step)
        status = self.run.status()
        if status.get("state") != "finished":
            finished = {"state": "finished", "step": step, "checkpoint": step, "cause": None}
            status |= {"format": runs.FORMAT, "updated": time.time(), **finished}
            storage.write_json(self.run.status_file, status, self.run.guard)

    def _end(self, state: str, cause: str | None = None) -> None:
        with contextlib.ExitStack() as afterwards:  # in reverse, so the lease outlasts every write
            if self.lease:
                afterwards.callback(self.lease.release)
            if self.checkpointer and not self.watchdog.exit_process:  # exiting ends the write
                afterwards.callback(self.checkpointer.close)
            if self.trackers:
                self.trackers.close(state, cause)


def _diverged(error: NotFinite, newest: int, job: Job) -> str:
    kept = f"The newest checkpoint is of step {newest}." if newest else "There is no checkpoint."
    wider = ", or set precision=bfloat16" if job.precision == "float16" else ""
    return f"{error} {kept} {error.fix}{wider}."
