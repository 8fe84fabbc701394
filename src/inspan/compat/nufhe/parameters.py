"""nuFHE's settings. They are accepted, and change nothing."""

from typing import Self

from inspan import fhe


class NuFHEParameters:
    """Stands for `fhe.DEFAULT`, or for the parameters of the key that it came from.

    Args:
        transform_type: Kept as an attribute. It changes nothing.
        tlwe_mask_size: Kept as an attribute. It changes nothing.
    """

    def __init__(self, transform_type: str = "NTT", tlwe_mask_size: int = 1) -> None:
        self.transform_type = transform_type
        self.tlwe_mask_size = tlwe_mask_size
        self._native = fhe.DEFAULT

    @classmethod
    def _of(cls, native: fhe.Parameters) -> Self:
        params = cls()
        params._native = native
        return params

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NuFHEParameters) and self._native == other._native

    def __hash__(self) -> int:
        return hash(self._native)


class PerformanceParameters:
    """Accepts nuFHE's tuning hints and ignores them, since Inspan chooses its own kernels.

    Args:
        params: A key's `params`, which is kept as an attribute.
        **hints: Any keywords.
    """

    def __init__(self, params: NuFHEParameters, **hints: object) -> None:
        self.params = params

    def for_device(self, *device: object, **named: object) -> Self:
        """Returns this same object, whatever `device` and `named` are."""
        return self
