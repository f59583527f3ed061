"""`trainer sample`: from prompts to batches of requests, and from ids back to text."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trainer.data.conversion import joins_pairs
from trainer.errors import UserError
from trainer.inference.generation import GenerationRequest, Generator, decoding_weights
from trainer.inference.options import Sampling
from trainer.inference.session import InferenceSession
from trainer.models.kv_cache import PROMPT_CHUNK, cache_slots
from trainer.objectives import create_objective
from trainer.training.step import Program

_MAX_BATCH_PER_RANK = 64
_SHARE_FOR_WEIGHTS, _SHARE_FOR_KV_CACHE = 0.5, 0.2  # of a device's memory
_UNKNOWN_MEMORY = 8 * 2**30


def sample(
    session: InferenceSession, prompts: Sequence[str], sampling: Sampling
) -> Iterator[list[str]]:
    """Each prompt's samples, in order. Every process must consume the whole iterator."""
    if session.job.model.spec.kind == "encoder":
        raise UserError("BERT fills in masked tokens and cannot write text. Use `trainer eval`.")
    encoded = _encode(session, prompts)
    written = zip(encoded, sample_ids(session, encoded, sampling), strict=True)
    return ([_decode(session, prompt, ids) for ids in samples] for prompt, samples in written)


def sample_ids(
    session: InferenceSession,
    encoded: list[list[int]],
    sampling: Sampling,
    more_ends: Collection[int] = (),
) -> Iterator[list[list[int]]]:
    """As `sample`, from ids to ids. A sample also ends at any of `more_ends`."""
    if not encoded:
        return iter(())
    limits = _limits(session, encoded, sampling.max_tokens)
    sampling = sampling.model_copy(update={"max_tokens": max(limits)})
    requests = [
        GenerationRequest(ids, limit, number * sampling.samples + repeat)
        for number, (ids, limit) in enumerate(zip(encoded, limits, strict=True))
        for repeat in range(sampling.samples)
    ]
    width = prompt_width(max(map(len, encoded)))
    program = sampling_program(session, len(requests), width + sampling.max_tokens)
    generator = _generator(session, program, sampling, more_ends)
    session.cluster.gather("loaded")

    def written() -> Iterator[list[int]]:
        batch_size = program.layout.batch
        for start in range(0, len(requests), batch_size):
            session.say_periodically(f"sample {start}/{len(requests)}")
            session.watchdog.expect("a batch of samples")
            yield from generator(requests[start : start + batch_size], width, sampling.seed)

    stream = written()
    return (list(itertools.islice(stream, sampling.samples)) for _ in encoded)


def prompt_width(longest: int) -> int:
    """Rounded up, so that similar inputs find their program in the compilation cache."""
    if longest <= PROMPT_CHUNK:
        return max(16, 2 ** math.ceil(math.log2(longest)))
    return math.ceil(longest / PROMPT_CHUNK) * PROMPT_CHUNK


def inference_program(
    session: InferenceSession, batch: int | None = None, fixed: Mapping[str, Any] = {}
) -> Program:
    """Weights are sharded only as far as memory demands, since that costs time at every token."""
    model, devices = session.job.model, session.accelerator.devices
    memory, item = _memory_and_item_size(session)
    needed = min(item * model.matrix_parameters / (_SHARE_FOR_WEIGHTS * memory), devices)
    sizes = {  # FSDP comes last, since it alone moves the weights
        "tensor": math.gcd(model.n_kv_heads, model.d_mlp, model.padded_vocab_size),
        "expert": math.gcd(model.experts or 1, model.width),
    }
    parts: dict[str, int] = {}
    for axis in ("tensor", "expert", "fsdp"):
        taken, size = math.prod(parts.values()), sizes.get(axis) or model.width // parts["expert"]
        parts[axis] = _fewest_parts(math.gcd(devices // taken, size), needed / taken)
    mesh = {"mesh": {"replica": -1, **parts}}
    choices = mesh | ({"batch": batch} if batch else {})
    return session.program(choices, {"mesh.shard_sequence": False, **fixed})


def sampling_program(session: InferenceSession, requests: int, slots: int) -> Program:
    """With the largest batch whose KV cache of `slots` tokens fits, evened out over `requests`."""
    program = inference_program(session)
    layout = program.layout
    most = layout.data_parallel * sequences_per_rank(program, slots, spare_bytes(program))
    even = requests / math.ceil(requests / most)
    batch = math.ceil(even / layout.data_parallel) * layout.data_parallel
    return inference_program(session, batch)


def spare_bytes(program: Program, share: float | None = None) -> float:
    """This share of a device's memory. The default is what a loaded model has for its KV cache."""
    return (share or _SHARE_FOR_KV_CACHE) * (program.accelerator.memory or _UNKNOWN_MEMORY)


def sequences_per_rank(program: Program, slots: int, room: float) -> int:
    """How many have a KV cache of `slots` tokens within `room` bytes of each device."""
    model, item = program.job.model, program.job.compute_bytes
    cache = 2 * item * sum(cache_slots(model, slots)) * model.n_kv_heads * model.d_head
    return max(1, min(int(room * program.layout.size("tensor") / cache), _MAX_BATCH_PER_RANK))


def require_embedded(session: InferenceSession, number: int, ids: Sequence[int]) -> None:
    if (largest := max(ids, default=0)) >= known_ids(session):
        raise UserError(
            f"Input {number} holds {session.tokenizer.added_tokens()[largest]}, an added token "
            "that the model has no embedding for. Remove it."
        )


def _memory_and_item_size(session: InferenceSession) -> tuple[float, int]:
    """The bytes of one device's memory, and of one number in the compute dtype."""
    memory = session.accelerator.memory or _UNKNOWN_MEMORY
    return memory, session.job.compute_bytes


def _generator(
    session: InferenceSession, program: Program, sampling: Sampling, more_ends: Collection[int] = ()
) -> Generator:
    ends, weights = sorted({*end_ids(session), *more_ends}), session_weights(session, program)
    key = "generator", program, sampling.model_dump_json(exclude={"seed", "samples"}), *ends
    return session.cached(
        key, lambda: Generator(program, weights, sampling, known_ids(session), ends)
    )


def end_ids(session: InferenceSession) -> list[int]:
    def read() -> list[int]:
        stated = session.cluster.from_leader(
            "end tokens", lambda: session.source.generation_settings().end_ids()
        )
        return sorted({session.tokenizer.eos_id, *stated})

    return session.cached("end ids", read)


def session_weights(session: InferenceSession, program: Program) -> dict[str, Any]:
    """The `decoding_weights`, read once for each mesh."""
    return session.cached(
        ("decoding weights", program.rules.mesh),
        lambda: decoding_weights(program, session.reader(program)),
    )


def known_ids(session: InferenceSession) -> int:
    size = session.tokenizer.vocab_size
    return min(size, session.job.model.vocab_size or size)


def _fewest_parts(total: int, needed: float) -> int:
    return next((n for n in range(1, total) if total % n == 0 and n >= needed), total)


def _encode(session: InferenceSession, prompts: Sequence[str]) -> list[list[int]]:
    """With the same special tokens that an input has in training."""
    tokenizer, length = session.tokenizer, session.job.input_length
    encoded = [tokenizer.encode(prompt) for prompt in prompts]
    for number, ids in enumerate(encoded, 1):
        require_embedded(session, number, ids)
    if not length:
        return [[*tokenizer.start_ids, *ids] or [tokenizer.eos_id] for ids in encoded]
    if cut := sum(len(ids) >= length for ids in encoded):
        session.say(f"{cut:,} of {len(prompts):,} inputs are cut to input_length={length}.")
    return [[*ids[: length - 1], tokenizer.eos_id] for ids in encoded]


def _limits(session: InferenceSession, encoded: list[list[int]], wanted: int) -> list[int]:
    positions = session.job.model.position_limit
    if not positions:
        return [wanted] * len(encoded)
    for number, ids in enumerate(encoded, 1):
        if len(ids) > positions:
            raise UserError(
                f"Input {number} has {len(ids):,} tokens, and the model has {positions:,} "
                "positions. Shorten it."
            )
    limits = [min(wanted, positions - len(ids) + 1) for ids in encoded]
    if min(limits) < wanted:
        session.say(f"A sample ends early where it reaches the model's {positions:,} positions.")
    return limits


def _decode(session: InferenceSession, prompt: Sequence[int], ids: list[int]) -> str:
    decode, job = session.tokenizer.decode, session.job
    # Decoded without the prompt, the first token may lose its leading space.
    continues_text = create_objective(job).data_kinds[0] == "text"
    if continues_text or joins_pairs(session.tokenizer, not job.encoder_length):
        before, whole = decode(prompt), decode([*prompt, *ids])
        if whole.startswith(before):
            return whole[len(before) :]
    return decode(ids)
