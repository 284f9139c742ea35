"""How the gradient of a function is taken, and how it is differentiated in turn."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.tracing import differences

# How many tangents a forward-mode gradient carries at once.
FORWARD_WIDTH = 64


class Mode(NamedTuple):
    """`first` gives the gradient, and `second` its derivative."""

    first: Literal["reverse", "forward"] = "reverse"
    second: Literal["forward", "reverse", "differences"] = "forward"

    def value_and_grad(self, function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
        """Of a function of a flat vector."""
        if self.first == "reverse":
            return jax.value_and_grad(function)(x)

        def partial(index: Array) -> tuple[Array, Array]:
            return jax.jvp(function, (x,), ((jnp.arange(x.size) == index).astype(x.dtype),))

        def batch(indices: Array) -> tuple[Array, Array]:
            return jax.vmap(partial, out_axes=(None, 0))(indices)

        values, rows = lax.map(batch, in_batches(x.size, FORWARD_WIDTH))
        return values[0], rows.ravel()[: x.size]

    def product(
        self, gradient: Callable[[Array], Array], x: Array, box: Any, eps: float
    ) -> Callable[[Array], Array]:
        """The derivative of `gradient` at `x`, as a function of the direction."""
        if self.second == "differences":
            return lambda direction: differences.derivative(gradient, x, direction, box, eps)
        if self.second == "reverse":  # A Hessian is its own transpose.
            return lambda direction: jax.vjp(gradient, x)[1](direction)[0]
        if self.first == "forward":  # Linearising a loop that has no reverse mode runs it again.
            return lambda direction: jax.jvp(gradient, (x,), (direction,))[1]
        return jax.linearize(gradient, x)[1]


def in_batches(count: int, width: int) -> Array:
    """The indices from 0 to at least `count`, in rows of at most `width`."""
    batches = -(-count // width)
    return jnp.arange(batches * -(-count // batches)).reshape(batches, -1)


def choose(function: Callable[..., Array], x: Any, *data: Any) -> tuple[Mode, list[Any]]:
    """The cheapest exact mode that JAX can trace for `function(x, *data)`, or else differences.

    Returns:
        The mode, and the jaxprs of the derivatives that it takes.
    """

    def gradient(mode: Mode) -> Any:
        def take(x: Array, *data: Any) -> Any:
            return mode.value_and_grad(lambda x: function(x, *data), x)

        return jax.make_jaxpr(take)(x, *data)

    def products(mode: Mode) -> Any:
        def take(x: Array, *data: Any) -> Array:
            def slope(x: Array) -> Array:
                return mode.value_and_grad(lambda x: function(x, *data), x)[1]

            return jax.vmap(mode.product(slope, x, None, 0.0))(jnp.stack([x, x]))

        return jax.make_jaxpr(take)(x, *data)

    try:
        mode = Mode("reverse")
        first = gradient(mode)
    except Exception as reverse:
        try:
            mode = Mode("forward")
            first = gradient(mode)
        except Exception as forward:
            raise TypeError(
                "JAX cannot differentiate fun. Give the part that it names a rule with "
                f"jax.custom_jvp.\nIn reverse mode: {reverse}\nIn forward mode: {forward}"
            ) from reverse
    for exact in dict.fromkeys([mode, mode._replace(second=mode.first)]):
        with contextlib.suppress(Exception):
            return exact, [first, products(exact)]
    return mode._replace(second="differences"), [first]


def has_forward(function: Callable[..., Any], *inputs: Any) -> bool:
    """Whether JAX can differentiate `function` in forward mode."""

    def tangents(inputs: tuple) -> Any:
        # The tangent of a `custom_vjp` raises only once it is batched or compiled.
        batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), inputs)
        return jax.vmap(lambda change: jax.jvp(function, inputs, change)[1])(batch)

    return _traces(tangents, inputs)


def has_reverse(function: Callable[..., Any], *inputs: Any) -> bool:
    """Whether JAX can differentiate `function` in reverse mode."""

    def cotangents(inputs: tuple) -> Any:
        outputs, pull_back = jax.vjp(function, *inputs)
        return pull_back(outputs)

    return _traces(cotangents, inputs)


def _traces(function: Callable[..., Any], inputs: tuple) -> bool:
    with contextlib.suppress(Exception):
        jax.eval_shape(function, inputs)
        return True
    return False
