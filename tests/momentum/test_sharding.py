"""Sharded updates on four CPU devices; the checks themselves are in `sharded.py`."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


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


@pytest.mark.parametrize("check", ["meshes", "shard_map", "nnx_models"])
def test_four_devices(check):
    run_check(check, devices=4)


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_check("two_processes", address, rank, devices=2), "01"))
