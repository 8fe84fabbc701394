import pytest

from tests.conftest import POOLS

MOCK_POOLS = [["cuda:2", "cuda:1", "cuda:3"], ["cuda:1", "cpu", "cuda:2"]]


@pytest.fixture(params=[*POOLS, *(pytest.param(p, id="mock:" + "+".join(p)) for p in MOCK_POOLS)])
def devices(request):
    """The usual pools, and some of mock GPUs. Those must leave alone cuda:0, the current one."""
    if request.param in MOCK_POOLS:
        machine = request.getfixturevalue("mock_gpus")
        machine.forbidden, machine.has_peer_access = {0}, "cpu" not in request.param
    return request.param
