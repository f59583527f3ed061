"""transformers' own models, as the reference for ours."""

import jax
import numpy as np
import safetensors.numpy
import torch
import transformers

from trainer.config.job import load_job
from trainer.config.jobfile import parse_overrides
from trainer.data.tokenizers import load_tokenizer
from trainer.distributed.cluster import Cluster
from trainer.distributed.placement import Placement
from trainer.hf.source import open_source
from trainer.hf.weights import weight_reader
from trainer.inference.session import InferenceSession
from trainer.objectives import default_objective
from trainer.parallel.mesh import describe_devices
from trainer.parallel.search import choose_layout
from trainer.training.resolve import resolve_architecture
from trainer.training.step import Program

transformers.logging.disable_progress_bar()

# The vocabulary is that of `bytes` and a few more, which is no multiple of our padding.
_COMMON = {"vocab_size": 260, "eos_token_id": 256}
_GPT = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 320, "bos_token_id": 256}
_LAYERS = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
_LAYERS |= {"intermediate_size": 48, "max_position_embeddings": 320}
_T5 = {"num_layers": 2, "d_model": 32, "num_heads": 4, "d_kv": 6, "d_ff": 48}
_T5 |= {"decoder_start_token_id": 0}
_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 4}
_GQA = _LAYERS | {"num_key_value_heads": 2, "head_dim": 12, "bos_token_id": 256}
_SLIDING = _GQA | {"sliding_window": 7}
_QWEN = _SLIDING | {"use_sliding_window": True, "max_window_layers": 1}
_ROUTED = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
# Only eager attention caps its scores. These caps are low enough to matter.
_GEMMA = _SLIDING | {"query_pre_attn_scalar": 3, "attn_implementation": "eager"}
_GEMMA |= {"final_logit_softcapping": 2.0, "pad_token_id": None}
_GEMMA3 = {"num_hidden_layers": 4, "sliding_window_pattern": 3, "rope_local_base_freq": 50.0}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}

SMALL = {
    "gpt2": (transformers.GPT2LMHeadModel, _GPT),
    "gptj": (transformers.GPTJForCausalLM, _GPT | {"rotary_dim": 4}),
    "llama": (transformers.LlamaForCausalLM, _LAYERS | {"num_key_value_heads": 2, "head_dim": 12}),
    "gpt_neox": (transformers.GPTNeoXForCausalLM, _LAYERS | {"rotary_pct": 0.5}),
    "mistral": (transformers.MistralForCausalLM, _SLIDING),
    "mixtral": (transformers.MixtralForCausalLM, _SLIDING | _ROUTED | {"num_local_experts": 4}),
    "qwen2": (transformers.Qwen2ForCausalLM, _QWEN),
    "qwen3": (transformers.Qwen3ForCausalLM, _QWEN),
    "qwen3_moe": (transformers.Qwen3MoeForCausalLM, _GQA | _ROUTED | _QWEN_EXPERTS),
    "gemma2": (transformers.Gemma2ForCausalLM, _GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": (transformers.Gemma3ForCausalLM, _GEMMA | _GEMMA3),
    "t5": (transformers.T5ForConditionalGeneration, _T5),
    "flan": (transformers.T5ForConditionalGeneration, _T5 | _FLAN),
    "bert": (transformers.BertForPreTraining, _LAYERS),
}
# Those with windows, QK norm, soft-capping, partial RoPE or experts.
MODERN = ("gpt_neox", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3")


def small_model(kind, **changes):
    """Random all over: no bias is zero and no scale is one."""
    model_class, keys = SMALL[kind]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**_COMMON | keys | changes)).eval()
    if kind == "flan":  # transformers ties every new T5
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    load_tokenizer("bytes").save(folder)
    return str(folder)


def imported(name, *overrides, devices=1):
    """A program for the model `name`, and its weights."""
    source = open_source(str(name))
    objective = default_objective(source.model)
    job = load_job(
        {"steps": 1, "batch": 4, "sequence_length": 24, "precision": "float32"},
        [f"init_from={name}", f"objective={objective}", *overrides],
    )
    job, used = resolve_architecture(job), jax.devices()[:devices]
    accelerator = describe_devices(used)
    program = Program(job, choose_layout(job, accelerator), accelerator, used)
    read = weight_reader(source, program.architecture, Cluster(Placement()))
    abstract = program.architecture.abstract_weights(program.rules)
    return program, read({name: abstract[name] for name in program.architecture.own_weights})


def session(name, *overrides, devices=1):
    source, changes = open_source(str(name)), parse_overrides(overrides)
    return InferenceSession(source, changes, Cluster(Placement()), jax.devices()[:devices])


def padded_batch(program, text=None):
    """The first row is full, and each later one is shorter. Ids are random, or those of `text`."""
    random, rows = np.random.default_rng(0), program.layout.batch
    shapes, vocab_size = program.objective.shapes(), program.job.model.vocab_size

    def ids(name):
        shape = (rows, *shapes[name][0])
        return random.integers(1, vocab_size, shape) if text is None else np.resize(text, shape)

    def real(name):
        (length,) = shapes[name][0]
        return np.arange(length) < np.linspace(length, length // 3, rows)[:, None]

    batch = {"tokens": ids("tokens") * real("tokens"), "segments": real("tokens")}
    batch |= {"targets": np.roll(ids("targets"), -1), "weights": real("weights")}
    batch["positions"] = np.indices(batch["tokens"].shape)[1]
    if "encoder_tokens" in shapes:
        batch["encoder_segments"] = real("encoder_tokens")
        batch["encoder_tokens"] = ids("encoder_tokens") * real("encoder_tokens")
    if "token_types" in shapes:
        lengths, count = batch["segments"].sum(axis=1), batch["targets"].shape[1]
        batch["token_types"] = batch["positions"] > lengths[:, None] // 2
        batch["predicted_positions"] = [random.choice(n, count, replace=False) for n in lengths]
        batch["next_sentence"], batch["next_sentence_weights"] = np.arange(rows) % 2, np.ones(rows)
    return {name: np.asarray(batch[name], dtype) for name, (_, dtype) in shapes.items()}


def our_logits(program, weights, batch):
    """Those of the tokens that count, then for BERT those of next sentence."""

    def forward(weights, batch):
        model = program.architecture.model(weights)
        hidden, *others = jax.tree.leaves(model(batch, program.context))
        return model.logits(hidden), *others

    logits, *others = jax.device_get(jax.jit(forward)(weights, batch))
    return [logits[batch["weights"] > 0][:, : program.job.model.vocab_size], *others]


def their_logits(model, batch):
    given = {name: torch.from_numpy(array).long() for name, array in batch.items()}
    counted, family = given["weights"] > 0, model.config.model_type
    if family == "bert":
        result = model(given["tokens"], given["segments"], given["token_types"])
        rows = torch.arange(len(counted))[:, None]
        logits = result.prediction_logits[rows, given["predicted_positions"]]
        return [logits[counted], result.seq_relationship_logits]
    if family == "t5":
        inputs = given["encoder_tokens"], given["encoder_segments"], given["tokens"]
        return [model(*inputs, use_cache=False).logits[counted]]
    return [model(given["tokens"], attention_mask=given["weights"]).logits[counted]]


def their_loss(model, batch):
    targets = [batch["targets"][batch["weights"] > 0], batch.get("next_sentence")]
    return sum(
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(target).long())
        for logits, target in zip(their_logits(model, batch), targets, strict=False)
    )


def their_gradients(model, folder):
    """Named as in a checkpoint, which has a tensor for each expert. It overwrites the weights."""
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder)
    return safetensors.numpy.load_file(folder / "model.safetensors")


def logit_pairs(program, weights, model, batch):
    with torch.no_grad():
        ours = map(torch.tensor, our_logits(program, weights, batch))
        return list(zip(ours, their_logits(model, batch), strict=True))


def logit_error(*arguments):
    return max((ours - theirs).abs().max().item() for ours, theirs in logit_pairs(*arguments))


def their_greedy(model, tokenizer, prompt, max_tokens):
    """The prompt's ids, and those that `generate` adds, without the one that ends them."""
    is_t5, ids = model.config.is_encoder_decoder, tokenizer.encode(prompt)
    ids = [*ids, tokenizer.eos_id] if is_t5 else [*tokenizer.start_ids, *ids]
    written = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)),
        do_sample=False,
        max_new_tokens=max_tokens,
        suppress_tokens=list(range(tokenizer.vocab_size, model.config.vocab_size)) or None,
        pad_token_id=0,
    )[0, 1 if is_t5 else len(ids) :].tolist()
    return ids, [token for token in written if token != tokenizer.eos_id]
