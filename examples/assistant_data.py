# assistant_data.py
"""Writes made-up questions about short texts: conversations, preference pairs and test files."""

import json
import random
from pathlib import Path

COLOURS = "red blue green yellow black white pink brown"
TRAIN = "Mia Leo Ana Tom Eva Sam Kim Ben", "kite cup hat bike pen bag lamp coat"
TEST = "Zoe Max Ida Jon Amy Dan Liz Bob", "boat sock desk ball door ring book chair"
UNKNOWN = "The text does not say."
draw = random.Random(0)


def example(words, answerable):
    """A question, an answer and its colour. Unless `answerable`, the answer is made up."""
    names, things, colours = (draw.sample(each.split(), 3) for each in (*words, COLOURS))
    text = " ".join(f"{names[n]} has a {colours[n]} {things[n]}." for n in range(2))
    n = draw.randrange(2) if answerable else 2
    thing = f"{names[n]}'s {things[n]}"
    return f"{text} What colour is {thing}?", f"{thing} is {colours[n]}.", colours[n]


def write(file, rows):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))


def turn(role, content):
    return [{"role": role, "content": content}]


conversations, pairs = [], []
for number in range(400):
    answerable = number % 2 == 0
    question, answer, _ = example(TRAIN, answerable)
    admits = not answerable and draw.random() < 0.3
    reply = UNKNOWN if admits else answer
    conversations.append({"messages": turn("user", question) + turn("assistant", reply)})
    question, answer, _ = example(TRAIN, answerable)
    chosen, rejected = (answer, UNKNOWN) if answerable else (UNKNOWN, answer)
    pairs.append({"prompt": turn("user", question), "chosen": chosen, "rejected": rejected})
write("chat.jsonl", conversations)
write("pairs.jsonl", pairs)
for name, answerable in {"answerable": True, "unanswerable": False}.items():
    tests = [example(TEST, answerable) for _ in range(50)]
    rows = [{"question": q, "answer": word if answerable else "not say"} for q, _, word in tests]
    write(f"tasks/{name}.jsonl", rows)
