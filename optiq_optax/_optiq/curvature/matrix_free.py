"""The matrix-free form: products with H, and a scale for each variable that is found by probing.

The scales d are such that every row of H_ij / √(d_i d_j) has about unit length. They stand in for
the diagonal, and unlike a probed diagonal they are never negative or drowned by the other entries.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from optiq_optax._optiq.arrays import YES, dot, integer, scrambled
from optiq_optax._optiq.curvature import conjugate
from optiq_optax._optiq.curvature.protocol import Hidden, ridge
from optiq_optax._optiq.tracing.objective import Objective

# The most products that one solve takes.
MOST_PRODUCTS = 2500
# The scales are probed again with one product for so many that the solves have taken,
_PRODUCTS_PER_PROBE = 16
# in rounds of this size,
_FEWEST_PROBES, _MOST_PROBES = 4, 32
# and for as many rounds as change them by more than their noise, up to this.
_MOST_ROUNDS = 4
# The mean size of an entry of a probe.
_MEAN_SIZE = 0.75
# Noise is taken to reach this many of its standard deviations.
_DEVIATIONS = 4.0


class MatrixFree(NamedTuple):
    """H as an operator, behind the `Curvature` protocol.

    Attributes:
        entries: The scales. They are 0 for a row of zeros, and before the first probe.
        credit: How many products the solves have taken since the last probe.
        product: With H. It holds traced values, so it lasts for one trip round the loop.
    """

    entries: Array
    credit: Array
    product: Any = None

    @property
    def complete(self) -> Array:
        return YES

    def entries_at(self, objective: Objective, x: Array) -> Array:
        return self.entries

    def evaluate(
        self, objective: Objective, x: Array, moved: Array, soft: Array
    ) -> tuple[MatrixFree, Array]:
        """It counts products. If any of `soft` is set, the scales are probed whatever the cost."""
        linear = objective.hessian_product(x)

        def product(vector: Array) -> Array:
            result = linear(vector)
            return jnp.where(lax.is_finite(result), result, 0)

        count = jnp.minimum(self.credit // _PRODUCTS_PER_PROBE, _MOST_PROBES) // 2 * 2
        count = jnp.maximum(count, jnp.where(jnp.any(soft), _MOST_PROBES // 2, 0))
        wanted = (moved & (count >= _FEWEST_PROBES)) | jnp.any(soft)
        scales, taken = _equilibrate(product, self.entries, count, wanted, self.credit)
        return MatrixFree(scales, jnp.where(wanted, 0, self.credit), Partial(product)), taken

    def kept(self, products: Array) -> MatrixFree:
        """What is left for the next trip, after solves that took so many `products`."""
        return MatrixFree(self.entries, self.credit + products)

    def diagonal(self) -> Array:
        return self.entries

    def multiply(self, vector: Array) -> Array:
        return self.product(vector)

    def magnitude(self, vector: Array) -> Array:
        """Which variables share a row is not known, so each is taken to meet a typical one."""
        root = lax.sqrt(self.entries)
        own = root * vector
        return root * (own + lax.sqrt(dot(own, own) / own.size))

    def resolves(self, block: Array) -> Array:
        return YES

    def system(
        self, block: Array, shift: Array, weights: Array
    ) -> tuple[Callable[[Array], Array], Array]:
        """The first two arguments of `conjugate.solve`. `weights` are scales that are not 0."""
        inverse = jnp.where(block, 1 / (weights + shift), 0)
        return lambda vector: self.product(vector) + shift * vector, inverse

    def factor(self, block: Array, shift: Array) -> Solver:
        return Solver(self, block, shift + ridge(self.entries))

    def empty_factor(self) -> Any:
        """A step keeps only the fall that it predicts."""
        return self.entries.dtype.type(0)

    def hidden(self) -> Hidden:
        return Hidden()

    def matrix(self) -> None:
        return None


class Solver(NamedTuple):
    """Solves to rounding, for derivatives. The result is NaN if the iteration fails."""

    curvature: MatrixFree
    block: Array
    shift: Array

    @property
    def ok(self) -> Array:
        return YES

    def solve(self, rhs: Array) -> Array:
        system = self.curvature.system(self.block, self.shift, self.curvature.entries)
        tolerance = float(jnp.finfo(rhs.dtype).eps) ** 0.75
        last, solved = conjugate.solve(*system, rhs, tolerance, 8 * MOST_PRODUCTS)
        return jnp.where(solved, last.solution, jnp.nan)


class MatrixFreeForm(NamedTuple):
    """The `Form` of `MatrixFree`."""

    def blank(self, x: Array, xp: Any) -> MatrixFree:
        return MatrixFree(xp.zeros_like(x), xp.int32(_PRODUCTS_PER_PROBE * _FEWEST_PROBES))

    def spare_gradients(self, n: int) -> tuple[int, int]:
        return 0, 0


def _equilibrate(
    product: Callable[[Array], Array], scales: Array, count: Array, wanted: Array, salt: Array
) -> tuple[Array, Array]:
    """Better scales from rounds of `count` probes, and the number of probes.

    For a random z, the mean size of (H (z / √d))_i / √d_i is about the length of a scaled row.
    Multiplying d_i by that length is Ruiz's iteration, which Bradley and Murray made
    stochastic. The two halves of the probes show the noise.
    """

    def probe_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scales, taken, _ = carry
        largest = jnp.max(scales)
        scales = jnp.where(scales > 0, scales, jnp.where(largest > 0, largest, 1))
        root = lax.rsqrt(scales)

        def seed(index: Array | int) -> Array:
            return scrambled(root, 1 + salt + taken + index) * root

        def probe(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            vector, first, second = carry
            return seed(index + 1), second + jnp.abs(product(vector) * root), first

        zeros = jnp.zeros_like(root)
        halves = lax.fori_loop(0, count, probe, (seed(0), zeros, zeros))[1:]
        length = (halves[0] + halves[1]) / (_MEAN_SIZE * count.astype(root.dtype))
        used = (halves[0] > 0) & (halves[1] > 0)

        def mean(values: Array) -> Array:
            return jnp.sum(jnp.where(used, values, 0)) / jnp.maximum(
                jnp.sum(used, dtype=root.dtype), 1
            )

        def variance(values: Array) -> Array:
            return mean((values - mean(values)) ** 2)

        noise, change = variance(jnp.log(halves[0] / halves[1])) / 4, jnp.log(length)
        logs = jnp.log(scales) + change
        # Noise would scatter the clustered eigenvalues of a problem that is well scaled already.
        # So the scales are drawn towards their mean, as far as noise explains their spread.
        share, most = jnp.fmin(noise / variance(logs), 1), _DEVIATIONS * lax.sqrt(noise)
        logs -= jnp.clip(share * (logs - mean(logs)), -most, most)
        again = variance(change) > 4 * noise + 0.25
        return jnp.where(length > 0, jnp.exp(logs), 0), taken + count, again

    def going(carry: tuple[Array, Array, Array]) -> Array:
        return carry[2] & (carry[1] < _MOST_ROUNDS * count)

    return lax.while_loop(going, probe_round, (scales, integer(0), wanted))[:2]
