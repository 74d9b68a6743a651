import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from tests.support.project import write_project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def isolate_cache_and_shorten_timings(tmp_path_factory):
    """Latency is measured with a clock that runs 100 times as fast, so that it ends sooner."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        fast_clock = SimpleNamespace(perf_counter=lambda: 100 * time.perf_counter())
        patch.setattr("exporters.latency.time", fast_clock)
        yield


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project():
    write_project()
