"""`trainer eval` counts every example once, packed or not, as transformers would."""

import math

import pytest
import torch

from tests.corpora import sentences
from tests.references import saved, session, small_model
from trainer.errors import UserError
from trainer.inference.evaluation import measure, render

END = 256


def test_loss_on_text_covers_every_token(tmp_path):
    model, lines = small_model("gpt2"), sentences(11)
    (tmp_path / "text.txt").write_text("\n".join(lines))
    opened = session(saved(model, tmp_path / "model"), "sequence_length=32", "batch=8", devices=2)
    result = measure(opened, [str(tmp_path / "text.txt")])

    ids = torch.tensor([token for line in lines for token in [*line.encode(), END]])
    logits = torch.cat([model(row[None]).logits[0] for row in ids[:-1].split(32)])
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    assert result["rows"] % 8 and (len(ids) - 1) % 32
    assert result == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "accuracy": (logits.argmax(1) == ids[1:]).float().mean().item(),
            "tokens": len(ids) - 1,
            "rows": math.ceil((len(ids) - 1) / 32),
        },
        rel=1e-5,
    )
    with pytest.raises(UserError, match="is not a run"):
        measure(opened, [], "test")


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_packed_and_unpacked_pairs_give_the_loss_of_each_pair_alone(kind, tmp_path):
    model = small_model(kind)
    pairs = [
        (line[: 3 + n % 7], line[-2 - n % 5 :].strip()) for n, line in enumerate(sentences(15))
    ]
    pairs = [(source.strip(), target) for source, target in pairs]
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    settings = saved(model, tmp_path / "model"), "objective=pairs", "sequence_length=48", "batch=4"
    packed, unpacked = (
        measure(session(*settings, f"data.pack={pack}"), [str(tmp_path / "pairs.tsv")])
        for pack in (True, False)
    )

    total = tokens = 0
    for source, target in pairs:
        source, target = [*source.encode()], [*target.encode(), END]
        if kind == "t5":
            ids, labels = [*source, END], target
        else:
            ids, labels = source + target, [-100] * len(source) + target
        total += len(target) * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        tokens += len(target)
    assert packed["rows"] < unpacked["rows"] / 2
    for result in (packed, unpacked):
        assert (result["loss"], result["tokens"]) == pytest.approx((total / tokens, tokens), 1e-5)


def test_each_file_has_its_own_loss_and_a_limit_reaches_them_all(tmp_path):
    paths = [tmp_path / "one_letter.txt", tmp_path / "words.txt"]
    paths[0].write_text("aaaaaaa\n" * 100)
    paths[1].write_text("the pod\n" * 300)
    settings = saved(small_model("gpt2"), tmp_path / "model"), "sequence_length=32", "batch=8"
    names = list(map(str, paths))
    whole, alone = (measure(session(*settings), given) for given in (names, names[:1]))
    assert whole[f"loss/{paths[0]}"] == pytest.approx(alone["loss"])
    assert f"loss of {paths[0]}  {alone['loss']:.4f}" in render(whole)
    limited = measure(session(*settings, "data.max_validation_samples=4"), names)
    assert limited["rows"] == 4
    assert abs(limited["loss"] - whole["loss"]) < abs(alone["loss"] - whole["loss"]) / 20
