export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so no one's text is ever parsed as markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const HUES = [255, 25, 160, 320, 195, 85];

/** Gives a question, its answer and its box one colour. */
export function tinted(node, index) {
  node.style.setProperty("--hue", HUES[index % HUES.length]);
  node.classList.add("tinted");
  return node;
}
