import os

import pytest
import torch
from hypothesis import settings

# Workers share the cores, and threads that wait for each other on a busy core are very slow.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    os.environ["OMP_NUM_THREADS"] = str(threads := max(torch.get_num_threads() // workers, 1))
    torch.set_num_threads(threads)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # workers share the GPU


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def fast(device, monkeypatch):
    """A device with the fast path on. On a CPU, each of its kernels runs as its reference."""
    from quantkit.decoding import fast_path
    from quantkit.errors import warn_once

    warn_once.cache_clear()
    if device == "cpu":
        monkeypatch.setattr(fast_path, "is_fast", lambda x: True)
    return device


@pytest.fixture
def traces(monkeypatch):
    """It grows with each decode step that is traced."""
    from quantkit.decoding.step import Step

    seen, trace = [], Step.trace
    monkeypatch.setattr(Step, "trace", lambda *args: seen.append(1) or trace(*args))
    return seen
