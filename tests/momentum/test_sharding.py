"""Sharded updates on four CPU devices; the checks themselves are in `sharded.py`."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SLOW = ["meshes", "shard_map", "nnx_models", "sketch_on_other_meshes", "sketch_in_shard_map"]


def run_check(*arguments, devices):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.momentum.sharded", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    "check",
    [
        "sketch_on_automatic_meshes",
        *(pytest.param(check, marks=pytest.mark.slow) for check in SLOW),
    ],
)
def test_four_devices(check):
    run_check(check, devices=4)


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_check("two_processes", address, rank, devices=2), "01"))
