"""`log_likelihood` against transformers, with lm-evaluation-harness's tokenization."""

from unittest import mock

import jax
import pytest
import tokenizers
import torch

import trainer
from tests.references import saved, small_model
from trainer.config.job import load_job
from trainer.data.tokenizers.kinds import HuggingFace
from trainer.inference.prompts import DocumentPrompts

LIMIT = 24
PAIRS = [
    ("The pod", " is ready"),
    ("The pod ", "is ready"),
    ("", "No context"),
    ("A context that is much longer than the model's positions", " is cut"),
    ("a", "b" * LIMIT),
]


def load(name, overrides=(), devices=1):
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:devices]):
        return trainer.load(name, overrides)


@torch.no_grad()
def reference(model, context, continuation, encode=lambda text: list(text.encode()), end=256):
    stripped = context.rstrip()
    given, rest = encode(stripped), context[len(stripped) :] + continuation
    if model.config.is_encoder_decoder:
        scored = encode(rest)
        inputs, labels = torch.tensor([[*given, end][-LIMIT:]]), torch.tensor([scored])
        logits = model(inputs, labels=labels, use_cache=False).logits
    else:
        scored = encode(stripped + rest)[len(given) :]
        logits = model(torch.tensor([[*(given or [end]), *scored][-LIMIT - 1 : -1]])).logits
    return logits[0, -len(scored) :].log_softmax(-1)[range(len(scored)), scored].sum().item()


@pytest.mark.parametrize(
    ("kind", "keys", "overrides", "devices"),
    [
        ("gptj", {"n_positions": LIMIT}, {"mesh.stage": 2, "batch": 4}, 2),
        ("llama", {}, {"sequence_length": LIMIT, "mesh": {"fsdp": 2, "tensor": 2}}, 4),
        ("t5", {}, {"sequence_length": LIMIT}, 1),
    ],
)
def test_it_matches_transformers(kind, keys, overrides, devices, tmp_path):
    theirs = small_model(kind, **keys)
    model = load(saved(theirs, tmp_path), overrides, devices)
    *found, empty = model.log_likelihood([*PAIRS, ("Nothing follows", "")])
    assert found == pytest.approx([reference(theirs, *pair) for pair in PAIRS], abs=1e-3)
    assert found[0] == pytest.approx(found[1]) and empty == 0
    with pytest.raises(trainer.UserError, match="Continuation 2 has 25 tokens"):
        model.log_likelihood([PAIRS[0], ("a", "b" * (LIMIT + 1))])


def test_the_boundary_is_that_of_the_whole_text(tmp_path):
    pieces = ["<|endoftext|>", "a", "b", " ", "ab", " a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(" ", "a"), ("a", "b")]))
    bpe.add_special_tokens(pieces[:1])
    bpe.save(str(tmp_path / "words.json"))
    theirs = small_model("gpt2", n_layer=1, n_positions=LIMIT)
    model = load(saved(theirs, tmp_path / "model"), {"tokenizer": tmp_path / "words.json"})
    pairs = [("b ", "a"), ("a", "bb"), ("", "ab")]
    expected = [reference(theirs, *pair, lambda text: bpe.encode(text).ids, 0) for pair in pairs]
    # "a" + "b" is a single token, which would leave nothing to score.
    expected.append(reference(theirs, "a", "b", lambda text: [vocabulary[c] for c in text], 0))
    assert model.log_likelihood([*pairs, ("a", "b")]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("start", [(), (1,)])
def test_a_text_begins_as_a_document_does(start):
    """Unlike in a task, a BOS token that the tokenizer does not add is no context."""
    pieces = ["</s>", "<s>", "a"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    backend.add_special_tokens(pieces[:2])
    tokenizer = HuggingFace("t", backend, {"eos_token": "</s>", "bos_token": "<s>"})
    tokenizer.start_ids = start
    pairs = DocumentPrompts(load_job("tiny"), tokenizer, LIMIT).pairs([("", "<s>a"), ("<s>", "a")])
    found = [(given.tolist(), scored.tolist()) for given, scored in pairs]
    assert found == [([*start] or [0], [1, 2]), ([*start, 1], [2])]


def test_bert_and_malformed_pairs_are_refused(tmp_path):
    model = load(saved(small_model("bert"), tmp_path))
    with pytest.raises(trainer.UserError, match="cannot score a text"):
        model.log_likelihood([("a", "b")])
    for pairs in ("ab", "cd"), [("a", "b", "c")], [("a", 1)]:
        with pytest.raises(trainer.UserError, match="pair of strings"):
            model.log_likelihood(pairs)
