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


def test_two_ranks_agree_on_ranges_and_weights(tmp_path):
    model = Net()
    (tmp_path / "worker.py").write_text(WORKER)
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    run_python(*launcher, "--nproc-per-node=2", "worker.py", cwd=tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for stage in ("calibrated", "improved", "trained"):
        assert same_state(first[stage], second[stage]), stage
    alone = calibrated(model, first["data"] + second["data"]).quantizers.ranges
    torch.testing.assert_close(first["calibrated"]["quantizers.ranges"], alone)
    assert "Rank 1 failed" in first["error"] and "NaN" in second["error"]
    assert all(value.isfinite().all() for value in first["trained"].values())
