"""The `Evaluator`, which computes gates and circuits on encrypted values."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NoReturn, Self, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from inspan.core.devices import DeviceNames
from inspan.core.out_of_memory import reports_out_of_memory, require_host_memory
from inspan.core.pool import as_team
from inspan.core.progress import counting
from inspan.core.rank_check import RankDigests
from inspan.core.team import Team
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits_and_integers import (
    BitsOrIntegers,
    BoolType,
    EncryptedBits,
    EncryptedIntegers,
    IntegerType,
    Operand,
    array_of,
    shape_of,
)
from inspan.fhe.arrays.context import evaluators
from inspan.fhe.arrays.numpy_methods import Number
from inspan.fhe.arrays.packed import Packed
from inspan.fhe.arrays.storage import SignalList, active
from inspan.fhe.backends import BackendName, select_backend
from inspan.fhe.backends.packing import PackingKey
from inspan.fhe.circuits import operands as circuit_operands
from inspan.fhe.circuits.circuit import Circuit, output_type
from inspan.fhe.circuits.compiler import CircuitGenerator
from inspan.fhe.circuits.execution import execute
from inspan.fhe.keys import CloudKey
from inspan.fhe.runtime import packing
from inspan.fhe.runtime.batch import GateBatch
from inspan.fhe.runtime.rank_check import check_same_call
from inspan.fhe.runtime.scheduler import Scheduler
from inspan.fhe.scheme import gates, glwe
from inspan.fhe.scheme.capacity import USE_FEWER, require_capacity
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import (
    as_array,
    as_bits,
    common_shape,
    common_type,
    constant_bits,
    constant_type,
    width_of,
)
from inspan.fhe.scheme.zeros import Zeros

_INDEX_BYTES = 8


class Evaluator:
    """Computes on encrypted values, with no way to read them.

    Its methods are gates on bits, `run` for circuit files, and `pack` and `unpack`. Inside
    `with evaluator:`, the operators of encrypted bits and integers use it too.

    A gate's operands broadcast as in NumPy, and any of them may be plain. A gate costs one
    bootstrap if its result still depends on two or three encrypted bits, and otherwise none. A
    `mux` of three encrypted operands costs two.

    Args:
        cloud_key: The key from `keygen` or `load`.
        devices: Names of devices, or a `Team`. By default those in $INSPAN_DEVICES, else every GPU,
            else the CPU.
        backend: "reference" for plain PyTorch in place of the tuned kernels.

    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> a, b = secret.encrypt([True, True, False]), secret.encrypt([True, False, False])
    >>> evaluator = fhe.Evaluator(cloud)
    >>> secret.decrypt(evaluator.nand(a, b))
    array([False,  True,  True])
    >>> with evaluator:
    ...     secret.decrypt(a ^ b)
    array([False,  True, False])
    """

    def __init__(
        self,
        cloud_key: CloudKey,
        devices: Team | DeviceNames | None = None,
        *,
        backend: BackendName = None,
    ) -> None:
        if not isinstance(cloud_key, CloudKey):
            raise TypeError(
                f"Expected a cloud key, which keygen returns second, but got "
                f"{type(cloud_key).__name__}."
            )
        if backend not in (None, "reference"):
            raise ValueError(f"Expected the back end None or 'reference', but got {backend!r}.")
        self._identity = cloud_key._identity
        self._zeros = Zeros(cloud_key._evaluation_keys)
        self._team = as_team(devices)
        self._digests = RankDigests(self._team)
        # A secret key may have several cloud keys, which give different ciphertexts.
        self._key_name = self._identity, cloud_key._evaluation_keys.seed
        self._backend_on = lambda device: cloud_key._backend(
            select_backend(device, backend), device
        )
        self._packing_key_on = partial(cloud_key._backend, PackingKey)
        self._scheduler = Scheduler(self._team, self._identity.parameters, self._backend_on)

    def __repr__(self) -> str:
        return f"<Evaluator on {self._team!r}, {self._identity}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An Evaluator cannot be pickled. Pass its cloud key with save() and fhe.load(), which "
            "also take an io.BytesIO, and make an evaluator in each process."
        )

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # its key and its devices never change

    __copy__ = __deepcopy__

    def __enter__(self) -> Self:
        evaluators.set((*evaluators.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = list(evaluators.get())[::-1]
        if self in entered:  # a generator may be closed inside a later block, or another thread
            entered.remove(self)
        evaluators.set(tuple(entered[::-1]))

    @overload
    def constant(self, values: ArrayLike, dtype: BoolType) -> EncryptedBits: ...  # type: ignore[overload-overlap]
    @overload
    def constant(self, values: ArrayLike, dtype: IntegerType) -> EncryptedIntegers: ...
    @overload
    def constant(self, values: int | Sequence[int], dtype: None = None) -> EncryptedBits: ...
    @overload
    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> BitsOrIntegers: ...
    @reports_out_of_memory
    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> BitsOrIntegers:
        """Returns plain values as trivial ciphertexts, which anyone can read.

        Use it to assign plain values to an encrypted array, or to join them with one.

        Args:
            values: Plain bits or integers.
            dtype: `bool` for bits, or an integer type. Without it, the values must be bits, or one
                NumPy integer, which keeps its type unless it is 0 or 1.

        >>> import numpy as np
        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> x = secret.encrypt(np.array([1, 2], np.uint8))
        >>> x[0] = fhe.Evaluator(cloud).constant(5, np.uint8)
        >>> secret.decrypt(x)
        array([5, 2], dtype=uint8)
        """
        shape = as_array(values).shape
        dtype = constant_type(values) if dtype is None else common_type(np.dtype(dtype))
        require_capacity(self._identity.parameters, math.prod(shape) * width_of(dtype))
        return array_of(self._apply("copy", constant_bits(values, dtype))._lwe_list, shape, dtype)

    def copy(self, a: Operand) -> EncryptedBits:
        """Returns the bits `a` in a new array on this evaluator's devices, with no bootstrap."""
        return self._apply("copy", a)

    def not_(self, a: Operand) -> EncryptedBits:
        """Returns not `a`, with no bootstrap."""
        return self._apply("not", a)

    def and_(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns `a` and `b`."""
        return self._apply("and", a, b)

    def nand(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns not (`a` and `b`)."""
        return self._apply("nand", a, b)

    def or_(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns `a` or `b`."""
        return self._apply("or", a, b)

    def nor(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns not (`a` or `b`)."""
        return self._apply("nor", a, b)

    def xor(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns true where `a` and `b` differ."""
        return self._apply("xor", a, b)

    def xnor(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns true where `a` and `b` are equal."""
        return self._apply("xnor", a, b)

    def andny(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns (not `a`) and `b`."""
        return self._apply("andny", a, b)

    def andyn(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns `a` and (not `b`)."""
        return self._apply("andyn", a, b)

    def orny(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns (not `a`) or `b`."""
        return self._apply("orny", a, b)

    def oryn(self, a: Operand, b: Operand) -> EncryptedBits:
        """Returns `a` or (not `b`)."""
        return self._apply("oryn", a, b)

    def mux(self, a: Operand, b: Operand, c: Operand) -> EncryptedBits:
        """Returns `b` where `a` is true, and `c` elsewhere."""
        return self._apply("mux", a, b, c)

    def majority(self, a: Operand, b: Operand, c: Operand) -> EncryptedBits:
        """Returns true where at least two of `a`, `b` and `c` are: a full adder's carry."""
        return self._apply("majority", a, b, c)

    def xor3(self, a: Operand, b: Operand, c: Operand) -> EncryptedBits:
        """Returns true where one or all three of `a`, `b` and `c` are: a full adder's sum."""
        return self._apply("xor3", a, b, c)

    @reports_out_of_memory
    def run(self, circuit: Circuit, *values: Number) -> tuple[BitsOrIntegers, ...]:
        r"""Computes a circuit under encryption, and returns a tuple of its outputs.

        Args:
            circuit: A circuit from `Circuit.load`.
            *values: One value for each input, as `Circuit` describes them. Any may be plain, which
                can save bootstraps.

        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> half_adder = fhe.Circuit.load(b"2 4\n2 1 1\n1 2\n2 1 0 1 2 XOR\n2 1 0 1 3 AND")
        >>> a, b = secret.encrypt(True), secret.encrypt(True)
        >>> (total,) = fhe.Evaluator(cloud).run(half_adder, a, b)
        >>> secret.decrypt(total)  # the lowest bit comes first
        array([False,  True])
        """
        if not isinstance(circuit, Circuit):
            raise TypeError(
                f"Expected a circuit from Circuit.load, but got {type(circuit).__name__}."
            )
        (checked, shape), widths = circuit._inputs(values), circuit.output_widths
        require_capacity(self._identity.parameters, math.prod(shape) * sum(widths))
        operands = circuit._operands(checked)
        outputs, shape = self._compute(circuit._netlist, operands, widths, "the circuit")
        return tuple(
            array_of(lwe_list, (*shape, width) if dtype.kind == "b" else shape, dtype)
            for lwe_list, width, dtype in zip(
                outputs, widths, map(output_type, widths), strict=True
            )
        )

    @reports_out_of_memory
    def pack(self, values: EncryptedArray) -> Packed:
        """Returns encrypted `values` in a form for sending, over 500 times smaller in bulk.

        It takes no bootstrap. `SecretKey.decrypt` reads the result as it is.

        Args:
            values: Encrypted bits or integers.

        >>> import numpy as np
        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> secret.decrypt(fhe.Evaluator(cloud).pack(secret.encrypt(np.int8([-3, 7]))))
        array([-3,  7], dtype=int8)
        """
        if not isinstance(values, EncryptedArray):
            raise TypeError(
                f"Expected encrypted bits or integers to pack, but got {type(values).__name__}."
            )
        if isinstance(values._lwe_list, SignalList):
            raise TypeError("Values made under fhe.jit cannot be packed there. Return them first.")
        self._identity.merged(values._lwe_list.identity, "this evaluator's cloud key")
        glwe.require_capacity(values.parameters, values.size * width_of(values.dtype))
        lwe_list, indices = values._lwe_list, values._flat_indices()
        call = self._key_name, "pack", values.shape, values.dtype
        check_same_call(self._digests, call, [(lwe_list, indices)])
        with counting(f"Packing {len(indices):,} bits", len(indices)) as advance:
            samples = packing.pack(
                lwe_list, indices, self._scheduler, self._packing_key_on, advance
            )
        return Packed(self._identity, samples, values.shape, values.dtype)

    @reports_out_of_memory
    def unpack(self, packed: Packed) -> BitsOrIntegers:
        """Returns `packed` as encrypted bits or integers, at one bootstrap for each bit.

        Args:
            packed: Values from `PublicKey.encrypt`, `pack` or `load`.

        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> evaluator = fhe.Evaluator(cloud)
        >>> a, b = evaluator.unpack(secret.public_key().encrypt([True, False]))
        >>> secret.decrypt(evaluator.xor(a, b))
        array(True)
        """
        if not isinstance(packed, Packed):
            raise TypeError(
                "Expected packed values, from PublicKey.encrypt or pack, but got "
                f"{type(packed).__name__}."
            )
        self._identity.merged(packed._identity, "this evaluator's cloud key")
        count, shards = packed._bit_count, []
        require_capacity(packed.parameters, count)
        call = self._key_name, "unpack", packed.shape, packed.dtype
        check_same_call(self._digests, call, [packed._samples])
        if count:
            batch = packing.UnpackingBatch(
                packed.parameters, count, packed._samples, self._backend_on
            )
            with counting(f"Unpacking {count:,} bits", count) as advance:
                shards = self._scheduler.run(batch, advance)
        return array_of(LweList(self._identity, shards), packed.shape, packed.dtype)

    @reports_out_of_memory
    def _apply(self, gate: str, *operands: Operand) -> EncryptedBits:
        """Checks the operands of one of `gates.GATES`, and computes it as one flat batch."""
        if any(isinstance(each, EncryptedIntegers) for each in operands):
            raise TypeError(
                f"The gate {gate} takes bits, but got encrypted integers. Use their operators, or "
                "fhe.where, inside `with evaluator:`."
            )
        if trace := active.trace:
            return cast(EncryptedBits, trace.admit(self._identity)._apply(gate, *operands))
        shape = common_shape(list(map(shape_of, operands)), gate)
        count, parameters = math.prod(shape), self._identity.parameters
        require_capacity(parameters, count)
        checked = [each if isinstance(each, EncryptedBits) else as_bits(each) for each in operands]
        encrypted = [each for each in checked if isinstance(each, EncryptedBits)]
        for each in encrypted:
            self._identity.merged(each._lwe_list.identity, "this evaluator's cloud key")
        if not count:
            return EncryptedBits._of(LweList(self._identity, []), shape)
        require_host_memory(
            count * _INDEX_BYTES * (len(operands) + 1), f"{count:,} gates", USE_FEWER
        )

        contents = (e if isinstance(e, np.ndarray) else (e._lwe_list, e._indices) for e in checked)
        check_same_call(self._digests, (self._key_name, gate), contents)
        combinations = None
        for plain in (each for each in checked if isinstance(each, np.ndarray)):
            bits = _flattened(plain, shape).astype(np.uint8)
            combinations = bits if combinations is None else 2 * combinations + bits
        kinds = tuple(isinstance(each, EncryptedBits) for each in checked)
        sources = [(each._lwe_list, _flattened(each._indices, shape)) for each in encrypted]
        batch = GateBatch(
            parameters, count, gates.formula_table(gate, kinds, parameters), sources, combinations
        )
        with counting(f"Computing {count:,} {gate.upper()} gates", count) as advance:
            return EncryptedBits._of(
                LweList(self._identity, self._scheduler.run(batch, advance)), shape
            )

    def _compute(
        self,
        generator: CircuitGenerator,
        operands: Sequence[circuit_operands.Operand],
        widths: Sequence[int],
        what: str,
    ) -> tuple[list[LweList], tuple[int, ...]]:
        """Runs a circuit. Returns the ciphertexts of each output, and the shape of the batch."""
        if trace := active.trace:
            return trace.admit(self._identity)._compute(generator, operands, widths, what)  # type: ignore[no-any-return]
        for each in operands:
            if isinstance(each, circuit_operands.Encrypted):
                self._identity.merged(each.lwe_list.identity, "this evaluator's cloud key")
        shape = circuit_operands.batch_shape(operands, what)
        contents = (e if isinstance(e, circuit_operands.Encrypted) else e.array for e in operands)
        check_same_call(self._digests, (self._key_name, generator), contents)
        activity = f"Computing {what} on {math.prod(shape):,} elements"
        return execute(
            generator,
            operands,
            shape,
            widths,
            self._identity,
            self._zeros,
            self._scheduler,
            activity,
        ), shape


def _flattened(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return (array if array.shape == shape else np.broadcast_to(array, shape)).ravel()
