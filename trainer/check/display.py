"""The results of `trainer check` and `trainer tune`, as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config.hardware import GIB
from trainer.io.console import table

_UNKNOWN_LENGTH = "unknown: epochs need prepared text, and branch_from needs a step"


def render(facts: dict[str, Any]) -> str:
    memory, needed, available = facts["memory"], facts["bytes_per_device"], facts["device_bytes"]
    traffic = {kind: n for kind, n in (facts["collective_bytes"] or {}).items() if n >= GIB / 200}
    compiled, active = facts["compiled_flops"], facts["active_parameters"]
    trainable = facts["trainable_parameters"]
    cost = f", ${facts['dollars']:,.0f} on demand" if facts["dollars"] else ""
    seconds, parts = facts["predicted_step_seconds"], facts["predicted_parts"]
    shares = [f"{name} {s / seconds:.0%}" for name, s in parts.items() if s >= seconds / 200]
    whole = _UNKNOWN_LENGTH
    if facts["steps"] is not None:
        whole = f"{facts['steps']:,} steps in {facts['hours']:,.1f} hours{cost}"
    cycles = facts["compiler_seconds"] and (
        f"{facts['compiler_seconds']:.3g} s for matmuls and memory, where the prediction has "
        f"{parts['matmuls'] + parts['memory']:.3g} s"
    )
    assumed = f"{facts['step_seconds']:.3g} s per step; {whole}"
    return table(
        {
            "accelerator": f"{facts['accelerator']}, {facts['devices']:,} devices",
            "figures": _source(facts),
            "parameters": facts["parameters"],
            "  active": active if active < facts["parameters"] else None,
            "  trainable": trainable if trainable != facts["parameters"] else None,
            "batch": f"{facts['batch']:,} sequences, {facts['tokens_per_step']:,} tokens",
            "mesh": _mesh(facts),
            "microbatches": f"{facts['microbatches']} of {facts['microbatch']} sequences",
            "remat": _remat(facts),
            "attention": facts["attention"],
            "pipeline bubble": f"{facts['bubble']:.1%}" if facts["bubble"] else None,
            "memory per device": f"{_gib(needed)} of {_gib(available)}",
            "  weights": _gib(memory["weights"]),
            "  optimizer": _gib(memory["optimizer"] or memory["offloaded"])
            + (" on the host" if memory["offloaded"] else ""),
            "  activations": f"{_gib(memory['activations'])}, with gradients and buffers",
            "collectives": ", ".join(f"{kind} {_gib(n)}" for kind, n in traffic.items()) or None,
            "matmuls": compiled and f"{compiled / facts['model_flops']:.2f} x model FLOPs",
            "predicted step": f"{seconds:.3g} s, {facts['predicted_mfu']:.0%} MFU",
            "  of which": ", ".join(shares),
            "  by the compiler": cycles,
            "predicted run": None if facts["mfu_is_assumed"] else whole,
            f"at {facts['mfu']:.0%} MFU": assumed if facts["mfu_is_assumed"] else None,
            "result": _result(facts),
        }
    )


def compare(results: Sequence[dict[str, Any]]) -> str:
    rows = [["accelerator", "memory, GiB", "s per step", "MFU", "hours", "on demand", "layout"]]
    notes: dict[str, None] = {}  # in order, and each once
    for facts in results:
        if not facts["fits"]:
            notes[f"{facts['accelerator']}: {facts.get('error') or _result(facts)}"] = None
            continue
        basis = "follow from --mfu" if facts["mfu_is_assumed"] else "are predictions"
        notes[f"Times and costs {basis}."] = None
        if facts["hours"] is None:
            notes[f"The length of the run is {_UNKNOWN_LENGTH}."] = None
        if facts["estimated"]:
            notes[f"Memory on {facts['accelerator']}: {_source(facts)}"] = None
        rows.append(
            [
                facts["accelerator"],
                f"{facts['bytes_per_device'] / GIB:.1f} of {facts['device_bytes'] / GIB:.0f}",
                f"{facts['step_seconds']:.3g}",
                f"{facts['mfu']:.0%}",
                "" if facts["hours"] is None else f"{facts['hours']:,.1f}",
                f"${facts['dollars']:,.0f}" if facts["dollars"] else "",
                f"{_mesh(facts)}, microbatch {facts['microbatch']}, remat {_remat(facts)}",
            ]
        )
    return "\n".join([*([_columns(rows), ""] if rows[1:] else []), *notes])


def trials(timed: Sequence[dict[str, Any]]) -> str:
    rows = [["s per step", "MFU", "predicted s", "layout"]]
    for trial in timed:
        seconds, mfu, predicted = (
            trial[k] for k in ("step_seconds", "mfu", "predicted_step_seconds")
        )
        measured = f"{seconds:.3g}" if seconds else "out of memory"
        known = f"{mfu:.0%}" if mfu else "", f"{predicted:.3g}" if predicted else ""
        rows.append([measured, *known, trial["layout"]])
    return _columns(rows)


def as_words(overrides: Mapping[str, object]) -> list[str]:
    """As they are typed on a command line."""
    return [f"{k}={'null' if v is None else str(v).lower()}" for k, v in overrides.items()]


def _columns(rows: list[list[str]]) -> str:
    """Without the columns that have nothing under their heading."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _mesh(facts: dict[str, Any]) -> str:
    return " x ".join(f"{axis} {n}" for axis, n in facts["mesh"].items() if n > 1) or "one device"


def _remat(facts: dict[str, Any]) -> str:
    return facts["remat"] + (", offloaded" if facts["offload_activations"] else "")


def _source(facts: dict[str, Any]) -> str:
    if facts["estimated"]:
        extra = "cuda" if facts["platform"] == "gpu" else "tpu"
        return f"ESTIMATES, from virtual CPU devices. The {extra} extra has the real compiler."
    versions = ", ".join(f"{name} {version}" for name, version in facts["compiler"].items())
    return f"from the {facts['platform'].upper()} compiler ({versions})"


def _result(facts: dict[str, Any]) -> str:
    if facts["fits"]:
        return "fits"
    if facts["proposal"]:
        return f"does not fit. It fits with: {' '.join(facts['proposal'])}"
    return "does not fit with any settings tried. Use more devices, or shorter sequences."


def _gib(count: float) -> str:
    return f"{count / GIB:,.2f} GiB"
