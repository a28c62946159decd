import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# The tests spend their time compiling. This skips LLVM's optimisations, and none of XLA's.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import jax
import pytest
from hypothesis import HealthCheck, settings

import autopar

jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_mesh_left_behind():
    yield
    autopar.set_mesh(None)
