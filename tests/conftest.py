import pytest
import torch
import torch._dynamo  # or whichever test needs it first would record its import
from hypothesis import HealthCheck, settings

import torchflops

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def recorded(tmp_path):
    """Records a function, and returns the report."""

    def run(function, **options):
        with torchflops.record(tmp_path / "run.parquet", overwrite=True, **options):
            function()
        return torchflops.analyze(tmp_path / "run.parquet")

    return run
