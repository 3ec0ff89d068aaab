import dataclasses
import json
from pathlib import Path

import pytest
import safetensors
from support import Net, images

import bittrue as bt
from bittrue.planning.stored import StoredPlan, restored, stored

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("target", ["onnxruntime", "qualcomm-htp", "vitis-dpu"])
def test_every_field_of_a_plan_is_stored_and_comes_back(target):
    plan = bt.prepare(Net(), images()[0], target=target).plan
    text = stored(plan).model_dump_json()
    assert restored(StoredPlan.model_validate(json.loads(text))) == plan

    def keys(value):
        if isinstance(value, list | tuple):
            return [keys(item) for item in value]
        value = dict(value) if hasattr(value, "model_dump") else value
        return {k: keys(v) for k, v in value.items()} if isinstance(value, dict) else None

    assert keys(json.loads(text)) == keys(dataclasses.asdict(plan))


def test_the_newest_checkpoint_is_written_again_key_for_key():
    with safetensors.safe_open(DATA / "checkpoint-v10.safetensors", "pt") as file:
        written = json.loads(file.metadata()["bittrue"])["plan"]
    plan = restored(StoredPlan.model_validate(written))
    assert json.loads(stored(plan).model_dump_json()) == written
