// The editors of the questions.

import { byId, element, tinted } from "./dom.js";

export const TYPES = {
  choice: { hint: "Which one?", lines: "One option a line, as name or name: description" },
  noul: { hint: "A yes-or-no question" },
  score: { hint: "How much?", lines: "One level a line, lowest first" },
  box: { hint: "What to find" },
  track: { hint: "What to follow through the clip" },
};

const editors = new Set();
let added = 0;

export function addQuestion(type, { id, instructions = "", lines = "" } = {}) {
  const colour = added++;
  const field = (tag, name, properties) => element(tag, { name, ariaLabel: name, ...properties });
  const fields = {
    id: field("input", "id", { value: id ?? `${type}_${added}`, placeholder: "id", spellcheck: false }),
    instructions: field("input", "instructions", { value: instructions, placeholder: TYPES[type].hint }),
  };
  if (TYPES[type].lines) {
    fields.criteria = field("textarea", "criteria", { value: lines, rows: 3, placeholder: TYPES[type].lines });
  } else if (type === "box") {
    fields.at = field("input", "at", { type: "number", step: "any", placeholder: "At second 0 of the clip" });
  } else if (type === "track") {
    fields.rate = field("select", "rate");
    fields.rate.append(new Option("1 box a second", 1), new Option("2 boxes a second", 2));
  }

  const editor = { type, fields, colour };
  const remove = element("button", { type: "button", className: "remove", ariaLabel: "Remove the question" }, "×");
  const { id: idField, ...others } = fields;
  const badge = element("span", { className: "badge" }, type);
  const node = element("div", { className: "question" }, badge, idField, remove, ...Object.values(others));
  remove.onclick = () => {
    editors.delete(editor);
    node.remove();
  };
  editors.add(editor);
  byId("questions").append(tinted(node, colour));
  return fields.instructions;
}

/** Replaces all editors by those of a request's questions, whose options have no descriptions. */
export function setQuestions(questions) {
  editors.clear();
  byId("questions").replaceChildren();
  for (const [id, { type, instructions, criteria = [] }] of Object.entries(questions)) {
    addQuestion(type, { id, instructions, lines: (type === "choice" ? Object.keys(criteria) : criteria).join("\n") });
  }
}

/** Maps, since an object would move keys such as "2" to the front, and the order of options matters. */
function unique(pairs, what) {
  const map = new Map();
  for (const [key, value] of pairs) {
    if (map.has(key)) throw new Error(`The ${what} “${key}” is given twice.`);
    map.set(key, value);
  }
  return map;
}

function option(line) {
  const [, name, description] = line.match(/^(.+?)(?::\s+(.+))?$/s);
  return [name, description ?? null];
}

function read({ type, fields }, hasVideo) {
  const question = { type, instructions: fields.instructions.value };
  const lines = fields.criteria?.value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (type === "choice") question.criteria = unique(lines.map(option), "option");
  if (type === "score") question.criteria = lines;
  if (type === "box" && hasVideo) question.at = Number(fields.at.value);
  if (type === "track") question.rate = Number(fields.rate.value);
  return question;
}

export function readQuestions(hasVideo) {
  return unique([...editors].map((editor) => [editor.fields.id.value, read(editor, hasVideo)]), "question id");
}

export function readColours() {
  return new Map([...editors].map(({ fields, colour }) => [fields.id.value, colour]));
}
