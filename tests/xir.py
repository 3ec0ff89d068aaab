"""AMD's own XIR library, from Debian's packages, as a judge of xmodel files.

    python tests/xir.py

unpacks it into the virtual environment, and compiles a small program against it. That needs apt
and g++, but not root.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from other_cpus import unpack

HOME = Path(sys.prefix) / "xir"
PACKAGES = ["libxir-dev", "libunilog-dev", "libgoogle-glog-dev"]
# It loads a file, and builds each operator again, so that XIR checks it and infers its shape.
SOURCE = """
#include <iostream>
#include <xir/graph/graph.hpp>

int main(int, char** arguments) {
  auto loaded = xir::Graph::deserialize(arguments[1]);
  auto fresh = xir::Graph::create("fresh");
  for (auto op : loaded->topological_sort()) {
    std::map<std::string, std::vector<xir::Op*>> inputs;
    for (auto& [key, sources] : op->get_input_ops())
      for (auto source : sources) inputs[key].push_back(fresh->get_op(source->get_name()));
    auto made = fresh->add_op(op->get_name(), op->get_type(), op->get_attrs(), inputs);
    std::cout << op->get_name() << "\\t";
    for (auto size : made->get_output_tensor()->get_shape()) std::cout << size << " ";
    std::cout << "\\n";
  }
}
"""


def is_available():
    return (HOME / "shapes").exists()


def install():
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir()
    machine = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    unpack(machine, PACKAGES, HOME)
    (libraries,) = (HOME / "usr/lib").glob("*-linux-gnu")
    (HOME / "shapes.cc").write_text(SOURCE)
    paths = ["-idirafter", HOME / "usr/include", f"-Wl,--disable-new-dtags,-rpath,{libraries}"]
    linked = [libraries / f"lib{name}.so" for name in ("xir", "unilog", "glog")]
    command = ["g++", "-std=c++17", HOME / "shapes.cc", *paths, *linked, "-o", HOME / "shapes"]
    subprocess.run(command, check=True)


def shapes(path):
    """By operator, the shape that XIR infers. It aborts on a graph that it does not accept."""
    done = subprocess.run([HOME / "shapes", path], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    rows = (line.split("\t") for line in done.stdout.splitlines())
    return {name: list(map(int, sizes.split())) for name, sizes in rows}


if __name__ == "__main__":
    install()
