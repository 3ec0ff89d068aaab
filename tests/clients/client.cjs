// Loads a folder as a user of transformers.js would, or one file in onnxruntime-web.
const fs = require("node:fs");
const load = require("node:module").createRequire(`${process.env.CLIENTS}/`);
const library = () => load("@huggingface/transformers");

const clients = {
  async pipeline({ folder, task, input, sound, options }) {
    const run = await library().pipeline(task, folder);
    const result = await run(sound ? new Float32Array(sound) : input, options);
    return result.tolist ? result.tolist() : result;
  },

  // The WebAssembly build, which a browser runs.
  async web({ folder, inputs }) {
    const ort = load("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(fs.readFileSync(`${folder}/model.onnx`));
    const feeds = {};
    for (const [name, { type, shape, values }] of Object.entries(inputs)) {
      feeds[name] = new ort.Tensor(type, type === "int64" ? values.map(BigInt) : values, shape);
    }
    const results = await session.run(feeds);
    return session.outputNames.map((name) => Array.from(results[name].data));
  },
};

const request = JSON.parse(fs.readFileSync(0, "utf8"));
clients[request.client](request).then((result) => console.log(JSON.stringify(result)));
