"""The three ways in which a trace or a replay stops."""


class GuardError(Exception):
    """A replay met a value or a shape other than the one that the trace was made for."""


class TracedValueError(TypeError):
    """The user's code needs the value of an argument that is traced."""

    def __init__(self, function: str, use: str = "") -> None:
        super().__init__(
            f"{function} needs the value of a traced argument{use and f', for {use}()'}. jit runs "
            "the function once for all values, so it cannot branch or loop on one, index a list "
            "with it, store it in a NumPy array, or pass a tensor to NumPy. If the argument "
            "decides the circuit's structure, name it in static_argnums or static_argnames."
        )


class UnreplayableError(Exception):
    """The call must run as the plain QNode. The message says why."""
