import onnx
import pytest
from support import calibrated, images

import bittrue as bt


@pytest.fixture
def exported(tmp_path):
    qmodel = calibrated()
    return qmodel, bt.export(qmodel, tmp_path / "m.onnx")


def test_an_untouched_file_is_exact(exported):
    result = bt.verify(*exported, images())
    assert (result.exact, result.max_steps, result.float_ops) == (True, 0, [])
    assert "60 of 60" in str(result)


@pytest.mark.parametrize("name", ["conv1.weight", "conv2.weight", "fc.bias"])
def test_an_altered_file_fails_at_the_altered_layer(exported, name):
    model = onnx.load(exported[1])
    tensor = next(t for t in model.graph.initializer if t.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[::-1], name))
    onnx.save(model, exported[1])
    result = bt.verify(*exported, images())
    assert not result and result.max_steps >= 1 and not result.float_rounding_only
    assert result.first_difference == name.split(".")[0]


def test_what_cannot_be_checked_is_an_error(exported, tmp_path):
    qmodel, path = exported
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:500])
    for file, data, message in [
        (path, [], "empty"),
        (path, images(side=9), "dynamic_shapes"),
        (tmp_path / "none.onnx", images(), "does not exist"),
        (tmp_path / "cut.onnx", images(), "cannot load"),
    ]:
        with pytest.raises(bt.QuantizationError, match=message):
            bt.verify(qmodel, file, data)
