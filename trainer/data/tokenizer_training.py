"""Train a SentencePiece model on a sample of a corpus of any size."""

import heapq
import io
import random
import re
from collections.abc import Iterator, Sequence

import sentencepiece

from trainer.config.data import Reading
from trainer.data.readers import Input
from trainer.data.records import detect_kind, read_records
from trainer.data.streams import BadRow
from trainer.errors import UserError
from trainer.io import files
from trainer.io.progress import Progress

PASSAGE = 1024  # characters; SentencePiece wants short texts


def train_sentencepiece(
    inputs: Sequence[files.File],
    reading: Reading,
    vocab_size: int,
    sample_characters: int,
    algorithm: str = "bpe",
    lossless: bool = True,
) -> bytes:
    sample = sample_passages(_passages(inputs, reading), sample_characters)
    if not sample:
        raise UserError(f"{inputs[0].path} holds no text to train a tokenizer on.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=algorithm,
            vocab_size=vocab_size,
            pad_id=0,  # T5's ids, which suit any model
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            byte_fallback=True,
            normalization_rule_name="identity" if lossless else "nmt_nfkc",
            remove_extra_whitespaces=not lossless,
            allow_whitespace_only_pieces=lossless,
            max_sentence_length=4 * PASSAGE,
            minloglevel=2,
        )
    except RuntimeError as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            fix = f"The text is too short for it. Use --vocab-size {most[1]} or less."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            fix = f"Bytes and characters alone need more. Use --vocab-size {least[1]} or more."
        else:
            fix = f"SentencePiece says: {error}"
        raise UserError(f"Cannot train a vocabulary of {vocab_size:,}. {fix}") from None
    return model.getvalue()


def sample_passages(passages: Iterator[str], characters: int) -> list[str]:
    """A uniform, repeatable sample of about this many characters, in one pass."""
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    size = 0
    for passage in passages:
        heapq.heappush(kept, (draw(), passage))
        size += len(passage)
        while size > characters and len(kept) > 1:
            size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in kept]


def _passages(inputs: Sequence[files.File], reading: Reading) -> Iterator[str]:
    if (kind := detect_kind(inputs, reading)) in ("chat", "preference"):
        kind = "text"  # whose error lists the columns
    with Progress("Sampling", sum(file.size for file in inputs)) as progress:
        for file in inputs:
            source = Input(file, reading)
            for record in read_records(source, kind, vocab_size=2**31):
                for text in () if isinstance(record, BadRow) else record:
                    if isinstance(text, str) and text.strip():
                        yield from (text[at : at + PASSAGE] for at in range(0, len(text), PASSAGE))
            progress.add(file.size)
