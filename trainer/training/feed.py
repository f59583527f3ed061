"""From a job's `data.*` keys to its examples."""

import dataclasses
import functools
import hashlib
import itertools
import posixpath
from collections.abc import Sequence
from typing import Any

from trainer.config.data import SYNTHETIC, names_files
from trainer.config.job import Job
from trainer.data import cache, compatibility, prepare
from trainer.data.chat.template import ChatTemplate
from trainer.data.conversion import CHAT_KINDS, Conversion, joins_pairs
from trainer.data.dataset import Chain, Dataset, ShuffledDataset
from trainer.data.held_out import HeldOut
from trainer.data.records import raw_files
from trainer.data.store import Store
from trainer.data.synthetic import PHRASE, SIDES, SyntheticStore
from trainer.data.tokenizers import Tokenizer
from trainer.errors import UserError
from trainer.io import files
from trainer.io.console import say
from trainer.objectives import check_ids, create_objective

ORDER = 1  # changes with any change in which example stands at a position
PARTS = ("training", "validation", "test")
CONTENTS = {
    "text": "documents of text",
    "pairs": "input/target pairs",
    "masked": "BERT's masked examples",
    "chat": "conversations",
    "preference": "preference pairs",
}


@dataclasses.dataclass(frozen=True)
class Data:
    train: Dataset
    validation: HeldOut | None
    test: HeldOut | None
    identity: dict[str, Any]
    """What decides the training examples. It is the same for the same content at any path."""


def check_inputs(job: Job) -> None:
    """Refuse what can be refused at once: no data, a missing file, a damaged data set."""
    if not job.data.train:
        raise UserError("The job has no data. Set data.train=PATH, or data.train=synthetic.")
    for path in job.data.paths():
        for prefix in files.locate(path).prefixes:
            _check_kind(Store(prefix), job)


def prepare_data(
    job: Job, tokenizer: Tokenizer, paths: Sequence[str] | None = None, parent: str | None = None
) -> None:
    """Tokenize the job's raw inputs (or `paths`) unless they are cached. One process does this.

    What the run `parent` has tokenized is copied, so that the job does not depend on that run.
    """
    for path in dict.fromkeys(paths or job.data.train + job.data.validation):
        if path == SYNTHETIC:
            continue
        if prefixes := _prefixes(path):
            for store in map(Store, prefixes):
                store.verify()
                compatibility.require_same_ids(store, tokenizer, job.tokenizer)
                compatibility.require_same_template(store, tokenizer)
                if not store.description:  # another tool's ids are known only by reading them
                    for start, ids in store.sample():
                        check_ids(store, start, ids, job.vocab_size(tokenizer.vocab_size))
                joined = joins_pairs(tokenizer, not job.encoder_length)
                for difference in compatibility.differences(store, tokenizer, joined):
                    _warn(f"{store.name} is not what {job.tokenizer} makes. {difference}")
        else:
            conversion, prefix = conversion_of(job, tokenizer, path)
            if parent:
                cache.seed(prefix, posixpath.join(parent, "data"))
            say(f"{path}: {prepare.summary(cache.fill(conversion, prefix))}")


def open_data(job: Job, tokenizer: Tokenizer, batch: int = 1) -> Data:
    """The job's examples, once `prepare_data` has run. `batch` is the global one."""
    data, objective = job.data, create_objective(job)
    corpora = [open_stores(job, tokenizer, path) for path in data.train]
    shares = [float(share) for share in (data.split or "1").split(",")] + [0, 0]

    def part(number: int) -> list[Chain]:
        def cut(stores: Sequence[Store]) -> Chain:
            parts = ((s, split_documents(s.documents, data.split)[number]) for s in stores)
            return Chain([objective.examples(*part, tokenizer, number == 0) for part in parts])

        sources = list(map(cut, corpora))
        for source, stores, path in zip(sources, corpora, data.train, strict=True):
            if source:
                continue
            if (number == 0 and data.weights) or (PARTS[number] != "test" and not any(sources)):
                raise UserError(_why_empty(job, path, stores, number))
            _warn(_why_empty(job, path, stores, number))
        return sources

    train = _limited(job, part(0))
    validation = None
    if data.validation or data.train == (SYNTHETIC,):  # whose split would be all but endless
        validation = open_evaluation(job, tokenizer, data.validation or data.train)
    elif shares[1]:
        validation = _held_out(job, data.train, part(1), data.max_validation_samples)
    test = _held_out(job, data.train, part(2), None) if shares[2] else None

    weights, phases = data.weights or [1], [(p.step, p.weights) for p in data.phases or ()]
    shuffled = ShuffledDataset(train, weights, objective.shapes(), job.seed, batch, phases)
    return Data(shuffled, validation, test or None, _identity(job, tokenizer, corpora))


def open_evaluation(job: Job, tokenizer: Tokenizer, paths: Sequence[str]) -> HeldOut:
    """Every example in `paths`, in order, once `prepare_data` has run on them."""
    corpora = [open_stores(job, tokenizer, path, held_out=True) for path in paths]
    examples = functools.partial(
        create_objective(job).examples, tokenizer=tokenizer, training=False
    )
    sources = [Chain([examples(s, range(s.documents)) for s in stores]) for stores in corpora]
    for source, path in zip(sources, paths, strict=True):
        if not source:
            problem = f"{path} has too few tokens to evaluate. Name more data."
            if not any(sources):
                raise UserError(problem)
            _warn(problem)
    return _held_out(job, paths, sources, job.data.max_validation_samples)


def chat_template(job: Job, tokenizer: Tokenizer) -> ChatTemplate | None:
    """The template in which the job's model learns to answer, if there is one."""
    is_used = create_objective(job).data_kinds[0] in CHAT_KINDS
    return ChatTemplate(tokenizer) if is_used and tokenizer.chat_template else None


def split_documents(documents: int, split: str | None) -> list[range]:
    """Three runs of documents, with each cumulative bound rounded, as Megatron cuts them."""
    shares = [*map(float, (split or "1").split(",")), 0, 0][:3]
    totals = itertools.accumulate(share / sum(shares) for share in shares)
    bounds = [round(total * documents) for total in totals]
    return [range(first, stop) for first, stop in itertools.pairwise([0, *bounds])]


def _identity(job: Job, tokenizer: Tokenizer, corpora: Sequence[Sequence[Store]]) -> dict[str, Any]:
    """A corpus counts from the phase in which it enters, so a run can take on a new one."""
    data, digests = job.data, [" ".join(s.digest() for s in stores) for stores in corpora]

    def content(weights: Sequence[float] | None) -> str:
        read = " ".join(itertools.compress(digests, weights) if weights else digests)
        return hashlib.sha256(read.encode()).hexdigest()[:16]

    settings = {"weights", "split", "max_train_samples", *create_objective(job).data_keys}
    phases = [
        {"step": phase.step, "content": content(phase.weights)} for phase in data.phases or ()
    ]
    template = chat_template(job, tokenizer)
    return {
        "order": ORDER,
        "content": content(data.weights),
        **data.model_dump(mode="json", include=settings, exclude_none=True),
        **({"phases": phases} if phases else {}),
        **({"chat_template": template.fingerprint} if template else {}),
    }


def is_raw(path: str) -> bool:
    return path != SYNTHETIC and not _prefixes(path)


def _prefixes(path: str) -> list[str]:
    return files.locate(path).prefixes if names_files(path) else []


def conversion_of(job: Job, tokenizer: Tokenizer, path: str) -> tuple[Conversion, str]:
    """How a raw path is prepared for this job, and the prefix at which it is cached."""
    inputs = raw_files([path])
    reading, kind = create_objective(job).reading(inputs)
    folder = job.data.cache or (job.output and posixpath.join(job.output, "data"))
    if not folder:
        raise UserError(f"{path} needs a place to be kept once tokenized. Set data.cache=FOLDER.")
    vocab_size = max(tokenizer.vocab_size, job.vocab_size(tokenizer.vocab_size))
    for_decoder = not job.encoder_length
    conversion = Conversion(inputs, reading, kind, tokenizer, vocab_size, for_decoder)
    return conversion, posixpath.join(folder, conversion.key())


def open_stores(job: Job, tokenizer: Tokenizer, path: str, held_out: bool = False) -> list[Store]:
    vocab_size = job.vocab_size(tokenizer.vocab_size)
    if path == SYNTHETIC:
        kind = create_objective(job).data_kinds[0]
        documents = 1 << (18 if kind in SIDES else 32)  # those are packed in memory
        documents = -(-16 * job.sequence_length // PHRASE) if held_out else documents
        return [SyntheticStore(kind, vocab_size, documents, int(held_out))]
    prefixes = _prefixes(path)
    stores = [Store(prefix) for prefix in prefixes or [conversion_of(job, tokenizer, path)[1]]]
    for store in stores:
        store.name = store.name if prefixes else path
        _check_kind(store, job)
        made = store.description
        if made and max(made["largest_id"], tokenizer.eos_id) >= vocab_size:
            raise UserError(
                f"{store.name} needs ids up to {max(made['largest_id'], tokenizer.eos_id):,}, "
                f"beyond the model's vocabulary of {vocab_size:,}. "
                f"Set model.vocab_size={tokenizer.vocab_size} or more."
            )
    return stores


def _check_kind(store: Store, job: Job) -> None:
    if store.kind not in (kinds := create_objective(job).data_kinds):
        raise UserError(
            f"{store.name} holds {CONTENTS[store.kind]}, which objective={job.objective} cannot "
            f"use. Change the objective, or prepare it with --kind {kinds[0]}."
        )


def _limited(job: Job, corpora: Sequence[Chain]) -> list[Chain]:
    """The sources that training mixes, each up to `data.max_train_samples`."""
    limit = job.data.max_train_samples
    if job.data.weights:
        return [Chain([corpus], limit) for corpus in corpora]
    starts = itertools.accumulate(map(len, corpora), initial=0)
    unused = [p for p, at in zip(job.data.train, starts, strict=False) if limit and at >= limit]
    if unused:
        _warn(
            f"data.max_train_samples={limit} is reached before {', '.join(unused)}. "
            "Set data.weights to take that many sequences from each corpus."
        )
    return [Chain(corpora, limit)]


def _held_out(
    job: Job, paths: Sequence[str], sources: Sequence[Chain], limit: int | None
) -> HeldOut:
    if limit and len(paths) == 1 and _is_one_file(paths[0]):  # the limit means its first examples
        sources = [Chain(sources, limit)]
    corpora = {
        path: Chain([source for name, source in zip(paths, sources, strict=True) if name == path])
        for path in paths
    }
    return HeldOut(corpora, create_objective(job).shapes(), limit)


def _is_one_file(path: str) -> bool:
    return not names_files(path) or len(_prefixes(path) or raw_files([path])) == 1


def _why_empty(job: Job, path: str, stores: Sequence[Store], part: int) -> str:
    split = job.data.split
    total = sum(store.documents for store in stores)
    if split and not any(split_documents(store.documents, split)[part] for store in stores):
        otherwise = ", or name a file for data.validation and set data.split=1"
        return (
            f"data.split={split} leaves no {PARTS[part]} data: {path} has {total:,} documents. "
            f"Give that part a larger share{'' if PARTS[part] == 'test' else otherwise}."
        )
    if stores[0].kind in CHAT_KINDS:
        return f"The {PARTS[part]} part of {path} has no answer that fits. Raise sequence_length."
    return (
        f"The {PARTS[part]} part of {path} has too few tokens for one sequence of "
        f"{job.sequence_length:,}. Add data, or lower sequence_length."
    )


def _warn(message: str) -> None:
    say(f"Warning: {message}")
