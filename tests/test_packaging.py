"""The library as people outside the checkout get it."""

import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import wavefit as wf
from support import HIP_BUILDS, NATIVE, ROOT, needs_hip_build, run, run_python

pytestmark = pytest.mark.subprocess
PIP = [sys.executable, "-m", "pip"]
MULTIPLY = (
    "import numpy, wavefit as wf; w = numpy.ones((2, 64), 'f')\n"
    "print(wf.__file__, wf.gemm_4bit(w, wf.quantize_4bit(w)).tolist(), wf.backends())"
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
@pytest.mark.skipif("gfx12-generic" not in HIP_BUILDS, reason="it would build the other targets")
def test_the_wheel_has_every_back_end_and_needs_no_compiler_or_driver(tmp_path):
    run(ROOT / "scripts/wheel", tmp_path)
    (wheel,) = tmp_path.glob(f"wavefit-{wf.__version__}-py3-none-manylinux_*.whl")
    assert "built without" not in install_and_multiply(tmp_path, wheel)
    library = tmp_path / "site/wavefit/lib/libwavefit.so.0"
    needed = dict(re.findall(r"(\S+) => (\S+)", run("ldd", library).stdout))
    assert needed.pop("libgomp.so.1").startswith(str(tmp_path))
    [zstd] = (name for name in needed if name.startswith("libzstd"))
    assert needed.pop(zstd).startswith(str(tmp_path))
    assert set(needed) <= {"libc.so.6", "libgcc_s.so.1", "libm.so.6", "libstdc++.so.6"}
    assert all(target.encode() in library.read_bytes() for target in HIP_BUILDS)
    assert library.stat().st_size < 40e6
    assert f"=> {library} " in run("ldd", library.with_name("libwavefit_torch.so")).stdout


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_installs_without_nvcc_and_says_so(tmp_path):
    tools = ("NVCC", "CLANG", "BOOST_CONTEXT", "NVIDIA_SMI", "KFD_NODES")
    no_tools = [f"-Ccmake.define.WAVEFIT_{tool}=OFF" for tool in tools]
    output = install_and_multiply(tmp_path, *no_tools, f"git+{ROOT.as_uri()}")
    assert "built without nvcc" in output


@pytest.mark.parametrize("program", ["multiply_c", "operations_cpp"])
def test_outside_programs_build_with_find_package_and_are_right(examples, device, program):
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert f"correct on {device}" in run(examples / program, **environment).stdout


def test_the_mlp_example_runs_a_checkpoint(examples, device, tmp_path):
    program = examples / "mlp_cpp"
    if not program.exists():
        pytest.skip("nlohmann-json is not installed")
    shapes = {"mlp.gate_proj": (192, 128), "mlp.up_proj": (192, 128), "mlp.down_proj": (128, 192)}
    weights = {name: torch.randn(shape) / 8 for name, shape in shapes.items()}
    weights["post_attention_layernorm"] = torch.rand(128) + 0.5
    entries = {f"model.layers.0.{name}.weight": w.bfloat16() for name, w in weights.items()}
    save_file(entries, tmp_path / "model.safetensors")
    assert "cannot open" in run(program, tmp_path, check=False).stderr
    (tmp_path / "config.json").write_text('{"rms_norm_eps": 0.5}')
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert f"correct on {device}" in run(program, tmp_path, **environment).stdout


def configure(folder, *flags, nvidia=(), amd=(), source=ROOT):
    """On a machine whose drivers list these cards."""
    smi = folder / "nvidia-smi"
    smi.write_text("#!/bin/sh\n" + "".join(f"echo {card}\n" for card in nvidia))
    smi.chmod(0o755)
    for node, version in enumerate([0, *amd]):
        (folder / f"nodes/{node}").mkdir(parents=True)
        (folder / f"nodes/{node}/properties").write_text(f"gfx_target_version {version}\n")
    cards = [f"-DWAVEFIT_NVIDIA_SMI={smi}", f"-DWAVEFIT_KFD_NODES={folder}/nodes"]
    command = ["cmake", "-S", source, "-B", folder / "build", "-GNinja", *cards, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, " ".join((result.stdout + result.stderr).split())


ALL_AMD = "gfx942;gfx950;gfx1100;gfx1201;gfx11-generic;gfx12-generic"


@needs_hip_build
@pytest.mark.skipif(not (NATIVE / "cuda").exists(), reason="the CUDA back end was not built")
@pytest.mark.parametrize(
    ("nvidia", "amd", "built"),
    [
        ([], [], ["80;89;90;100;120", ALL_AMD]),
        (["7.5"], [90010, 100300], ["80;89;90;100;120", ALL_AMD]),
        (["8.9", "12.0", "8.9"], [], ["89;120"]),
        ([], [90402, 110001], ["gfx942;gfx11-generic"]),
    ],
)
def test_a_default_build_is_for_the_cards_that_are_there(tmp_path, nvidia, amd, built):
    nvcc = re.search("WAVEFIT_NVCC:FILEPATH=.*", (NATIVE / "CMakeCache.txt").read_text())[0]
    failed, output = configure(tmp_path, f"-D{nvcc}", nvidia=nvidia, amd=amd)
    assert not failed
    assert re.findall(r"(?:NVIDIA architectures|AMD targets): (\S+)", output) == built


@pytest.mark.parametrize(
    ("cards", "words"),
    [
        ({"nvidia": ["9.0"]}, r"GPU \(90\), but nvcc was not found. Install the CUDA .*CUDA=OFF"),
        ({"amd": [120001]}, r"GPU \(gfx1201\), but clang was not found. Install clang .*HIP=OFF"),
    ],
)
def test_a_card_without_its_compiler_stops_the_build(tmp_path, cards, words):
    failed, output = configure(tmp_path, "-DWAVEFIT_NVCC=OFF", "-DWAVEFIT_CLANG=OFF", **cards)
    assert failed
    assert re.search(words, output)


def test_a_parent_project_gets_an_optimised_library_and_keeps_its_own_settings(tmp_path):
    (tmp_path / "main.cpp").write_text("#include <wavefit/wavefit.h>\nint main() {}\n")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(parent CXX)
        set(CMAKE_CXX_STANDARD 11)
        include(FetchContent)
        FetchContent_Declare(wavefit SOURCE_DIR "{ROOT}")
        FetchContent_MakeAvailable(wavefit)
        add_executable(program main.cpp)
        target_link_libraries(program PRIVATE wavefit::wavefit)
    """)
    flags = ["-DWAVEFIT_CUDA=OFF", "-DWAVEFIT_HIP=OFF", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    assert configure(tmp_path, *flags, nvidia=["9.0"], source=tmp_path)[0] == 0
    listed = json.loads((tmp_path / "build/compile_commands.json").read_text())
    commands = {entry["file"]: entry["command"] for entry in listed}
    own = commands.pop(str(tmp_path / "main.cpp"))
    assert "-std=gnu++11" in own
    assert " -O" not in own
    assert all(" -O3" in command and "-std=c++20" in command for command in commands.values())
    rules = (tmp_path / "build/_deps/wavefit-build/cmake_install.cmake").read_text()
    installed = re.findall(r"^ *file\(INSTALL .* FILES .*/(.*)\"", rules, re.MULTILINE)
    assert installed == ["libwavefit.so.0"]


def test_pkg_config_builds_a_program_that_needs_the_versioned_library(tmp_path):
    (tmp_path / "main.c").write_text(r"""
        #include <stdio.h>
        #include <wavefit/wavefit.h>
        int main(void) {
          printf("%d.%d.%d %s", WAVEFIT_VERSION_MAJOR, WAVEFIT_VERSION_MINOR, WAVEFIT_VERSION_PATCH,
                 wavefit_version());
        }
    """)
    lib = wf.cmake_prefix() / "lib"
    asked = ["--cflags", "--libs", f"wavefit = {wf.__version__}"]
    flags = run("pkg-config", *asked, PKG_CONFIG_PATH=f"{lib}/pkgconfig").stdout.split()
    run("cc", "main.c", *flags, cwd=tmp_path)
    assert "[libwavefit.so.0]" in run("readelf", "-d", tmp_path / "a.out").stdout
    assert run(tmp_path / "a.out", LD_LIBRARY_PATH=str(lib)).stdout.split() == [wf.__version__] * 2
