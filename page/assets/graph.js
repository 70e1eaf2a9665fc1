// Drawing one picture of the graph, and moving about in it. Every coordinate comes with the page.

/** @typedef {{title: string, subtitle: string, phase: string, badge: ?[string, string], parent: ?number, picture?: ?number, op?: any}} Box */

const MARGIN = 160;
const ZOOMS = [0.15, 2];

/** Rows of seven numbers, each stored as its difference from the one before. @param {number[]} differences */
function rowsOf(differences) {
  const rows = [];
  for (let at = 0; at < differences.length; at += 7) {
    rows.push(differences.slice(at, at + 7).map((change, column) => change + (rows.at(-1)?.[column] ?? 0)));
  }
  return rows;
}

/** @param {number[]} link */
function wire([source, fromX, fromY, bend, toX, toY, state]) {
  const [isLit, arrives] = [state & 2, state & 1];
  const side = isLit ? 5 : 3.8;
  const end = arrives ? toY - side * 1.2 : toY;
  const middle = (bend + end) / 2;
  const line = fromX === toX ? `V${end}` : `V${bend}C${fromX} ${middle} ${toX} ${middle} ${toX} ${end}`;
  const head = `${toX},${toY} ${toX - side * 0.85},${toY - side * 1.4} ${toX + side * 0.85},${toY - side * 1.4}`;
  const parts = [svg("path", { d: `M${fromX} ${fromY}${line}` }), arrives ? svg("polygon", { points: head }) : null];
  return svg("g", { class: isLit ? "lit" : null, "data-source": source }, parts);
}

class GraphView {
  #graph;
  #onOp;
  #zoom = 1;
  #size = [0, 0];
  #selected = null;
  /** @type {Map<number, HTMLElement>} By box, in the order in which they ran. */
  #buttons = new Map();
  #sheet = html("div.sheet");
  #extent = html("div.extent", {}, this.#sheet);
  /** The open modules around what was last chosen, whose own titles may be far off the screen. */
  crumbs = html("nav.crumbs", { "aria-label": "Open modules" });
  node = html("div.canvas", { role: "tree", "aria-label": "The step's graph", tabindex: -1 }, this.#extent);

  /** @param {any} graph @param {(box: number) => void} onOp */
  constructor(graph, onOp) {
    [this.#graph, this.#onOp] = [graph, onOp];
    this.node.addEventListener("pointerdown", (event) => this.#drag(event));
    this.node.addEventListener("wheel", (event) => this.#pinch(event), { passive: false });
    this.#show(0);
  }

  /** @param {number} box */
  #outwards(box) {
    return box == null ? [] : [box, ...this.#outwards(this.#graph.boxes[box].parent)];
  }

  /** What stands for a box in this picture: itself, or the closed module that has it. @param {number} box */
  #standIn(box) {
    return this.#outwards(box).map((each) => this.#buttons.get(each)).find(Boolean);
  }

  /** @param {number[]} item @param {number} order */
  #draw([index, x, y, width, height, state, shape], order) {
    const [box, isOpen, depth] = [this.#graph.boxes[index], Boolean(state & 1), state >> 2];
    const [isGroup, place] = [!("op" in box), { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` }];
    const isLeftOut = isGroup && !isOpen && box.picture == null;
    const roles = {
      role: "treeitem",
      tabindex: -1,
      "aria-level": depth + 1,
      "aria-expanded": isGroup ? isOpen : null,
      "aria-disabled": isLeftOut || null,
      "data-order": order,
      title: isLeftOut ? `${box.title}: its ops are not in this page` : `${box.title}\n${box.subtitle}`,
      onclick: () => (isGroup ? this.#toggle(index, !isOpen) : this.#onOp(index)),
      onfocus: () => this.#rove(button),
      onkeydown: keys({
        ArrowDown: () => this.#step(order + 1),
        ArrowUp: () => this.#step(order - 1),
        ArrowRight: () => (isOpen ? this.#step(order + 1) : button.click()),
        ArrowLeft: () => (isOpen ? button.click() : this.#buttons.get(box.parent)?.focus()),
      }),
    };
    const flags = [box.phase, isGroup && "group", state & 2 && "lit", box.badge?.[1]].filter(Boolean).join(".");
    const lines = [
      html("span.first", {}, html("i", {}, isGroup ? "+" : PHASE_MARKS[box.phase]), html("b", {}, box.title), pill(box.badge)),
      html("span.second", {}, box.subtitle),
      this.#graph.shapes[shape] && html("span.gives", {}, this.#graph.shapes[shape]),
    ];
    const button = isOpen ? html("button", roles, `− ${box.title}`) : html(`button.box.${flags}`, { ...roles, style: place }, lines);
    this.#buttons.set(index, button);
    return isOpen ? html(`div.frame.${box.phase}`, { style: place }, button) : button;
  }

  /** @param {number} picture */
  #show(picture) {
    const { size, items, links } = this.#graph.pictures[picture];
    this.#buttons.clear();
    const wires = rowsOf(links).sort((a, b) => (a[6] & 2) - (b[6] & 2)).map(wire);
    const drawn = rowsOf(items).map((item, order) => this.#draw(item, order));
    refill(this.#sheet, drawn, svg("svg", { width: size[0], height: size[1], "aria-hidden": true }, wires));
    const cause = this.#graph.boxes.findIndex((box) => box.op && box.op.id === this.#graph.cause?.[0]);
    const flagged = cause >= 0 && this.#standIn(cause);
    if (flagged?.matches?.(".box")) flagged.append(html("span.flag", {}, this.#graph.cause[1]));
    this.#size = size;
    this.#scale(this.#zoom);
    this.#mark();
  }

  #mark() {
    const chosen = this.#standIn(this.#selected);
    this.#buttons.forEach((button) => button.setAttribute("aria-selected", button === chosen));
    this.#sheet.querySelectorAll("g").forEach((each) => each.classList.toggle("chosen", each.dataset.source === chosen?.dataset.order));
    this.#rove(chosen ?? [...this.#buttons.values()][0]);
  }

  /** @param {?number} box */
  #name(box) {
    const open = this.#outwards(box).filter((each) => this.#buttons.get(each)?.ariaExpanded === "true").reverse();
    const crumb = (group) => {
      const { title } = this.#graph.boxes[group];
      return html("button.tool.cut", { "aria-label": `Close ${title}`, onclick: () => this.#toggle(group, false) }, `− ${title}`);
    };
    refill(this.crumbs, open.map(crumb));
  }

  /** The whole graph is one stop for Tab. @param {HTMLElement} stop */
  #rove(stop) {
    this.#buttons.forEach((button) => (button.tabIndex = button === stop ? 0 : -1));
  }

  /** @param {number} order */
  #step(order) {
    [...this.#buttons.values()][order]?.focus();
  }

  /** Its top stays where it was on the screen. @param {number} box @param {boolean} opens */
  #toggle(box, opens) {
    const { picture, parent } = this.#graph.boxes[box];
    const next = opens ? picture : this.#pictureIn(parent);
    if (next == null && opens) return;
    const top = () => {
      const rect = this.#buttons.get(box).closest(".box, .frame").getBoundingClientRect();
      return [rect.left + rect.width / 2, rect.top];
    };
    const before = top();
    this.#show(next ?? 1);
    this.node.scrollBy(...top().map((now, side) => now - before[side]));
    this.#buttons.get(box).focus();
    this.#name(box);
  }

  /** The one in which a group is open. @param {?number} group */
  #pictureIn(group) {
    return group == null ? 1 : this.#graph.boxes[group].picture;
  }

  /** @param {number} zoom */
  #scale(zoom) {
    this.#zoom = clamp(zoom, ...ZOOMS);
    const [width, height] = this.#size.map((side) => `${side * this.#zoom + 2 * MARGIN}px`);
    Object.assign(this.#extent.style, { width, height });
    Object.assign(this.#sheet.style, { left: `${MARGIN}px`, top: `${MARGIN}px`, scale: this.#zoom });
  }

  /** About a point of the window, by default the middle of the graph. @param {number} factor @param {number[]} [point] */
  zoomBy(factor, point) {
    const { left, top, width, height } = this.node.getBoundingClientRect();
    const [x, y] = point ?? [left + width / 2, top + height / 2];
    const [before, zoom] = [this.#sheet.getBoundingClientRect(), this.#zoom];
    this.#scale(zoom * factor);
    const [after, growth] = [this.#sheet.getBoundingClientRect(), this.#zoom / zoom];
    this.node.scrollBy(after.left + (x - before.left) * growth - x, after.top + (y - before.top) * growth - y);
  }

  fit() {
    this.#scale(Math.min(1, (this.node.clientWidth - 24) / this.#size[0], (this.node.clientHeight - 24) / this.#size[1]));
    this.node.scrollTo((this.node.scrollWidth - this.node.clientWidth) / 2, (this.node.scrollHeight - this.node.clientHeight) / 2);
  }

  /** @param {WheelEvent} event */
  #pinch(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.zoomBy(Math.exp(-clamp(event.deltaY, -40, 40) / 200), [event.clientX, event.clientY]);
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    if (event.pointerType !== "mouse" || event.button !== 0 || event.target.closest("button") || event.offsetX > this.node.clientWidth && event.target === this.node) return;
    this.node.setPointerCapture(event.pointerId);
    const move = ({ movementX, movementY }) => this.node.scrollBy(-movementX, -movementY);
    this.node.addEventListener("pointermove", move);
    this.node.addEventListener("lostpointercapture", () => this.node.removeEventListener("pointermove", move), { once: true });
  }

  /** Opens the modules around it if they are closed. @param {number} box */
  select(box) {
    this.#selected = box;
    const own = this.#pictureIn(this.#graph.boxes[box].parent);
    if (this.#buttons.has(box)) this.#mark();
    else this.#show(own ?? 0);
    this.#name(box);
  }

  /** Back to the picture that the page opened on. */
  reset() {
    this.#zoom = 1;
    this.#show(0);
  }

  /** Brings the selected box to the middle, and moves nothing but the graph. @param {boolean} takesFocus */
  centre(takesFocus) {
    const button = this.#standIn(this.#selected);
    const [own, around, sheet] = [button ?? this.#sheet, this.node, this.#extent].map((it) => it.getBoundingClientRect());
    const across = sheet.width - 2 * MARGIN <= around.width ? sheet : own;
    const up = Math.min(own.top + own.height / 2 - around.top - around.height * 0.45, sheet.bottom - MARGIN + 24 - around.bottom);
    this.node.scrollBy(across.left + across.width / 2 - around.left - this.node.clientWidth / 2, Math.max(up, sheet.top + MARGIN - 24 - around.top));
    if (takesFocus) button?.focus({ preventScroll: true });
  }
}
