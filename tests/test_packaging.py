"""The library as people outside the checkout get it."""

import re
import sys

import pytest

import wavefit as wf
from support import ROOT, run, run_python

pytestmark = pytest.mark.subprocess
PIP = [sys.executable, "-m", "pip"]
MULTIPLY = (
    "import numpy, wavefit as wf; w = numpy.ones((2, 64), 'f')\n"
    "print(wf.__file__, wf.gemm_4bit(w, wf.quantize_4bit(w)).tolist(), wf.backends()[1].problems)"
)


def install_and_multiply(folder, *arguments):
    run(
        *PIP,
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        folder / "site",
        *arguments,
    )
    output = run_python(MULTIPLY, cwd=folder, PYTHONPATH=str(folder / "site")).stdout
    assert output.startswith(f"{folder}/site/wavefit/__init__.py [[64.0, 64.0], [64.0, 64.0]]")
    return output


@pytest.mark.slow
def test_a_wheel_works_for_any_python_and_needs_no_driver(tmp_path):
    build = (
        f"-Cbuild-dir={ROOT}/build/python"  # that of scripts/setup, so nothing is compiled again
    )
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", build, "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob(f"wavefit-{wf.__version__}-py3-none-*.whl")
    install_and_multiply(tmp_path, wheel)
    library = tmp_path / "site/wavefit/lib/libwavefit.so"
    assert not re.search("cuda|hip|hwy|boost", run("readelf", "-d", library).stdout)
    assert library.stat().st_size < 40e6


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_installs_without_nvcc_and_says_so(tmp_path):
    no_tools = [f"-Ccmake.define.WAVEFIT_{tool}=OFF" for tool in ("NVCC", "CLANG", "BOOST_CONTEXT")]
    output = install_and_multiply(tmp_path, *no_tools, f"git+{ROOT.as_uri()}")
    assert "built without nvcc" in output


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    build = tmp_path_factory.mktemp("examples")
    run("cmake", "-S", ROOT / "examples", "-B", build, f"-DCMAKE_PREFIX_PATH={wf.cmake_prefix()}")
    run("cmake", "--build", build, "--parallel", 2)
    return build


@pytest.mark.parametrize("program", ["multiply_c", "operations_cpp"])
def test_outside_programs_build_with_find_package_and_are_right(examples, device, program):
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert f"correct on {device}" in run(examples / program, **environment).stdout
