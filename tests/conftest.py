import pytest
import torch
from harness import NO_GPU, Ranks


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the marks in this hook too
def pytest_collection_modifyitems(config, items):
    """With `-n`, one worker has the ranks, and the other tests are handed out by file.

    So the pools start once, and tests with short timeouts never meet a second pool at work.
    """
    if hasattr(config, "workerinput"):
        for item in items:
            group = "ranks" if "ranks" in item.fixturenames else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request):
    """Runs a test once on the CPU and once on the GPU; `-m gpu` picks the second."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def ranks():
    """Real rank processes, shared by all tests: see `Ranks.run`."""
    pools = Ranks()
    yield pools
    pools.close()
