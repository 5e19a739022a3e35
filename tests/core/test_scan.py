import platform
from pathlib import Path

import numpy as np
import pytest

from tests.core.inputs import draw
from tests.core.kernels import flushing_subnormals
from tests.core.reference import VECTOR_DTYPES, as_float64, dtype_of
from tevent._core import scan
from tevent.exceptions import SMDebugValueError

SUPPORTED = scan.supported_instruction_sets()
PRINT_CHOICE = "import tevent; print(tevent.instruction_set())"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("", SUPPORTED[0]), (" Baseline ", SUPPORTED[-1]), *((name, name) for name in SUPPORTED)],
)
def test_environment_forces_an_instruction_set(run_python, setting, chosen):
    assert run_python(PRINT_CHOICE, env={"TEVENT_ISA": setting}).stdout.strip() == chosen


def test_wrong_instruction_set_fails_the_import_and_lists_the_valid_ones(run_python):
    result = run_python(PRINT_CHOICE, env={"TEVENT_ISA": "avx3"}, check=False)
    assert result.returncode == 1
    assert "TEVENT_ISA='avx3' is not an instruction set of this processor" in result.stderr
    assert f"valid: {', '.join(SUPPORTED)}, baseline" in result.stderr


@pytest.mark.parametrize("name", sorted({"avx512", "avx2", "sse2", "neon"} - {*SUPPORTED}))
def test_instruction_set_of_another_processor_is_refused(name):
    before = scan.instruction_set()
    with pytest.raises(SMDebugValueError, match=name):
        scan.use_instruction_set(name)
    assert scan.instruction_set() == before


def test_every_set_that_the_processor_has_is_offered():
    assert SUPPORTED[-1] == ("sse2" if platform.machine() == "x86_64" else "neon")
    if platform.system() == "Linux":
        flags = set(Path("/proc/cpuinfo").read_text().split())
        needs = {"avx512": {"avx512f", "avx512dq"}, "avx2": {"avx2", "fma", "f16c"}}
        assert SUPPORTED[:-1] == [name for name in needs if needs[name] <= flags]


@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, "complex64"])
def test_widening_keeps_subnormals_in_a_thread_that_flushes_them(rng, dtype):
    kind = {"float16": "half", "float64": "double"}.get(dtype, "single")
    values = draw(rng, f"subnormal_{kind}", dtype, 100)
    with flushing_subnormals():
        widened = scan.widen(values)
    assert widened.any()
    assert np.array_equal(widened, as_float64(values))


@pytest.mark.slow
def test_float8_is_decoded_exactly_after_an_import_that_flushed_subnormals(run_python):
    smallest = np.zeros(1, "u1").view(dtype_of("float8_e8m0fnu"))
    script = """
        import ctypes, sys
        import ml_dtypes, numpy
        ctypes.CDLL(None).fesetenv(bytes.fromhex(sys.argv[1]))
        from tevent._core.scan import summarize
        print(summarize(numpy.zeros(1, "u1").view(ml_dtypes.float8_e8m0fnu))["max"])
    """
    with flushing_subnormals() as environment:
        pass
    assert float(run_python(script, bytes(environment).hex()).stdout) == as_float64(smallest)[0]
