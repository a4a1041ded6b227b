import pytest
import torch
from harness import NO_GPU, Ranks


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
