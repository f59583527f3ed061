"""`trainer preview`: a job's examples as the model will read them. It needs no JAX."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import click
import numpy as np
import tokenizers

from trainer.config.job import Job
from trainer.data import prepare
from trainer.data.dataset import Example, OrderedDataset
from trainer.data.store import Store, describe
from trainer.data.tokenizers import Tokenizer
from trainer.data.tokenizers.formats import SPACE
from trainer.io.console import table
from trainer.objectives import Objective, create_objective
from trainer.training import feed
from trainer.training.resolve import resolve

OPEN, CLOSE, BETWEEN = "\u27e6", "\u27e7", "\u00b7"
LEGEND = f"The loss covers the tokens in {OPEN} {CLOSE}. A {BETWEEN} separates tokens."
_COUNTS = {"documents": "documents", "tokens": "tokens", "scored": "scored_tokens"}
_COUNTS |= {"empty": "nothing_to_learn", "skipped": "bad"}

Part = tuple[str, np.ndarray, np.ndarray]  # a name, ids, and which of them are scored


def preview(job: Job, count: int, max_rows: int | None) -> dict[str, Any]:
    """The counts and first examples of each corpus. Nothing is written to the run's folder."""
    job, tokenizer = resolve(job)
    feed.check_inputs(job)
    objective = create_objective(job)
    with tempfile.TemporaryDirectory(prefix="meshpod-preview-") as scratch:
        job = job.replace({"data.cache": scratch})
        corpora = [
            _corpus(objective, tokenizer, store, facts, count)
            for path in dict.fromkeys(job.data.train + job.data.validation)
            for store, facts in _stores(job, tokenizer, path, max_rows)
        ]
    return {"objective": job.objective, "sequence_length": job.sequence_length, "corpora": corpora}


def render(result: dict[str, Any]) -> str:
    blocks = [LEGEND]
    for corpus in result["corpora"]:
        for example in corpus["examples"]:
            title = f"{corpus['path']}, {example['name']} {example['number']}"
            size = f"{len(example['ids']):,} tokens, {sum(example['scored']):,} scored"
            blocks.append(f"{click.style(f'{title}: {size}', bold=True)}\n{_marked(example)}")
        scope = "" if corpus["complete"] else " (only its first rows; --all reads every one)"
        blocks.append(f"{click.style(corpus['path'], bold=True)}{scope}\n{table(corpus['counts'])}")
    return "\n\n".join(blocks)


def _stores(
    job: Job, tokenizer: Tokenizer, path: str, max_rows: int | None
) -> Iterator[tuple[Store, dict[str, Any]]]:
    """Each data set of the path, with what is known of it."""
    if not feed.is_raw(path):
        feed.prepare_data(job, tokenizer, [path])
        for store in feed.open_stores(job, tokenizer, path, held_out=True):
            yield store, describe(store.name) if store.description else {}
        return
    conversion, prefix = feed.conversion_of(job, tokenizer, path)
    prepare.prepare(dataclasses.replace(conversion, max_rows=max_rows), prefix)
    store, facts = Store(prefix), describe(prefix)
    store.name = path
    rows = facts["documents"] + facts["empty"] + facts["skipped"]
    yield store, facts | {"complete": rows != max_rows}


def _corpus(
    objective: Objective, tokenizer: Tokenizer, store: Store, facts: dict[str, Any], count: int
) -> dict[str, Any]:
    source = objective.examples(store, range(store.documents), tokenizer, True)
    facts = {"documents": store.documents, "tokens": store.token_count} | facts
    counts = {name: facts[key] for key, name in _COUNTS.items() if key in facts}
    counts |= {
        key: getattr(source, key) for key in ("truncated", "dropped") if hasattr(source, key)
    }
    counts["sequences"] = len(source)
    dataset, backend = OrderedDataset(source, objective.shapes()), tokenizer.converted()[0]
    sequences = (dataset.read(number, 1) for number in range(len(dataset)))
    examples = itertools.chain.from_iterable(
        _examples({name: array[0] for name, array in sequence.items()}, objective.segment_names)
        for sequence in sequences
    )
    shown = [
        {"name": name, "number": number, "ids": ids.tolist(), "scored": scored.tolist()}
        | {"tokens": list(_spelled(backend, ids.tolist()))}
        for number, parts in enumerate(itertools.islice(examples, count), 1)
        for name, ids, scored in parts
    ]
    complete = facts.get("complete", True)
    return {"path": store.name, "complete": complete, "counts": counts, "examples": shown}


def _examples(sequence: Example, names: tuple[str, ...]) -> Iterator[list[Part]]:
    """The parts of each example that is packed in this sequence."""
    tokens = sequence["tokens"]
    targets, weights = sequence.get("targets"), sequence.get("weights")
    segments = sequence.get("segments", np.ones_like(tokens))
    if "predicted_positions" in sequence:  # shown with the tokens that the masks hide
        places = sequence["predicted_positions"][sequence["weights"] > 0]
        tokens[places] = sequence["targets"][sequence["weights"] > 0]
        yield [("example", tokens[segments > 0], np.isin(np.flatnonzero(segments), places))]
        return
    if targets is None or weights is None or not tokens.shape == targets.shape == weights.shape:
        yield [("example", tokens, np.zeros(len(tokens), bool))]  # a user's own arrays
        return
    if "segments" not in sequence:
        segments[len(np.trim_zeros(weights, "b")) or len(tokens) :] = 0
    parts: list[Part] = []
    for segment in range(1, segments.max() + 1):
        if not len(here := np.flatnonzero(segments == segment)):
            continue
        name = names[(segment - 1) % len(names)] if names else "example"
        if "encoder_tokens" in sequence:
            given = sequence["encoder_tokens"][sequence["encoder_segments"] == segment]
            parts, name = [("input", given, np.zeros(len(given), bool))], "target"
        ids = np.append(tokens[here], targets[here[-1]])
        parts.append((name, ids, np.append(False, weights[here] > 0)))
        if segment % max(len(names), 1) == 0:
            yield parts
            parts = []


def _spelled(backend: tokenizers.Tokenizer, ids: list[int]) -> Iterator[str]:
    """Each token's text. A character that takes several tokens is shown by the last of them."""
    pending: list[int] = []
    for number in ids:
        pending.append(number)
        piece, text = backend.id_to_token(number), backend.decode(pending, False)
        if text.endswith("\ufffd") and len(pending) < 4:
            yield ""
            continue
        if piece is None:
            text = f"<id {number}>"
        elif SPACE in piece and len(pending) == 1:  # decoding drops the space that opens a text
            text = piece.replace(SPACE, " ")
        yield text
        pending = []


def _marked(example: dict[str, Any]) -> str:
    runs = []
    pairs = zip(example["scored"], example["tokens"], strict=True)
    for scored, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
        text = BETWEEN.join(_visible(token) for _, token in run)
        runs.append(click.style(OPEN + text + CLOSE, fg="green") if scored else text)
    return "".join(runs).replace("\\n" + BETWEEN, "\\n\n")


def _visible(token: str) -> str:
    """Data must not act on the terminal, or pass for a mark."""
    return "".join(
        c if c.isprintable() and c not in OPEN + CLOSE else c.encode("unicode_escape").decode()
        for c in token
    )
