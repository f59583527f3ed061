"""Small tasks of each of lm-eval's kinds, and a comparison of two sets of their results."""

import json

import pytest
import yaml

NAMES = ["quiz", "letters", "last_word", "prose", "answers"]
_FACTS = [
    ("The capital of France is", "Paris", "Rome", "a small dog"),
    ("Two plus two is", "four", "seven", "green"),
    ("The opposite of hot is", "cold", "warm and dry", "loud"),
    ("A week has seven", "days", "hours", "wheels"),
    ("Naïve cafés in 東京 sell", "coffee", "anchors", "ice"),
]
_TEXTS = [
    "The pod trains a model.",
    "A pod is a set of chips that share one network. It trains one model at a time, and saves a "
    "checkpoint every few minutes, since it may be taken away. Then it goes on where it stopped.",
    "a",
]
# A space at the end of the context, no context, and one that is longer than a tiny model reads.
_ENDS = [("Once upon a", " time"), ("Once upon a ", "time"), ("", "The"), (_TEXTS[1], " It")]
_CHOICE = {"output_type": "multiple_choice", "doc_to_target": "label"}
_GENERATION = {"until": [".", "\n", "e t", "o"], "max_gen_toks": 11, "do_sample": False}
_TASKS = {
    "quiz": _CHOICE | {"doc_to_text": "{{text}}", "doc_to_choice": "choices"},
    "letters": _CHOICE
    | {
        "doc_to_text": "{{text}} A {{choices[0]}} B {{choices[1]}} C {{choices[2]}}:",
        "doc_to_choice": ["A", "B", "C"],
        "target_delimiter": "",
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text}}",
        "doc_to_target": "{{answer}}",
        "target_delimiter": "",
        "num_fewshot": 0,
    },
    "prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "num_fewshot": 0,
    },
    "answers": {
        "output_type": "generate_until",
        "doc_to_text": "{{text}}",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": _GENERATION,
        "filter_list": [
            {
                "name": "word",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\w+)"},
                    {"function": "take_first"},
                ],
            }
        ],
    },
}


def write(folder, **changes):
    """The data's paths are relative, so lm-eval itself must run in `folder`."""
    facts = [
        {"text": text, "choices": [*choices[-n % 3 :], *choices[: -n % 3]], "label": n % 3}
        for n, (text, *choices) in enumerate(_FACTS)
    ]
    data = {
        "last_word": [{"text": text, "answer": answer} for text, answer in _ENDS],
        "prose": [{"text": text} for text in _TEXTS],
    }
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for name, keys in _TASKS.items():
        file = f"data/{name if name in data else 'facts'}.jsonl"
        (folder / file).write_text("".join(f"{json.dumps(row)}\n" for row in data.get(name, facts)))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file}}}
        config = {"task": name, "test_split": "test", **source, **keys, **changes.get(name, {})}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    mean = [{"metric": "acc", "weight_by_size": True}]
    group = {"group": "choices", "task": NAMES[:2], "aggregate_metric_list": mean}
    (folder / "choices.yaml").write_text(yaml.safe_dump(group))
    return folder


def assert_same(ours, theirs, tolerance):
    """Prompts, generated texts and greedy flags exactly. Returns the largest error, in nats."""
    assert ours["results"].keys() == theirs["results"].keys()
    for task, scores in theirs["results"].items():
        # A standard error that is bootstrapped comes from fewer draws here.
        own = {key: value for key, value in scores.items() if isinstance(value, int | float)}
        own.pop("perplexity_stderr,none", None)
        assert {key: ours["results"][task][key] for key in own} == pytest.approx(own, rel=tolerance)
    errors = [0.0]
    for task, samples in json.loads(json.dumps(theirs["samples"], default=str)).items():
        for found, expected in zip(ours["samples"][task], samples, strict=True):
            assert found["prompt_hash"] == expected["prompt_hash"]
            for a, b in zip(_leaves(found["resps"]), _leaves(expected["resps"]), strict=True):
                if isinstance(a, float):
                    assert a == pytest.approx(float(b), rel=tolerance / 10, abs=tolerance)
                    errors.append(abs(a - float(b)))
                else:  # `lm_eval` writes every value as a string
                    assert str(a) == str(b), (task, found["doc_id"], a, b)
    return max(errors)


def _leaves(value):
    return [x for item in value for x in _leaves(item)] if isinstance(value, list) else [value]
