"""`precision=float32` asks for it in every matmul. test_compilers.py asks the compilers too."""

import re

import pytest

from tests.compilers import lower
from tests.programs import build


def precisions(step, *overrides):
    program = build("model.layers=1", "microbatch=8", "remat=full", *overrides)
    matmuls = re.findall(r"stablehlo\.dot_general.*", lower(program, step).as_text())
    return {"precision = [HIGHEST, HIGHEST]" in line for line in matmuls}


@pytest.mark.parametrize("step", ["train", "eval", "sample"])
def test_float32_and_no_other_precision_is_exact(step):
    assert precisions(step) == {True}
    assert precisions(step, "precision=bfloat16") == {False}
