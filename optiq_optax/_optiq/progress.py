"""A one-line progress bar, redrawn by carriage return, which terminals and notebooks both obey."""

import sys
import time

import jax
import numpy as np
from jax import Array

from optiq_optax._optiq.result import History, Status

_WIDTH = 20
_REDRAW_SECONDS = 0.1
_last_drawn = 0.0


def report(step: Array, max_steps: Array, row: History, stepped: Array) -> None:
    """Show a step."""
    jax.debug.callback(_on_step, step, max_steps, row.value, row.grad_norm, stepped)


def finish(step: Array, value: Array, grad_norm: Array, status: Array) -> None:
    """Show the outcome, and end the line."""
    jax.debug.callback(_on_finish, step, value, grad_norm, status)


def _on_step(step: Array, max_steps: Array, value: Array, grad_norm: Array, stepped: Array) -> None:
    global _last_drawn
    if np.asarray(stepped) and (int(step) == 0 or time.monotonic() > _last_drawn + _REDRAW_SECONDS):
        _last_drawn = time.monotonic()
        share = int(step) / max(int(max_steps), 1)
        _draw(share, f"step {int(step)}/{int(max_steps)}", value, grad_norm, "")


def _on_finish(step: Array, value: Array, grad_norm: Array, status: Array) -> None:
    _draw(1, f"{Status(int(status)).name} after {int(step)} steps", value, grad_norm, "\n")


def _draw(share: float, label: str, value: Array, grad_norm: Array, end: str) -> None:
    bar = ("#" * round(share * _WIDTH)).ljust(_WIDTH)
    line = f"OptiQ |{bar}| {label}  f={float(value):.6g}  |g|={float(grad_norm):.1e}"
    print(f"\r{line:<79}", end=end, file=sys.stderr, flush=True)
