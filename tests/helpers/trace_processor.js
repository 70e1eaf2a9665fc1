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
  // This is how it asks for its module. The file is read from the folder.
  XMLHttpRequest: class {
    open(method, name) {
      this.response = new Uint8Array(fs.readFileSync(path.join(folder, path.basename(name)))).buffer;
    }
    send() {}
  },
  ...{ crypto, performance, setTimeout, TextDecoder, Uint8Array, URL },
};
worker.self = worker;

vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);
worker.onmessage({ data: port });
process.stdin.on("data", (bytes) => port.onmessage({ data: bytes }));
