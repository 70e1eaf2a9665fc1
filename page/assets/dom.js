// The small parts that the page is made of. Text from a trace goes in only as text nodes and attributes' values.

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */
/** @typedef {{op: ?number, name: ?string, line: string, module: ?string, step: number}} Place */
/** @typedef {{has(op: ?number): boolean, go(op: number): void}} Navigator */

const PHASE_MARKS = { forward: "▼", backward: "▲", optimizer: "◆" };

/** @template {Element} T @param {T} node @param {Record<string, any>} properties @param {Child[]} children @returns {T} */
function dressed(node, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach(([key, each]) => node.style.setProperty(key, each));
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** @param {string} selector As in `p.dim.small`. @param {Child[]} children @returns {HTMLElement} */
function html(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return dressed(document.createElement(tag), { class: classes.join(" ") || null, ...properties }, children);
}

/** @param {string} tag @param {Child[]} children @returns {SVGElement} */
function svg(tag, properties = {}, ...children) {
  return dressed(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

/** @param {Element} node @param {Child[]} children */
function refill(node, ...children) {
  node.replaceChildren();
  dressed(node, {}, children);
}

/** @param {string} title @param {Child[]} rows Nothing is shown without any. */
function section(title, rows) {
  return rows.length > 0 && html("section", {}, html("h3", {}, title), rows);
}

/** @param {string} name @param {string} title @param {Child} beside @param {Child[]} children */
function card(name, title, beside, ...children) {
  return html(`section.card.${name}`, { "aria-label": title }, html("header", {}, html("h2", {}, title), beside), children);
}

/** @param {?[string, string]} badge A word and its tone. */
function pill(badge) {
  return badge && html(`span.pill.${badge[1]}`, {}, badge[0]);
}

/** @param {string} label @param {string} tone @param {string} text */
function callout(label, tone, text) {
  return html(`p.callout.${tone}`, {}, html("b", {}, label), " ", worded(text));
}

/** Our own sentences put commands in backquotes. @param {string} text */
function worded(text) {
  return text.split(/`(gradtape [^`]*)`/).map((part, at) => (at % 2 ? html("code", {}, part) : part));
}

/** A row that leads to an op, if the page holds it. @param {Navigator} navigator @param {?number} op @param {Child[]} children */
function opRow(navigator, op, ...children) {
  if (!navigator.has(op)) return html("div.row", {}, children);
  return html("button.row", { "data-op": op, onclick: () => navigator.go(op) }, children);
}

/** The end of a path says more than its start, so the start is what gets cut. @param {string} text */
function tail(text) {
  return html("span.dim.tail", { title: text }, html("bdi", {}, text));
}

/** @param {Place} place */
function placeWords(place) {
  return [place.name && html("b.name", {}, place.name), tail(place.module || place.line)];
}

/** @param {?{file: string, line: number, function: ?string, source: ?string}} frame */
function listing(frame) {
  if (!frame) return null;
  const inside = frame.function && frame.function !== "<module>" && html("span.dim", {}, ` in ${frame.function}`);
  const code = frame.source && html("pre", {}, html("span", {}, frame.line), html("code", {}, frame.source));
  return html("div.listing", {}, html("div", {}, `${frame.file}:${frame.line}`, inside), code);
}

const tip = html("div.tip", { role: "status", hidden: "" });

/** @param {number} x @param {number} y @param {Child[]} lines */
function showTip(x, y, lines) {
  refill(tip, lines.filter(Boolean).map((line) => html("div", {}, line)));
  tip.hidden = false;
  const fitted = (at, size, room) => Math.max(4, at + 14 + size > room ? at - 14 - size : at + 14);
  tip.style.left = `${fitted(x, tip.offsetWidth, document.documentElement.clientWidth)}px`;
  tip.style.top = `${fitted(y, tip.offsetHeight, innerHeight)}px`;
}

function hideTip() {
  tip.hidden = true;
}

/** @param {number} value @param {number} low @param {number} high */
function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** A listener that obeys these keys, unless they are part of a shortcut or of typing. @param {Record<string, () => void>} actions */
function keys(actions) {
  return (/** @type {KeyboardEvent} */ event) => {
    const isTyping = event.key.length === 1 && event.target instanceof HTMLInputElement;
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key]();
  };
}
