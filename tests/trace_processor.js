// Runs the worker of Perfetto's web interface, which holds its trace processor as WebAssembly, with no browser.
// Its argument is the worker's folder. Standard input and output carry the processor's own protocol.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const port = { postMessage: (bytes) => process.stdout.write(bytes) };
const worker = {
  WorkerGlobalScope: class {},
  location: { href: "file:///" },
  console: { log() {}, warn: console.error, error: console.error },
  fetch: async (name) => {
    const headers = { "content-type": "application/wasm" };
    return new Response(fs.readFileSync(path.join(folder, path.basename(name))), { headers });
  },
  // It is ready once its module has been instantiated, and has run what was waiting for that.
  WebAssembly: Object.create(WebAssembly, {
    instantiateStreaming: { value: (...given) => WebAssembly.instantiateStreaming(...given).finally(() => setTimeout(serve)) },
  }),
  ...{ crypto, performance, setTimeout, TextDecoder, Uint8Array, URL },
};
worker.self = worker;

function serve() {
  worker.onmessage({ data: port });
  process.stdin.on("data", (bytes) => port.onmessage({ data: bytes }));
}

vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);
