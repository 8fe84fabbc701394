"""A program: a product state, then sweeps and other steps."""

from dataclasses import dataclass

from inspan.core.lazy import cached_property
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.mixed.trailing import NO_CHANNELS, TrailingChannels
from inspan.quantum.compiler.rotations import Rotations
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.compiler.steps import (
    InitialState,
    IrreversibleStep,
    PostselectStep,
    Step,
    is_trainable,
    sweeps_in,
)


@dataclass(frozen=True)
class Program:
    initial: InitialState
    steps: tuple[Step, ...]
    frame: Frame  # after the last step
    first_trainable: int  # the earliest step that a gradient must undo
    angle_count: int
    # The programs of two density matrices, if their product is the initial one. The upper is first.
    halves: tuple["Program", ...] = ()
    trailing: TrailingChannels = NO_CHANNELS  # which the readout accounts for

    @property
    def trainable(self) -> bool:
        return self.initial.trainable or self.first_trainable < len(self.steps)

    @cached_property
    def restored(self) -> list[int]:
        """The steps that cannot be undone, and before which the adjoint pass needs the state."""
        positions, is_needed = [], False
        for position, step in enumerate(self.steps[self.first_trainable :], self.first_trainable):
            is_needed |= is_trainable(step) or isinstance(step, PostselectStep)
            if is_needed and isinstance(step, IrreversibleStep):
                positions.append(position)
                is_needed = False
        return positions

    @cached_property
    def undone_rotations(self) -> Rotations:
        """Those that the adjoint pass goes through, in the order in which they act."""
        sweeps = [each for step in self.steps[self.first_trainable :] for each in sweeps_in(step)]
        parts = [self.initial.rotations] if self.initial.trainable else []
        return Rotations.joined(parts + [sweep.rotations for sweep in sweeps])

    @cached_property
    def angle_sums(self) -> SparseMap:
        """From the derivatives by the θ of those rotations to the derivatives by the angles."""
        return self.undone_rotations.thetas.transposed(self.angle_count)
