"""The state that an attempt starts with: a checkpoint's, a pretrained model's or a random one."""

import jax

from trainer.checkpoint import fingerprints, orbax_io
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.stored_arrays import DamagedCheckpoint
from trainer.checkpoint.stored_weights import read_verified
from trainer.distributed.watchdog import Watchdog
from trainer.hf.weights import agreed_source, weight_reader
from trainer.runs import FROZEN, Run
from trainer.training.loop import Compiled
from trainer.training.state import State
from trainer.training.step import Program


class Starter:
    def __init__(self, program: Program, compiled: Compiled, watchdog: Watchdog) -> None:
        self.program, self.compiled = program, compiled
        self.watchdog, self.cluster = watchdog, watchdog.cluster

    def resume(self, store: CheckpointStore, start: int) -> tuple[int, State | None]:
        """The newest state, from step `start` back, that has the fingerprint it was saved with."""
        while start:
            try:
                state = self._read(store, start)
            except DamagedCheckpoint as error:
                store.reject(start, f"it is damaged, {error}")
            else:
                self.cluster.say(f"Resuming from step {start}.")
                return start, state
            start = store.newest_valid() or 0
        return 0, None

    def branch(self, parent: Run, step: int) -> State:
        """The whole state of another run's checkpoint. Nothing of that run is changed."""
        self.cluster.say(f"Branching from step {step} of {parent.folder}.")
        self.watchdog.expect("loading the weights")
        store = CheckpointStore(parent, self.cluster)
        store.require_valid(step)
        try:
            return self._read(store, step)
        except DamagedCheckpoint as error:
            raise store.unusable(step, f"it is damaged, {error}") from None

    def new_state(self) -> State:
        self.watchdog.expect("loading the weights")
        job, states = self.program.job, self.program.states
        if not job.init_from:
            if states.frozen:
                self.cluster.say("Warning: without init_from, the frozen weights stay random.")
            return states.from_stored(states.initializer()(jax.numpy.uint32(job.seed)))
        source = agreed_source(job.init_from, None, self.cluster)
        self.cluster.say(f"Starting from {source}.")
        self.watchdog.expect(f"reading {source.name}")
        architecture, abstract = self.program.architecture, states.abstract_weights()
        read = weight_reader(source, architecture, self.cluster)
        self.watchdog.expect(f"loading {source.name}")
        return states.from_weights(
            read({name: abstract[name] for name in architecture.own_weights})
        )

    def _read(self, store: CheckpointStore, step: int) -> State:
        self.watchdog.expect("loading the weights")
        abstract, manifest = self.program.states.abstract(), store.manifest(step)
        frozen = {name: abstract["weights"].pop(name) for name in store.frozen_names(step)}
        state = orbax_io.restore(store.arrays_folder(step), abstract)
        if frozen:
            state["weights"] |= read_verified(store, FROZEN, frozen, manifest["hashes"])
        found = fingerprints.fingerprint(fingerprints.as_numbers(self.compiled.digest(state)[1]))
        if found != manifest["fingerprint"]:
            raise DamagedCheckpoint("its arrays do not match its fingerprint")
        return self.program.states.from_stored(state)
