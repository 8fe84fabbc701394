import pytest

import inspan


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def pool(device):
    return inspan.Pool([device, device])
