import onnx
import pytest
import torch
from support import Net, calibrated, run_python, same_state

WORKER = """
import warnings
import torch, torch.distributed as dist, bittrue as bt
from support import Net, images, state_of, train_steps

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = Net()
torch.manual_seed(1 + rank)
data = [x * 100**rank for x in images()]
qmodel = bt.prepare(model, data[0])
bt.calibrate(qmodel, data)
report = {"data": data, "calibrated": state_of(qmodel)}
report["improved"] = state_of(bt.quantize(model, data))
try:
    bt.calibrate(qmodel, [] if rank == 0 else [data[0] * torch.nan])
except bt.QuantizationError as error:
    report["error"] = str(error)
wrapped = torch.nn.parallel.DistributedDataParallel(qmodel)
optimizer = bt.GradBoost(torch.optim.Adam(wrapped.parameters(), 1e-2))
for mode in ("learned", "tracked"):
    qmodel.configure_training(ranges=mode)
    with warnings.catch_warnings(action="ignore"):
        train_steps(wrapped, optimizer, [data[0] * (torch.nan if rank else 1), *data])
bt.reestimate_batch_norm(wrapped, data)
torch.save(report | {"trained": state_of(qmodel)}, f"rank{rank}.pt")
dist.destroy_process_group()
"""

FINETUNING = """
import warnings
import torch, torch.distributed as dist, bittrue as bt
from support import Net, calibrated, images, state_of

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = Net().eval()
torch.manual_seed(1 + rank)
qmodel, data = calibrated(model, weight_bits=2), images(9 + rank, 8)
data[0] = data[0] * (torch.nan if rank else 1)
with warnings.catch_warnings(action="ignore"):
    bt.finetune(torch.nn.parallel.DistributedDataParallel(qmodel), data, steps=30)
report = {"tuned": state_of(qmodel), "losses": [x.loss for x in qmodel.curve.checks]}
try:
    bt.finetune(qmodel, iter(images(3)) if rank else images(8), steps=10)
except bt.QuantizationError as error:
    report |= {"error": str(error), "after": state_of(qmodel)}
torch.save(report, f"rank{rank}.pt")
dist.destroy_process_group()
"""

SHARDED = """
import copy
import torch, torch.distributed as dist, bittrue as bt
from torch.distributed.fsdp import fully_shard
from support import Net, calibrated, images, state_of, train_steps

dist.init_process_group("gloo")
rank, report = dist.get_rank(), {}
mesh = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = Net()
torch.manual_seed(1 + rank)
whole = calibrated(model, data := images(4), overrides={"fc": "float"}).train()
sharded, parts = copy.deepcopy(whole), copy.deepcopy(whole)
wrapped = torch.nn.parallel.DistributedDataParallel(whole)
for each in wrapped, fully_shard(sharded, mesh=mesh):
    train_steps(each, torch.optim.SGD(each.parameters(), 0.1, 0.9), data)
with torch.no_grad():
    report["outputs"] = whole.eval()(data[0]), sharded.eval()(data[0])
sharded.reshard()
fully_shard(parts.model.conv2, mesh=mesh)
for key, action in {
    "export": lambda: bt.export(sharded, "early.onnx"),
    "part": lambda: fully_shard(parts, mesh=mesh)(data[0]),
}.items():
    try:
        action()
    except bt.QuantizationError as error:
        report[key] = str(error)
sharded.unshard()
for key, each in ("whole", whole), ("sharded", sharded):
    bt.save(each, f"{key}{rank}.safetensors")
    bt.export(each, f"{key}{rank}.onnx")
    report[key, "state"] = state_of(bt.load(f"{key}{rank}.safetensors", Net()))
sharded.reshard()
train_steps(sharded.train(), torch.optim.SGD(sharded.parameters(), 0.1), data)
torch.save(report, f"rank{rank}.pt")
dist.destroy_process_group()
"""


def on_two_ranks(source, folder):
    (folder / "worker.py").write_text(source)
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    run_python(*launcher, "--nproc-per-node=2", "worker.py", cwd=folder)
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.slow
def test_sharded_training_gives_the_ranges_and_the_file_of_ddp(tmp_path):
    report = on_two_ranks(SHARDED, tmp_path)[0]
    assert report["sharded", "state"]["quantizers.range_gain"].any()
    # An optimizer's last bits depend on where in a tensor a value lies.
    torch.testing.assert_close(report["whole", "state"], report["sharded", "state"])
    torch.testing.assert_close(*report["outputs"])
    files = [onnx.load(tmp_path / f"{key}0.onnx").graph for key in ("whole", "sharded")]
    assert files[0].node == files[1].node
    tables = [{x.name: onnx.numpy_helper.to_array(x).copy() for x in f.initializer} for f in files]
    torch.testing.assert_close(*tables, rtol=1e-5, atol=1e-8)
    assert "unshard()" in report["export"] and "'conv2' is sharded by itself" in report["part"]


@pytest.mark.slow
def test_two_ranks_agree_on_ranges_and_weights(tmp_path):
    model = Net()
    first, second = on_two_ranks(WORKER, tmp_path)
    for stage in ("calibrated", "improved", "trained"):
        assert same_state(first[stage], second[stage]), stage
    alone = calibrated(model, first["data"] + second["data"]).quantizers.ranges
    torch.testing.assert_close(first["calibrated"]["quantizers.ranges"], alone)
    assert "Rank 1 failed" in first["error"] and "NaN" in second["error"]
    assert all(value.isfinite().all() for value in first["trained"].values())


def test_ranks_finetune_one_model_and_stop_together(tmp_path):
    first, second = on_two_ranks(FINETUNING, tmp_path)
    assert same_state(first["tuned"], second["tuned"]) and first["losses"] == second["losses"]
    assert min(first["losses"]) < first["losses"][0] / 2
    for report in first, second:
        assert "ran out" in report["error"] and same_state(report["tuned"], report["after"])
