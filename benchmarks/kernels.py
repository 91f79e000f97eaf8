"""Each kernel of a sweep on one core, beside the least time that this machine's memory and arithmetic allow.

The limits are NumPy's speed at scanning a large array, and BLAS's at multiplying float32 matrices. A kernel
must read every cache line of its rows, and make one multiply-add for each product.
"""

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import seconds
from benchmarks.report import Figure, parser_for, run_parts
from micefleet.numerics.matrix import Matrix, Packed, aligned

#: Rows, numbers and bits of the headline tables' designs, and the share of rows that a column misses.
DESIGNS = {
    "continuous": (1_000_000, 24, 0, 0.15),
    "mixed": (1_000_000, 16, 32, 0.15),
    "ordinal": (1_000_000, 8, 80, 0.15),
    "wide": (100_000, 208, 0, 0.05),
}
COLUMNS = 12


def machine_limits():
    """Bytes and multiply-adds in a second."""
    scanned, square = np.ones(200_000_000, np.float32), np.ones((2000, 2000), np.float32)
    return scanned.nbytes / seconds(scanned.max, 5), len(square) ** 3 / seconds(
        lambda: square @ square.T.copy(), 5
    )


def lines_read(matrix):
    total = 0
    for part in (matrix.x.numbers, matrix.x.flags):
        touched, starts = np.zeros(part.nbytes // 64 + 1, bool), matrix.rows * np.int64(part.strides[0])
        for offset in {*range(0, part.strides[0], 64), part.strides[0] - 1} if part.size else ():
            touched[(starts + offset) // 64] = True
        total += touched.sum()
    return total


def kernels(options):
    threadpool_limits(1)
    bandwidth, arithmetic = machine_limits()
    yield {"design": f"limits: {bandwidth / 1e9:.0f} GB/s, {arithmetic / 1e9:.0f} G multiply-adds/s"}
    rng = np.random.default_rng(0)
    for name, (rows, numbers, bits, share) in DESIGNS.items():
        x = Packed(aligned((rows, numbers), np.float32), rng.integers(0, 256, (rows, bits // 8), np.uint8))
        x.numbers[:] = rng.standard_normal((rows, 1), np.float32)
        gaps = [rng.random(rows) < share for _ in range(COLUMNS)]
        ones, change, width = np.ones((1, rows), np.float32), np.zeros((1, x.width)), x.width

        def write(m, ones=ones, change=change):
            m.x.write(m.rows, [1], ones[:, : len(m)] * np.float32(rng.random()), change)

        def gradient(m, ones=ones):
            for tile in m.tiles():
                m[tile].weighted_sums(m[tile].scores(ones[:, : m.x.width]))

        work = {
            "cross-products of gaps": (gaps, lambda m: m.gram(precise=False), width**2 / 2),
            "scores of gaps": (gaps, lambda m: m.scores(np.ones((1, m.x.width))), width),
            "write to gaps": (gaps, write, 2 * width),
        }
        if bits:
            seen = [~each for each in gaps]
            work["scores and gradient"] = seen, gradient, 2 * width
            work["Hessian"] = seen, lambda m, w=ones[0]: m.gram(w[: len(m)], precise=False), width**2 / 2
        for kernel, (masks, call, products) in work.items():
            # Other rows each time, as in a sweep, so that little is left in cache.
            matrices = [Matrix(x, np.flatnonzero(mask).astype(np.int32), np.arange(width)) for mask in masks]
            call(matrices[-1])
            count = sum(map(len, matrices))
            taken = seconds(lambda call=call, each=matrices: list(map(call, each)), options.repeats)
            bounds = {
                "memory": 64 * sum(map(lines_read, matrices)) / bandwidth,
                "arithmetic": count * products / arithmetic,
            }
            yield {
                "design": name,
                "kernel": kernel,
                "ns for a row": 1e9 * taken / count,
                "bound by": max(bounds, key=bounds.get),
                "share of the limit": Figure(100 * max(bounds.values()) / taken, "%"),
            }


if __name__ == "__main__":
    parts = {"kernels": kernels}
    run_parts("kernels", parts, parser_for(__doc__, parts))
