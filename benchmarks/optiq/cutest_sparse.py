"""Large sparse CUTEst problems under a time cap, against SciPy's matrix-free solvers."""

import functools

import jax

import optiq_optax as oq
from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.problems import cutest

SECONDS = 3.0
# Chosen by name before any was run: the first of each family with 1,000 to 10,000 variables
# whose definition gives a sparse Hessian.
PROBLEMS = """
    ARWHEAD BDQRTIC BOX BROYDN3DLS BROYDN7D CHAINWOO COSINE CRAGGLVY CURLY10 DIXMAANB DIXON3DQ
    DQDRTIC DQRTIC DRCAV1LQ EDENSCH EG2 ENGVAL1 FLETBV3M FLETCBV2 FLETCHCR FMINSRF2 FREUROTH
    GENHUMPS LIARWHD NONCVXU2 NONDQUAR SBRYBND SROSENBR TOINTGSS WOODS
""".split()  # noqa: SIM905


def run(name: str) -> list[Row]:
    return compare(cutest.load(name), SECONDS)


def optiq_within(seconds: float, problem: comparison.Problem, pattern: oq.Sparsity) -> peers.Solver:
    """One compiled solve, with as many steps as trial runs show to fit in `seconds`."""

    @jax.jit
    def solve(x0: jax.Array, steps: int) -> peers.Outcome:
        return peers.optiq(problem.fun, comparison.GTOL, sparsity=pattern, max_steps=steps)(x0)

    x0, steps = jax.numpy.asarray(problem.x0), 8
    jax.block_until_ready(solve(x0, 1))
    while True:
        outcome, taken = harness.timed(functools.partial(solve, x0, steps))
        fit = max(int(int(outcome.num_steps) * seconds / taken), 1)
        if outcome.status != oq.Status.MAX_STEPS and taken <= seconds:
            return functools.partial(solve, steps=steps)
        if fit < 4 * steps:
            return functools.partial(solve, steps=fit)
        steps *= 4


def compare(problem: comparison.Problem, seconds: float) -> list[Row]:
    solvers = peers.build(
        ["trust-krylov", "L-BFGS-B"], problem.fun, comparison.GTOL, seconds=seconds
    )
    pattern, detection = harness.timed(lambda: oq.hessian_sparsity(problem.fun, problem.x0))
    optiq = optiq_within(seconds, problem, pattern)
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
