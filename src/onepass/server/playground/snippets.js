// A request as JSON, as a curl command and as a Python program. None of them holds the API key.

export const PART = "media";

/** JSON as it was typed. Parsing it here would round big integers and turn 1.0 into 1. */
export class TypedJson {
  constructor(text) {
    try {
      JSON.parse(text);
    } catch (error) {
      throw new Error(`The state is not valid JSON: ${error.message}`);
    }
    this.text = text.trim();
  }
}

const string = JSON.stringify; // a JSON string is also a Python literal

/** What fits on a short line stays on one. */
function write(value, leaf, indent = "") {
  if (value === null || typeof value !== "object" || value instanceof TypedJson) return leaf(value);
  const inner = (child) => write(child, leaf, `${indent}  `);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Array.isArray(value)
    ? value.map(inner)
    : [...(value instanceof Map ? value : Object.entries(value))].map(([key, child]) => `${string(key)}: ${inner(child)}`);
  const line = items.join(", ");
  if (line.length <= 64 && !line.includes("\n")) return open + line + close;
  return `${open}\n${items.map((item) => `${indent}  ${item}`).join(",\n")}\n${indent}${close}`;
}

export const toJson = (request) => write(request, (value) => (value instanceof TypedJson ? value.text : string(value)));

const PYTHON_WORDS = new Map([[null, "None"], [true, "True"], [false, "False"]]);

function pythonLeaf(value) {
  return value instanceof TypedJson ? `json.loads(${string(value.text)})` : PYTHON_WORDS.get(value) ?? string(value);
}

const shell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

export function curl({ url, request, file, keyed }) {
  const lines = [`curl ${shell(url)}`];
  if (keyed) lines.push('-H "Authorization: Bearer $ONEPASS_API_KEY"');
  if (file) {
    const name = file.name.replace(/["\\]/g, "\\$&"); // curl has quoting of its own, inside the shell's
    lines.push(`--form ${shell(`${PART}=@"./${name}"`)}`, `--form-string ${shell(`request=${toJson(request)}`)}`);
  } else {
    lines.push("-H 'Content-Type: application/json'", `--data-raw ${shell(toJson(request))}`);
  }
  return lines.join(" \\\n  ");
}

export function python({ url, request, file, keyed }) {
  const modules = [...(file || request.state instanceof TypedJson ? ["json"] : []), ...(keyed ? ["os"] : [])];
  const body = file
    ? ['data={"request": json.dumps(request)}', `files={"${PART}": open(${string(file.name)}, "rb")}`]
    : ["json=request"];
  const key = keyed ? ['headers={"Authorization": "Bearer " + os.environ["ONEPASS_API_KEY"]}'] : [];
  return [
    ...[...modules, "httpx"].map((name) => `import ${name}`),
    "",
    `request = ${write(request, pythonLeaf)}`,
    "response = httpx.post(",
    ...[string(url), ...body, ...key, "timeout=300"].map((argument) => `  ${argument},`),
    ")",
    "print(response.text)",
  ].join("\n");
}
