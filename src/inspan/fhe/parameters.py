"""The parameter sets. The two secure ones are TFHE-rs 1.7's boolean sets, by Zama."""

from dataclasses import dataclass, replace

TORUS_BITS = 32
EIGHTH = 1 << (TORUS_BITS - 3)  # true is this, and false its negative


@dataclass(frozen=True)
class Gadget:
    """A number's top `levels` digits, of `bits` bits each. Level 0 is the most significant."""

    bits: int
    levels: int

    @property
    def base(self) -> int:
        return 1 << self.bits

    @property
    def shifts(self) -> list[int]:
        """The position of each level's lowest bit."""
        return [TORUS_BITS - self.bits * (level + 1) for level in range(self.levels)]

    @property
    def offset(self) -> int:
        """Adding this rounds a number, and leaves each signed digit plus half the base."""
        return sum(self.base // 2 << shift for shift in self.shifts) + (1 << self.shifts[-1] - 1)


@dataclass(frozen=True)
class Parameters:
    """One of TFHE's parameter sets, with binary keys. Deviations are fractions of the torus."""

    name: str
    lwe_dimension: int  # n
    glwe_dimension: int  # k
    polynomial_size: int  # N
    lwe_deviation: float
    glwe_deviation: float
    bootstrap: Gadget
    key_switch: Gadget

    @property
    def lwe_size(self) -> int:
        """An encrypted bit is a mask of n words, then a body."""
        return self.lwe_dimension + 1

    @property
    def glwe_size(self) -> int:
        return self.glwe_dimension + 1

    @property
    def extracted_dimension(self) -> int:
        return self.glwe_dimension * self.polynomial_size


DEFAULT = Parameters(
    name="default",
    lwe_dimension=805,
    glwe_dimension=3,
    polynomial_size=512,
    lwe_deviation=5.8615896642671336e-06,
    glwe_deviation=9.315272083503367e-10,
    bootstrap=Gadget(bits=10, levels=2),
    key_switch=Gadget(bits=3, levels=5),
)
LOW_FAILURE = Parameters(
    name="low-failure",
    lwe_dimension=837,
    glwe_dimension=2,
    polynomial_size=1024,
    lwe_deviation=3.374714376692653e-06,
    glwe_deviation=9.313225746198247e-10,
    bootstrap=Gadget(bits=10, levels=2),
    key_switch=Gadget(bits=3, levels=5),
)
# Anyone can try all its keys. It keeps the default's polynomials, and so runs the same kernels.
INSECURE_FOR_TESTS = replace(DEFAULT, name="insecure-for-tests", lwe_dimension=4)

SETS = {each.name: each for each in (DEFAULT, LOW_FAILURE, INSECURE_FOR_TESTS)}
