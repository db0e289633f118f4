// Wires the form to the server.

import { answerView } from "./answers.js";
import { byId, element } from "./dom.js";
import { TYPES, addQuestion, readColours, readQuestions, setQuestions } from "./questions.js";
import { PART, TypedJson, curl, python, toJson } from "./snippets.js";
import { isVideo, seek, showBoxes, showFile } from "./stage.js";

const url = new URL("v1/systemone", location.href).href;
const form = byId("request");
const examples = fetch("playground/examples.json").then((response) => response.json());
let file = null;
let responseText = "";
let pending = new AbortController();

function authorization() {
  // A header holds bytes, and the server compares the key as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(byId("key").value));
  return key ? { authorization: `Bearer ${key}` } : {};
}

function readRequest() {
  const text = byId("state").value;
  const hasVideo = Boolean(file) && isVideo(file);
  const request = { state: byId("state-is-json").checked ? new TypedJson(text) : text };
  if (file) request[hasVideo ? "videos" : "images"] = [{ part: PART }];
  request.questions = readQuestions(hasVideo);
  const flags = ["permutation_average", "long_context"].filter((flag) => byId(flag).checked);
  if (flags.length) request.options = Object.fromEntries(flags.map((flag) => [flag, true]));
  return request;
}

function showCode() {
  const write = { curl, python }[byId("tabs").querySelector("[aria-pressed=true]").value];
  byId("copy").textContent = "Copy";
  byId("copy").disabled = false;
  try {
    const keyed = !byId("key-field").hidden;
    byId("code").textContent = write ? write({ url, request: readRequest(), file, keyed }) : responseText;
  } catch (error) {
    byId("code").textContent = error.message;
    byId("copy").disabled = true;
  }
}

function showResults(results, { usage = "", error = "" } = {}) {
  byId("answers").replaceChildren(...results.map((result) => answerView(result, seek)));
  byId("usage").textContent = usage;
  Object.assign(byId("error"), { textContent: error, hidden: !error });
  form.ariaBusy = "false";
  showBoxes(results);
  showCode();
}

async function ask() {
  pending.abort();
  const { signal } = (pending = new AbortController());
  form.ariaBusy = "true";
  responseText = "";
  try {
    const [json, colours] = [toJson(readRequest()), readColours()];
    const body = file ? new FormData() : new Blob([json], { type: "application/json" });
    if (file) {
      body.append("request", json);
      body.append(PART, file, PART);
    }
    const response = await fetch(url, { method: "POST", headers: authorization(), body, signal });
    const content = await response.json();
    responseText = JSON.stringify(content, null, 2);
    if (!response.ok) throw new Error(content.error.message);
    const milliseconds = Number(response.headers.get("server-timing")?.match(/total;dur=([\d.]+)/)[1]);
    const usage = `${content.usage.input_tokens.toLocaleString("en")} tokens · ${milliseconds.toFixed(1)} ms`;
    showResults([...colours].map(([id, colour]) => ({ id, colour, answer: content.answers[id] })), { usage });
  } catch (error) {
    if (!signal.aborted) showResults([], { error: error.message });
  }
}

function setFile(chosen) {
  pending.abort();
  file = chosen;
  byId("file").value = "";
  byId("file-name").textContent = file?.name ?? "Drop an image or a clip here, or choose one";
  byId("remove-file").hidden = !file;
  form.classList.toggle("has-video", Boolean(file) && isVideo(file));
  showFile(file);
  showResults([]);
}

async function showExample({ state, questions, images = [], videos = [] }) {
  const [name] = [...images, ...videos];
  const content = name && (await (await fetch(`playground/${name}`)).blob());
  byId("state").value = state;
  byId("state-is-json").checked = false;
  setQuestions(questions);
  setFile(name ? new File([content], name, { type: content.type }) : null);
}

async function connect() {
  const response = await fetch("v1/models", { headers: authorization() }).catch(() => null);
  const content = await response?.json().catch(() => null);
  const [card] = content?.data ?? [];
  byId("model").textContent = card?.id ?? content?.error?.message ?? "The server cannot be reached";
  byId("model").classList.toggle("ready", Boolean(card));
  if (card) {
    for (const button of byId("add").children) {
      button.disabled = !card.question_types.includes(button.value);
      button.title = button.disabled ? `This model does not answer ${button.value} questions` : "";
    }
    const known = ({ type }) => card.question_types.includes(type);
    const usable = Object.entries(await examples).filter(([, { questions }]) => Object.values(questions).every(known));
    const buttons = usable.map(([title, request]) =>
      element("button", { type: "button", onclick: () => showExample(request) }, title),
    );
    byId("examples").replaceChildren("Examples", ...buttons);
    if (card.id === "sample" && byId("sample-note").hidden) {
      byId("sample-note").hidden = false;
      buttons[0].click(); // the opening request is beyond it
    }
  } else if (response?.status === 401) {
    byId("key-field").hidden = false;
    byId("model").textContent = byId("key").value ? "The API key is wrong" : "Enter the API key";
    showCode();
  } else {
    setTimeout(connect, 1000);
  }
}

async function copy() {
  getSelection().selectAllChildren(byId("code"));
  // A page served over plain HTTP from another machine has no clipboard.
  const copied = await navigator.clipboard?.writeText(byId("code").textContent).then(() => true, () => false);
  byId("copy").textContent = copied ? "Copied" : "Press Ctrl+C";
}

for (const type of Object.keys(TYPES)) {
  const onclick = () => addQuestion(type).focus();
  byId("add").append(element("button", { type: "button", value: type, onclick }, `+ ${type}`));
}
for (const tab of byId("tabs").children) {
  tab.onclick = () => {
    for (const other of byId("tabs").children) other.ariaPressed = String(other === tab);
    showCode();
  };
}
form.addEventListener("input", showCode);
form.addEventListener("click", showCode); // adds and removes questions
form.onsubmit = (event) => {
  event.preventDefault();
  ask();
};
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = document.onpaste = (event) => {
  const [given] = (event.dataTransfer ?? event.clipboardData).files;
  if (!given) return;
  event.preventDefault();
  setFile(given);
};
byId("file").onchange = ({ target }) => setFile(target.files[0] ?? file);
byId("remove-file").onclick = () => setFile(null);
byId("key").onchange = connect;
byId("copy").onclick = copy;

addQuestion("choice", {
  id: "team",
  instructions: "Who takes this ticket?",
  lines: "billing: Invoices and refunds\ntech: Faults\nother",
});
addQuestion("noul", { id: "angry", instructions: "Is the writer angry?" });
addQuestion("score", { id: "urgency", instructions: "How soon?", lines: "Next week\nToday\nNow" });
setFile(null);
connect();
