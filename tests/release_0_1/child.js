// A causal mask in JavaScript, as a child process:
//   maskspec check --command "node examples/causal_mask.js" --as causal_mask
const readline = require("node:readline");

function causalMask(size) {
  const row = (query) => Array.from({ length: size }, (_, key) => (key <= query ? 0 : -Infinity));
  return Array.from({ length: size }, (_, query) => row(query));
}

// Strict JSON has no infinities, so they travel as strings.
const spelt = (_, value) => (value === -Infinity ? "-inf" : value);

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const { inputs } = JSON.parse(line);
  console.log(JSON.stringify({ result: causalMask(inputs.size) }, spelt));
});
