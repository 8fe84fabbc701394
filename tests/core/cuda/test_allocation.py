import pytest
import torch

from inspan.core.cuda.allocation import allocator

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(5,), (1, 7), (2, 3, 8)], ids=str)
@pytest.mark.parametrize("several", [False, True])
def test_it_gives_what_empty_gives(monkeypatch, shape, several):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    expected = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if several:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    new = allocator(device, shape, torch.bfloat16)
    first, second = new(), new()
    assert (first.shape, first.stride()) == (expected.shape, expected.stride())
    assert (first.dtype, first.device) == (expected.dtype, expected.device)
    assert first.data_ptr() != second.data_ptr()
    with torch.inference_mode():
        assert new().is_inference()


def test_a_failure_is_torchs_own():
    with pytest.raises(torch.OutOfMemoryError):
        allocator(torch.device("cuda:0"), (1 << 52,), torch.float16)()
