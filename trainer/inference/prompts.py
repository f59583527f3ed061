"""From text to ids, as lm-evaluation-harness does it for a Hugging Face model."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.config.job import Job
from trainer.data.chat.template import ChatTemplate
from trainer.data.tokenizers import Tokenizer
from trainer.errors import UserError


class Pair(NamedTuple):
    given: np.ndarray
    """A decoder's context, or the input of T5's encoder."""
    scored: np.ndarray


class Prompts:
    def __init__(
        self, job: Job, tokenizer: Tokenizer, longest: int, template: ChatTemplate | None = None
    ) -> None:
        """`template` wrote the texts, whose special tokens are then read as such."""
        self._job, self._tokenizer, self._template = job, tokenizer, template
        self._longest = longest

    @functools.cached_property
    def _prefix(self) -> int:
        """What a text with no context follows."""
        bos = self._tokenizer.token_id(self._tokenizer.converted()[1].get("bos_token") or "")
        return self._tokenizer.eos_id if bos is None else bos

    def pairs(self, texts: Sequence[tuple[str, str]]) -> list[Pair]:
        """A tokenizer attaches a space to the word after it, so trailing whitespace is scored."""
        has_encoder = bool(self._job.encoder_length)
        contexts, wholes = [c.rstrip() for c, _ in texts], ["".join(pair) for pair in texts]
        rests = [whole[len(context) :] for context, whole in zip(contexts, wholes, strict=True)]
        encoded = zip(
            self._encode(contexts), self._encode(rests if has_encoder else wholes), strict=True
        )
        pairs = []
        for index, (given, scored) in enumerate(encoded):
            context, rest = contexts[index], rests[index]
            if not len(given):
                pair = self._without_context(scored)
            elif has_encoder:
                pair = Pair(self._framed(given), scored)
            elif rest and len(scored) <= len(given):  # it merged into the context's last token
                after = self._tokenizer.encode_after(context, given.tolist(), rest)
                pair = Pair(self._framed(given), np.array(after, np.int32))
            else:
                pair = Pair(self._framed(given), scored[len(given) :])
            if len(pair.scored) > self._longest:
                raise UserError(
                    f"Continuation {index + 1} has {len(pair.scored):,} tokens, and the model "
                    f"reads at most {self._longest:,}. Shorten it, or raise sequence_length."
                )
            pairs.append(pair)
        return pairs

    def windows(self, texts: Sequence[str]) -> list[list[Pair]]:
        """For each text, pairs that score each of its tokens once."""
        return [
            rolling_windows(self._framed(ids), self._prefix, self._longest)
            for ids in self._encode(texts)
        ]

    def prompts(self, texts: Sequence[str]) -> list[np.ndarray]:
        framed = map(self._framed, self._encode(texts))
        return [ids if len(ids) else np.array([self._prefix]) for ids in framed]

    def room(self, new_tokens: int) -> int:
        """How much of a prompt's end is kept."""
        if not self._job.encoder_length and new_tokens >= self._longest:
            raise UserError(
                f"{new_tokens:,} new tokens leave no room for a prompt, since the model reads at "
                f"most {self._longest:,}. Lower max_gen_toks, or raise sequence_length."
            )
        return self._job.encoder_length or self._longest - new_tokens

    def _without_context(self, scored: np.ndarray) -> Pair:
        begins = scored[:1].tolist() == [self._prefix] and not self._job.encoder_length
        return Pair(np.array([self._prefix]), scored[begins:])

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        distinct = list(dict.fromkeys(texts))  # the choices of a question share their context
        if self._template:
            encodings = self._template.backend.encode_batch_fast(distinct, add_special_tokens=False)
            encoded = [np.array(encoding.ids, np.int32) for encoding in encodings]
        else:
            encoded = self._tokenizer.encode_batch(distinct)
        by_text = dict(zip(distinct, encoded, strict=True))
        for text, ids in by_text.items():
            if (largest := int(ids.max(initial=0))) >= (self._job.model.vocab_size or np.inf):
                raise UserError(
                    f"Input {texts.index(text) + 1} holds {self._tokenizer.added_tokens()[largest]}"
                    ", an added token that the model has no embedding for. Remove it."
                )
        return [by_text[text] for text in texts]

    def _framed(self, ids: np.ndarray) -> np.ndarray:
        """With the special tokens that the model expects. A text that has its BOS gets no other."""
        start = self._tokenizer.start_ids
        if self._job.encoder_length:
            return np.append(ids, np.int32(self._tokenizer.eos_id)).astype(np.int32)
        if start and ids[:1].tolist() != [start[0]]:
            return np.concatenate([start, ids], dtype=np.int32)
        return ids


class DocumentPrompts(Prompts):
    """For `log_likelihood`: a text begins as a document does in training, whatever it holds."""

    def _without_context(self, scored: np.ndarray) -> Pair:
        given = self._framed(scored[:0])
        return Pair(given if len(given) else np.array([self._tokenizer.eos_id]), scored)

    def _framed(self, ids: np.ndarray) -> np.ndarray:
        if self._job.encoder_length:
            return super()._framed(ids)
        return np.array([*self._tokenizer.start_ids, *ids], np.int32)


def rolling_windows(ids: np.ndarray, prefix: int, longest: int) -> list[Pair]:
    """Windows of `longest` tokens. The last reaches back, so that it has a full context too."""
    text, windows = np.concatenate([[prefix], ids], dtype=np.int32), []
    for start in range(1, len(text), longest):
        end = min(start + longest, len(text))
        windows.append(Pair(text[max(end - longest - 1, 0) : start], text[start:end]))
    return windows
