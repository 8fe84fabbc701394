"""The noise model. Variances are in squared fractions of the torus, averaged over keys."""

import math
from collections.abc import Iterable, Sequence

from inspan.fhe.parameters import LOW_FAILURE, Gadget, Parameters

_MAX_FAILURE_LOG2, _LOW_FAILURE_LOG2 = -128, -165
# A sum must be safe even if its operands have this much more variance than the model gives them.
# That covers the differences between keys, and what measurements cannot rule out.
HEADROOM = 1.09
_BIAS = 1 / 16  # of a result's deviation
_ASYMPTOTIC = 20.0  # erfc underflows soon after this, and its first term is then within 0.2%


def rotation_variance(parameters: Parameters) -> float:
    """The noise that a blind rotation's n external products leave in the accumulator."""
    gadget = parameters.bootstrap
    terms = parameters.glwe_size * parameters.polynomial_size
    from_key = terms * _digits_power(gadget) * parameters.glwe_deviation**2
    from_rounding = (1 + parameters.extracted_dimension / 2) * _rounding_variance(gadget)
    return parameters.lwe_dimension * (from_key + from_rounding)


def key_switch_variance(parameters: Parameters) -> float:
    gadget = parameters.key_switch
    from_key = _digits_power(gadget) * parameters.lwe_deviation**2
    return parameters.extracted_dimension * (from_key + _rounding_variance(gadget))


def modulus_switch_variance(parameters: Parameters) -> float:
    return (1 + parameters.lwe_dimension / 2) / (48 * parameters.polynomial_size**2)


def output_variance(parameters: Parameters, rotations: int = 1) -> float:
    """The noise of a gate's result. A mux adds two blind rotations before one key switch."""
    return rotations * rotation_variance(parameters) + key_switch_variance(parameters)


def max_bias(parameters: Parameters) -> float:
    """The allowance for the mean error of results, which under one key is the same for all."""
    return _BIAS * math.sqrt(output_variance(parameters))


def zero_variance(parameters: Parameters) -> float:
    """The noise of one of `zeros.Zeros`."""
    return 2 * (parameters.key_switch.base * parameters.lwe_deviation) ** 2


def sum_variance(
    parameters: Parameters, weights: Iterable[int], independent: Sequence[int] = ()
) -> float:
    """The noise of a weighted sum, with a zero added to it.

    For `weights` it assumes the worst case, in which every operand is the same result of a mux, so
    that their errors add up coherently. `independent` has the weights of results of one rotation,
    whose errors are independent of each other and of the rest.
    """
    coherent = sum(map(abs, weights)) ** 2 * output_variance(parameters, rotations=2)
    squares = sum(weight**2 for weight in independent)
    return coherent + squares * output_variance(parameters) + zero_variance(parameters)


def failure_log2(
    parameters: Parameters,
    weights: Iterable[int],
    margin: float,
    independent: Sequence[int] = (),
    headroom: float = 1,
) -> float:
    """Returns log₂ of the chance that noise moves a weighted sum further than `margin`."""
    variance = headroom * sum_variance(parameters, weights, independent)
    variance += modulus_switch_variance(parameters)
    # Rounding to a multiple of 1/2N moves the boundary by half of that.
    margin -= 1 / (4 * parameters.polynomial_size)
    margin -= sum(map(abs, independent)) * max_bias(parameters)
    distance = margin / math.sqrt(2 * variance)
    if distance < _ASYMPTOTIC:
        return math.log2(min(math.erfc(distance), 1.0))
    return -(distance**2) / math.log(2) - math.log2(distance * math.sqrt(math.pi))


def is_safe(
    parameters: Parameters, weights: Iterable[int], margin: float, independent: Sequence[int] = ()
) -> bool:
    """Whether a bootstrap of such a sum fails rarely enough to be used."""
    bound = _LOW_FAILURE_LOG2 if parameters == LOW_FAILURE else _MAX_FAILURE_LOG2
    return failure_log2(parameters, weights, margin, independent, HEADROOM) < bound


def _digits_power(gadget: Gadget) -> float:
    """The expected sum of the squared digits of a uniform word."""
    return gadget.levels * (gadget.base**2 + 2) / 12


def _rounding_variance(gadget: Gadget) -> float:
    """The decomposition's rounding error. It is halved, since half of a key's bits are 0."""
    return 1 / (24 * float(gadget.base) ** (2 * gadget.levels))
