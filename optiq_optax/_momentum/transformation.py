"""The two functions that optax calls: they make the state, and unpack pytrees for `core.step`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optiq_optax._momentum import arithmetic, sketched_window, window, xla
from optiq_optax._momentum.core import MomentumState, Options, SketchedMomentumState, State, step
from optiq_optax._momentum.rule import Hyperparameters
from optiq_optax._momentum.stats import MomentumStats

_RESTORE_HINT = 'pass window="exact" if the checkpoint lacks this, else window="sketch"'


@dataclasses.dataclass(frozen=True)
class Momentum:
    """A rule with its settings, as the two functions of a gradient transformation."""

    options: Options
    hyper: Hyperparameters
    window_size: Any
    history_dtype: Any
    mu_dtype: Any

    def init(self, params: optax.Params) -> State:
        # Fresh buffers each time, since a donated state must not alias itself.
        def zeros() -> optax.Updates:
            return jax.tree.map_with_path(_zeros_like, params)

        def stored(m: jax.Array) -> jax.Array:
            return m if self.mu_dtype is None or jnp.iscomplexobj(m) else m.astype(self.mu_dtype)

        rule, mu = self.options.rule, zeros()
        dtype = max(
            map(arithmetic.real_dtype, jax.tree.leaves(mu)),
            key=lambda dtype: dtype.itemsize,
            default=jnp.float32,
        )
        shared: dict[str, Any] = {
            "count": jnp.zeros((), jnp.int32),
            "mu": jax.tree.map(stored, mu),
            "nu": jax.tree.map(jnp.real, zeros()),
            "memory": rule.init(dtype),
            "stats": MomentumStats(*(jnp.zeros((), d) for d in (dtype, dtype, dtype, jnp.int32))),
        }
        sensitivity = self.hyper.variance_sensitivity
        size = 1 if isinstance(sensitivity, int | float) and not sensitivity else self.window_size
        if self.options.window == "sketch":
            leaves = [leaf for leaf in jax.tree.leaves(mu) if leaf.size]
            sketch = sketched_window.init(leaves, int(size), rule, dtype, self.options.axis_name)
            hint = {_RESTORE_HINT: jnp.zeros((), jnp.int32)}
            return SketchedMomentumState(
                **shared,
                window=sketch,
                pass_window_exact_if_checkpoint_lacks_this_else_window_sketch=hint,
            )
        return MomentumState(
            **shared,
            previous_grad=None if size > 1 and self.history_dtype is None else zeros(),
            previous_params=zeros() if rule.needs_params else None,
            window=window.init(zeros(), int(size), self.history_dtype, dtype) if size > 1 else None,
        )

    def update(
        self,
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, State]:
        del extra_args
        made_with = "sketch" if isinstance(state, SketchedMomentumState) else "exact"
        if made_with != self.options.window:
            raise ValueError(
                f'This state was made with window="{made_with}", but the optimiser has '
                f'window="{self.options.window}". Pass window="{made_with}" to continue from it, '
                "or call `init` to start afresh. States saved by version 0.1 are exact."
            )
        if not self.options.rule.needs_params:
            params = None
        elif params is None:
            raise ValueError(
                "adaptive_momentum needs `params` to estimate curvature: call "
                "`update(grads, state, params)`, or use `scale_free_momentum`, which needs none."
            )
        return _update(self.options, self.hyper, updates, state, params)


def _zeros_like(path: Any, parameter: Any) -> jax.Array:
    try:
        zeros = jnp.zeros_like(parameter, arithmetic.working_dtype(parameter))
    except TypeError as cause:
        raise TypeError(
            f"The parameter{jax.tree_util.keystr(path)} must be an array of numbers, got "
            f"{parameter!r}. Leave it out of the tree, or put None in its place."
        ) from cause
    return xla.split_like(parameter, zeros)


# Compiled here so that a loop without `jit` does not compile the window's loop at every step.
@functools.partial(jax.jit, static_argnums=0)
def _update(
    options: Options,
    hyper: Hyperparameters,
    updates: optax.Updates,
    state: State,
    params: optax.Params | None,
) -> tuple[optax.Updates, State]:
    """Unpacks the trees for `step`, which sees only lists of non-empty arrays."""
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
        cast = functools.partial(_cast, name)
        return unpack(jax.tree.map_with_path(cast, state.mu, state.nu, tree))

    grads = like_state("gradient", updates)
    if not active:
        return updates, state._replace(count=optax.safe_increment(state.count))
    # `inject_hyperparams` hands over numbers in the parameters' dtype, which may be complex.
    hyper = jax.tree.map(lambda x: jnp.real(x).astype(state.stats.beta.dtype), hyper)
    flat_params = like_state("parameter", params) if options.rule.needs_params else None
    directions, new = step(options, hyper, grads, _map_trees(unpack, state), flat_params)
    outputs = [
        None if grad is None else direction.astype(jnp.result_type(grad, 1.0))
        for direction, grad in zip(directions, unpack(updates), strict=True)
    ]
    return repack(updates, outputs), _map_trees(lambda x, like: repack(like, x), new, state)


def _cast(name: str, path: Any, mu: jax.Array, nu: jax.Array, leaf: Any) -> jax.Array:
    """`leaf` in the precision of the arithmetic. A gradient of None counts as zero."""
    dtype = mu.dtype if jnp.iscomplexobj(mu) else nu.dtype
    if leaf is None:
        return jnp.zeros_like(mu, dtype)
    where = f"The {name}{jax.tree_util.keystr(path)}"
    if not isinstance(leaf, jax.Array):
        raise TypeError(f"{where} is a {type(leaf).__name__}, but `init` saw an array there.")
    if leaf.shape != mu.shape:
        raise ValueError(
            f"{where} has shape {leaf.shape}, but the optimiser's state was made for shape "
            f"{mu.shape}."
        )
    kinds = (jnp.bool_, jnp.integer, jnp.inexact if jnp.iscomplexobj(mu) else jnp.floating)
    if not any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds):
        raise TypeError(f"{where} has dtype {leaf.dtype}, but the optimiser's state is {dtype}.")
    return leaf.astype(dtype)


def _map_trees(function: Any, *states: State) -> State:
    """The first state, with `function` applied to each of its parameter-like trees as a whole."""

    def replace(fields: tuple[str, ...], *tuples: Any) -> Any:
        present = [field for field in fields if getattr(tuples[0], field, None) is not None]
        return tuples[0]._replace(
            **{field: function(*(getattr(t, field) for t in tuples)) for field in present}
        )

    mapped = replace(("mu", "nu", "previous_grad", "previous_params"), *states)
    if not isinstance(mapped.window, window.WindowState):
        return mapped
    return mapped._replace(window=replace(("rings", "mean_offset"), *(s.window for s in states)))
