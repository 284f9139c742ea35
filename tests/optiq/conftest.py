import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Every CPU kernel takes memory mappings, of which a process has a fixed number."""
    yield
    jax.clear_caches()
