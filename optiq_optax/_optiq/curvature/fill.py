"""What it would cost to factor a pattern, found without paying it."""

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from optiq_optax._optiq.curvature.ldl import LDL

# The cost of a part is taken to grow no faster than this power of its size.
_STEEPEST = 4.0
_FIRST_PART = 512


class Fill:
    """Factors ever larger parts of a pattern, since a part costs less than the whole.

    Attributes:
        whole: The factor of the whole pattern, once that has been reached.
    """

    def __init__(self, upper: scipy.sparse.csc_matrix, usual_budget: float) -> None:
        """The parts grow more slowly as their cost nears `usual_budget`."""
        self.whole: LDL | None = None
        self._upper, self._usual_budget = upper, usual_budget
        self._order = _outwards(upper)
        self._size, self._cost = 0, 0.0

    def within(self, budget: float) -> bool:
        """Whether a factor takes at most `budget` operations. Finding out costs about as much."""
        n = self._order.size
        # At best the cost grows in proportion to the size.
        while self.whole is None and self._cost * n <= budget * self._size:
            growth = np.clip((self._usual_budget / (self._cost + 1)) ** (1 / _STEEPEST), 1.25, 8)
            self._size = min(max(int(self._size * growth), _FIRST_PART), n)
            part = np.sort(self._order[: self._size])
            ldl = LDL(self._upper if self._size == n else self._upper[part][:, part])
            self._cost, self.whole = ldl.operations(), ldl if self._size == n else None
        return self.whole is not None and self._cost <= budget


def _outwards(upper: scipy.sparse.csc_matrix) -> np.ndarray:
    """The variables of each connected part in turn, in order of distance from its first."""
    n, (rows, columns) = upper.shape[0], upper.nonzero()
    parts = csgraph.connected_components(upper, directed=False)[1]
    firsts = np.unique(parts, return_index=True)[1]
    ends = np.append(rows, np.full(firsts.size, n)), np.append(columns, firsts)
    rooted = scipy.sparse.csr_matrix((np.ones(ends[0].size), ends), (n + 1, n + 1))
    order = csgraph.breadth_first_order(rooted, n, directed=False, return_predecessors=False)[1:]
    return order[np.argsort(parts[order], kind="stable")]
