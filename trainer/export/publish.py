"""`trainer export`: all processes hold the weights, and the first writes them."""

from trainer.checkpoint.stored_weights import StoredWeights
from trainer.errors import UserError
from trainer.export.adapter import AdapterExport, peft_tensors, read_adapter
from trainer.export.card import base_model
from trainer.export.destinations import destination
from trainer.export.writer import Export, Tensors, hf_tensors
from trainer.hf.source import Checkpoint
from trainer.inference.session import InferenceSession
from trainer.models.architecture import Architecture
from trainer.training.resolve import OVERRIDES_KEY
from trainer.training.step import Program

_HARMLESS = {"max_positions", "balance_loss"}  # overrides that change no logit


def publish(
    session: InferenceSession,
    output: str,
    dtype: str,
    file_bytes: int,
    overwrite: bool,
    public: bool,
    adapter: bool = False,
) -> str | None:
    """The leader returns the path or the Hub id of the export."""
    assert session.job.model.adapter  # which refuses a family that transformers lacks
    program = session.program({})
    export, converted = (_adapter if adapter else _model)(session, program, dtype)
    target = destination(output, overwrite, public) if session.cluster.is_leader else None
    session.cluster.gather("export")

    def tensors() -> Tensors:
        for name, array in converted:
            session.watchdog.expect(f"converting {name}")
            yield name, array
        session.watchdog.expect("publishing the files")

    if target is None:
        for _ in tensors():
            pass
        return None
    with target.staging() as folder:
        export.write(tensors(), folder, file_bytes, target.title)
    return target.name


def _model(session: InferenceSession, program: Program, dtype: str) -> tuple[Export, Tensors]:
    tensors = hf_tensors(program.architecture, program.rules, session.reader(program))
    return Export(session.source, program.architecture, session.tokenizer, dtype), tensors


def _adapter(session: InferenceSession, program: Program, dtype: str) -> tuple[Export, Tensors]:
    source = session.source
    if not isinstance(source, Checkpoint) or not (job := source.run.job()).lora:
        raise UserError(
            f"{source.name} is not a run that trained with lora.rank, so it has no adapter. "
            "Leave out --adapter to export the whole model."
        )
    if not (origin := source.run.origin()):
        raise UserError(
            f"{source.name} adapted random weights, which nobody else has. Leave out --adapter."
        )
    if not base_model(source):
        session.say(
            f"The adapter belongs on top of {origin}, as it was when the run began. "
            "If that is a run, give peft its export."
        )
    overridden = source.run.required_description().get(OVERRIDES_KEY, {}).keys() - _HARMLESS
    if overridden:
        keys = ", ".join(f"model.{key}" for key in sorted(overridden))
        session.say(
            f"Warning: the run set {keys}, which an adapter cannot record. Give its base model "
            "the same settings, or leave out --adapter."
        )
    architecture = Architecture(program.job.model, job.lora)
    session.watchdog.expect(f"reading {source.name}")
    stored = StoredWeights(source.run, source.step, session.cluster)
    tensors = peft_tensors(architecture, read_adapter(architecture, program.rules, stored))
    return AdapterExport(source, architecture, session.tokenizer, dtype), tensors
