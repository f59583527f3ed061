import contextlib
import gc
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests import fork_server

# Set before any import, and inherited by every process that a test starts: with no credentials,
# Google's libraries and libtpu would look for a metadata server.
os.environ.update(
    NO_GCE_CHECK="true",  # only in lower case
    TPU_SKIP_MDS_QUERY="1",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    GCE_METADATA_ROOT="127.0.0.1:9",
    HF_UPDATE_DOWNLOAD_COUNTS="0",  # or `datasets` reports even a local file's loading
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    JAX_COMPILATION_CACHE_DIR=str(Path(__file__).parents[1] / ".pytest_cache/jax"),
    # By default only programs that took a second are kept, and most here take less.
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
)

# Models this small spend their time compiling, so XLA skips the tuning of their machine code.
# It aborts on a flag that it does not know.
_UNTUNED = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    _UNTUNED += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _UNTUNED)
# Workers share the cores, and an idle thread of PyTorch's would spin on one.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["GOGC"] = "400"  # Pulumi's engine is short-lived too

_STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))
gc.set_threshold(50_000, 20, 100)  # as in tests/startup/sitecustomize.py


def pytest_configure(config):
    # xdist's workers inherit the variable, and so share the servers. The servers need Linux.
    if "FORK_SERVERS" not in os.environ and sys.platform == "linux":
        servers = contextlib.ExitStack()
        servers.enter_context(fork_server.serving())
        config.add_cleanup(servers.close)


def pytest_collection_finish():
    gc.freeze()  # or every full collection, and the exit, would walk through all that was imported


@pytest.fixture(autouse=True)
def _fresh_interpreters(request, monkeypatch):
    if request.node.get_closest_marker("fresh_interpreters"):
        monkeypatch.setenv("FORK_SERVERS", "")


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """Loading a user's class leaves its folder on the path, where a later test would find it."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def gcs(monkeypatch):
    """An emulated Cloud Storage with no bucket yet, for this process and those that it starts."""
    from infra.rehearsal.storage import StorageServer

    with StorageServer() as server:
        for name, value in {**server.environment, "GOOGLE_OAUTH_ACCESS_TOKEN": "none"}.items():
            monkeypatch.setenv(name, value)
        yield server
