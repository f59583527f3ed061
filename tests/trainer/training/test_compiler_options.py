import jax
import pytest

from tests.programs import build
from trainer.config import hardware
from trainer.config.job import load_job
from trainer.errors import UserError
from trainer.parallel.layout import Layout
from trainer.training import identity
from trainer.training.compiler_options import compile_with, default_options, job_options


def job(*options):
    return load_job("tiny", [f"compiler_options{option}" for option in options])


@pytest.mark.parametrize("pod", ["v4-8", "v5e-8", "v5p-8", "v6e-8", "tpu7x-8"])
@pytest.mark.parametrize("slices", [1, 2])
def test_only_v5e_fuses_collectives(pod, slices):
    options = default_options(hardware.accelerator(pod, slices), Layout(8, 1))
    assert any("collective_fusion" in name for name in options) == (pod == "v5e-8")


def test_the_users_options_change_remove_and_add():
    given = job(
        ".xla_enable_async_all_gather=false",
        ".xla_tpu_overlap_compute_collective_tc=unset",
        ".xla_tpu_scoped_vmem_limit_kib=98304",
    ).compiler_options
    pod = hardware.accelerator("v6e-8")
    assert job_options(given, default_options(pod, Layout(8, 1)), pod) == {
        "xla_enable_async_all_gather": False,
        "xla_tpu_scoped_vmem_limit_kib": 98304,
    }


def test_values_get_their_types_and_survive_being_stored():
    given = job("={a: true, b: 1, c: 0.5, d: O1}")
    assert job(".a=True", ".b=1", ".c=.5", ".d=O1") == given
    for stored in (given.to_dict(), given.without_defaults()):
        values = load_job(stored).compiler_options.values()
        assert [(type(v), v) for v in values] == [(bool, True), (int, 1), (float, 0.5), (str, "O1")]


def test_no_options_leave_no_trace_and_any_leave_the_run_the_same():
    plain, tuned = load_job("tiny"), job(".a=1")
    assert "compiler_options" not in plain.to_dict()
    assert tuned.replace({"compiler_options.a": None}).to_dict() == plain.to_dict()
    assert identity.of_job(tuned, 16, "bytes") == identity.of_job(plain, 16, "bytes")


@pytest.mark.parametrize("option", ["=--xla_a", ".--xla_a=1", ".a=[1, 2]", ".a.b=1"])
def test_a_malformed_option_gets_an_example(option):
    with pytest.raises(UserError, match="vmem_limit_kib=98304"):
        job(option)


@pytest.mark.parametrize(
    "option", ["xla_no_such=1", "xla_cpu_enable_fast_math=7", "optimization_level=best"]
)
def test_a_refused_option_is_a_mistake(option):
    program = build(f"compiler_options.{option}")
    with pytest.raises(UserError, match=rf"refuses compiler_options\.{option.split('=')[0]}\."):
        program.compile(jax.jit(abs).lower(1.0))


def test_a_job_that_is_tuned_for_a_tpu_compiles_on_a_cpu(capsys):
    program = build("compiler_options.xla_tpu_scoped_vmem_limit_kib=98304")
    assert program.compile(jax.jit(abs).lower(-1.0))(-1.0) == 1
    assert "is for a TPU, and is ignored" in capsys.readouterr().err


@pytest.mark.parametrize(
    "message", ["INTERNAL: a bug", "UNAVAILABLE: xla_a", "RESOURCE_EXHAUSTED: hbm; see xla_a"]
)
def test_other_failures_are_not_blamed_on_the_options(message):
    class Failing:
        def compile(self, options):
            raise jax.errors.JaxRuntimeError(message)

    with pytest.raises(jax.errors.JaxRuntimeError):
        compile_with(Failing(), {"xla_a": 1}, {})


def test_a_failure_that_names_no_option_is_a_mistake_if_our_own_options_compile():
    class Choosy:
        def compile(self, options):
            if options != {"xla_ours": 1}:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of vmem")

    with pytest.raises(UserError, match=r"refuses compiler_options\.xla_a\. "):
        compile_with(Choosy(), {"xla_ours": 1, "xla_a": 1}, {"xla_ours": 1})


def test_a_number_with_an_exponent_is_a_number(tmp_path):
    (tmp_path / "job.yaml").write_text("base: tiny\ncompiler_options: {xla_share: 1.0e-3}\n")
    assert load_job(str(tmp_path / "job.yaml")).compiler_options == {"xla_share": 0.001}
