import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
# All HLO passes still run. Only LLVM optimization is reduced, which cuts compile time to a quarter.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


@pytest.fixture(scope="package", autouse=True)
def four_devices(tmp_path_factory):
    """Creates four CPU devices before JAX initializes, and a compilation cache shared by the tests."""
    import jax

    from fivefold.backends.xla.devices import get_devices

    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    assert len(get_devices(4)) == 4
