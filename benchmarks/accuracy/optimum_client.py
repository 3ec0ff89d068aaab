"""Optimum writes text from a folder of an encoder and a decoder. It runs without bittrue.

It reads a request as JSON, and prints for each folder the texts, the seconds from the input to
the text, and the likeliest token after each token that the first folder wrote. The folders take
turns, each on one thread.
"""

import json
import sys
import time

import onnxruntime as ort
import soundfile
import torch
import transformers
from optimum import onnxruntime as optimum


def main(folders, sounds=(), texts=()):
    torch.set_num_threads(1)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    kind = optimum.ORTModelForSpeechSeq2Seq if sounds else optimum.ORTModelForSeq2SeqLM
    models = [kind.from_pretrained(folder, session_options=options) for folder in folders]
    processor = transformers.AutoProcessor.from_pretrained(folders[0])
    asked = {"language": "en", "task": "transcribe"} if sounds else {"max_new_tokens": 64}
    found = [{"texts": [], "seconds": 0.0, "tokens": []} for _ in folders]
    for sample in sounds or texts:
        written = []
        for model, own in zip(models, found, strict=True):
            start = time.perf_counter()
            if sounds:
                batch = processor(soundfile.read(sample)[0], sampling_rate=16_000)
            else:
                batch = processor([sample])
            batch = batch.convert_to_tensors("pt")
            written.append(model.generate(**batch, **asked, num_beams=1))
            own["texts"] += processor.batch_decode(written[-1], skip_special_tokens=True)
            own["seconds"] += time.perf_counter() - start
            if texts:
                logits = model(**batch, decoder_input_ids=written[0][:, :-1]).logits
                own["tokens"].append(logits[0].argmax(1).tolist())
    print(json.dumps(found))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
