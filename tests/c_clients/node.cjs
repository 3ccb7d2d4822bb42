// onnxruntime-node, on the small models and on MiniLM.
//
// Usage: node node.cjs FOLDER MINILM

const { readFileSync } = require("node:fs");
const { InferenceSession, Tensor } = require("onnxruntime-node");

const [folder, minilm] = process.argv.slice(2);
const open = (name, options) => InferenceSession.create(`${folder}/${name}.onnx`, options);

function show(outputs) {
  for (const [name, tensor] of Object.entries(outputs)) {
    console.log(name, tensor.type, ...tensor.dims, ...Array.from(tensor.data, String));
  }
}

async function time(title, count, action) {
  await action();
  const start = performance.now();
  for (let done = 0; done < count; done++) await action();
  console.log("time", (performance.now() - start) / 1000 / count, title);
}

async function main() {
  const dense = await open("dense", { executionProviders: ["cpu"], intraOpNumThreads: 2 });
  console.log(JSON.stringify([dense.inputMetadata, dense.outputMetadata]));
  const x = new Tensor("float32", [1, 2, 3, -4, 5, 6], [2, 3]);
  show(await dense.run({ x }));
  show(await dense.run({ x }, ["best"]));
  show(await dense.run({ x }, { y: new Tensor("float32", new Float32Array(4), [2, 2]) }));
  await dense.run({ x: x.reshape([3, 2]) }).catch(() => console.log("refused"));
  await dense.release();

  const strings = await InferenceSession.create(readFileSync(`${folder}/strings.onnx`));
  show(await strings.run({ words: new Tensor("string", ["größe", ""]) }));
  const types = await open("types");
  const [bytes, mask] = [new Tensor("uint8", [1, 200]), new Tensor("bool", [false, true])];
  const halves = new Tensor("float16", new Uint16Array([0x3e00, 0xc200]));
  show(await types.run({ bytes, mask, halves }));

  const encoder = await InferenceSession.create(`${minilm}/onnx/model.onnx`);
  const row = (element) => {
    const ids = BigInt64Array.from({ length: 64 }, (_, at) => BigInt(element(at)));
    return new Tensor("int64", ids, [1, 64]);
  };
  const feeds = {
    input_ids: row((at) => 1000 + 37 * at),
    attention_mask: row(() => 1),
    token_type_ids: row(() => 0),
  };
  show(await encoder.run(feeds));
  await time("MiniLM, 64 tokens", 50, () => encoder.run(feeds));
}

main();
