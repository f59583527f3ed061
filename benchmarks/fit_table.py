"""Does the automatic layout fit? Asks the TPU compiler, and prints a table.

python benchmarks/fit_table.py [--models 345M,6B] [--pods v3-128,v6e-256]
"""

import argparse
import json
import subprocess
import sys
import time

# Mesh, microbatch and remat are left to the trainer. Validation needs less than a step.
FREE = ["batch=512", "mesh=null", "remat=null", "eval.every=0"]
MODELS = {"345M": "gpt2-345m", "1.3B": "pax-1b", "6B": "gptj-6b", "20B": "pax-20b"}
PODS = ["v3-128", "v4-128", "v5litepod-256"]


def row(model, pod):
    command = [sys.executable, "-m", "trainer", "check", MODELS[model], *FREE]
    began = time.monotonic()
    done = subprocess.run(
        [*command, "--accelerator", pod, "--json"], capture_output=True, text=True
    )
    if not done.stdout:
        sys.exit(done.stderr)
    facts, seconds = json.loads(done.stdout), time.monotonic() - began
    print(f"{model} on {pod}: {seconds:.0f} s with {facts['compiler']}", file=sys.stderr)
    mesh = " x ".join(f"{axis} {n}" for axis, n in facts["mesh"].items() if n > 1)
    return [
        model,
        pod,
        mesh + (", ZeRO-1" if facts["shard_over_replicas"] else ""),
        f"{facts['microbatches']} x {facts['microbatch']}",
        facts["remat"] + (", offloaded" if facts["offload_activations"] else ""),
        f"{facts['bytes_per_device'] / 2**30:.1f} of {facts['device_bytes'] / 2**30:.0f}",
        f"{(facts['compiled_flops'] or 0) / facts['model_flops']:.2f}",
        f"{sum((facts['collective_bytes'] or {}).values()) / 2**30:.1f}",
        "yes" if facts["fits"] else "NO",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--pods", default=",".join(PODS))
    arguments = parser.parse_args()
    columns = "Model|Pod|Mesh|Microbatches|Remat|GiB per device|Matmuls|GiB sent|Fits"
    print(f"| {columns.replace('|', ' | ')} |\n{'|---' * (columns.count('|') + 1)}|")
    for model in arguments.models.split(","):
        for pod in arguments.pods.split(","):
            print(f"| {' | '.join(row(model, pod))} |", flush=True)


if __name__ == "__main__":
    main()
