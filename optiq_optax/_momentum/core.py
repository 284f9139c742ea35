"""The update both variants share: measure some sums, let the rule choose beta, take Adam's step."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from optiq_optax._momentum import arithmetic, window
from optiq_optax._momentum.arithmetic import abs_sq, sqrt, times, weighted
from optiq_optax._momentum.stats import MomentumStats
from optiq_optax._momentum.sums import AxisName, Terms, tree_size, tree_sums


class MomentumState(NamedTuple):
    """The state of both variants. Every tree in it is split across devices like the parameters."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    previous_grad: optax.Updates | None  # None when the window holds it at full precision.
    previous_params: optax.Params | None  # None when the rule does not use it.
    window: window.WindowState | None  # None without a variance term.
    memory: Any  # The rule's own scalars.
    stats: MomentumStats


class Hyperparameters(NamedTuple):
    """The numbers that may be traced or scheduled."""

    b1: Any
    b2: Any
    one_minus_b2: Any  # Subtracted before rounding to float32, as in `optax.adam`.
    eps: Any
    eps_root: Any
    curvature_sensitivity: Any
    variance_sensitivity: Any
    restart_threshold: Any
    restart_factor: Any


class Leaf(NamedTuple):
    """What a rule may measure in one leaf."""

    grad: jax.Array
    previous_grad: jax.Array
    mu: jax.Array
    step: Any  # The change in the parameter since the last call, if the rule needs parameters.


class Signals(NamedTuple):
    """What a step measured over all coordinates."""

    t: jax.Array  # The step, from 1, as a float.
    size: float  # The number of coordinates.
    sums: Terms
    variance: jax.Array  # In the window, averaged over coordinates.


class Decision(NamedTuple):
    """A rule's choice: `mu = beta * retained * mu + (1 - beta) * grad`, used as `mu / mass`."""

    beta: jax.Array
    retained: jax.Array
    mass: jax.Array
    restarted: jax.Array
    curvature: jax.Array
    variance: jax.Array
    memory: Any


class Rule(Protocol):
    """How a variant turns sums over all coordinates into a momentum coefficient."""

    needs_params: ClassVar[bool]

    def init(self, dtype: Any) -> Any:
        """The rule's scalars before the first step."""

    def terms(self, leaf: Leaf) -> Terms:
        """The arrays whose sums `decide` receives."""

    def decide(self, signals: Signals, memory: Any, hyper: Hyperparameters) -> Decision:
        """This step's choice."""


def damped(curvature: jax.Array, variance: jax.Array, hyper: Hyperparameters) -> jax.Array:
    """The momentum coefficient; 0 if a signal in use has overflowed."""
    damping = weighted(hyper.curvature_sensitivity, curvature)
    damping += weighted(hyper.variance_sensitivity, variance)
    return arithmetic.ratio(hyper.b1, 1 + damping, otherwise=0)


@dataclasses.dataclass(frozen=True)
class Momentum:
    """A rule with its settings, as the two functions of a gradient transformation."""

    rule: Rule
    hyper: Hyperparameters
    window_size: Any
    history_dtype: Any
    axis_name: AxisName

    def init(self, params: optax.Params) -> MomentumState:
        # Fresh buffers each time, since a donated state must not alias itself.
        def zeros() -> optax.Updates:
            return jax.tree.map(arithmetic.zeros_like, params)

        mu = zeros()
        dtype = max(
            map(arithmetic.real_dtype, jax.tree.leaves(mu)),
            key=lambda dtype: dtype.itemsize,
            default=jnp.float32,
        )
        sensitivity = self.hyper.variance_sensitivity
        has_window = not (isinstance(sensitivity, int | float) and sensitivity == 0)
        has_window = has_window and int(self.window_size) > 1
        return MomentumState(
            count=jnp.zeros((), jnp.int32),
            mu=mu,
            nu=jax.tree.map(jnp.real, zeros()),
            previous_grad=None if has_window and self.history_dtype is None else zeros(),
            previous_params=zeros() if self.rule.needs_params else None,
            window=(
                window.init(zeros(), int(self.window_size), self.history_dtype, dtype)
                if has_window
                else None
            ),
            memory=self.rule.init(dtype),
            stats=MomentumStats(*(jnp.zeros((), d) for d in (dtype, dtype, dtype, jnp.int32))),
        )

    def update(
        self,
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, MomentumState]:
        del extra_args
        if self.rule.needs_params and params is None:
            raise ValueError(
                "adaptive_momentum needs `params` to estimate curvature: call "
                "`update(grads, state, params)`, or use `scale_free_momentum`, which needs none."
            )
        params = params if self.rule.needs_params else None
        return _update(self.rule, self.axis_name, self.hyper, updates, state, params)


# Compiled here so that a loop without `jit` does not compile the window's loop at every step.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    rule: Rule,
    axis_name: AxisName,
    hyper: Hyperparameters,
    updates: optax.Updates,
    state: MomentumState,
    params: optax.Params | None,
) -> tuple[optax.Updates, MomentumState]:
    """Unpacks the trees for `_step`, which sees only lists of non-empty arrays."""
    structure: Any = jax.tree.structure(state.mu)
    active = [index for index, mu in enumerate(jax.tree.leaves(state.mu)) if mu.size]

    def unpack(tree: Any) -> list[Any]:
        leaves = structure.flatten_up_to(tree)
        return [leaves[index] for index in active]

    def repack(tree: Any, leaves: list[Any]) -> Any:
        changed = dict(zip(active, leaves, strict=True))
        return structure.unflatten(
            changed.get(index, leaf) for index, leaf in enumerate(structure.flatten_up_to(tree))
        )

    def like_state(name: str, tree: Any) -> list[jax.Array]:
        return unpack(jax.tree.map_with_path(functools.partial(_cast, name), state.mu, tree))

    grads = like_state("gradient", updates)
    if not active:
        return updates, state._replace(count=optax.safe_increment(state.count))
    # `inject_hyperparams` hands over numbers in the parameters' dtype, which may be complex.
    hyper = jax.tree.map(lambda x: jnp.real(x).astype(state.stats.beta.dtype), hyper)
    flat_params = like_state("parameter", params) if rule.needs_params else None
    directions, new = _step(rule, axis_name, hyper, grads, _map_trees(unpack, state), flat_params)
    outputs = [
        None if grad is None else direction.astype(jnp.result_type(grad, 1.0))
        for direction, grad in zip(directions, unpack(updates), strict=True)
    ]
    return repack(updates, outputs), _map_trees(lambda x, like: repack(like, x), new, state)


def _cast(name: str, path: Any, mu: jax.Array, leaf: jax.Array | None) -> jax.Array:
    """`leaf` in the state's precision. A gradient of None counts as zero."""
    if leaf is None:
        return jnp.zeros_like(mu)
    if jnp.shape(leaf) != mu.shape:
        raise ValueError(
            f"The {name}{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but the "
            f"optimiser's state was made for shape {mu.shape}."
        )
    return jnp.asarray(leaf).astype(mu.dtype)


def _map_trees(function: Any, *states: MomentumState) -> MomentumState:
    """The first state, with `function` applied to each of its parameter-like trees as a whole."""

    def replace(fields: tuple[str, ...], *tuples: Any) -> Any:
        present = [field for field in fields if getattr(tuples[0], field) is not None]
        return tuples[0]._replace(
            **{field: function(*(getattr(t, field) for t in tuples)) for field in present}
        )

    mapped = replace(("mu", "nu", "previous_grad", "previous_params"), *states)
    if mapped.window is None:
        return mapped
    return mapped._replace(window=replace(("rings", "mean_offset"), *(s.window for s in states)))


def _step(
    rule: Rule,
    axis_name: AxisName,
    hyper: Hyperparameters,
    grads: list[jax.Array],
    state: Any,
    params: list[jax.Array] | None,
) -> tuple[list[jax.Array], MomentumState]:
    dtype, count = state.stats.beta.dtype, optax.safe_increment(state.count)
    slide = state.window and window.Slide(state.window, grads, state.count, axis_name)
    previous = state.previous_grad or [slide.newest(index) for index in range(len(grads))]

    per_leaf = []
    for index, grad in enumerate(grads):
        step = params and params[index] - state.previous_params[index]
        leaf = Leaf(grad, previous[index], state.mu[index], step)
        window_terms = slide.terms(index, previous[index]) if slide else {}
        per_leaf.append(rule.terms(leaf) | window_terms)
    sums = tree_sums(per_leaf, dtype, axis_name)

    size = float(tree_size(grads, axis_name))
    spread, new_window = slide.finish(sums, previous) if slide else (jnp.zeros((), dtype), None)
    signals = Signals(count.astype(dtype), size, sums, spread / size)
    choice = rule.decide(signals, state.memory, hyper)
    restarts = state.stats.restarts + choice.restarted.astype(jnp.int32)
    stats = MomentumStats(choice.beta, choice.curvature, choice.variance, restarts)

    # Always true, but known only once the old state has been read: XLA overwrites a donated buffer
    # in place only if the write depends on every read. The division keeps XLA from copying the
    # calculation into each leaf's kernel.
    reads = [*sums.values(), new_window.cursor.astype(dtype)] if new_window else sums.values()
    was_read = ~(1 / sum(map(jnp.abs, reads)) < 0)

    def overwrite(old: list[jax.Array] | None, new: Any) -> Any:
        return old and [jnp.where(was_read, n, o) for o, n in zip(old, new, strict=True)]

    keep, take = choice.beta * choice.retained, 1 - choice.beta
    mu = [times(keep, m) + times(take, g) for m, g in zip(state.mu, grads, strict=True)]
    nu = [
        times(hyper.b2, v) + times(hyper.one_minus_b2, abs_sq(g))
        for v, g in zip(state.nu, grads, strict=True)
    ]
    mu_scale, nu_scale = 1 / choice.mass, 1 / (1 - hyper.b2**signals.t)
    directions = [
        times(mu_scale, m) / _denominator(times(nu_scale, v), hyper).astype(m.dtype)
        for m, v in zip(mu, nu, strict=True)
    ]
    previous_params = overwrite(state.previous_params, params)
    if previous_params:
        # For the same reason, the caller's write to the parameters must depend on their copy. This
        # changes only the direction of a parameter that is already NaN.
        directions = [
            jnp.where(p == p, d, p) for p, d in zip(previous_params, directions, strict=True)
        ]
    previous_grad = overwrite(state.previous_grad, grads)
    return directions, MomentumState(
        count, mu, nu, previous_grad, previous_params, new_window, choice.memory, stats
    )


def _denominator(nu_hat: jax.Array, hyper: Hyperparameters) -> jax.Array:
    return sqrt(nu_hat + hyper.eps_root.astype(nu_hat.dtype)) + hyper.eps.astype(nu_hat.dtype)
