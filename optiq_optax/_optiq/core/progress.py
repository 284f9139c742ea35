"""A progress bar on standard error, drawn from compiled code."""

import jax
from jax import Array
lazy from tqdm.auto import tqdm

from optiq_optax._optiq.core.history import History
from optiq_optax._optiq.core.status import Status

_bars: list = []  # The open bar, if there is one.


def report(
    max_steps: Array, step: Array, row: History, status: Array, before: Array, stepped: Array
) -> None:
    """Show a step if the solve has `stepped`, and its status if it was running `before`."""
    jax.debug.callback(_draw, max_steps, step, row.value, row.grad_norm, status, before, stepped)


def _draw(*numbers: Array) -> None:
    max_steps, step, value, grad_norm, status, before, stepped = (x.item() for x in numbers)
    if before != Status.RUNNING:
        return
    if (stepped and step == 0) or not _bars:
        while _bars:  # An interrupted solve has left its bar open.
            _bars.pop().close()
        _bars.append(tqdm(desc="OptiQ", total=max_steps, unit="step"))
    bar = _bars[-1]
    bar.set_postfix_str(f"f={value:.6g}, |g|={grad_norm:.1e}", refresh=False)
    bar.update(step - bar.n)
    if status != Status.RUNNING:
        bar.total = step
        bar.set_description(f"OptiQ {Status(status).name}", refresh=False)
        _bars.pop().close()
