"""Both rules in plain float64 NumPy, and helpers that run a transformation beside them."""

import functools

import jax
import numpy as np
import pytest

import optiq_optax as oq

norm = np.linalg.norm


def cos(a, b):
    return np.vdot(a, b).real / (norm(a) * norm(b)) if norm(a) * norm(b) > 0 else 0.0


def adaptive(
    grads,
    params,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    eps_root=0.0,
    curvature_sensitivity=0.1,
    variance_sensitivity=0.05,
    window_size=10,
    restart_threshold=-0.5,
    restart_factor=0.5,
    nesterov=False,
):
    m = v = restarts = 0
    for t, g in enumerate(grads, start=1):
        variance = np.var(grads[max(0, t - window_size) : t], axis=0).mean()
        moved = norm(params[t - 1] - params[t - 2]) if t > 1 else 0
        curvature = norm(g - grads[t - 2]) / moved if moved else 1.0
        beta = b1 / (1 + curvature_sensitivity * curvature + variance_sensitivity * variance)
        m = beta * m + (1 - beta) * g
        v = b2 * v + (1 - b2) * abs(g) ** 2
        m_hat = m / (1 - b1**t)
        if nesterov:
            m_hat = beta * m / (1 - b1 ** (t + 1)) + (1 - beta) * g / (1 - b1**t)
        direction = m_hat / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
        if t > 1 and cos(g, grads[t - 2]) < restart_threshold:
            m, restarts = restart_factor * m, restarts + 1
        yield direction, beta, curvature, variance, restarts


def scale_free(
    grads,
    params,
    b1=0.99,
    b2=0.999,
    eps=1e-8,
    eps_root=0.0,
    curvature_sensitivity=0.07,
    variance_sensitivity=0.1,
    window_size=10,
    restart_threshold=0.0,
    restart_factor=0.5,
    bias_correction=False,
    nesterov=False,
):
    m = previous = np.zeros_like(grads[0])
    v, noise, restarts, product = 0, 0, 0, 1
    for t, g in enumerate(grads, start=1):
        v = b2 * v + (1 - b2) * abs(g) ** 2
        v_hat = v / (1 - b2**t)
        variance = np.var(grads[max(0, t - window_size) : t], axis=0).mean()
        variance = min(1, variance / v_hat.mean()) if variance else 0.0
        scale = norm(g) + norm(previous)
        curvature = norm(g - previous) / scale if scale else 1.0
        beta = b1 / (1 + curvature_sensitivity * curvature + variance_sensitivity * variance)
        noise = 0.99 * noise + 0.01 * curvature**2
        if t > 1 and cos(g, m) < restart_threshold - 2 * noise:
            m, restarts = restart_factor * m, restarts + 1
        m, product, previous = beta * m + (1 - beta) * g, product * beta, g
        missing = product * bias_correction
        m_hat = m / (1 - missing)
        if nesterov:
            m_hat = beta * m / (1 - beta * missing) + (1 - beta) * g / (1 - missing)
        direction = m_hat / (np.sqrt(v_hat + eps_root) + eps)
        yield direction, beta, curvature, variance, restarts


class Variant:
    """A rule with a kind of window. A sketch is exact on the small trees that most tests use."""

    def __init__(self, optimizer, scale_by, rule):
        self.optimizer, self.scale_by, self.rule = optimizer, scale_by, rule

    def with_window(self, window):
        factories = (functools.partial(f, window=window) for f in (self.optimizer, self.scale_by))
        return Variant(*factories, self.rule)

    def expected(self, grads, params, **settings):
        """Directions and stats, stacked over steps, for trees stacked over steps."""
        steps = self.rule(flat(grads), flat(params), **settings)
        directions, *stats = map(np.array, zip(*steps, strict=True))
        return directions, oq.MomentumStats(*stats)


VARIANTS = {
    "adaptive": Variant(oq.adaptive_momentum, oq.scale_by_adaptive_momentum, adaptive),
    "scale_free": Variant(oq.scale_free_momentum, oq.scale_by_scale_free_momentum, scale_free),
}
EXACT = {name: variant.with_window("exact") for name, variant in VARIANTS.items()}
SKETCHED = {name: variant.with_window("sketch") for name, variant in VARIANTS.items()}
_OTHER_WINDOW = [
    pytest.param(EXACT["scale_free"], id="scale_free_exact", marks=pytest.mark.slow),
    pytest.param(SKETCHED["adaptive"], id="adaptive_sketch", marks=pytest.mark.slow),
]
every_variant = pytest.mark.parametrize(
    "variant", [*(pytest.param(v, id=name) for name, v in VARIANTS.items()), *_OTHER_WINDOW]
)
exact_variants = pytest.mark.parametrize(
    "variant", [pytest.param(EXACT["adaptive"], id="adaptive"), _OTHER_WINDOW[0]]
)


def flat(stacked):
    """One double-precision row for each step."""
    leaves = [np.asarray(x).reshape(len(x), -1) for x in jax.tree.leaves(stacked)]
    return np.hstack([x.astype(complex if np.iscomplexobj(x) else float) for x in leaves])


def at(stacked, step):
    return jax.tree.map(lambda x: x[step], stacked)


def sequences(shapes=None, steps=25, seed=0, dtype=np.float32):
    """Gradients that drift and sometimes reverse, and parameters that wander."""
    rng = np.random.default_rng(seed)
    shapes = shapes or {"b": (3,), "w": (4, 3)}
    signs = np.where(np.arange(steps) % 7 == 4, -1, 1)
    grads, params = {}, {}
    for name, shape in shapes.items():
        drift = rng.normal(size=shape) + 0.4 * rng.normal(size=(steps, *shape))
        grads[name] = (drift.T * signs).T.astype(dtype)
        params[name] = rng.normal(size=(steps, *shape)).cumsum(0).astype(dtype)
    return grads, params


def replay(optimizer, grads, params, state=None):
    """Updates and stats, stacked over steps, when `optimizer` is fed the given sequences."""

    def step(state, inputs):
        updates, state = optimizer.update(inputs[0], state, inputs[1])
        return state, (updates, oq.momentum_stats(state))

    state = optimizer.init(at(params, 0)) if state is None else state
    return jax.lax.scan(step, state, (grads, params))[1]


def assert_close(actual, expected, tolerance=3e-5):
    """Each step agrees to `tolerance`, relative to its largest entry.

    The default is set by `1 - 0.999` in float32, which is off by 1.3e-5 here as in Adam.
    """
    actual, expected = flat(actual), flat(expected)
    assert np.isfinite(actual).all()
    scale = np.abs(expected).max(axis=1, keepdims=True) + 1e-30
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=tolerance)


def assert_follows_rule(variant, grads, params, tolerance=3e-5, **settings):
    directions, stats = replay(variant.scale_by(**settings), grads, params)
    expected, expected_stats = variant.expected(grads, params, **settings)
    assert_close(directions, expected, tolerance)
    for actual, wanted in zip(stats, expected_stats, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=tolerance)
    return stats
