import gc
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Shrinking a failure would export hundreds of models.
settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        for index, item in enumerate(cases):
            if index % 4:
                item.add_marker("slow")
    gc.freeze()  # or else each collection walks through all that the test files have imported


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
