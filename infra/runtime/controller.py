"""The controller, on the control VM: observe, decide, record, act, and again."""

import dataclasses
import sys
import time

from google.api_core.exceptions import BadRequest, GoogleAPICallError

from infra.runtime import pods, protocol
from infra.runtime.decisions import decide
from infra.runtime.protocol import Host, Job, Pod, Slice, State
from infra.runtime.records import Objects, Records
from infra.runtime.survival import surviving
from infra.runtime.turn import Observation, Turn

# With its buckets out of reach for this long, no limit holds and no checkpoint can be saved.
BLIND_TICKS = 720


class Controller:
    """Watches one specification of the pod."""

    def __init__(self, control: Objects, pod: Pod) -> None:
        self.pod = pod
        self._control = control
        self._records = Records(pod.bucket, pod.name)
        self._backend = pods.backend(pod)
        self._blind_since: float | None = None

    def take_turn(self) -> None:
        # The time comes first, so that a slow read cannot make a host look silent.
        now, slices = time.time(), self._backend.observe()
        try:
            self._steer(now, slices)
        except Exception:
            self._blind_since = self._blind_since or now
            if now - self._blind_since > BLIND_TICKS * protocol.tick_seconds():
                pods.delete_all(self._backend)
            raise
        self._blind_since = None

    def _steer(self, now: float, slices: list[Slice]) -> None:
        before, generation = self._records.state()
        if before.zone not in (None, self.pod.zone) and self.pod.backend == "tpu":
            # We may have made a node there while Pulumi was moving the stack.
            pods.sweep(dataclasses.replace(self.pod, zone=before.zone))
        turn = decide(self._observe(now, slices), before)
        # Recorded first, so that a restart knows of whatever was then asked for.
        self._record(turn, generation)
        if self._act(turn):
            self._record(turn, None)
        for host in turn.seen.hosts:
            if _is_gone(host, turn.state):
                self._records.forget(host)

    def _observe(self, now: float, slices: list[Slice]) -> Observation:
        hosts, request = self._records.hosts(), self._records.request()
        # Late, so that `destroy` has little chance to remove it between this and our acting.
        job, generation = self._control.load(Job, protocol.JOB)
        return Observation(
            now=now,
            tick=protocol.tick_seconds(),
            pod=self.pod,
            slices=slices,
            job=job,
            revision=str(generation) if job else None,
            hosts=hosts,
            run_status=self._records.run_status(job.run if job else None),
            request=request,
        )

    def _act(self, turn: Turn) -> bool:
        """Whether Google refused anything."""
        refused = False
        for piece in turn.state.slices:
            try:
                if piece.name in turn.delete:
                    self._backend.delete(piece.name)
                elif piece.name in turn.create:
                    self._backend.create(piece.name)
            except GoogleAPICallError as error:
                refused, piece.detail = True, error.message
                turn.say(f"{piece.name}: {error.message}")
                # Only the TPU API's: Compute Engine answers 400 for a group that is merely busy.
                invalid = isinstance(error, BadRequest) and self.pod.backend == "tpu"
                if invalid and piece.name in turn.create:
                    turn.end("failed", f"Google refuses to create the pod: {error.message}")
        return refused

    def _record(self, turn: Turn, generation: int | None) -> None:
        records = self._records
        if turn.remarks:
            print("\n".join(turn.remarks), file=sys.stderr, flush=True)
            records.log("controller", turn.remarks)
            turn.remarks.clear()
        records.objects.write(records.folder.state, protocol.dumps(turn.state), generation)


def _is_gone(host: Host, state: State) -> bool:
    if host.slice >= len(state.slices) or state.slices[host.slice].condition == "absent":
        return True
    attempt = state.attempt
    return attempt is not None and attempt.order == "run" and host.boot not in attempt.boots


def main(control_bucket: str) -> None:
    control, controller = Objects(control_bucket), None
    while True:
        with surviving():
            # Without a specification, the last one is still watched: it may have left a node.
            pod = control.load(Pod, protocol.POD)[0]
            if pod and not (controller and controller.pod == pod):
                controller = Controller(control, pod)
        with surviving():  # nothing is decided on half an observation
            if controller:
                controller.take_turn()
        time.sleep(protocol.tick_seconds())


if __name__ == "__main__":
    main(sys.argv[1])
