"""Writes the small .tflite files in data/keras with TensorFlow's own converter.

python tests/keras_files.py

It needs tensorflow and tf-keras, in an environment of their own. The tests read only the files.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras


def mobile(k, x):
    x = k.layers.Conv2D(8, 3, 2, "same", use_bias=False)(k.layers.Rescaling(2.0, -1.0)(x))
    x = k.layers.ReLU(6)(k.layers.BatchNormalization()(x))
    y = k.layers.DepthwiseConv2D(3, padding="same", activation="hard_swish")(x)
    gate = k.layers.GlobalAveragePooling2D(keepdims=True)(y)
    x = x + y * k.layers.Conv2D(8, 1, activation="hard_sigmoid")(gate)
    y = k.layers.SeparableConv2D(4, 3, padding="same", depth_multiplier=2, activation="swish")(x)
    z = k.layers.Conv2D(4, 3, padding="same", dilation_rate=2, activation="relu")(x)
    x = k.layers.MaxPool2D(3, 2, "same")(k.layers.Concatenate()([y, z]))
    x = k.layers.Flatten()(k.layers.AveragePooling2D(2, 2, "same")(x))
    return k.layers.Dense(5, "softmax")(k.layers.Dense(64, "relu")(x))


def decoder(k, x):
    x = k.layers.PReLU(k.initializers.RandomUniform(0, 0.5), shared_axes=[1, 2])(
        k.layers.Conv2D(4, 3, 2)(k.layers.ZeroPadding2D(((1, 2), (0, 1)))(x))
    )
    y = k.layers.LeakyReLU(0.2)(k.layers.Conv2DTranspose(4, 3, 2, "same")(x))
    y = y - k.layers.UpSampling2D()(x) * k.layers.UpSampling2D(interpolation="bilinear")(x)
    y = k.layers.Conv2DTranspose(4, 3, 2, activation="tanh")(k.layers.Cropping2D(1)(y))
    mask = k.layers.Conv2D(2, 3, groups=2, activation="sigmoid")(y)
    return [mask, k.layers.GlobalMaxPool2D()(k.layers.ELU()(y))]


def sound(k, x):
    x = k.layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="relu")(x)
    x = k.layers.MaxPool1D(2)(k.layers.SeparableConv1D(8, 4, 2, "same", activation="relu")(x))
    x = k.layers.TimeDistributed(k.layers.Dense(6))(k.layers.BatchNormalization()(x))
    return k.layers.Dense(3)(k.layers.GlobalAveragePooling1D()(x))


def spectrum(k, x):
    x = tf.abs(tf.signal.stft(x, 32, 16))
    x = tf.math.log(x @ tf.signal.linear_to_mel_weight_matrix(6, 17) + 1e-3)
    return k.layers.Dense(3)(k.layers.Flatten()(k.layers.Conv2D(4, 3)(x[..., None])))


def text(k, x):
    x = k.layers.Embedding(20, 8)(x)
    x = k.layers.LayerNormalization()(x + k.layers.MultiHeadAttention(2, 4)(x, x))
    x = k.layers.Dense(8, "gelu")(x)
    return k.layers.Dense(3)(k.layers.GlobalAveragePooling1D()(x))


def lstm(k, x):
    x = k.layers.Bidirectional(k.layers.LSTM(4, return_sequences=True))(x)
    return k.layers.Dense(3)(k.layers.LSTM(5)(x))


def gru(k, x):
    x = k.layers.GRU(4, return_sequences=True)(x)
    return k.layers.Dense(3)(k.layers.SimpleRNN(5)(x))


def converted(k, layers, shape, batch=None, weights=None, dtype="float32"):
    k.utils.set_random_seed(0)
    model = k.Model(x := k.Input(shape, batch, name="x", dtype=dtype), layers(k, x))
    model.set_weights([w + 0.1 * np.random.rand(*w.shape) for w in model.get_weights()])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if weights:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if weights == "half":
        converter.target_spec.supported_types = [tf.float16]
    if weights in ("int8", "uint8"):
        samples = np.random.rand(32, 1, *shape).astype(dtype)
        converter.representative_dataset = lambda: ([x] for x in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = getattr(tf, weights)
    return converter.convert()


def main():
    image, series = (18, 15, 3), (6, 3)
    cases = {
        "mobile": (keras, mobile, image),
        **{
            f"mobile-{kind}": (keras, mobile, image, None, kind)
            for kind in ("half", "dynamic", "int8", "uint8")
        },
        "decoder": (keras, decoder, (10, 9, 2)),
        "sound": (keras, sound, (21, 4)),
        "sound-any-length": (tf_keras, sound, (None, 4)),
        "spectrum": (tf_keras, spectrum, (128,), 1),
        "text": (keras, text, (7,), None, None, "int32"),
        "text-keras-2": (tf_keras, text, (7,), None, None, "int32"),
        "lstm-fused": (tf_keras, lstm, series, 1),
        "lstm-fused-dynamic": (tf_keras, lstm, (6, 300), 1, "dynamic"),
        "lstm-loop": (keras, lstm, series, 1),
        "gru-loop": (keras, gru, series, 1),
    }
    for name, case in cases.items():
        (Path(__file__).parent / "data/keras" / f"{name}.tflite").write_bytes(converted(*case))


if __name__ == "__main__":
    main()
