"""The programs that load our folders, in environments of their own.

    python tests/clients/environments.py

installs them into the virtual environment. Optimum needs an older transformers than the tests do,
and borrows their other packages. The JavaScript clients need Node and npm.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

HOME, HERE = Path(sys.prefix) / "clients", Path(__file__).parent
PYTHON = HOME / "bin" / "python"
PACKAGES = "optimum-onnx[onnxruntime]==0.1.0", "sentence-transformers==5.7.0"
NODE_PACKAGES = "@huggingface/transformers@4.3.2", "onnxruntime-web@1.31.1"


def is_installed():
    return (HOME / "installed").exists()


def _answer(command, request):
    done = subprocess.run(
        command,
        input=json.dumps(request, default=str),
        capture_output=True,
        text=True,
        env=os.environ | {"CLIENTS": str(HOME), "HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def in_python(client, folder, **request):
    return _answer([PYTHON, HERE / "client.py"], {"client": client, "folder": folder, **request})


def in_node(client, folder, **request):
    return _answer(["node", HERE / "client.cjs"], {"client": client, "folder": folder, **request})


def install():
    venv.create(HOME, with_pip=True)
    own = next(HOME.glob("lib/python*/site-packages"))
    (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [PYTHON, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, *PACKAGES], check=True)
    # The install scripts only download libraries for GPUs.
    npm = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", HOME]
    subprocess.run([*npm, *NODE_PACKAGES], check=True)
    (HOME / "installed").touch()


if __name__ == "__main__":
    install()
