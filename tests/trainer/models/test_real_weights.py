"""Published models give transformers' logits and its greedy text."""

import pydoc_data.topics

import pytest
import torch
import transformers

from tests.references import imported, logit_pairs, padded_batch, session, their_greedy
from trainer.data.tokenizers import load_tokenizer
from trainer.inference.options import Sampling
from trainer.inference.sampling import sample

pytestmark = pytest.mark.slow

CAUSAL, T5 = transformers.AutoModelForCausalLM, transformers.T5ForConditionalGeneration
MODELS = {
    "openai-community/gpt2": (CAUSAL, "sequence_length=1024"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (CAUSAL, "sequence_length=1024"),
    "google-t5/t5-small": (T5, "input_length=512 sequence_length=256"),
    "google/flan-t5-small": (T5, "input_length=512 sequence_length=256"),
    "google-bert/bert-base-multilingual-cased": (
        transformers.BertForPreTraining,
        "sequence_length=512",
    ),
}
PROMPTS = ["translate English to German: The house is wonderful, and so is the garden.", "Once"]


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_text(name):
    model_class, lengths = MODELS[name]
    model, tokenizer = model_class.from_pretrained(name, dtype=torch.float32), load_tokenizer(name)
    program, weights = imported(name, "batch=2", *lengths.split())
    text = tokenizer.encode(pydoc_data.topics.topics["execmodel"])
    for ours, theirs in logit_pairs(program, weights, model, padded_batch(program, text)):
        errors = (ours - theirs).abs().amax(1)
        most, largest = errors.quantile(0.95), errors.max()
        print(f"{name}: {largest:.1e} at worst, {most:.1e} at 95% of the positions")
        # At a few positions GPT-2 magnifies rounding: there, transformers' own float32 is 1.5e-3
        # from its float64, and the figure moves with the CPU.
        assert most < 1e-3 and largest < (2e-2 if name.endswith("gpt2") else 1e-3)
    del weights

    if model.can_generate():
        one_device = session(name, devices=1)
        ours = sample(one_device, PROMPTS, Sampling(temperature=0, max_tokens=24))
        for prompt, (written,) in zip(PROMPTS, ours, strict=True):
            assert written == tokenizer.decode(their_greedy(model, tokenizer, prompt, 24)[1])
