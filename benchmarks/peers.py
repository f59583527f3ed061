"""The PyTorch side of benchmarks/training.py: one peer, one job, one line of JSON.

    python benchmarks/peers.py compiled|transformers RUN STEPS

It reads the job and the exact batches of RUN, a finished `trainer run`. Weights are float32 under
bfloat16 autocast, with fused AdamW and clipping, and the loss is read as often as ours is logged.
"""

import itertools
import json
import statistics
import sys
import time

import torch
import transformers
from torch import nn
from torch.nn import functional

from trainer.data.tokenizers import load_tokenizer
from trainer.runs import Run
from trainer.training import feed


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.projections(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tokens = nn.Embedding(config.padded_vocab_size, config.width)
        self.positions = nn.Parameter(torch.zeros(config.max_positions, config.width))
        self.blocks = nn.Sequential(
            *(Block(config.width, config.heads) for _ in range(config.layers))
        )
        self.norm = nn.LayerNorm(config.width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, batch):
        x = self.tokens(batch["tokens"]) + self.positions[: batch["tokens"].shape[1]]
        return self.loss(self.blocks(x), batch["targets"])

    def loss(self, x, targets):
        logits = self.norm(x) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Transformers(nn.Module):
    """A model of the job's size, called as transformers' examples call it."""

    def __init__(self, config):
        super().__init__()
        self.family = config.family
        if config.family == "gpt2":
            sizes = {"n_layer": config.layers, "n_embd": config.width, "n_head": config.heads}
            sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop"), config.dropout)
            sizes |= {"n_positions": config.max_positions, "attn_pdrop": 0, "use_cache": False}
            kind = transformers.GPT2LMHeadModel
        elif config.family == "t5":
            sizes = {"num_layers": config.layers, "d_model": config.width, "d_kv": config.d_head}
            sizes |= {"num_heads": config.heads, "d_ff": config.d_mlp, "use_cache": False}
            sizes |= {"dropout_rate": config.dropout}
            kind = transformers.T5ForConditionalGeneration
        else:
            sizes = {"num_hidden_layers": config.layers, "hidden_size": config.width}
            sizes |= {"num_attention_heads": config.heads, "intermediate_size": config.d_mlp}
            sizes |= {"hidden_dropout_prob": config.dropout, "attention_probs_dropout_prob": 0}
            kind = transformers.BertForPreTraining
        self.model = kind(kind.config_class(vocab_size=config.vocab_size, **sizes))

    def forward(self, batch):
        tokens, labels = batch["tokens"], batch["targets"].where(batch["weights"] > 0, -100)
        if self.family == "gpt2":
            return self.model(tokens, labels=tokens).loss
        if self.family == "t5":
            inputs = batch["encoder_tokens"], batch["encoder_segments"] > 0
            return self.model(*inputs, decoder_input_ids=tokens, labels=labels).loss
        return self.model(
            tokens,
            batch["segments"],
            batch["token_types"],
            labels=torch.full_like(tokens, -100).scatter(1, batch["predicted_positions"], labels),
            next_sentence_label=batch["next_sentence"],
        ).loss


def main(peer, folder, steps):
    run, device = Run(folder), "cuda" if torch.cuda.is_available() else "cpu"
    job = run.job()
    dataset = feed.open_data(job, load_tokenizer(str(run.tokenizer_folder)), batch=job.batch).train
    with torch.device(device):
        model = (Gpt if peer == "compiled" else Transformers)(job.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), job.optimizer.learning_rate, fused=True)
    if peer == "compiled":  # block by block, as torchtitan does, so that one compilation serves all
        for block in model.blocks:
            block.compile()
        model.loss = torch.compile(model.loss)

    times = []
    for step in range(1, int(steps) + 1):
        arrays = dataset.read((step - 1) * job.batch, job.batch)
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        batch = {
            name: (x if x.is_floating_point() else x.long()).to(device, non_blocking=True)
            for name, x in batch.items()
        }
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % job.log_every == 0:
            loss.item()
            times.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
    print(json.dumps({"step_seconds": statistics.median(gaps) / job.log_every, "peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
