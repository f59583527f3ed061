"""Small jobs, compiled by an accelerator's real compiler in the runtime that its stack ships.

One process compiles several jobs, since loading a compiler takes as long as a small job does.
"""

import base64
import json
import os
import re
import sys

# For a process in another runtime. Importing JAX here names this environment's libtpu in the first.
CLEAN = {"TPU_LIBRARY_PATH": None, "XLA_FLAGS": None}
# Models this small spend their time in LLVM and ptxas, which decide nothing that is tested.
_UNTUNED_GPU = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"

SMALL = "model.width=256 model.heads=4 sequence_length=128 eval.every=0"
_SLIDING = "model.kv_heads=2 model.sliding_window=32"
_ALTERNATING = f"{_SLIDING} model.layer_types=[sliding,full]"
MODERN = {
    "gpt_neox": "model.rotary_width=16",
    "mistral": _SLIDING,
    "mixtral": "model.experts=4",
    "qwen2": "",
    "qwen3": "",
    "qwen3_moe": f"{_SLIDING} model.experts=16 model.mlp_width=256",
    "gemma2": _ALTERNATING,
    "gemma3": _ALTERNATING,
}
FAMILIES = {
    **{name: f"model.family={name} {keys}" for name, keys in MODERN.items()},
    **{
        f"{name}-pairs": f"model.family={name} {keys} objective=pairs"
        for name, keys in MODERN.items()
    },
    "gpt2": "",
    "gpt2-pairs": "objective=pairs",
    "gptj": "model.family=gptj model.rotary_width=16",
    "gptj-pairs": "model.family=gptj model.rotary_width=16 objective=pairs",
    "llama": "model.family=llama model.kv_heads=2",
    "llama-pairs": "model.family=llama model.kv_heads=2 objective=pairs",
    "t5": "model.family=t5 objective=pairs",
    "bert": "model.family=bert objective=masked_lm",
}
FAMILIES |= {
    f"{name}-{objective}": f"{FAMILIES[name]} objective={objective}"
    for name in ("gpt2", "gptj", "llama", *MODERN)
    for objective in ("chat", "dpo")
}


def compile_jobs(accelerator, *jobs, slices=1, step="train"):
    """What the compiler made of each job, which is `tiny` with SMALL and its own overrides."""
    from tests.processes import started
    from tests.runtimes import python_for

    command = python_for(accelerator), "-m", "tests.compilers", accelerator, slices, step, *jobs
    flags = _UNTUNED_GPU if accelerator[0] in "ah" else None
    with started(command, [CLEAN | {"XLA_FLAGS": flags}]) as (process,):
        process.ends_with(0, deadline=300 * len(jobs))
        assert "involuntary full rematerialization" not in process.stderr.lower()
        results = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(results) == len(jobs)
    return results


def _compile(target, step, overrides):
    from trainer.check.hlo import Module
    from trainer.config.job import load_job
    from trainer.errors import UserError
    from trainer.parallel.search import choose_layout
    from trainer.training.resolve import resolve_architecture
    from trainer.training.step import Program

    print(f"Compiling {overrides}", file=sys.stderr, flush=True)
    job = resolve_architecture(load_job("tiny", f"{SMALL} {overrides}".split()))
    layout = choose_layout(job, target.accelerator)
    program = Program(job, layout, target.accelerator, target.devices)
    try:
        text = program.compile(lower(program, step), **target.options).as_text()
    except UserError as error:
        return {"mistake": error.message}
    module = Module(text)
    bodies = [base64.b64decode(body) for body in re.findall(r'"body":\s*"([^"]+)"', text)]
    return {
        "microbatches": layout.microbatches,
        "kernels": module.kernel_runs(),
        "collectives": module.collective_bytes(),
        "flops": module.matmul_flops() * layout.devices,
        "float32_matmuls": [bool(re.search("(?i)highest", op.rest)) for op, _ in module.matmuls()],
        "float32_kernels": [b"contract_precision<fp32>" in body for body in bodies],
        "fp8": bool(re.search(r"f8e4m3fn\[", text)),
        "int8": bool(re.search(r"\bs8\[", text)),
        "pipelined_collectives": '"is_pipelined":true' in text,
        "host_memory": "S(5)" in text,
    }


def lower(program, step):
    """The train, eval or sample step, with no weights."""
    if step != "sample":
        return getattr(program, f"lower_{step}_step")()

    from trainer.inference.generation import Generator
    from trainer.inference.options import Sampling

    weights = program.architecture.abstract_weights(program.rules)
    for name, stacked in weights.items():
        if name.startswith("blocks."):
            sharding = program.rules.sharding(*program.architecture.axes[name][1:])
            layer = stacked.update(shape=stacked.shape[1:], sharding=sharding)
            weights[name] = (layer,) * stacked.shape[0]
    return Generator(program, weights, Sampling(max_tokens=8), 257, [256]).lower(16)


if __name__ == "__main__":
    from trainer.check.target import find_target
    from trainer.config import hardware

    name, slices, step, *jobs = sys.argv[1:]
    target = find_target(hardware.accelerator(name, int(slices)))
    assert not target.estimated and os.getenv("TPU_LIBRARY_PATH", sys.prefix).startswith(sys.prefix)
    for overrides in jobs:
        print(json.dumps(_compile(target, step, overrides)), flush=True)
