"""AC optimal power flow: the cheapest generation within generator, voltage and line limits."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pypower import idx_brch, idx_bus, idx_cost, idx_gen
from pypower.ext2int import ext2int
from pypower.makeYbus import makeYbus

from benchmarks.problems import power_flow
from benchmarks.problems.power_flow import ArrayOps


class Network(NamedTuple):
    """In per unit. The variables are the buses' angles and magnitudes, then generators' P and Q.

    Attributes:
        near, far: The buses at the two ends of each branch, which is listed from both.
        own, across: The admittances that give the current into the branch at its near end.
        shunt, demand: At each bus. These and the admittances are pairs (real, imaginary).
        limited, ratings: The ends that have a limit on their apparent power, and that limit.
        sites: The bus of each generator.
        costs: The coefficients of 1, P and P² in its cost an hour.
    """

    near: np.ndarray
    far: np.ndarray
    own: tuple[np.ndarray, np.ndarray]
    across: tuple[np.ndarray, np.ndarray]
    shunt: tuple[np.ndarray, np.ndarray]
    demand: tuple[np.ndarray, np.ndarray]
    limited: np.ndarray
    ratings: np.ndarray
    sites: np.ndarray
    costs: tuple[np.ndarray, ...]


def load(source: str | Path) -> tuple[Network, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The network, a flat start, and the bounds."""
    case = ext2int(power_flow.read_case(source))
    base, bus, gen, branch, cost = (case[k] for k in ("baseMVA", "bus", "gen", "branch", "gencost"))
    count = cost[:, idx_cost.NCOST].astype(int)
    if np.any(cost[:, idx_cost.MODEL] != idx_cost.POLYNOMIAL) or count.max() > 3:
        raise ValueError("Only linear and quadratic costs are modelled.")
    rows = np.arange(len(gen))
    costs = tuple(
        (k < count[rows]) * cost[rows, idx_cost.COST + count[rows] - 1 - k] * base**k
        for k in range(3)
    )

    source, target = branch[:, [idx_brch.F_BUS, idx_brch.T_BUS]].astype(np.int32).T
    near, far, lines = np.r_[source, target], np.r_[target, source], np.arange(len(branch))
    _, first, second = makeYbus(base, bus, branch)
    own = np.r_[np.ravel(first[lines, source]), np.ravel(second[lines, target])]
    across = np.r_[np.ravel(first[lines, target]), np.ravel(second[lines, source])]
    ratings = np.tile(branch[:, idx_brch.RATE_A], 2) / base
    limited = np.flatnonzero(ratings > 0).astype(np.int32)
    network = Network(
        near,
        far,
        (own.real, own.imag),
        (across.real, across.imag),
        tuple(bus[:, [idx_bus.GS, idx_bus.BS]].T / base),
        tuple(bus[:, [idx_bus.PD, idx_bus.QD]].T / base),
        limited,
        ratings[limited],
        gen[:, idx_gen.GEN_BUS].astype(np.int32),
        costs,
    )

    swing = np.where(bus[:, idx_bus.BUS_TYPE] == idx_bus.REF, 0, np.inf)
    lower = np.r_[-swing, bus[:, idx_bus.VMIN], *gen[:, [idx_gen.PMIN, idx_gen.QMIN]].T / base]
    upper = np.r_[swing, bus[:, idx_bus.VMAX], *gen[:, [idx_gen.PMAX, idx_gen.QMAX]].T / base]
    middle = gen[:, [idx_gen.PMIN, idx_gen.PMAX]].mean(axis=1) / base
    flat = np.r_[np.zeros(len(bus)), np.ones(len(bus)), middle, np.zeros(len(gen))]
    return network, np.clip(flat, lower, upper), (lower, upper)


def _parts(x: Any, network: Network) -> tuple[Any, ...]:
    buses, generators = network.demand[0].size, network.sites.size
    return x[:buses], x[buses : 2 * buses], x[2 * buses : -generators], x[-generators:]


def _flows(x: Any, network: Network, ops: Any) -> tuple[Any, Any]:
    """The real and reactive power into each branch at its near end."""
    (angle, magnitude, _, _), (g, b) = _parts(x, network), network.across
    here, turn = magnitude[network.near], angle[network.near] - angle[network.far]
    cos, sin = (here * magnitude[network.far] * part(turn) for part in (ops.cos, ops.sin))
    return here**2 * network.own[0] + cos * g + sin * b, sin * g - cos * b - here**2 * network.own[
        1
    ]


def cost(x: Any, network: Network, ops: Any = ArrayOps) -> Any:
    power, (fixed, linear, quadratic) = _parts(x, network)[2], network.costs
    return ops.sum(power * (power * quadratic + linear) + fixed)


def surplus(x: Any, network: Network, ops: Any = ArrayOps) -> tuple[Any, Any]:
    """The real and reactive power left over at each bus. Their multipliers are the prices."""
    _, magnitude, *generated = _parts(x, network)
    taken = magnitude**2 * network.shunt[0], -(magnitude**2) * network.shunt[1]
    return tuple(
        ops.add_at(ops.add_at(-shunt - demand, network.sites, made), network.near, -flow)
        for shunt, demand, made, flow in zip(
            taken, network.demand, generated, _flows(x, network, ops), strict=True
        )
    )


def headroom(x: Any, network: Network, ops: Any = ArrayOps) -> Any:
    """The square of each rating, less that of its apparent power."""
    p, q = (flow[network.limited] for flow in _flows(x, network, ops))
    return -(p**2) - q**2 + network.ratings**2
