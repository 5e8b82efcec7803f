import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import wavefit as wf
from support import ROOT, TARGETS, run
from wavefit.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("WAVEFIT_TEST_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[1] < 40e9:
        pytest.skip("the device has less than 40 GB")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), *TARGETS]
)
def place(request):
    """A device, or a simulated target."""
    return request.param


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """The folder of the built C and C++ examples."""
    build = tmp_path_factory.mktemp("examples")
    run("cmake", "-S", ROOT / "examples", "-B", build, f"-DCMAKE_PREFIX_PATH={wf.cmake_prefix()}")
    run("cmake", "--build", build, "--parallel", 2)
    return build


@pytest.fixture
def command(capsys):
    """Runs a line of the `wavefit` command, checks its status, and gives what it printed."""

    def call(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def unchecked_values(monkeypatch):
    """Lets a test pack the scales that only Python refuses, as a caller in C can."""
    monkeypatch.setattr("wavefit._plain_weight.PlainWeight.check_values", lambda _: None)


@pytest.fixture
def hopper():
    if wf.plan("gemm", (1, 1, 1)).arch != "sm_90":
        pytest.skip("the device is not planned for as sm_90")
