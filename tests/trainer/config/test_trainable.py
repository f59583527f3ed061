"""The formulas for a job that trains only some weights, against the built model."""

import math
import random

import pytest

from tests import programs
from tests.compilers import FAMILIES
from tests.matrices import sampled
from trainer.check.hlo import Module
from trainer.config import hardware, plugins, trainable
from trainer.config.job import load_job
from trainer.errors import UserError
from trainer.models.architecture import Architecture
from trainer.parallel import memory, search
from trainer.training.resolve import resolve_architecture


@pytest.mark.parametrize("family", plugins.FAMILIES)
def test_the_formulas_name_the_built_matrices_and_count_any_frozen_part(family):
    words = ["model.vocab_size=300", *FAMILIES[family].split()]
    job = resolve_architecture(load_job("tiny", words))
    matrices, built = job.model.spec.matrices(job.model), Architecture(job.model).shapes
    assert matrices.items() <= built.items()
    assert sum(map(math.prod, matrices.values())) > 0.9 * job.model.matrix_parameters
    chance = random.Random(0)
    for _ in range(10):
        frozen = chance.sample(sorted(matrices), chance.randint(1, len(matrices) - 1))
        counted = trainable.count_parameters(job.replace({"freeze": frozen}))
        assert counted.frozen == sum(math.prod(built[name]) for name in frozen)
        assert counted.trainable + counted.frozen == job.model.matrix_parameters


@pytest.mark.parametrize("mesh", ["mesh.fsdp=8", "mesh.fsdp=2 mesh.tensor=2 mesh.stage=2"])
def test_the_estimate_of_a_devices_adapter_is_that_of_its_shards(mesh):
    program = programs.build("model.family=llama", "lora.rank=4", *mesh.split(), devices=8)
    adapter = program.states.trainable(program.states.abstract_weights()).values()
    held = sum(math.prod(like.sharding.shard_shape(like.shape)) for like in adapter)
    assert memory.parameters_held(program.job, program.layout)[0] == held


PARTS = ["lora.rank=8", "freeze=[blocks.mlp,output]", "lora.rank=8 objective=dpo", "objective=dpo"]


@pytest.mark.parametrize("words", sampled(PARTS, PARTS[0]))
def test_the_compiled_step_has_no_matmul_for_a_frozen_gradient(words):
    def flops(*words):
        sizes = "model.family=llama", "model.width=128", "model.vocab_size=1024", "remat=none"
        program = programs.build(*sizes, *words)
        compiled = Module(program.lower_train_step().compile().as_text()).matmul_flops()
        return compiled, program.layout.batch * program.job.flops_per_sequence

    compiled, formula = flops(*words.split())
    # DPO's backward pass computes the logits again, and layer 0's input needs no gradient.
    assert compiled == pytest.approx(formula, rel=0.1 if "dpo" in words else 0.04)


@pytest.mark.parametrize(
    ("recipe", "pod"),
    [("llama-8b-lora", "v3-8"), ("llama-8b-lora", "v6e-4"), ("llama-70b-lora", "v6e-16")],
)
def test_lora_is_estimated_to_fit_where_the_whole_model_does_not(recipe, pod):
    job, accelerator = resolve_architecture(load_job(recipe)), hardware.accelerator(pod)
    layout = search.choose_layout(job, accelerator)
    assert memory.estimated_bytes(job, layout, accelerator) < 0.9 * accelerator.memory
    with pytest.raises(UserError, match="cannot fit"):
        search.require_plausible_fit(job.replace({"lora": None, "objective": "dpo"}), accelerator)
