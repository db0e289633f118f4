// Answers as bars.

import { element, tinted } from "./dom.js";

const percent = (share) => `${(100 * share).toFixed(1)}%`;

function bars(rows, best = Math.max(...rows.map(([, share]) => share))) {
  return rows.map(([label, share]) => {
    const fill = element("span");
    fill.style.width = percent(share);
    return element(
      "div",
      { className: share === best ? "bar best" : "bar" },
      element("span", { className: "label", title: label }, label),
      element("span", { className: "meter" }, fill),
      element("span", { className: "share" }, percent(share)),
    );
  });
}

/** One column a moment, as high as the chance that the target is visible. A click goes to that moment. */
function timeline(track, seek) {
  const columns = track.map(({ time, visible }) => {
    const title = `${time.toFixed(2)} s: ${percent(visible)} visible`;
    const column = element("button", { type: "button", title, ariaLabel: title, onclick: () => seek(time) });
    column.style.setProperty("--share", percent(visible));
    return column;
  });
  return element("div", { className: "timeline" }, ...columns);
}

/** Each gives the answer in a few words, and then its details. */
const VIEWS = {
  noul: ({ noul }) => [noul >= 0.5 ? "yes" : "no", ...bars([["yes", noul], ["no", 1 - noul]])],
  choice: ({ choice, probabilities }) => [choice, ...bars(Object.entries(probabilities).sort((a, b) => b[1] - a[1]))],
  score: ({ score, probabilities, legend }) => [
    score.toFixed(2),
    ...bars(Object.entries(probabilities).map(([level, share]) => [`${level} · ${legend[level]}`, share])),
  ],
  box: ({ box, time }, seek) => {
    const edges = Object.entries(box).map(([edge, share]) => `${edge} ${share.toFixed(3)}`);
    const show = element("button", { type: "button", onclick: () => seek(time) }, `Show ${time?.toFixed(2)} s`);
    return ["", element("p", { className: "edges" }, edges.join(" · "), ...(time === undefined ? [] : [show]))];
  },
  track: ({ track }, seek) => [
    `visible in ${track.filter(({ visible }) => visible >= 0.5).length} of ${track.length} moments`,
    timeline(track, seek),
  ],
};

export function answerView({ id, answer, colour }, seek) {
  const [verdict, ...details] = VIEWS[answer.type](answer, seek);
  const confidence = "confidence" in answer ? `confidence ${answer.confidence.toFixed(2)}` : "";
  const title = element(
    "h3",
    {},
    element("span", { className: "badge" }, answer.type),
    element("span", { className: "id" }, id),
    element("strong", {}, verdict),
    element("small", {}, confidence),
  );
  return tinted(element("article", { className: "answer" }, title, ...details), colour);
}
