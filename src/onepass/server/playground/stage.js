// The picture or clip, with boxes and tracks laid over it.

import { byId, element, tinted } from "./dom.js";

const BOX_SECONDS = 0.5; // how long before and after its moment a box is shown on a clip

let medium = null;
let marks = [];

// Browsers give some containers no type.
export const isVideo = (file) => file.type.startsWith("video/") || /\.(mkv|ts|flv)$/i.test(file.name);

export function showFile(file) {
  if (medium) URL.revokeObjectURL(medium.src);
  const stage = byId("stage");
  stage.hidden = !file;
  stage.replaceChildren();
  [medium, marks] = [null, []];
  if (!file) return;
  const src = URL.createObjectURL(file);
  medium = isVideo(file)
    ? element("video", { src, controls: true, muted: true, loop: true, playsInline: true })
    : element("img", { src, alt: file.name });
  const frame = element("div", { className: "frame" }, medium);
  medium.onerror = () => frame.replaceWith("This browser cannot show the file. The model may still read it.");
  stage.append(frame);
}

export function showBoxes(results) {
  for (const { node } of marks) node.remove();
  marks = results
    .filter(({ answer }) => medium && (answer.box || answer.track))
    .map(({ id, answer, colour }) => ({
      answer,
      node: tinted(element("div", { className: "box" }, element("span", {}, id)), colour),
    }));
  if (!marks.length) return;
  medium.after(...marks.map(({ node }) => node));
  const timed = marks.find(({ answer }) => "time" in answer);
  if (marks.some(({ answer }) => answer.track)) medium.play().catch(() => {}); // the controls still start it
  else if (timed) seek(timed.answer.time);
  draw(marks);
}

export function seek(time) {
  medium.pause();
  medium.currentTime = time;
}

/** A track's box glides between the moments where its target is visible. */
function trackBox(track, time) {
  const next = track.findIndex((point) => point.time > time);
  const [before, after] = next < 0 ? [track.at(-1), track.at(-1)] : [track[Math.max(next - 1, 0)], track[next]];
  const progress = before === after ? 0 : (time - before.time) / (after.time - before.time);
  const nearest = progress < 0.5 ? before : after;
  if (nearest.visible < 0.5) return null;
  if (Math.min(before.visible, after.visible) < 0.5) return nearest.box;
  const glide = ([edge, from]) => [edge, from + progress * (after.box[edge] - from)];
  return Object.fromEntries(Object.entries(before.box).map(glide));
}

function boxAt(answer, time) {
  if (answer.track) return trackBox(answer.track, time);
  return "time" in answer && Math.abs(answer.time - time) > BOX_SECONDS ? null : answer.box;
}

function draw(drawn) {
  if (drawn !== marks) return;
  for (const { answer, node } of marks) {
    const box = boxAt(answer, medium.currentTime);
    node.hidden = !box;
    if (box) node.style.inset = [box.top, 1 - box.right, 1 - box.bottom, box.left].map((x) => `${100 * x}%`).join(" ");
  }
  if (medium instanceof HTMLVideoElement) requestAnimationFrame(() => draw(drawn));
}
