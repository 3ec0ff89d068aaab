"""The C++ source of a file, compiled with an interpreter that hands each call to tflite-micro."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from edge_models import Mobile
from support import Lambda, calibrated, images
from torch import nn

import bittrue as bt

micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
from bittrue.backends.litert import flatbuffer  # noqa: E402

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
INTEGER = {"io": "integer", "channels_last": True}
START = """
#include <cstdio>
#include "model.h"
struct Tensor { struct { void* data; } data; size_t bytes; };
alignas(16) char memory[4][1 << 16];
struct Interpreter {
  Tensor inputs[2], outputs[2];
  Tensor* input(int i) { return inputs + i; }
  Tensor* output(int i) { return outputs + i; }
  int Invoke() {
    for (Tensor& x : inputs) fwrite(x.data.data, 1, x.bytes, stdout);
    fflush(stdout);
    for (Tensor& y : outputs) if (fread(y.data.data, 1, y.bytes, stdin) != y.bytes) return 1;
    return 0;
  }
};
#define TENSOR(at, END, end) {{memory[at]}, MODEL_##END##_SIZE * sizeof(model_##end##_t)}
"""
ONE = "Interpreter interpreter{{TENSOR(0, INPUT_0, input_0)}, {TENSOR(1, OUTPUT_0, output_0)}};"
TWO = """Interpreter interpreter{{TENSOR(0, INPUT_0, input_0), TENSOR(1, INPUT_1, input_1)},
  {TENSOR(2, OUTPUT_0, output_0), TENSOR(3, OUTPUT_1, output_1)}};"""


def compiled(path, main):
    (source := path.with_name("main.cc")).write_text(main)
    flags = "-std=c++11", "-Wall", "-Werror", "-Wno-missing-field-initializers"
    subprocess.run(["g++", *flags, source, path.with_suffix(".cc")], cwd=path.parent, check=True)
    return path.with_name("a.out")


def served(program, path, calls, fault=0):
    """Its exit code, and the inputs and outputs of each call."""
    runtime, graph = micro.Interpreter.from_file(str(path)), flatbuffer.unpacked(path).subgraphs[0]
    seen, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(program, **pipes) as board:
        for _ in range(calls):
            for index in range(len(graph.inputs)):
                about = runtime.get_input_details(index)
                x = np.empty(about["shape"], about["dtype"])
                board.stdout.readinto(x)
                runtime.set_input(x, index)
            runtime.invoke()
            seen.append([np.array(runtime.get_output(i)) for i in range(len(graph.outputs))])
            results = bytearray(b"".join(y.tobytes() for y in seen[-1]))
            results[-1] ^= fault
            board.stdin.write(results)
            board.stdin.flush()
    return board.returncode, seen


def test_it_holds_the_file_and_its_arena_suffices(tmp_path):
    qmodel = calibrated(Mobile().eval(), images(side=24), target="litert-micro")
    path = bt.export(qmodel, tmp_path / '1 "odd" name.tflite', c_source=True, **INTEGER)
    shutil.copy(path.with_suffix(".h"), tmp_path / "model.h")
    kinds = "Add", "Concatenation", "Conv2D", "DepthwiseConv2D", "MaxPool2D", "Mean", "Pad"
    methods = "".join(f"void Add{m}() {{ count++; }}" for m in (*kinds, "Reshape", "Minimum"))
    program = compiled(
        path,
        '#include <cstdio>\n#include "model.h"\n'
        f"struct Resolver {{ int count = 0; {methods} }};\n"
        "int main() { Resolver r; model_1_odd_name_register_operators(r);\n"
        'printf("%d %d\\n", r.count, MODEL_1_ODD_NAME_ARENA_SIZE);\n'
        "fwrite(model_1_odd_name_data, 1, model_1_odd_name_size, stdout); }",
    )
    head, _, content = subprocess.check_output(program).partition(b"\n")
    count, arena = map(int, head.split())
    assert content == path.read_bytes() and count == len(flatbuffer.unpacked(path).operatorCodes)
    micro.Interpreter.from_bytes(content, arena_size=arena).invoke()
    assert arena < 30_000
    bt.export(qmodel, path)  # the C source that it wrote would describe another file
    assert not path.with_suffix(".cc").exists() and (tmp_path / "model.h").exists()


def test_it_gives_the_shapes_scales_and_zero_points(tmp_path):
    qmodel = calibrated(nn.Conv2d(3, 5, 3), target="litert-micro")
    names = {"input_names": ["*/ \\"], "output_names": ["??/"]}  # which stay text
    path = bt.export(qmodel, tmp_path / "model.tflite", c_source=True, **INTEGER, **names)
    lines = (
        f'{{ int shape[MODEL_{end}_RANK] = MODEL_{end}_SHAPE; for (int n : shape) printf("%d ", n);'
        f'printf("%d %.9g\\n", MODEL_{end}_ZERO_POINT, MODEL_{end}_SCALE); }}'
        for end in ("INPUT_0", "OUTPUT_0")
    )
    printed = subprocess.check_output(compiled(path, f"{START} int main() {{ {''.join(lines)} }}"))
    runtime = micro.Interpreter.from_file(str(path))
    ends = runtime.get_input_details(0), runtime.get_output_details(0)
    for line, about in zip(printed.splitlines(), ends, strict=True):
        grid = about["quantization_parameters"]
        expected = [*about["shape"], *grid["zero_points"], *grid["scales"]]
        assert np.array(line.split(), np.float32).tolist() == expected


@pytest.mark.parametrize(("bits", "options"), [(8, INTEGER), (16, INTEGER), (8, {})])
def test_the_self_test_passes_and_notices_one_wrong_bit(bits, options, tmp_path):
    qmodel = calibrated(
        Mobile().eval(), images(side=24), target="litert-micro", activation_bits=bits
    )
    path = bt.export(qmodel, tmp_path / "model.tflite", c_source=True, **options)
    program = compiled(
        path, f"{START} int main() {{ {ONE} return !model_self_test(interpreter); }}"
    )
    code, ((y,),) = served(program, path, 1)
    assert code == 0 and len(np.unique(y)) > 3
    assert served(program, path, 1, fault=1)[0] == 1


def test_the_self_test_takes_whole_numbers_as_the_file_gives_them(tmp_path):
    model = Lambda(lambda m, x: m.conv(x).argmax(1), conv=nn.Conv2d(3, 5, 3))
    path = bt.export(
        calibrated(model, target="litert-micro"), tmp_path / "model.tflite", c_source=True
    )
    main = f"{ONE} return !model_self_test(interpreter) || sizeof(model_output_0_t) != 4;"
    assert served(compiled(path, f"{START} int main() {{ {main} }}"), path, 1)[0] == 0


@pytest.mark.parametrize("start", ["even", "varied"])
@pytest.mark.parametrize("options", [INTEGER, {}], ids=["integer", "float"])
def test_a_stream_that_follows_the_header_gives_what_eval_gives(start, options, tmp_path):
    def forward(m, x):
        m.past = (m.cell(x) + m.past * 0.9).tanh().detach()
        return m.head(m.past)

    model = Lambda(forward, cell=nn.Conv2d(3, 5, 1), head=nn.Conv2d(5, 2, 1)).eval()
    first = torch.full((1, 5, 2, 3), 0.5) if start == "even" else torch.rand(1, 5, 2, 3) - 0.5
    model.register_buffer("past", first)
    qmodel = calibrated(model, [torch.randn(1, 3, 2, 3) for _ in range(8)], target="litert-micro")
    expected = [qmodel(torch.zeros(1, 3, 2, 3)) for _ in range(4)]  # which moves its state on
    path = bt.export(qmodel, tmp_path / "model.tflite", c_source=True, **options)
    zero = "MODEL_INPUT_0_ZERO_POINT" if options else "0"
    main = f"""int main() {{ {TWO} static_assert(MODEL_INPUT_1_FROM_OUTPUT == 1, "");
      model_state state; model_reset_state(state);
      for (int step = 0; step < 4; step++) {{
        memset(memory, {zero}, sizeof memory);
        model_load_state(interpreter, state);
        interpreter.Invoke();
        model_store_state(interpreter, state);
      }} }}"""
    _, seen = served(compiled(path, START + main), path, 4)
    grid = qmodel.encodings.get("head")
    for (y, _), wanted in zip(seen, expected, strict=True):
        y = torch.tensor(y).float()
        y = ((y + 128 + grid.offset) * grid.scale[0]).permute(0, 3, 1, 2) if options else y
        assert torch.equal(y, wanted)
    assert not torch.equal(expected[0], expected[1])
