"""Three PDEs with known solutions, as residuals of a network u on the unit square or cube."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

Field = Callable[[Array], Array]


def _along(u: Field, axis: int) -> Field:
    """The derivative of u."""
    return lambda x: jax.jvp(u, (x,), (jnp.zeros_like(x).at[axis].set(1),))[1]


def _laplacian(u: Field, x: Array) -> Array:
    return sum(_along(_along(u, axis), axis)(x) for axis in range(x.size))


class Pde(NamedTuple):
    """`operator(u, x) = operator(solution, x)` inside, and u = `solution` on some faces.

    Attributes:
        faces: Each is an axis, and the value that it has there.
        widths: Of the hidden layers.
        counts: Of points inside, and on the faces.
    """

    operator: Callable[[Field, Array], Array]
    solution: Field
    faces: list[tuple[int, int]]
    widths: tuple[int, ...]
    counts: tuple[int, int]

    @property
    def dimension(self) -> int:
        return self.faces[-1][0] + 1

    def data(self, seed: int) -> tuple[Any, Any]:
        """Random points inside and on the faces, each with the value that it should give."""
        random = np.random.default_rng(seed)
        inside, edge = (random.uniform(size=(count, self.dimension)) for count in self.counts)
        for index, point in enumerate(edge):
            axis, side = self.faces[index % len(self.faces)]
            point[axis] = side
        inside, edge = jnp.asarray(inside), jnp.asarray(edge)
        source = jax.jit(jax.vmap(lambda x: self.operator(self.solution, x)))(inside)
        return (inside, source), (edge, jax.vmap(self.solution)(edge))

    def residuals(self, apply: Callable[[Any, Array], Array]) -> tuple[Callable, Callable]:
        """Of the equation and of the boundary, for the network `apply(params, x)`."""

        def equation(params: Any, row: tuple[Array, Array]) -> Array:
            return (self.operator(lambda x: apply(params, x), row[0]) - row[1]) / self.counts[
                0
            ] ** 0.5

        def boundary(params: Any, row: tuple[Array, Array]) -> Array:
            return 10 * (apply(params, row[0]) - row[1]) / self.counts[1] ** 0.5

        return equation, boundary

    def error(self, u: Field) -> Array:
        """Relative, at points that training has not seen."""
        points = jax.random.uniform(jax.random.key(99), (2000, self.dimension))
        exact = jax.vmap(self.solution)(points)
        return jnp.linalg.norm(jax.vmap(u)(points) - exact) / jnp.linalg.norm(exact)


_VISCOSITY = 0.05
_SQUARE = [(0, 0), (0, 1), (1, 0), (1, 1)]
PDES = {
    "Poisson": Pde(
        _laplacian,
        lambda x: jnp.sin(jnp.pi * x[0]) * jnp.sin(2 * jnp.pi * x[1]),
        _SQUARE,
        (32, 32, 32),
        (400, 100),
    ),
    # The first axis is time, and the solution is a travelling front.
    "Burgers": Pde(
        lambda u, x: (
            _along(u, 0)(x) + u(x) * _along(u, 1)(x) - _VISCOSITY * _along(_along(u, 1), 1)(x)
        ),
        lambda x: 0.5 - jnp.tanh((x[1] - 0.5 * x[0] - 0.25) / (2 * _VISCOSITY)),
        [(0, 0), (1, 0), (1, 1)],
        (64, 64),
        (600, 150),
    ),
    "Helmholtz": Pde(
        lambda u, x: _laplacian(u, x) + 9 * u(x),
        lambda x: jnp.sin(3 * x[0] + x[1]) * jnp.cos(2 * x[2]) * jnp.exp(x[1]),
        [*_SQUARE, (2, 0), (2, 1)],
        (64, 64, 64),
        (500, 300),
    ),
}


class Linen(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        hidden = 2 * x - 1
        for width in self.widths:
            hidden = jnp.tanh(nn.Dense(width, param_dtype=x.dtype)(hidden))
        return nn.Dense(1, param_dtype=x.dtype)(hidden)[0]


class Nnx(nnx.Module):
    """The same network."""

    def __init__(self, sizes: tuple[int, ...], rngs: nnx.Rngs) -> None:
        pairs, dtype = zip(sizes, [*sizes[1:], 1], strict=True), jnp.result_type(float)
        self.layers = nnx.List([nnx.Linear(*pair, param_dtype=dtype, rngs=rngs) for pair in pairs])

    def __call__(self, x: Array) -> Array:
        hidden = 2 * x - 1
        for layer in self.layers[:-1]:
            hidden = jnp.tanh(layer(hidden))
        return self.layers[-1](hidden)[0]
