"""The cost of training, evaluation and calibration as multiples of float's, beside other tools.

python benchmarks/speed.py
"""

import copy
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import onnxruntime as ort
import torch
import torchvision

import bittrue as bt

ROUNDS, CALIBRATION_BATCHES = 9, 8
MODELS = "mobilenet_v2", "resnet18"


def ratios(jobs, rounds=ROUNDS, warm_up=1):
    """Each job's median time over the first job's. Rounds are interleaved, after a warm-up."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + warm_up):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    base = next(iter(times.values()))[warm_up:]
    return {
        n: statistics.median(a / b for a, b in zip(t[warm_up:], base, strict=True))
        for n, t in times.items()
    }


def stepper(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
    labels = torch.randint(1000, (len(x),), device=x.device)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def saved_bytes(model, x, parameters=True):
    """What autograd keeps. The parameters among that take no further memory."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    own = {p.untyped_storage().data_ptr() for p in model.parameters() if not parameters}
    return sum(size for address, size in storages.items() if address not in own)


def row(label, values):
    others = ", ".join(f"{name} {value:.2f}" for name, value in list(values.items())[2:])
    print(f"| {label} | {values['bittrue']:.2f} | {others} |", flush=True)


def latencies(peers, model, qmodel, x):
    with tempfile.TemporaryDirectory() as folder:
        runtimes = partial(peers.onnxruntime_file, model, [x])
        writers = {
            "float": lambda path: peers.export_float(model, x, path),
            "bittrue": lambda path: bt.export(qmodel, path),
            "NNCF": lambda path: peers.nncf_file(model, [x], path),
            "ONNX Runtime's quantizer, uint8": runtimes,
            "its 7-bit int8": partial(runtimes, signed=True, reduce_range=True),
            "its int8, which is wrong without VNNI": partial(runtimes, signed=True),
        }
        options, jobs = ort.SessionOptions(), {}
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for index, (name, write) in enumerate(writers.items()):
            session = ort.InferenceSession(str(write(Path(folder) / f"{index}.onnx")), options)
            jobs[name] = lambda s=session: s.run(None, {"x": x.numpy()})
        return ratios(jobs, 101, 5)


def measure(peers, name, x):
    model = torchvision.models.get_model(name)
    with torch.no_grad():
        for _ in range(10):
            model(x)
    qmodel = bt.quantize(model, [x], effort="fast")
    training = {
        "float": copy.deepcopy(model),
        "bittrue": copy.deepcopy(qmodel).train(),
        "float in channels last": copy.deepcopy(model).to(memory_format=torch.channels_last),
        "AIMET": peers.aimet(model, [x], scheme="tf").model.train(),
        "torchao": peers.torchao_qat(model, x),
        "torch.ao": peers.eager_qat(name),
    }
    row(f"{name}: training step", ratios({n: stepper(m, x) for n, m in training.items()}))
    for parameters, label in (
        (True, "bytes saved for backward"),
        (False, "the same, less parameters"),
    ):
        saved = {n: saved_bytes(m, x, parameters) for n, m in training.items()}
        row(f"{name}: {label}", {n: size / saved["float"] for n, size in saved.items()})
    running = {"float": model.eval(), "bittrue": qmodel, "AIMET": training["AIMET"].eval()}
    data = [x] * CALIBRATION_BATCHES
    with torch.no_grad():
        row(f"{name}: `eval()`", ratios({n: lambda m=m: m(x) for n, m in running.items()}))
        spare, simulation = copy.deepcopy(qmodel), peers.aimet(model, [x])
        passes = {"float": lambda: list(map(model, data))}
        ours = ratios(passes | {"bittrue": lambda: bt.calibrate(spare, data, method="mse")}, 5)
        passes["AIMET"] = lambda: simulation.compute_encodings(lambda m: list(map(m, data)))
        row(f"{name}: `mse` calibration", ours | ratios(passes, 1, warm_up=0))
        one = torch.randn(1, 3, 224, 224)
        qmodel = bt.quantize(model, [one], effort="fast")
        single = {"float": lambda: model(one), "bittrue": lambda: qmodel(one)}
        row(f"{name}: `eval()` of one image", ratios(single, 41))
    row(f"{name}: the file in ONNX Runtime", latencies(peers, model, qmodel, one))


def main():
    import peers

    torch.manual_seed(0)
    torch.set_num_threads(2)
    x = torch.randn(16, 3, 128, 128)
    print("| Multiple of float | bittrue | Others |\n|---|---|---|")
    for name in MODELS:
        measure(peers, name, x)
    vit = torchvision.models.VisionTransformer(128, 16, 6, 3, 192, 768)
    torch.nn.init.normal_(vit.heads.head.weight, std=0.02)
    training = {
        "float": vit,
        "bittrue": bt.quantize(vit, [x], effort="fast").train(),
        "AIMET": peers.aimet_unprepared(vit, x).train(),
        "torchao": peers.torchao_qat(vit, x),
    }
    row("small ViT: training step", ratios({n: stepper(m, x) for n, m in training.items()}))


if __name__ == "__main__":
    main()
