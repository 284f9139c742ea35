"""The user's function, traced once into a function of a flat vector."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from optiq_optax._optiq.arrays import matvec
from optiq_optax._optiq.tracing import cache, devices, differences, modes
from optiq_optax._optiq.tracing.capture import Capture, capture, full_precision
from optiq_optax._optiq.tracing.fingerprint import fingerprint, fingerprint_with_constants
from optiq_optax._optiq.tracing.modes import Mode


class Layout(NamedTuple):
    """How a pytree maps to a flat vector, in `ravel_pytree` order.

    Attributes:
        shardings: Those that are part of the leaves' types. A flat vector's type has none.
    """

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    shardings: tuple[Any, ...]

    @classmethod
    def of(cls, tree: chex.ArrayTree) -> Layout:
        leaves, treedef = jax.tree.flatten(tree)
        shapes, dtypes = tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves)
        return cls(treedef, shapes, dtypes, tuple(map(devices.explicit, leaves)))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        return max(self.dtypes, key=lambda dtype: dtype.itemsize)

    def ravel(self, tree: chex.ArrayTree, xp: Any = jnp) -> Array:
        """With `xp=np`, on the host, where many leaves take no time to compile."""
        leaves = map(devices.whole, jax.tree.leaves(tree))
        return xp.concatenate([xp.asarray(x, self.dtype).ravel() for x in leaves])

    def unravel(self, flat: Any) -> chex.ArrayTree:
        """Split the last axis. Floats take their leaf's dtype; masks and integers keep theirs."""
        sizes, is_float = [math.prod(shape) for shape in self.shapes], flat.dtype.kind == "f"
        if isinstance(flat, np.ndarray):
            parts: Any = np.split(flat, np.cumsum(sizes[:-1], dtype=int), -1)
        else:
            parts = lax.split(flat, sizes, flat.ndim - 1)
        leaves = (
            part.reshape(flat.shape[:-1] + shape).astype(dtype if is_float else flat.dtype)
            for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True)
        )
        return self.treedef.unflatten(map(devices.split, leaves, self.shardings, strict=True))


@dataclasses.dataclass(frozen=True)
class Program:
    """A trace without its data. Equal programs share compiled code.

    Attributes:
        key: Describes all that a solve evaluates: f, its gradient and its Hessian.
        hessian: The jaxpr of the user's own Hessian, if there is one.
        rules, holds_data: As in `Fingerprint`.
    """

    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(repr=False)
    layout: Layout
    outputs: Any
    mode: Mode = Mode()
    hessian: core.Jaxpr | None = dataclasses.field(default=None, compare=False, repr=False)
    rules: tuple[int, ...] = dataclasses.field(default=(), compare=False, repr=False)
    holds_data: bool = dataclasses.field(default=False, compare=False, repr=False)

    @property
    def axes(self) -> frozenset:
        """Inside `shard_map`, the mesh axes along which the devices have problems of their own."""
        return devices.varying(self.jaxpr.invars[-1])

    @property
    def is_plain(self) -> bool:
        """Whether `jax.hessian` can be applied to the objective as it stands."""
        return self.mode == Mode("reverse", "forward") and not self.axes

    @functools.cached_property
    def eps(self) -> float:
        """The rounding unit of the coarsest type among the variables and the value."""
        value: Any = self.jaxpr.outvars[0].aval
        dtypes = (*self.layout.dtypes, value.dtype)
        return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    @property
    def hessian_eps(self) -> float:
        """The same for the Hessian. A difference divides the rounding by a step of eps^(1/4)."""
        return 4 * self.eps**0.75 if self.mode.second == "differences" else self.eps

    @functools.cached_property
    def iterates(self) -> bool:
        """Whether it has a loop whose length depends on the values."""
        return _has_while(self.jaxpr)

    @property
    def operations(self) -> float:
        """About how many multiplications one evaluation takes."""
        return _operations(self.jaxpr)

    @functools.cached_property
    def tangent_bytes(self) -> int:
        """About how much memory one Hessian-vector product works in."""
        variables = self.jaxpr.invars[-len(self.layout.shapes) :]
        largest = max(self.layout.size, largest_dependent(self.jaxpr, variables))
        copies = min(self.layout.size, modes.FORWARD_WIDTH) if self.mode.first == "forward" else 1
        return copies * largest * self.layout.dtype.itemsize


def _has_while(jaxpr: core.Jaxpr) -> bool:
    return any(
        equation.primitive.name == "while"
        or any(map(_has_while, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _operations(jaxpr: core.Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        sizes = [getattr(var.aval, "size", 0) for var in (*equation.invars, *equation.outvars)]
        is_product = equation.primitive.name in ("dot_general", "conv_general_dilated")
        total += math.prod(sizes) ** 0.5 if is_product else max(sizes, default=0)
        inner = sum(map(_operations, core.jaxprs_in_params(equation.params)))
        total += inner * equation.params.get("length", 1)
    return total


def largest_dependent(jaxpr: core.Jaxpr, variables: Sequence[core.Var]) -> int:
    """The size of the largest intermediate that depends on `variables`."""
    dependent, largest = set(variables), 0
    for equation in jaxpr.eqns:
        live = [isinstance(var, core.Var) and var in dependent for var in equation.invars]
        if not any(live):
            continue
        dependent.update(equation.outvars)
        sizes = [getattr(var.aval, "size", 0) for var in equation.outvars]
        for inner in core.jaxprs_in_params(equation.params):
            # Operands line up with the inputs from the end: `cond` has its index in front.
            pairs = zip(inner.invars[::-1], live[::-1], strict=False)
            size = largest_dependent(inner, [var for var, is_live in pairs if is_live])
            sizes.append(size * equation.params.get("length", 1))
        largest = max(largest, *sizes, 0)
    return largest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """A program with its data: the arrays in `args` and all that the function closed over.

    Take its derivatives with its methods, since `jax.grad` does not work on every program.

    Attributes:
        hessian_data: The data of the user's own Hessian. `None` to differentiate f instead.
        box: The bounds, where differences of the gradient have to stay within them.
    """

    program: Program = dataclasses.field(metadata={"static": True})
    constants: list[Any]
    arguments: list[Any]
    hessian_data: list[Any] | None = None
    box: Any = None

    @property
    def data(self) -> list[Any]:
        """The program's inputs before x. They are also the first leaves of this pytree."""
        return self.constants + self.arguments

    @property
    def tangent_bytes(self) -> int:
        return self.program.tangent_bytes

    def _evaluate(self, jaxpr: Any, data: list[Any], x: Array) -> list[Array]:
        leaves = jax.tree.leaves(self.program.layout.unravel(x))
        inputs = data + leaves
        if self.program.axes:
            inputs = list(
                map(devices.vary, inputs, map(devices.varying, jaxpr.invars), strict=True)
            )
        return jax.core.eval_jaxpr(jaxpr, [], *inputs)

    def value_and_aux(self, x: Array) -> tuple[Array, Any]:
        """What the user's function returns at `x`."""
        outputs = self._evaluate(self.program.jaxpr, self.data, x)
        return self.program.outputs.unflatten(outputs)

    def aux(self, x: Array) -> Any:
        """The second output alone. With no arrays in it, the function is not traced again."""
        if self.program.outputs.num_leaves == 1:
            return self.program.outputs.unflatten([None])[1]
        return self.value_and_aux(x)[1]

    def __call__(self, x: Array) -> Array:
        return jnp.asarray(self.value_and_aux(x)[0], x.dtype)

    @full_precision()
    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        return devices.typed(self.program.mode.value_and_grad, self.program.axes, self, x)

    def grad(self, x: Array) -> Array:
        return self.value_and_grad(x)[1]

    def own_hessian(self, x: Array) -> Array:
        """What the user's `hessian` returns at `x`, as a matrix."""

        def evaluate(data: list[Any], x: Array) -> Array:
            return self._evaluate(self.program.hessian, data, x)[0]

        return devices.typed(evaluate, self.program.axes, self.hessian_data, x)

    @full_precision()
    def hessian_product(self, x: Array) -> Callable[[Array], Array]:
        """The function that multiplies a vector by the Hessian at `x`."""
        if self.hessian_data is not None:
            return functools.partial(matvec, self.own_hessian(x))
        mode, axes, eps = self.program.mode, self.program.axes, self.program.eps
        if mode.second == "differences":
            box = differences.near(x, self.box, jnp.abs(x)) if self.program.iterates else self.box
            return full_precision()(mode.product(self.grad, x, box, eps))
        if not axes:
            return full_precision()(mode.product(self.grad, x, None, eps))

        @full_precision()
        def product(objective: Objective, x: Array, direction: Array) -> Array:
            def grad(x: Array) -> Array:
                return mode.value_and_grad(objective, x)[1]

            return mode.product(grad, x, None, eps)(direction)

        return functools.partial(devices.typed, product, axes, self, x)


@full_precision()
def trace(
    fun: Callable[..., Any],
    x: chex.ArrayTree,
    args: tuple,
    has_aux: bool,
    hessian: Callable[..., Any] | None = None,
) -> Objective:
    """Trace `fun(x, *args)`, and `hessian` likewise, and find how to differentiate `fun`."""
    layout = Layout.of(x)

    def checked(x: chex.ArrayTree, *args: Any) -> tuple[Array, Any]:
        output = fun(x, *args)
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
        value, aux = output if has_aux else (output, None)
        return _checked_scalar(value), aux

    if jax.sharding.get_abstract_mesh().manual_axes:
        x = on_each_device(checked, x, args)
    own = capture_hessian(hessian, x, args)
    return capture(checked, x, args, lambda captured: identify(captured, own, layout))


def capture_hessian(
    hessian: Callable[..., Any] | None, x: chex.ArrayTree, args: tuple
) -> Capture | None:
    """The trace of the user's own Hessian, if there is one."""

    def matrix(x: chex.ArrayTree, *args: Any) -> Array:
        return _checked_matrix(hessian(x, *args), Layout.of(x))  # type: ignore[misc]

    return None if hessian is None else capture(matrix, x, args, lambda captured: captured)


def on_each_device(fun: Callable[..., Any], x: chex.ArrayTree, args: tuple) -> chex.ArrayTree:
    """x must vary wherever f does, or its gradient would be summed over the devices."""

    def axes_of_value(x: chex.ArrayTree) -> frozenset:
        return capture(fun, x, args, lambda captured: devices.varying(captured.jaxpr.outvars[0]))

    axes = devices.varying(x) | axes_of_value(x)
    x = devices.vary(x, axes)
    if shared := axes - axes_of_value(x):
        raise ValueError(
            f"x0 differs along the mesh axes {set(shared)}, but the value of fun does not. A solve "
            "needs all its variables on each device: gather x0, and shard only the data."
        )
    return x


def identify(captured: Capture, own: Capture | None, layout: Layout) -> Objective:
    """Give a trace its mode, and the key under which its compiled code is kept."""
    prints = [fingerprint(captured.jaxpr, 2), *([fingerprint(own.jaxpr, 0)] if own else [])]
    program = Program(
        captured.jaxpr,
        (layout, *(each.key for each in prints)),
        layout,
        captured.outputs,
        hessian=own and own.jaxpr,
        rules=sum((each.rules for each in prints), ()),
        holds_data=any(each.holds_data for each in prints),
    )
    data = captured.constants, captured.arguments
    opaque = prints[0].opaque
    # An opaque rule is known to be unchanged only if it is the same object.
    seen = cache.entry((program.key, program.rules), True) if opaque else _entry(program)
    if seen.first is None:
        flat = devices.vary(np.zeros(layout.size, layout.dtype), program.axes)
        mode, taken = modes.choose(lambda x, f: f(x), flat, Objective(program, *data))
        first = dataclasses.replace(program, mode=mode)
        if opaque:  # What its rules compute shows in the derivatives.
            prints = list(map(fingerprint_with_constants, taken))
            key = program.key, *(each.key for each in prints)
            holds_data = program.holds_data or any(each.holds_data for each in prints)
            first = dataclasses.replace(first, key=key, holds_data=holds_data)
        seen.first = first
    first = seen.first
    program = dataclasses.replace(
        program, key=first.key, mode=first.mode, holds_data=first.holds_data
    )
    _entry(program).first = _entry(program).first or program
    return Objective(program, *data, own and own.constants + own.arguments)


def _entry(program: Program) -> cache.Entry:
    return cache.entry(program.key, program.holds_data)


def _checked_matrix(hessian: Any, layout: Layout) -> Array:
    """An n by n matrix, from one or from the blocks that `jax.hessian` gives for a pytree."""
    n, sizes = layout.size, [math.prod(shape) for shape in layout.shapes]
    if hasattr(hessian, "todense"):
        hessian = hessian.todense()
    if jax.tree.structure(hessian) == layout.treedef.compose(layout.treedef):
        blocks, shapes = jax.tree.leaves(hessian), layout.shapes
        if [jnp.shape(block) for block in blocks] == [a + b for a in shapes for b in shapes]:
            flat = (jnp.asarray(block, layout.dtype) for block in blocks)
            return jnp.block([[next(flat).reshape(a, b) for b in sizes] for a in sizes])
    if isinstance(hessian, list | tuple | float | int) or hasattr(hessian, "shape"):
        hessian = jnp.asarray(hessian, layout.dtype)
        if hessian.shape == (n, n) or hessian.size == n == 1:
            return hessian.reshape(n, n)
    raise ValueError(
        f"hessian must return a matrix of shape {(n, n)} in ravel_pytree order, or the blocks "
        f"that jax.hessian would, not {jax.tree.map(jnp.shape, hessian)}."
    )


def _checked_scalar(value: Any) -> Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        hint = " Pass has_aux=True if it returns (value, aux)." if isinstance(value, tuple) else ""
        raise TypeError(f"fun must return a real scalar, not a {type(value).__name__}.{hint}")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(f"fun must return a scalar, not an array of shape {value.shape}.")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"fun must return a real floating-point scalar, not {value.dtype}.")
    return value
