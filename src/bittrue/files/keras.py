"""Telling the owner of a TensorFlow model how to get a file that bittrue reads."""

from pathlib import Path

from bittrue.errors import QuantizationError


def refuse_keras(path: Path) -> None:
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        source = "from_saved_model(folder)"
    elif path.suffix.lower() in (".h5", ".hdf5", ".keras"):
        source = "from_keras_model(keras.models.load_model(file))"
    else:
        return
    raise QuantizationError(
        f"{str(path)!r} is a TensorFlow or Keras model. Convert it in float first, by writing the "
        f"bytes of tf.lite.TFLiteConverter.{source}.convert() to a .tflite file, and give that."
    )
