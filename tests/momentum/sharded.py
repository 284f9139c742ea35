"""Checks that need several devices; `test_sharding.py` runs them in processes of their own."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optiq_optax as oq
from tests.momentum import sketch_reference
from tests.momentum.reference import EXACT, SKETCHED, VARIANTS, assert_close, at, sequences

SHAPES = {"columns": (3, 8), "long": (4400,), "rows": (8, 3), "scalar": (), "whole": (5,)}
COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)[\w-]*\("
)


def specs_over(axes):
    return {"columns": P(None, axes), "long": P(axes), "rows": P(axes), "scalar": P(), "whole": P()}


def make_mesh(shape, names, kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(names))


def place(tree, mesh, specs):
    def from_host(x, spec):
        return jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, spec), np.array(x).__getitem__
        )

    return jax.tree.map(from_host, tree, specs)


def state_specs(optimizer, state, specs):
    return optax.tree_map_params(
        optimizer, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )


def assert_split_like_parameters(optimizer, state, mesh, specs):
    def check(x, spec):
        assert not x.ndim or x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim), spec

    jax.tree.map(check, state, state_specs(optimizer, state, specs))


def assert_exchanges_only_scalars(compiled):
    results = COLLECTIVE.findall(compiled.as_text())
    assert results
    for result in results:
        assert set(re.findall(r"\[([\d,]*)\]", result)) == {""}, result


def check_updates(variant, mesh, specs, axis_name=None, check_vma=True, **settings):
    """Against NumPy, through a lap of the ring and a refresh."""
    grads, params = sequences({name: SHAPES[name] for name in specs}, steps=9, dtype=jnp.bfloat16)
    grads, params = jax.tree.map(np.float32, (grads, params))
    grads["rows"][1] *= 1024
    optimizer = variant.scale_by(window_size=4, axis_name=axis_name, **settings)
    state, update = optimizer.init(place(at(params, 0), mesh, specs)), optimizer.update
    assert_split_like_parameters(optimizer, state, mesh, specs)
    traced = jax.jit(optimizer.init)(place(at(params, 0), mesh, specs))
    assert_split_like_parameters(optimizer, traced, mesh, specs)
    if axis_name:
        split = state_specs(optimizer, state, specs)
        options = {"in_specs": (specs, split, specs), "out_specs": (specs, split)}
        update = jax.shard_map(update, mesh=mesh, check_vma=check_vma, **options)
    update = jax.jit(update, donate_argnums=1)
    gather = jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, P()))
    directions, variances = [], []
    for step in range(9):
        grad, point = (place(at(tree, step), mesh, specs) for tree in (grads, params))
        direction, state = update(grad, state, point)
        directions.append(jax.device_get(gather(direction)))
        variances.append(float(oq.momentum_stats(state).variance))
    expected, stats = variant.expected(grads, params, window_size=4)
    assert_close(jax.tree.map(lambda *x: np.stack(x), *directions), expected)
    np.testing.assert_allclose(variances, stats.variance, rtol=3e-5)
    assert_split_like_parameters(optimizer, state, mesh, specs)
    assert_exchanges_only_scalars(update.lower(grad, state, point).compile())


LARGE = {
    "bias": (48,),
    "columns": (60, 96),
    "embedding": (1200, 48),
    "flat": (24, 480),
    "kernel": (3, 3, 24, 48),
    "long": (12 * 1009,),
    "round": (2520,),
    "rows": (96, 60),
    "scalar": (),
    "small": (6, 12),
    "thin": (3, 3600),
    "tiled": (72, 72),
    "whole": (50, 50),
}


def large_specs(x, y):
    specs = dict.fromkeys(["bias", "embedding", "long", "round", "rows"], P(x))
    specs |= dict.fromkeys(["columns", "flat", "small", "thin"], P(None, y))
    tiled = P(x, y) if x != y else P(x)
    return specs | {"kernel": P(None, None, None, y), "scalar": P(), "tiled": tiled, "whole": P()}


def check_sketch(variant, mesh, specs, axis_name=None, check_vma=True):
    """The sketch is the one that NumPy makes of the unsharded leaves, and none is gathered."""
    grads, params = sequences({name: LARGE[name] for name in specs}, steps=3)
    optimizer = variant.scale_by(axis_name=axis_name)
    state, update = optimizer.init(place(at(params, 0), mesh, specs)), optimizer.update
    split = state_specs(optimizer, state, specs)
    state = place(state, mesh, split) if jax.process_count() == 1 else state
    if axis_name:
        options = {"in_specs": (specs, split, specs), "out_specs": (specs, split)}
        update = jax.shard_map(update, mesh=mesh, check_vma=check_vma, **options)
    inputs = [[place(at(tree, step), mesh, specs) for tree in (grads, params)] for step in range(3)]
    update = jax.jit(update, donate_argnums=1).lower(inputs[0][0], state, inputs[0][1]).compile()
    for step, (grad, point) in enumerate(inputs):
        _, state = update(grad, state, point)
        expected = sketch_reference.sketch(at(grads, step))
        assert_close(np.asarray(state.window.sketched_grads)[:1], expected[None], 1e-5)
    assert_split_like_parameters(optimizer, state, mesh, specs)
    text = update.as_text()
    assert "all-gather" not in text and "all-to-all" not in text
    for result in COLLECTIVE.findall(text):
        for shape in re.findall(r"\[([\d,]+)\]", result):
            sizes = [int(size) for size in shape.split(",")]
            is_summed_rows = sizes[0] == 32 and np.prod(sizes[1:]) <= 128
            assert np.prod(sizes) <= 2048 or is_summed_rows, result


def sketch_on_automatic_meshes():
    check_sketch(SKETCHED["scale_free"], make_mesh((4,), ("x",)), large_specs("x", "x"))


def sketch_on_other_meshes():
    check_sketch(SKETCHED["adaptive"], make_mesh((3,), ("x",)), large_specs("x", "x"))
    mesh = make_mesh((2, 2), ("x", "y"), AxisType.Explicit)
    check_sketch(SKETCHED["scale_free"], mesh, large_specs("x", "y"))
    with jax.set_mesh(mesh):
        check_sketch(SKETCHED["scale_free"], mesh, large_specs(("x", "y"), ("x", "y")))


def sketch_in_shard_map():
    line, square = make_mesh((4,), ("x",)), make_mesh((2, 2), ("x", "y"))
    check_sketch(SKETCHED["adaptive"], line, large_specs("x", "x"), "x")
    check_sketch(SKETCHED["scale_free"], square, large_specs("x", "y"), ("x", "y"))
    specs = {"columns": P(None, "x"), "long": P("x")}
    check_sketch(SKETCHED["scale_free"], line, specs, "x", check_vma=False)


def meshes():
    for variant in EXACT.values():
        check_updates(variant, make_mesh((4,), ("x",)), specs_over("x"))
        mesh = make_mesh((2, 2), ("x", "y"), AxisType.Explicit)
        with jax.set_mesh(mesh):
            specs = specs_over("x") | {"rows": P(("x", "y"))}
            check_updates(variant, mesh, specs, history_dtype=jnp.bfloat16)


def shard_map():
    line, square = make_mesh((4,), ("x",)), make_mesh((2, 2), ("x", "y"))
    for variant in EXACT.values():
        check_updates(variant, square, specs_over("x") | {"rows": P("y")}, ("x", "y"))
        check_updates(variant, line, {"rows": P("x")}, "x", check_vma=False)


def nnx_models():
    from flax import nnx

    inputs = np.random.default_rng(0).normal(size=(12, 8, 4)).astype(np.float32)

    def train(variant, mesh, kernel_axes):
        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x):
            explicit = {"out_sharding": P("x")} if mesh.explicit_axes else {}
            optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(x, **explicit) ** 2))(model))

        with jax.set_mesh(mesh):
            kernel_init = nnx.with_partitioning(nnx.initializers.lecun_normal(), kernel_axes)
            model = nnx.Linear(4, 8, kernel_init=kernel_init, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, variant.optimizer(0.05), wrt=nnx.Param)
            for x in inputs:
                step(model, optimizer, place(x, mesh, P("x")))
            state = optimizer.opt_state[0]
            split = getattr(state.window, "rings", state.mu)["kernel"].get_value()
            assert split.sharding.is_equivalent_to(NamedSharding(mesh, P(*kernel_axes)), 2)
            return np.asarray(model.kernel.get_value())

    for variant in [*EXACT.values(), VARIANTS["scale_free"]]:
        expected = train(variant, make_mesh((1,), ("x",)), (None, None))
        for kind in (AxisType.Auto, AxisType.Explicit):
            for kernel_axes in [(None, None), ("x", None)]:
                kernel = train(variant, make_mesh((4,), ("x",), kind), kernel_axes)
                np.testing.assert_allclose(kernel, expected, atol=1e-6)


def two_processes(address, process_id):
    jax.distributed.initialize(address, 2, int(process_id), coordinator_bind_address=address)
    assert (jax.local_device_count(), jax.device_count()) == (2, 4)
    for variant in EXACT.values():
        check_updates(variant, make_mesh((4,), ("x",)), specs_over("x"))
    check_sketch(SKETCHED["scale_free"], make_mesh((4,), ("x",)), large_specs("x", "x"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
