"""The work of a GEMM, as the roofline model counts it."""

Work = tuple[int, int]  # multiply-adds, and elements that are read or written


def work_of(rows: int, inner: int, columns: int) -> Work:
    return rows * inner * columns, (rows + columns) * inner + rows * columns


def is_below(work: Work, limit: Work) -> bool:
    return work[0] < limit[0] and work[1] < limit[1]
