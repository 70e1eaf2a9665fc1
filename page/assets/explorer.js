// The graph with its search and its inspector, and the one op that they are about.

/** @implements {Navigator} */
class Explorer {
  #graph;
  #view;
  #search;
  #selected = null;
  #inspector = html("aside.inspector", { "aria-label": "The selected op", tabindex: 0 });
  /** @type {Map<number, number>} Boxes, by their ops' ids. */
  #boxes = new Map();

  /** @param {any} graph */
  constructor(graph) {
    this.#graph = graph;
    graph.boxes.forEach((box, index) => box.op && this.#boxes.set(box.op.id, index));
    this.#view = new GraphView(graph, (box) => this.#select(graph.boxes[box].op.id));
    this.#search = searchBox(graph.boxes, this);
    const view = this.#view;
    const tool = (text, label, onclick) => html("button.tool", { onclick, title: label, "aria-label": label }, text);
    const tools = html(
      "div.tools",
      {},
      tool("−", "Zoom out", () => view.zoomBy(0.8)),
      tool("+", "Zoom in", () => view.zoomBy(1.25)),
      tool("Fit", "Fit", () => view.fit()),
      tool("Reset", "Reset", () => this.reset(true)),
    );
    const body = graph.boxes.length > 0 ? html("div.panes", {}, html("div.graph", {}, view.node, view.crumbs), this.#inspector) : html("p.dim", {}, "The trace has no ops of this step.");
    this.node = card("explorer", `Step ${graph.step}`, [this.#search.node, tools], body, [graph.left_out, ...graph.beyond].filter(Boolean).map((text) => html("p.dim.foot", {}, worded(text))));
    view.node.addEventListener("keydown", keys({ Home: () => this.reset(true), End: () => this.go(graph.harm) }));
  }

  /** Those that work anywhere on the page. */
  get shortcuts() {
    const own = () => this.box(this.#selected)?.op ?? { inputs: [] };
    const onward = () => leadsOn(this.#graph, own());
    const badFirst = () => own().inputs.filter((it) => this.has(it[5])).sort((a, b) => Boolean(b[3]) - Boolean(a[3]));
    return {
      "/": () => this.#search.input.focus(),
      "+": () => this.#view.zoomBy(1.25),
      "-": () => this.#view.zoomBy(0.8),
      f: () => this.#view.fit(),
      p: () => this.go(badFirst()[0]?.[5]),
      c: () => this.go(onward().readers[0]),
      b: () => this.go(own().forward ?? onward().backward[0]),
    };
  }

  /** @param {?number} op */
  has(op) {
    return this.#boxes.has(op);
  }

  /** @param {number} op @returns {Box} */
  box(op) {
    return this.#graph.boxes[this.#boxes.get(op)];
  }

  /** @param {?number} op */
  #select(op) {
    if (!this.has(op)) return;
    this.#selected = op;
    this.#view.select(this.#boxes.get(op));
    refill(this.#inspector, inspected(this.#graph, this.box(op), this));
    this.#inspector.scrollTop = 0;
    document.querySelectorAll(".path [data-op]").forEach((row) => row.classList.toggle("current", row.dataset.op === `${op}`));
  }

  /** @param {?number} op */
  go(op) {
    if (!this.has(op)) return;
    this.#select(op);
    this.#view.centre(true);
    this.#view.node.scrollIntoView({ block: "nearest" });
  }

  /** To where the page opened. @param {boolean} takesFocus */
  reset(takesFocus) {
    this.#view.reset();
    this.#select(this.#graph.selected);
    this.#view.centre(takesFocus);
  }
}
