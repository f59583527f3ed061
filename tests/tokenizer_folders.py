"""Small tokenizer folders, laid out as releases of transformers and model publishers left them."""

import functools
import io
import json

import sentencepiece
import tokenizers
from tokenizers import processors

from tests.corpora import sentences

TEXTS = [
    "the pod trains 12 a model.",
    "The Pod KEEPS text",
    "the<|turn|>on",
    "a <extra_id_0> and <extra_id_3>",
]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True}
LLAMA |= {"remove_extra_whitespaces": False, "vocab_size": 320}
T5 = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}


def pieces(**options):
    model, corpus = io.BytesIO(), [*sentences(200), "The Pod KEEPS <|_> exclude"]
    options = {"vocab_size": 64, "hard_vocab_limit": False, "character_coverage": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=model, minloglevel=2, num_threads=1, **options
    )
    return model.getvalue()


def size(model):
    return sentencepiece.SentencePieceProcessor(model_proto=model).vocab_size()


def byte_level(*special, template=None, prefix=False):
    made = tokenizers.ByteLevelBPETokenizer(add_prefix_space=prefix)
    made.train_from_iterator(sentences(100), 290, show_progress=False)
    made.add_special_tokens(list(special))
    if template:
        ids = [(token, made.token_to_id(token)) for token in special]
        made.post_processor = processors.TemplateProcessing(template, None, ids)
    return json.loads(made.to_str())


def added(tokens):
    """`added_tokens_decoder`, for tokens by id."""
    flags = {"special": True, "normalized": False, "lstrip": False, "rstrip": False}
    return {"added_tokens_decoder": {n: {"content": t, **flags} for n, t in tokens.items()}}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


@functools.cache
def folders():
    """By name: a model's type, the files, and what must come before and end each document."""
    llama, t5 = pieces(**LLAMA), pieces(**T5)
    spec = byte_level()["model"]
    gpt2 = {
        "vocab.json": spec["vocab"] | {"<|endoftext|>": 290},
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in spec["merges"]),
    }
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "pod", "Pod", "on", "a"]
    uncased = tokenizers.BertWordPieceTokenizer({word: n for n, word in enumerate(words)})
    bert = {"vocab.txt": "\n".join(words) + "\n"}
    llama_class = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<b>", "eos_token": "<e>"}
    llama_3 = {"tokenizer.json": byte_level("<b>", "<e>", "<|turn|>", template="<b> $A")}
    config = "tokenizer_config.json"
    return {
        "gpt2, vocab.json alone": ("gpt2", gpt2, (), 290),
        "gpt2, tokenizer.json and no class": (
            "gpt2",
            {"tokenizer.json": byte_level("<|endoftext|>"), config: {"model_max_length": 99}},
            (),
            290,
        ),
        "gpt2, added_tokens.json": (
            "gpt2",
            gpt2
            | {config: {"tokenizer_class": "GPT2Tokenizer"}, "added_tokens.json": {"<|turn|>": 291}}
            | {"special_tokens_map.json": {"eos_token": "<|turn|>"}},
            (),
            291,
        ),
        "gpt2, a prefix space in the config alone": (
            "gpt2",
            {
                "tokenizer.json": byte_level("<|endoftext|>"),
                config: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
            },
            (),
            290,
        ),
        "llama, tokenizer.model": (
            "llama",
            {"tokenizer.model": llama, config: llama_class},
            (1,),
            2,
        ),
        "llama, tokenizer.model with both ends": (
            "llama",
            {"tokenizer.model": llama, config: llama_class | {"add_eos_token": True}},
            (1,),
            2,
        ),
        "llama, tokenizer.model with no start": (
            "llama",
            {"tokenizer.model": llama, config: llama_class | {"add_bos_token": False}},
            (),
            2,
        ),
        "llama, tokenizer.model and an added end": (
            "llama",
            {
                "tokenizer.model": llama,
                config: llama_class | added({size(llama): "<|turn|>"}) | {"eos_token": "<|turn|>"},
            },
            (1,),
            size(llama),
        ),
        "llama 3, with a template file": (
            "llama",
            llama_3 | {config: generic | {"chat_template": "old"}, "chat_template.jinja": TEMPLATE},
            (290,),
            291,
        ),
        "llama 3, a stale special_tokens_map.json and tokenizer.model": (
            "llama",
            llama_3
            | {config: generic | added({290: "<b>", 291: "<e>", 292: "<|turn|>"})}
            | {"special_tokens_map.json": {"eos_token": "<b>"}, "tokenizer.model": llama},
            (290,),
            291,
        ),
        "llama 3, the end in special_tokens_map.json": (
            "llama",
            llama_3 | {config: generic, "special_tokens_map.json": {"eos_token": "<|turn|>"}},
            (290,),
            292,
        ),
        "llama 3, special tokens as text": (
            "llama",
            llama_3 | {config: generic | {"split_special_tokens": True}},
            (290,),
            291,
        ),
        "t5, spiece.model alone": ("t5", {"spiece.model": t5}, (), 1),
        "t5, spiece.model and four sentinels": (
            "t5",
            {"spiece.model": t5, config: {"tokenizer_class": "T5Tokenizer", "extra_ids": 4}},
            (),
            1,
        ),
        "bert, vocab.txt and an added token": (
            "bert",
            bert | {config: {"do_lower_case": False} | added({len(words): "<|turn|>"})},
            (),
            3,
        ),
        "bert, cased in the config alone": (
            "bert",
            {
                "tokenizer.json": uncased.to_str(),
                config: {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
            },
            (),
            3,
        ),
    }


def written(name, folder):
    model_type, files, *_ = folders()[name]
    return write(folder, files | {"config.json": {"model_type": model_type, "vocab_size": 512}})
