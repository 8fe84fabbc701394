"""`qml.device("inspan.qubit")` and `qml.device("inspan.mixed")`."""

import copy
import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pennylane as qml
import torch
from numpy.typing import DTypeLike
from pennylane import CompilePipeline
from pennylane.devices import Device, ExecutionConfig
from pennylane.devices.modifiers import single_tape_support
from pennylane.exceptions import DeviceError, TransformError
from pennylane.math import Interface
from pennylane.tape import QuantumScript
from pennylane.transforms.core import BoundTransform, Transform

from inspan.core.devices import DeviceNames
from inspan.core.out_of_memory import SMALL_BYTES, reports_out_of_memory
from inspan.core.pool import as_team
from inspan.core.team import Team
from inspan.quantum.plugin import compilers, mcm_method, options, preprocess, traced_tapes
from inspan.quantum.plugin.convert.native import NotNativeError
from inspan.quantum.plugin.convert.register import Register
from inspan.quantum.plugin.convert.size_checks import WidthGuard, least_gates
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.plugin.gradients import parameter_shift, routes
from inspan.quantum.plugin.gradients.added_transforms import AddedTransforms
from inspan.quantum.plugin.gradients.adjoint import Derivatives
from inspan.quantum.plugin.gradients.products import MAX_ORDER
from inspan.quantum.plugin.gradients.recording import record, recording_of, run_recorded
from inspan.quantum.plugin.gradients.tracking import DerivativeTracker, tracked
from inspan.quantum.plugin.measure.shots import SampledTape
from inspan.quantum.plugin.options import parse_readout_prob
from inspan.quantum.plugin.torch_capture import refuse_capture, uncompiled
from inspan.quantum.plugin.tracing.trace import active_trace
from inspan.quantum.simulator import Simulator


@tracked
@single_tape_support
class SimulatorDevice(Device):
    """All that the two devices share. They differ only in their `_register`."""

    _debugger: Any = None  # qml.snapshots looks for this name, and sets it while it runs
    _transforms: tuple[BoundTransform, ...] = ()  # such as qml.add_noise, applied to the device

    def __init__(
        self,
        wires: int | Iterable[Hashable] | None = None,
        *,
        devices: Team | DeviceNames | None = None,
        c_dtype: DTypeLike = np.complex128,
        batch_obs: bool | int = True,
        shard: bool | None = None,
        backend: Literal["reference"] | None = None,
        shots: options.ShotsLike = None,
        seed: options.Seed = "global",
        **lightning_options: Any,
    ) -> None:
        options.check_wires(wires)
        if backend not in (None, "reference"):
            raise ValueError(f"Expected backend to be None or 'reference', but got {backend!r}.")
        options.check_lightning_options(self.name, lightning_options)
        if obstacle := compilers.jax_obstacle():
            warnings.warn(f"{obstacle} {compilers.JAX_ADVICE}", stacklevel=2)
        super().__init__(wires=wires, shots=shots)
        dtype, batching = options.parse_dtype(c_dtype), options.parse_batch_obs(batch_obs)
        team = as_team(devices)
        sharding = options.parse_shard(shard, team.size)
        self._simulator = Simulator(team, dtype, batching, backend, sharding)
        self._rng = options.parse_seed(seed)

    @property
    def _register(self) -> Register:
        return Register(self.wires)

    @property
    def c_dtype(self) -> type[np.complexfloating]:
        """The precision of the states: `numpy.complex128` or `numpy.complex64`."""
        return np.complex128 if self._simulator.dtype.itemsize == 16 else np.complex64

    def __getattr__(self, name: str) -> Any:
        # This is the first thing that Catalyst asks of a device.
        if name == "qjit_capabilities" and qml.compiler.active():
            raise compilers.qjit_error()
        return super().__getattr__(name)

    def supports_derivatives(
        self, execution_config: ExecutionConfig | None = None, circuit: QuantumScript | None = None
    ) -> bool:
        if circuit is not None and circuit.shots:
            return False
        if execution_config is None:
            return True
        if execution_config.gradient_method == "best":
            if circuit is not None and mcm_method.prefers_parameter_shift(
                execution_config, circuit
            ):
                return False
            return bool(execution_config.derivative_order <= MAX_ORDER)
        return execution_config.gradient_method in routes.ADJOINT_METHODS

    supports_vjp = supports_jvp = supports_derivatives

    def setup_execution_config(
        self, config: ExecutionConfig | None = None, circuit: QuantumScript | None = None
    ) -> ExecutionConfig:
        """PennyLane calls this twice, the second time on the result of the first."""
        if circuit is None and qml.capture.enabled():
            raise compilers.qjit_error() if qml.compiler.active() else compilers.capture_error()
        config, register = config or ExecutionConfig(), self._register
        if config.interface is not Interface.NUMPY:
            refuse_capture()
        added = None
        if self._transforms:
            config = mcm_method.remembering(config)
            start = preprocess.before_noise(register, defers=False)
            added = AddedTransforms(start, self._transforms)
        if register.mixed and _needs_shifts(config, circuit, added):
            shifts = qml.gradients.param_shift
            config = replace(config, gradient_method=shifts, use_device_jacobian_product=False)
            if not active_trace():
                return config  # The second call adds the guards.
        if active_trace():
            mcm_config = mcm_method.resolve_method(config, circuit, register)
            return traced_tapes.traced_config(replace(config, mcm_config=mcm_config))
        if config.gradient_method in routes.ADJOINT_METHODS:
            changes = routes.choose_route(config, circuit, register.mixed)
        else:
            changes = parameter_shift.guarded(config, circuit, self, self._simulator, register)
            if not isinstance(self._rng, np.random.Generator):
                changes["convert_to_numpy"] = False  # PennyLane's callback would lack the key.
            method = changes.get("gradient_method", config.gradient_method)
            if added and isinstance(method, Transform):
                changes["gradient_method"] = added.guard(method)
        mcm_config = mcm_method.resolve_method(config, circuit, register)
        if mcm_config is not config.mcm_config:
            changes["mcm_config"] = mcm_config
        return replace(config, **changes) if changes else config

    def preprocess_transforms(
        self, execution_config: ExecutionConfig | None = None
    ) -> CompilePipeline:
        config, register = execution_config or ExecutionConfig(), self._register
        transforms = preprocess.pipeline(
            register, self._simulator, config, self._debugger, self._transforms
        )
        if active_trace():
            target = traced_tapes.Target(register, self._simulator, self.tracker, self._next_seed)
            transforms.add_transform(traced_tapes.run_under_trace, target, config)
        elif routes.records(config, bool(self._transforms)):
            framework = routes.framework_of(config)
            transforms.add_transform(record, framework, register, self._simulator, self.tracker)
        return transforms

    @uncompiled
    @reports_out_of_memory
    def execute(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> tuple[Any, ...]:
        config, register = execution_config or ExecutionConfig(), self._register
        for circuit in circuits:  # Reading a template writes out its gates.
            if 16 << (len(circuit.wires) << register.mixed) > SMALL_BYTES:
                guard = WidthGuard(circuit, self._simulator, register.mixed)
                guard.expect(sum(map(least_gates, circuit.operations)))
        # These go first, since any request frees the states that a backward pass would reuse.
        plain = iter(self._execute([c for c in circuits if not recording_of(c)], config))
        if not (traced := list(filter(recording_of, circuits))):
            return tuple(plain)
        tracker = DerivativeTracker(self.tracker, len(circuits), config)
        at_once = routes.wants_jacobian_at_once(config)
        recorded = iter(run_recorded(traced, register, self._simulator, tracker, at_once))
        return tuple(next(recorded if recording_of(c) else plain) for c in circuits)

    @uncompiled
    @reports_out_of_memory
    def execute_and_compute_derivatives(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return Derivatives(self._simulator, circuits, self._register).results_and_jacobians()

    @uncompiled
    @reports_out_of_memory
    def compute_derivatives(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> tuple[Any, ...]:
        return Derivatives(self._simulator, circuits, self._register).results_and_jacobians()[1]

    @uncompiled
    @reports_out_of_memory
    def compute_jvp(
        self,
        circuits: Sequence[QuantumScript],
        tangents: Sequence[Sequence[Any]],
        execution_config: ExecutionConfig | None = None,
    ) -> tuple[Any, ...]:
        return Derivatives(self._simulator, circuits, self._register).jvps(tangents)

    @uncompiled
    @reports_out_of_memory
    def compute_vjp(
        self,
        circuits: Sequence[QuantumScript],
        cotangents: Sequence[Any],
        execution_config: ExecutionConfig | None = None,
    ) -> tuple[Any, ...]:
        interface = (execution_config or ExecutionConfig()).interface
        return Derivatives(self._simulator, circuits, self._register).vjps(cotangents, interface)

    def _execute(
        self, circuits: Sequence[QuantumScript], config: ExecutionConfig
    ) -> tuple[Any, ...]:
        if not circuits:
            return ()
        if isinstance(self._rng, np.random.Generator):
            return self._simulate(config, circuits, self._rng)
        simulate = partial(self._simulate, replace(config, interface=Interface.JAX_JIT))
        return tuple(self._rng.call_back(simulate, circuits, self))

    def _simulate(
        self, config: ExecutionConfig, circuits: Sequence[QuantumScript], rng: np.random.Generator
    ) -> tuple[Any, ...]:
        try:
            tapes, finish = [self._parse(circuit, config, rng) for circuit in circuits], tuple
        except NotNativeError:  # Bare tapes, which Lightning runs without preprocessing too.
            transforms = preprocess.pipeline(self._register, self._simulator, ExecutionConfig())
            circuits, finish = transforms(circuits)
            tapes = [self._parse(circuit, config, rng) for circuit in circuits]
        with torch._C._DisableFuncTorch():  # A transform would wrap the engine's own tensors.
            arrays = self._simulator.evaluate([tape.job for tape in tapes])
        if config.interface is Interface.JAX_JIT:
            arrays = [routes.widened(each) for each in arrays]
        return tuple(finish([tape.results(each) for tape, each in zip(tapes, arrays, strict=True)]))

    def _parse(
        self, circuit: QuantumScript, config: ExecutionConfig, rng: np.random.Generator
    ) -> ParsedTape | SampledTape:
        if not circuit.shots:
            return self._register.parse(circuit)
        sampled = SampledTape(circuit, self.wires, int(rng.integers(2**63)), config)
        sampled.job = self._register.place(sampled.job, circuit)
        return sampled

    def _next_seed(self) -> int:
        if not isinstance(self._rng, np.random.Generator):
            raise DeviceError("A device whose seed is a traced key runs only on JAX's arrays.")
        return int(self._rng.integers(2**63))


class QubitDevice(SimulatorDevice):
    """A state-vector simulator with adjoint gradients, on one device or several.

    Args:
        wires: A count, a list of labels, or None to take them from each circuit.
        devices: Device names or a `Team`. By default those in $INSPAN_DEVICES, else every GPU,
            else the CPU.
        c_dtype: `numpy.complex128` or `numpy.complex64`.
        batch_obs: True spreads observables over the devices, and False keeps them on one. An
            integer spreads them, and caps how many adjoint states a device holds at once.
        shard: True spreads each state over the devices, and False never does. By default that is
            done for a state that fits no single device.
        backend: "reference" runs plain PyTorch in place of the tuned kernels.
        shots: The shots of QNodes that set none. PennyLane prefers `qml.set_shots`.
        seed: For samples: "global" to follow `numpy.random.seed`, None for fresh entropy, or
            anything that `numpy.random.default_rng` takes.
        lightning_options: Those that only choose how Lightning works, such as `mcmc`, are
            accepted and have no effect.

    Example:
        >>> import pennylane as qml
        >>> @qml.qnode(qml.device("inspan.qubit", wires=2))
        ... def circuit(angle):
        ...     qml.RY(angle, 0)
        ...     qml.CNOT([0, 1])
        ...     return qml.expval(qml.Z(1))
        >>> angle = qml.numpy.array(0.5)
        >>> print(f"{circuit(angle):.4f}, with the derivative {qml.grad(circuit)(angle):.4f}")
        0.8776, with the derivative -0.4794
    """

    @property
    def name(self) -> str:
        """The name that `qml.device` takes."""
        return "inspan.qubit"


class MixedDevice(SimulatorDevice):
    """A density-matrix simulator with adjoint gradients, for circuits with noise.

    Args:
        wires: A count, a list of labels, or None to take them from each circuit.
        readout_prob: The chance that each measured bit is reported flipped.
        options: Any other argument of `QubitDevice`.

    Example:
        >>> import pennylane as qml
        >>> @qml.qnode(qml.device("inspan.mixed", wires=1))
        ... def circuit(strength):
        ...     qml.PauliX(0)
        ...     qml.AmplitudeDamping(strength, 0)
        ...     return qml.expval(qml.Z(0))
        >>> strength = qml.numpy.array(0.1)
        >>> print(f"{circuit(strength):.4f}, with the derivative {qml.grad(circuit)(strength):.4f}")
        -0.8000, with the derivative 2.0000
    """

    def __init__(
        self,
        wires: int | Iterable[Hashable] | None = None,
        *,
        readout_prob: float | None = None,
        **options: Any,
    ) -> None:
        self._readout_prob = parse_readout_prob(readout_prob)
        super().__init__(wires, **options)

    @property
    def name(self) -> str:
        """The name that `qml.device` takes."""
        return "inspan.mixed"

    @property
    def _register(self) -> Register:
        return Register(self.wires, mixed=True, readout_prob=self._readout_prob)


def _needs_shifts(
    config: ExecutionConfig, circuit: QuantumScript | None, added: AddedTransforms | None
) -> bool:
    """A density matrix has no second derivatives by the adjoint method."""
    return (
        config.derivative_order > 1
        and config.gradient_method in ("best", "backprop")
        and circuit is not None
        and parameter_shift.has_shift_rules(circuit)
        and not (added and added.add_derivatives(circuit))
    )


@Transform.generic_register
def _transformed(device: SimulatorDevice, transform: Transform, *args: Any, **kwargs: Any) -> Any:
    """PennyLane would put the transform after the device's own, of which the last runs the tape."""
    if transform.expand_transform or transform.is_informative or transform.is_final_transform:
        raise TransformError(f"{transform!r} can transform a QNode, but not a device.")
    args, kwargs = transform.setup_inputs(*args, **kwargs)
    twin = copy.copy(device)
    twin.original_device = device  # as on PennyLane's own transformed devices
    twin._transforms = (*device._transforms, BoundTransform(transform, args, kwargs))
    return twin


@qml.add_noise.register
def _with_noise(node: qml.QNode, *args: Any, **kwargs: Any) -> Any:
    """At the level "device" or "gradient", PennyLane puts the noise after the device's transforms.

    Ours would by then have kept templates whole, or run the tape. So it is shown only their start.
    """
    if not isinstance(device := node.device, SimulatorDevice):
        return qml.add_noise.generic_apply_transform(node, *args, **kwargs)
    node, start = copy.copy(node), preprocess.before_noise(device._register, defers=True)
    node.device = preprocess.PipelineView(device, start)
    noisy = qml.add_noise.generic_apply_transform(node, *args, **kwargs)
    noisy.device = device
    return noisy
