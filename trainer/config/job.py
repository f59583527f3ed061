"""A job: everything that `trainer run` is told."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from trainer.config import jobfile, plugins, trainable
from trainer.config.compiler_options import CompilerOptions
from trainer.config.data import SYNTHETIC, DataConfig, one_or_many
from trainer.config.dpo import DpoConfig
from trainer.config.evaluation import EvalConfig
from trainer.config.lora import LoraConfig
from trainer.config.mesh import MeshConfig
from trainer.config.model import DROPOUTS, ModelConfig
from trainer.config.optimizer import OptimizerConfig
from trainer.config.overrides import collect_overrides
from trainer.config.schema import Section, validate
from trainer.config.tracking import TrackingConfig
from trainer.errors import UserError, suggestion

MOST_STEPS = 2**31 - 2  # the train state counts steps in int32, and looks one ahead

Remat = Literal["none", "dots", "attention", "attention_output", "full"]


def _tile(size: int) -> int:
    if size < 128 or size & (size - 1):
        raise ValueError(f"attention_tile cannot be {size}. Use a power of two, from 128.")
    return size


_empty_is_off = BeforeValidator(lambda keys: None if keys == {} else keys)
ObjectiveName = Annotated[str, BeforeValidator(lambda x: plugins.checked_name("objective", x))]


class CheckpointConfig(Section):
    every: NonNegativeInt = 500
    """Steps between checkpoints (`save_steps`), or 0 for none. The last step is always saved."""
    minutes: PositiveFloat | None = None
    """Also save when this long has passed since the last checkpoint."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints to keep (`save_total_limit`)."""
    keep_every: PositiveInt | None = None
    """Save at every multiple of this step, and keep those for ever."""


class ProfileConfig(Section):
    start: PositiveInt | None = None
    """The first step to trace for XProf, into `profile/` in the run's folder."""
    steps: PositiveInt = 3
    """How many steps to trace."""


class Job(Section):
    output: str | None = None
    """The run's folder, local or `gs://` (`output_dir`)."""
    steps: PositiveInt | None = None
    """Length of this run (`max_steps`, `train_iters`), whatever `init_from` had trained."""
    samples: PositiveInt | None = None
    """The length in sequences instead (`train_samples`): steps = samples // batch."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data instead (`num_train_epochs`), which may be a fraction."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the order of the data and dropout."""
    objective: ObjectiveName = "next_token"
    """What the model learns: `next_token`, `pairs`, `chat`, `dpo`, `masked_lm` or `module:Name`."""
    objective_options: dict[str, Any] | None = None
    """Settings that an objective of your own declares, as in `objective_options.NAME=VALUE`."""
    z_loss: NonNegativeFloat = 0.0
    """Weight of the squared log of the softmax's denominator in the loss. PaLM used 1e-4."""
    sequence_length: PositiveInt = 1024
    """Tokens per sequence (`seq_length`); for T5, the decoder's."""
    input_length: PositiveInt | None = None
    """Tokens per sequence in T5's encoder (`encoder_seq_length`)."""
    batch: PositiveInt | None = None
    """Sequences per step, over all devices (`global_batch_size`)."""
    batch_per_device: PositiveFloat | None = None
    """The batch as sequences per device, which may be a fraction."""
    tokens_per_batch: PositiveInt | None = None
    """The batch as tokens: sequences = tokens // the longer length."""
    microbatch: PositiveInt | None = None
    """Sequences per data-parallel rank in each gradient-accumulation step (`micro_batch_size`)."""
    precision: Literal["bfloat16", "float16", "float32", "fp8", "int8"] = "bfloat16"
    """Mixed precision's compute type; weights stay float32. 8 bits are for matmuls, over bf16."""
    remat: Remat | None = None
    """Activation checkpointing (`gradient_checkpointing`), from keeping all to block inputs."""
    offload_activations: bool | None = None
    """Keep the activations that `remat` saves in the host's memory. Default: auto."""
    scan_layers: bool | None = None
    """Compile one block in a loop, not each. Default: unrolled only on a single GPU."""
    attention: Literal["auto", "plain"] = "auto"
    """`auto` uses flash attention wherever it applies: cuDNN on a GPU, and Splash on a TPU."""
    attention_tile: Annotated[int, AfterValidator(_tile)] | None = None
    """The largest tile of Splash attention on a TPU (`sa_block_q`). Default: by generation."""
    dropout_rng: Literal["hash", "threefry"] | None = None
    """Where dropout masks come from. Default: the cheaper `hash`, or what the run began with."""
    init_from: str | None = None
    """A model to start from (`model_name_or_path`). A run's own checkpoint takes precedence."""
    branch_from: str | None = None
    """A run's checkpoint to go on from, with its step, optimizer state and place in the data."""
    freeze: Annotated[tuple[str, ...] | None, one_or_many] = None
    """Weights that do not train and have no optimizer state, by name, prefix or glob."""
    frozen_dtype: Literal["float32", "bfloat16"] | None = None
    """The type of frozen weights. Default: `float32`, or `bfloat16` for LoRA in that precision."""
    tokenizer: str = "bytes"
    """A tokenizer's file, folder or Hugging Face id, or `bytes`."""
    log_every: PositiveInt = 10
    """Steps between logged metrics (`logging_steps`, `log_interval`)."""
    hang_seconds: PositiveFloat = 1800
    """End the process when a step, a compilation or a save takes longer than this."""
    compilation_cache: str | None = None
    """Folder or `gs://` path for compiled programs. Default: the user's cache folder."""
    compiler_options: CompilerOptions = None
    """XLA's options by name, laid over the trainer's own. The value `unset` removes one."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    mesh: MeshConfig = MeshConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    profile: ProfileConfig = ProfileConfig()
    tracking: TrackingConfig | None = None
    lora: Annotated[LoraConfig | None, _empty_is_off] = None
    dpo: Annotated[DpoConfig | None, _empty_is_off] = None

    _overrides: dict[str, Any] = PrivateAttr(default_factory=dict)
    _epoch: int = PrivateAttr(default=0)  # in sequences, or 0 until the data has been opened

    @model_validator(mode="after")
    def _has_length_and_batch(self) -> Self:
        if not (self.steps or self.samples or self.epochs):
            raise ValueError("The job has no length. Set steps, samples or epochs.")
        if self.epochs and SYNTHETIC in self.data.train:
            raise ValueError("Synthetic data has no end, and so no epochs. Set steps instead.")
        if not (self.batch or self.batch_per_device or self.tokens_per_batch):
            raise ValueError(
                "The job has no batch. Set batch, batch_per_device or tokens_per_batch."
            )
        may_have_reference = self.objective == "dpo" or self.objective not in plugins.OBJECTIVES
        if self.frozen_dtype and not (self.freeze or self.lora or may_have_reference):
            raise ValueError(
                "frozen_dtype applies to frozen weights. Set freeze or lora.rank, or remove it."
            )
        if self.lora and self.freeze:
            raise ValueError("LoRA freezes the whole model. Remove freeze, and set lora.targets.")
        # Muon is for whole matrices, and Adafactor's steps scale with a weight that starts at zero.
        if self.lora and (name := self.optimizer.name) != "adamw":
            raise ValueError(f"{name} cannot train a LoRA adapter. Set optimizer.name=adamw.")
        if self.dpo and self.objective in plugins.OBJECTIVES.keys() - {"dpo"}:
            raise ValueError("dpo.beta applies to DPO. Set objective=dpo, or dpo=null.")
        if self.data.mask_documents and self.objective == "masked_lm":
            raise ValueError("data.mask_documents does not apply to masked_lm. Remove it.")
        positions = self.model.max_positions
        if positions and positions < self.sequence_length:
            raise ValueError(
                f"sequence_length={self.sequence_length} is beyond the model's {positions} "
                f"positions. Set sequence_length={positions} or less."
            )
        return self

    @property
    def compute_dtype(self) -> str:
        """The type of the activations."""
        return "bfloat16" if self.precision in ("fp8", "int8") else self.precision

    @property
    def compute_bytes(self) -> int:
        """The size of one activation."""
        return 4 if self.compute_dtype == "float32" else 2

    @property
    def frozen_type(self) -> str:
        in_bfloat16 = self.lora and self.compute_dtype == "bfloat16"
        return self.frozen_dtype or ("bfloat16" if in_bfloat16 else "float32")

    @property
    def uses_reference(self) -> bool:
        """Whether the objective compares the model with the one that the run began with."""
        return getattr(plugins.load("objective", self.objective, object), "uses_reference", False)

    @property
    def predictions(self) -> int:
        """The most masked tokens per sequence."""
        return self.data.predictions or -(-self.sequence_length * 20 // 128)

    @property
    def encoder_length(self) -> int:
        """0 for a model that has no encoder of its own."""
        has_encoder = self.model.spec.kind == "encoder_decoder"
        return (self.input_length or self.sequence_length) if has_encoder else 0

    @property
    def tokens_per_sequence(self) -> int:
        """An encoder's tokens count too."""
        return self.sequence_length + self.encoder_length

    @property
    def flops_per_sequence(self) -> int:
        return trainable.flops_per_sequence(self)

    @property
    def branch_step(self) -> int | None:
        """The step that `branch_from` names, if it names one."""
        named = re.search(r"(?:^|/)checkpoints/([0-9]+)/*$", self.branch_from or "")
        return int(named[1]) if named else None

    @property
    def length_key(self) -> str:
        return "epochs" if self.epochs else "steps" if self.steps else "samples"

    @property
    def knows_length(self) -> bool:
        return not self.epochs or bool(self._epoch)

    @property
    def overrides(self) -> dict[str, Any]:
        """With `init_from`, the `model.*` keys that the user gave, as against a recipe."""
        return self._overrides if self.init_from else {}

    def without_overrides(self) -> "Job":
        return validate(Job, self.to_dict())

    def holds_overrides(self) -> bool:
        """False where they suit only the model of `init_from`, and so are not yet in `model`."""
        return not _suits_another_model(self.to_dict()["model"], self.overrides)

    def freezes(self, weight: str) -> bool:
        return any(_covers(pattern, weight) for pattern in self.freeze or ())

    def frozen_among(self, weights: Collection[str]) -> frozenset[str]:
        """Those that `freeze` names."""
        for pattern in self.freeze or ():
            if not any(_covers(pattern, name) for name in weights):
                hint = suggestion(pattern, weights)
                raise UserError(f"freeze={pattern} matches no weight. {hint}")
        found = set(filter(self.freezes, weights))
        if len(found) == len(weights):
            raise UserError("freeze matches every weight, which leaves nothing to train.")
        return frozenset(found)

    def vocab_size(self, of_tokenizer: int) -> int:
        return self.model.vocab_size or of_tokenizer

    def total_steps(self, batch: int) -> int:
        """With `epochs`, this is 0 until `with_epoch` has said how long one is."""
        if self.epochs:  # as a float, 0.29 * 100 is below 29
            return Fraction(str(self.epochs)) * self._epoch // batch
        return self.steps or (self.samples or 0) // batch

    def steps_to_train(self, batch: int) -> int | None:
        """Without those of a branch's parent. None if the job alone does not tell."""
        if (self.branch_from and self.branch_step is None) or not self.knows_length:
            return None
        return self.total_steps(batch) - (self.branch_step or 0)

    def with_epoch(self, sequences: int | None) -> "Job":
        """A copy that knows how many sequences an epoch of its data has."""
        job = self.model_copy()
        job._epoch = (sequences or 0) if self.epochs else 0
        return job

    def with_any_length(self) -> "Job":
        """For compiling or timing a step without the data, on which `epochs` depend."""
        return self.replace({"steps": MOST_STEPS}) if self.epochs else self

    def to_dict(self) -> dict[str, Any]:
        """JSON that `load_job` takes back."""
        return self.model_dump(mode="json", exclude_none=True)

    def without_defaults(self) -> dict[str, Any]:
        """As `to_dict`, but the same in a later release that has more keys."""
        whole = self.to_dict()
        kept = dict(jobfile.flatten(whole))
        for key in list(kept):  # one by one, since a model's family has defaults of its own
            others = {name: value for name, value in kept.items() if name != key}
            with contextlib.suppress(UserError):
                if load_job(others).to_dict() == whole:
                    kept = others
        return jobfile.merge({}, kept)

    def replace(self, changes: Mapping[str, Any]) -> "Job":
        """A copy with these dotted keys changed. None restores a key's default."""
        job = validate(Job, jobfile.merge(self.to_dict(), changes))
        job._overrides, job._epoch = self.overrides, self._epoch
        return job


def load_job(job: str | Mapping[str, Any], overrides: jobfile.Changes = ()) -> Job:
    """Read a recipe, a YAML file or a mapping, then apply `KEY=VALUE` overrides."""
    recipe, layers = jobfile.layers(job)
    layers.append(jobfile.parse_overrides(overrides))
    values = functools.reduce(jobfile.merge, layers, recipe)
    own = collect_overrides(layers) if values.get("init_from") else {}
    if own and _suits_another_model(values.get("model", {}), {}):
        dropouts = {key: value for key, value in values["model"].items() if key in DROPOUTS}
        # The recipe's model stands in until init_from's is read, and must not limit the length.
        values["model"] = recipe.get("model", {}) | dropouts | {"max_positions": None}
    loaded = validate(Job, values)
    loaded._overrides = own
    return loaded


def _covers(pattern: str, weight: str) -> bool:
    return fnmatch.fnmatchcase(f"{weight}.", f"{pattern}.*")


def _suits_another_model(model: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    """Whether each key is known and well formed, and only their combination is wrong."""
    try:
        ModelConfig.model_validate(jobfile.merge(model, changes))
    except ValidationError as error:
        return all(problem["type"] in ("value_error", "missing") for problem in error.errors())
    return False
