// The layers by steps, as a heat map.

/** @param {any} grid @param {string[]} steps */
function heatMap({ rows, ends, log, left_out }, steps) {
  const cell = (it) => html(it?.[0] === null ? "i.infinite" : "i", { style: it?.[0] != null ? { "--shade": `${8 + 0.92 * it[0]}%` } : {} });
  const strips = rows.map((row) => html("div.cells", {}, row.cells.map(cell)));
  const line = (row, at) =>
    html("div.layer", {}, html("div", {}, tail(row.name), row.odd && pill([row.odd, "warning"])), strips[at], html("code.dim", {}, row.cells.findLast(Boolean)?.[1] ?? "–"));
  let [row, column] = [0, steps.length - 1];
  const leave = () => (strips[row].children[column].classList.remove("pointed"), hideTip());
  const point = (toRow, toColumn, scrolls) => {
    leave();
    [row, column] = [clamp(toRow, 0, rows.length - 1), clamp(toColumn, 0, steps.length - 1)];
    const own = strips[row].children[column];
    own.classList.add("pointed");
    if (scrolls) own.scrollIntoView({ block: "nearest" });
    const { right, top } = own.getBoundingClientRect();
    showTip(right, top, [html("b", {}, rows[row].name), `${steps[column]}: ${rows[row].cells[column]?.[1] ?? "not measured"}`]);
  };
  const move = (down, right) => () => point(row + down, column + right, true);
  const map = html(
    "div.heat",
    {
      tabindex: 0,
      role: "application",
      "aria-label": "Layers by steps. The arrow keys go through the cells",
      onpointermove: ({ target }) => {
        const at = strips.indexOf(target.parentElement);
        at < 0 ? leave() : point(at, [...strips[at].children].indexOf(target));
      },
      onpointerleave: leave,
      onblur: leave,
      onkeydown: keys({ ArrowUp: move(-1, 0), ArrowDown: move(1, 0), ArrowLeft: move(0, -1), ArrowRight: move(0, 1) }),
    },
    rows.map(line),
  );
  const legend = html("div.legend", {}, ends[0], html("i.shades"), ends[1], log && ", log");
  return [html("div.layer.top", {}, legend, ruler(steps), html("span.dim", {}, "latest")), map, left_out && html("p.dim.foot", {}, worded(left_out))];
}

/** @param {any} layers */
function layersPane(layers) {
  if (!layers) return null;
  const body = html("div");
  const choose = (chosen) => {
    choices.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
    refill(body, heatMap(layers.grids[chosen], layers.steps));
  };
  const choices = layers.grids.map((grid, at) => html("button.tool", { onclick: () => choose(at) }, grid.name));
  choose(layers.first);
  return card("layers", "Layers", html("div.tools", {}, choices), body);
}
