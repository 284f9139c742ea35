"""Why a solve ended."""

import enum


class Status(enum.IntEnum):
    """Why a solve ended. Only `CONVERGED` is a success."""

    CONVERGED = 0
    MAX_STEPS = 1
    NONFINITE = 2
    UNBOUNDED = 3
    STALLED = 4
    ASYMPTOTE = 5
    BAD_SPARSITY = 6
    BAD_BOUNDS = 7
    RUNNING = 8
    ILL_CONDITIONED = 9
    BAD_CHAIN = 10
    INFEASIBLE = 11

    @property
    def message(self) -> str:
        """The cause, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "Found a local minimum.",
    Status.MAX_STEPS: (
        "Reached max_steps before a minimum. Raise max_steps, or start again from the returned x."
    ),
    Status.NONFINITE: (
        "The objective or its gradient is NaN or infinite at the start, or wherever the solver "
        "could go next. Start inside the domain, or keep to it with bounds."
    ),
    Status.UNBOUNDED: (
        "The objective is unbounded below: it kept falling as far as the solver could follow. "
        "Check its sign, or add bounds or a penalty."
    ),
    Status.STALLED: (
        "No step lowers the objective, but the point does not pass as a minimum. Look for a kink "
        "or a wrong custom derivative, loosen gtol if it is below rounding, or use float64."
    ),
    Status.ASYMPTOTE: (
        "The objective levels off towards an asymptote, with no minimiser on the way, as in a "
        "logistic fit to separable data. Add bounds or a penalty, or try another start."
    ),
    Status.BAD_SPARSITY: (
        "The sparsity pattern misses entries of the Hessian. Add them, or detect the pattern "
        "with hessian_sparsity."
    ),
    Status.BAD_BOUNDS: "A lower bound is above its upper bound, or a bound is NaN. Check bounds.",
    Status.RUNNING: "The solve has not finished. Take more steps.",
    Status.ILL_CONDITIONED: (
        "The problem is too ill-conditioned for this dtype to locate a minimum, if there is one. "
        "Drop nearly redundant terms, centre the data (a year becomes year - 2000), or use float64."
    ),
    Status.BAD_CHAIN: (
        "Another link of the optax chain adds to the gradient, which optiq cannot follow, or keeps "
        "the parameters from the minimum. Put penalties such as weight decay in value_fn, and let "
        "other links only freeze, clip or shrink."
    ),
    Status.INFEASIBLE: (
        "No point near x meets all the constraints: x is where their violation is least. Look for "
        "constraints or bounds that contradict each other, or try another start."
    ),
}
