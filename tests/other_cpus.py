"""Running ONNX and LiteRT files on CPUs that this machine is not, under qemu.

    python tests/other_cpus.py

installs qemu and an Arm64 Python with those runtimes into the virtual environment. That needs
Debian's apt, but not root. An Arm64 machine installs nothing, and stands in for the Arm CPUs.
"""

import atexit
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

HOME = Path(sys.prefix) / "other-cpus"
ON_ARM = platform.machine() in ("aarch64", "arm64")
# The first of each pair lacks the dot product, or AVX2. Neither x86 CPU has VNNI.
ARM, X86 = ("cortex-a72", "neoverse-n1"), ("Nehalem", "Haswell")
_PART_NUMBERS = {"cortex-a72": "0xd08", "neoverse-n1": "0xd0c"}


def is_available(cpu):
    return cpu in ARM if ON_ARM else (HOME / "installed").exists()


def unpack(architecture, packages, root):
    """Debian's packages and all that they depend on, by an apt that has its own empty state."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("lists/partial", "archives/partial"):
            Path(folder, part).mkdir(parents=True)
        Path(folder, "status").touch()
        settings = {
            "Dir::State": folder,
            "Dir::State::status": f"{folder}/status",
            "Dir::Cache": folder,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": 1,
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        only = ["--download-only", "--no-install-recommends"]
        subprocess.run([*apt, "install", *only, *packages], check=True)
        for package in Path(folder, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def install():
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir()
    unpack("amd64", ["qemu-user-static"], HOME / "qemu")
    unpack("arm64", ["python3", "libstdc++6"], HOME / "arm64")
    python = (HOME / "arm64/usr/bin/python3").resolve().name.removeprefix("python")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--no-deps"]
    where = [f"--target={HOME / 'arm64/wheels'}", f"--python-version={python}"]
    tags = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in (17, 27, 28)]
    wheels = [f"{name}=={version(name)}" for name in ("numpy", "onnxruntime", "ai-edge-litert")]
    subprocess.run([*pip, *where, *tags, *wheels], check=True)
    # ONNX Runtime reads /proc/cpuinfo, and qemu looks for each file in the guest's root first.
    for cpu, part in _PART_NUMBERS.items():
        (HOME / cpu / "proc").mkdir(parents=True)
        for entry in (HOME / "arm64").iterdir():
            (HOME / cpu / entry.name).symlink_to(entry)
        lines = ["CPU implementer\t: 0x41", "CPU architecture: 8", f"CPU part\t: {part}", "", ""]
        cores = ("\n".join([f"processor\t: {n}", *lines]) for n in range(os.cpu_count()))
        (HOME / cpu / "proc/cpuinfo").write_text("".join(cores))
    (HOME / "installed").touch()


def _python(cpu):
    qemu = HOME / "qemu/usr/bin"
    if ON_ARM:
        return [sys.executable]
    if cpu in X86:
        lacking = "-pcid,-x2apic,-tsc-deadline,-hle,-invpcid,-rtm"  # qemu would warn of each
        # Kernels that the environment chooses for the real CPU may not run on this one.
        settings = ["-cpu", f"{cpu},{lacking}", "-U", "OPENBLAS_CORETYPE"]
        return [qemu / "qemu-x86_64-static", *settings, sys.executable]
    root = HOME / cpu
    settings = ["-cpu", cpu, "-L", root, "-E", f"PYTHONPATH={root / 'wheels'}"]
    return [qemu / "qemu-aarch64-static", *settings, root / "usr/bin/python3"]


@cache
def _worker(cpu):
    """One process serves all files, since an emulated Python takes seconds to start."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    worker = subprocess.Popen([*_python(cpu), __file__, "serve"], text=True, bufsize=1, **pipes)
    atexit.register(worker.communicate)
    return worker


def run_on(cpu, path, *inputs):
    """The file's outputs under its runtime's default options, as arrays."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", *inputs)
        print(Path(path).resolve(), folder, sep="\t", file=_worker(cpu).stdin)
        if (answer := _worker(cpu).stdout.readline()) != "done\n":
            raise RuntimeError(f"{path} does not run on {cpu}: {answer or 'the process ended'}")
        with np.load(f"{folder}/outputs.npz") as outputs:
            return list(outputs.values())


def _run(path, inputs):
    if path.endswith(".tflite"):
        from ai_edge_litert.interpreter import Interpreter

        runtime = Interpreter(path)
        runtime.allocate_tensors()
        for entry, x in zip(runtime.get_input_details(), inputs, strict=True):
            runtime.set_tensor(entry["index"], x)
        runtime.invoke()
        return [runtime.get_tensor(entry["index"]) for entry in runtime.get_output_details()]
    import onnxruntime as ort

    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = (value.name for value in session.get_inputs())
    return session.run(None, dict(zip(names, inputs, strict=True)))


def serve():
    for line in sys.stdin:
        path, folder = line.rstrip("\n").split("\t")
        try:
            with np.load(f"{folder}/inputs.npz") as inputs:
                np.savez(f"{folder}/outputs.npz", *_run(path, list(inputs.values())))
            print("done", flush=True)
        except Exception as error:
            print(repr(error), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    elif not ON_ARM:
        install()
