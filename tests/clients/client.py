"""Loads a folder as a user of Optimum or of sentence-transformers would. It has no bittrue."""

import json
import sys

import numpy as np
import transformers
from optimum import onnxruntime as optimum


def embeddings(folder, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, backend="onnx").encode(texts)


def text_logits(folder, texts):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    model = optimum.ORTModelForSequenceClassification.from_pretrained(folder)
    return model(**batch.convert_to_tensors("pt")).logits


def image_logits(folder, image):
    pixels = transformers.image_utils.load_image(image)
    batch = transformers.AutoImageProcessor.from_pretrained(folder)(pixels, return_tensors="pt")
    return optimum.ORTModelForImageClassification.from_pretrained(folder)(**batch).logits


def continuation(folder, text, **options):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    return optimum.ORTModelForCausalLM.from_pretrained(folder).generate(**batch, **options)


def translation(folder, texts, **options):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    model = optimum.ORTModelForSeq2SeqLM.from_pretrained(folder)
    return model.generate(**batch.convert_to_tensors("pt"), **options)


def transcription(folder, sound, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    batch = processor(np.load(sound), sampling_rate=16_000, return_tensors="pt")
    return optimum.ORTModelForSpeechSeq2Seq.from_pretrained(folder).generate(**batch, **options)


if __name__ == "__main__":
    request = json.load(sys.stdin)
    print(json.dumps(globals()[request.pop("client")](**request).tolist()))
