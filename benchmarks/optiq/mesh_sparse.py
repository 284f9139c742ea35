"""Sparse problems whose factor would fill in, against SciPy's matrix-free solvers."""

from benchmarks import comparison
from benchmarks.harness import Row
from benchmarks.optiq import cutest_sparse
from benchmarks.problems import meshes

SECONDS = 10.0


def run(name: str) -> list[Row]:
    return cutest_sparse.compare(meshes.load(name), SECONDS)


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or meshes.NAMES, options.jobs)
    tables = {"Milliseconds": comparison.milliseconds(rows), "Summary": comparison.summary(rows)}
    comparison.report("mesh_sparse", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
