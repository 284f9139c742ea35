"""Large sparse CUTEst problems under a time cap, against SciPy's matrix-free solvers."""

import optiq_optax as oq
from benchmarks import comparison, cutest_problems, harness, peers
from benchmarks.harness import Row

SECONDS = 3.0
# Chosen by name before any was run: the first of each family with 1,000 to 10,000 variables
# whose definition gives a sparse Hessian.
PROBLEMS = """
    ARWHEAD BDQRTIC BOX BROYDN3DLS BROYDN7D CHAINWOO COSINE CRAGGLVY CURLY10 DIXMAANB DIXON3DQ
    DQDRTIC DQRTIC DRCAV1LQ EDENSCH EG2 ENGVAL1 FLETBV3M FLETCBV2 FLETCHCR FMINSRF2 FREUROTH
    GENHUMPS LIARWHD NONCVXU2 NONDQUAR SBRYBND SROSENBR TOINTGSS WOODS
""".split()  # noqa: SIM905


def run(name: str) -> list[Row]:
    return compare(cutest_problems.load(name), SECONDS)


def compare(problem: comparison.Problem, seconds: float) -> list[Row]:
    """OptiQ is run step by step to see how far it gets in the time, and then as one solve."""
    solvers = peers.build(
        ["trust-krylov", "L-BFGS-B"], problem.fun, comparison.GTOL, seconds=seconds
    )
    pattern, detection = harness.timed(lambda: oq.hessian_sparsity(problem.fun, problem.x0))
    solver = oq.OptiQ(gtol=comparison.GTOL, sparsity=pattern, max_steps=10**6)
    optiq = peers.optiq_until(solver, problem.fun, problem.x0, seconds)
    if optiq(problem.x0).status != oq.Status.RUNNING:
        optiq = peers.optiq(problem.fun, comparison.GTOL, sparsity=pattern, max_steps=10**6)
    rows = comparison.compare(problem, {"OptiQ": optiq, **solvers})
    rows[0] |= {"detection": detection, "colours": pattern.num_colours}
    return rows


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or PROBLEMS, options.jobs)
    tables = {"Milliseconds": comparison.milliseconds(rows), "Summary": comparison.summary(rows)}
    comparison.report("cutest_sparse", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
