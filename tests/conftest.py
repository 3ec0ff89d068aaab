import gc
import subprocess
from collections import defaultdict
from pathlib import Path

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


def _turn():
    """Which share of each sweep this commit runs. Its hash, unlike its depth, is in any clone."""
    try:
        return int(
            subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent), 16
        )
    except (OSError, subprocess.CalledProcessError):
        return 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            sweeps[item.function].append(item)
    turn = _turn()
    for cases in sweeps.values():
        (parts,) = cases[0].get_closest_marker("sweep").args or [4]
        for index, item in enumerate(cases):
            if (index - turn) % min(parts, len(cases)):
                item.add_marker("slow")
    gc.freeze()  # or else each collection walks through all that the test files have imported


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
