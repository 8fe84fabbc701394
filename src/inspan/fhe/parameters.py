"""The parameter sets. The two secure ones are TFHE-rs 1.7's boolean sets, by Zama."""

from dataclasses import dataclass, replace

TORUS_BITS = 32
# 1/8 of the torus encodes true, and −1/8 encodes false
EIGHTH = 1 << (TORUS_BITS - 3)


@dataclass(frozen=True)
class Gadget:
    """A gadget decomposition into `levels` signed digits of `bits` bits each.

    It keeps only the top bits of a torus word. Level 0 is the most significant digit.
    """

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
        """Adding this rounds a word, and makes each bit field its signed digit plus base/2."""
        return sum(self.base // 2 << shift for shift in self.shifts) + (1 << self.shifts[-1] - 1)


@dataclass(frozen=True)
class Parameters:
    """A TFHE parameter set: `DEFAULT`, `LOW_FAILURE` or `INSECURE_FOR_TESTS`.

    Keys are binary, and the torus is discretised to 32 bits. `keygen` takes no other sets.

    Attributes:
        name: The set's name in files and in the `inspan fhe` command.
        lwe_dimension: n, the length of the LWE key, and the number of CMUXes in a bootstrap.
        glwe_dimension: k, the number of polynomials in the GLWE key.
        polynomial_size: N. Polynomials are taken modulo X^N + 1.
        lwe_deviation: The standard deviation of LWE noise, as a fraction of the torus.
        glwe_deviation: The standard deviation of GLWE noise, as a fraction of the torus.
        bootstrap: The gadget of the bootstrap key. It is internal.
        key_switch: The gadget of the key switch key. It is internal.

    >>> from inspan import fhe
    >>> fhe.DEFAULT.lwe_dimension, fhe.DEFAULT.glwe_dimension, fhe.DEFAULT.polynomial_size
    (805, 3, 512)
    """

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
        """The words of an LWE ciphertext: a mask of n words, and then the body."""
        return self.lwe_dimension + 1

    @property
    def glwe_size(self) -> int:
        """The polynomials of a GLWE ciphertext: a mask of k, and then the body."""
        return self.glwe_dimension + 1

    @property
    def extracted_dimension(self) -> int:
        """The LWE dimension after sample extraction, and before the key switch."""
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
# Its 16 LWE keys can all be tried. It has the default's k and N, and so runs the same kernels.
INSECURE_FOR_TESTS = replace(DEFAULT, name="insecure-for-tests", lwe_dimension=4)

SETS = {each.name: each for each in (DEFAULT, LOW_FAILURE, INSECURE_FOR_TESTS)}
