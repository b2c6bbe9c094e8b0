// Prints an AsyncAPI document as JSON with its references resolved, or fails with the parser's
// errors and warnings.
const { Parser, fromFile } = require("@asyncapi/parser");

const WARNING = 1;

fromFile(new Parser(), process.argv[2])
  .parse()
  .then(({ document, diagnostics }) => {
    const faults = diagnostics.filter(({ severity }) => severity <= WARNING);
    for (const { path, message } of faults) console.error(`${path.join(".")}: ${message}`);
    if (document && faults.length === 0) console.log(JSON.stringify(document.json()));
    else process.exitCode = 1;
  });
