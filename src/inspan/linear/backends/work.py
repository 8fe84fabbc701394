"""The work of a GEMM, as the roofline model counts it."""

from typing import NamedTuple


class Work(NamedTuple):
    multiply_adds: int
    elements: int  # that are read or written

    def is_below(self, limit: "Work") -> bool:
        return self.multiply_adds < limit.multiply_adds and self.elements < limit.elements


def work_of(rows: int, inner: int, columns: int) -> Work:
    return Work(rows * inner * columns, (rows + columns) * inner + rows * columns)
