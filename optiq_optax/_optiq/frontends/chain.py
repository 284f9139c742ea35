"""What the other links of an optax chain do, as far as `optiq` can see it.

Earlier links show in how the incoming updates differ from the gradient. Later links show one
update on, in how the parameters' move differs from the step that was asked for.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, select
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.tracing.objective import Layout

# So many updates may bring the parameters neither nearer their target nor to a new low of f.
PATIENCE = 25
# An entry that does not move is asked for this many times the last step, until it is clear that a
# link has frozen it, and not just scaled the step down into rounding.
_GROWTH = 2.0


class ChainState(NamedTuple):
    """What `optiq` remembers of its chain. Vectors are in `ravel_pytree` order.

    Attributes:
        seen: The number of updates that this describes, counted up to 2.
        origin, step, target: The last update's parameters, its output, and where that aimed.
        verdict: The solver's own status there.
        held: The entries that the solver had to leave alone.
        muted, refused: Those that an earlier link has frozen, and a later one.
        has_moved: Those that have ever moved.
        released: Whether leaves that have never had a gradient count as free.
        alive: Whether anything has moved since a later link last froze an entry.
        lowest: The best parameters that an altered step has led to.
        setbacks: The updates since then that came no nearer their target.
    """

    seen: Array
    origin: Array
    step: Array
    target: Array
    verdict: Array
    held: Array
    muted: Array
    refused: Array
    has_moved: Array
    released: Array
    alive: Array
    lowest: Array
    setbacks: Array

    @classmethod
    def blank(cls, x: Array) -> ChainState:
        zero, no, nobody = jnp.int32(0), jnp.array(False), jnp.zeros(x.size, bool)
        running = jnp.int32(Status.RUNNING)
        return cls(zero, x, x, x, running, nobody, nobody, nobody, nobody, no, no, x, zero)


def landing(layout: Layout, x: Array, step: Array) -> Array:
    """Where `optax.apply_updates` takes x. It rounds to each leaf's own dtype."""
    return layout.ravel(jax.tree.map(jnp.add, layout.unravel(x), layout.unravel(step)))


def step_to(problem: Problem, x: Array, target: Array) -> Array:
    """`target - x`, rounded so that adding it to x cannot cross a bound."""
    layout = problem.layout
    if problem.box is None:
        return layout.ravel(layout.unravel(jnp.nan_to_num(target - x)))

    def within(x: Array, target: Array, lower: Array, upper: Array) -> Array:
        step = jnp.nan_to_num(jnp.clip(target, lower, upper) - x)
        ulp = float(jnp.finfo(x.dtype).eps) * jnp.abs(step)
        return step + jnp.where(x + step < lower, ulp, jnp.where(x + step > upper, -ulp, 0))

    return layout.ravel(jax.tree.map(within, *map(layout.unravel, (x, target, *problem.box))))


def _any_in_leaf(layout: Layout, mask: Array) -> Array:
    leaves = jax.tree.leaves(layout.unravel(mask))
    return jnp.concatenate([jnp.full(leaf.size, leaf.any()) for leaf in leaves])


# Earlier links.


def mute(
    layout: Layout, chain: ChainState, incoming: Array, sloped: Array, touched: tuple[bool, ...]
) -> tuple[Array, Array]:
    """The entries that an earlier link has frozen, and those that it may have.

    A zero where f is `sloped` is a link's doing, and so is a leaf of zeros that a link has
    `touched` while it passed others on. Any other leaf of zeros must wait for a gradient to tell.
    """
    sizes = [np.prod(shape, dtype=int) for shape in layout.shapes]
    silent = (incoming == 0) & np.repeat(touched, sizes)
    whole = ~_any_in_leaf(layout, ~silent)
    muted = silent & _any_in_leaf(layout, silent & (sloped | chain.muted))
    if not all(touched):
        muted |= whole
    waiting = whole & ~muted & ~chain.released & ~_any_in_leaf(layout, chain.has_moved)
    return muted, waiting & ~jnp.all(muted | waiting)


def added(incoming: Array, grad: Array, muted: Array, eps: float) -> Array:
    """How far each incoming entry is from any that scaling and clipping `grad` could give."""
    left = jnp.where(muted, 0, grad)
    gain = jnp.clip(jnp.nan_to_num(dot(incoming, left) / dot(left, left)), 1, eps**-0.5)
    nearest = jnp.clip(incoming, jnp.minimum(gain * grad, 0), jnp.maximum(gain * grad, 0))
    excess = jnp.abs(incoming - nearest) - eps**0.5 * jnp.abs(incoming)
    return jnp.where(jnp.all(muted), jnp.abs(grad), excess)


# Later links.


class Move(NamedTuple):
    """What became of the last step.

    Attributes:
        followed: Whether it was applied as it was, frozen entries apart.
        stuck: The entries that it should have moved, and did not.
    """

    followed: Array
    stuck: Array


def observe(layout: Layout, chain: ChainState, x: Array) -> tuple[Move, ChainState]:
    """Take in the parameters `x` that the last step led to."""
    expected, begun = landing(layout, chain.origin, chain.step), chain.seen > 0
    moved = begun & (x != chain.origin)
    stuck = begun & ~moved & (expected != chain.origin)
    followed = ~begun | jnp.all(x == jnp.where(chain.refused, chain.origin, expected))
    refused = (chain.refused & ~moved) | stuck
    return Move(followed, stuck), chain._replace(
        # If nothing would be left to solve for, the step is asked for again.
        refused=refused & ~jnp.all(refused | chain.muted),
        has_moved=chain.has_moved | moved,
        alive=jnp.any(moved) | (chain.alive & ~jnp.any(stuck & ~chain.refused)),
        lowest=jnp.where(begun, chain.lowest, x),
    )


def pursue(
    problem: Problem, chain: ChainState, move: Move, x: Array, held: Array
) -> tuple[Point, ChainState]:
    """The last target, with an infinite value unless a shortened step is still on its way there.

    A clipped step can go uphill, and fresh steps from where it lands can cycle. Keeping each
    target until a lower one is found makes f fall from target to target.
    """
    target = jnp.where(held, x, chain.target)
    before, after = jnp.abs(target - chain.origin), jnp.abs(target - x)
    nearer = jnp.all(held | (after <= before)) & jnp.any(~held & (after < before))
    unknown = Point(target, jnp.full((), jnp.inf, x.dtype), jnp.zeros_like(x))

    def compare() -> tuple[Point, Array, Array]:
        # All on today's f, which may be that of another batch.
        points = jnp.stack([bounds.project(problem.box, at) for at in (target, x, chain.lowest)])
        values, grads = lax.map(problem.objective.value_and_grad, points)
        record = (values[1] < values[2]) | ~lax.is_finite(values[2])
        setbacks = jnp.where(record, 0, jnp.minimum(chain.setbacks + jnp.int32(~nearer), PATIENCE))
        kept = select(nearer, problem.point(points[0], values[0], grads[0]), unknown)
        return kept, jnp.where(record, x, chain.lowest), setbacks

    kept, lowest, setbacks = lax.cond(
        move.followed, lambda: (unknown, chain.lowest, chain.setbacks), compare
    )
    return kept, chain._replace(lowest=lowest, setbacks=setbacks)


def insist(
    problem: Problem, chain: ChainState, move: Move, x: Array, aim: Point
) -> tuple[Array, Array]:
    """The step, and whether every refused entry has refused one too long to be lost in rounding.

    Refused entries are still asked for a short step downhill, to show when they are set free.
    """
    eps, step = problem.eps, aim.x - x
    least = float(np.sqrt(np.finfo(np.float32).tiny))
    longest = eps ** (1 / 3) * jnp.abs(x) + least
    size = jnp.clip(_GROWTH * jnp.abs(chain.step), eps * jnp.abs(x) + least, longest)
    again = jnp.sign(step) * jnp.maximum(jnp.abs(step), size)
    downhill = jnp.where(aim.grad > 0, -size, size)
    target = jnp.where(chain.refused, x + downhill, jnp.where(move.stuck, x + again, aim.x))
    blocked = bounds.project(problem.box, target) != target
    sure = chain.refused & (size == longest)
    # One such entry speaks for a leaf that has never moved.
    sure |= _any_in_leaf(problem.layout, sure) & ~_any_in_leaf(problem.layout, chain.has_moved)
    return step_to(problem, x, target), jnp.all(~chain.refused | sure | blocked)
