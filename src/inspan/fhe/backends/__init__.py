"""The back ends, which bootstrap on one device: their protocol, and the choice between them.

Read `reference.py` first. It has each stage of a bootstrap as a short function.
"""

from typing import Literal, Protocol

import torch
from torch import Tensor

from inspan.core.devices import is_nvidia
from inspan.core.forks import importing
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

BackendName = Literal["reference"] | None


class Backend(Protocol):
    """One cloud key on one device. All back ends give the same ciphertexts, bit for bit."""

    bytes_per_rotation: int  # the working memory of one blind rotation and its key switch

    def __init__(self, key: EvaluationKeys, device: torch.device) -> None: ...

    def wave(self) -> int:
        """Returns how many blind rotations fill the calling member's device once."""

    def bootstrap(self, ciphertexts: Tensor) -> Tensor:
        """Bootstraps contiguous int32 LWE ciphertexts [term, count, n + 1] to [count, n + 1].

        A term is true if its phase is positive. A result is the OR of its terms, of which at most
        one may be true: their accumulators are added up, and share one key switch.
        """

    def switch_key(self, accumulators: Tensor) -> Tensor:
        """The last two stages alone, from contiguous int32 [count, k + 1, N] to [count, n + 1]."""


def select_backend(device: torch.device, name: BackendName = None) -> type[Backend]:
    """The fastest back end for `device`, unless `name` is "reference"."""
    if name is None and device.type == "cpu":
        with importing:
            from inspan.fhe.backends.cpu import CpuBackend

        return CpuBackend
    if name is None and is_nvidia(device):
        from inspan.fhe.backends.cuda import CudaBackend

        return CudaBackend
    from inspan.fhe.backends.reference import ReferenceBackend

    return ReferenceBackend
