// What fills the peak.

/** @param {any} memory @param {Navigator} navigator */
function memoryPane(memory, navigator) {
  if (!memory) return null;
  const band = (kind, share, properties) => html(`i.kind-${kind ?? 5}`, { style: { width: `${Math.min(share, 1) * 100}%` }, ...properties });
  const hovered = ({ name, size }) => ({
    onpointermove: (event) => showTip(event.clientX, event.clientY, [html("b", {}, name), size]),
    onpointerleave: hideTip,
  });
  const limit = memory.limit && html("span.limit", { style: { left: `${memory.limit[0] * 100}%` } }, html("b", {}, `limit ${memory.limit[1]}`));
  const peak = memory.kinds.length > 0 && [
    html("div.peak", {}, html("div", {}, memory.kinds.map((it) => band(it.kind, it.share, hovered(it)))), limit),
    html("div.legend", {}, memory.kinds.map((it) => html("span", {}, html(`i.key.kind-${it.kind}`), it.name, html("b", {}, it.size)))),
  ];
  const holder = ({ size, share, kind, place, name, source, tensors }) =>
    opRow(navigator, place?.op, html("span.share", {}, band(kind, share)), html("code.size", {}, size), place ? html("b.name", {}, place.line) : tail(name), source && html("code.dim.cut", { title: source }, source), tensors && html("span.end.dim", {}, tensors));
  const remedy = ({ size, change, fits }) => html("div.fact", {}, html("code", {}, size), html("span", {}, change, " ", !fits && pill(["still too much", "warning"])));
  const lists = memory.lists.map(([title, rows]) => section(title, rows.map(holder)));
  const about = html("span.dim", {}, memory.about);
  return card("memory", "What fills the peak", about, memory.warning && callout("Leak", "warning", memory.warning), peak, lists, section("Estimated peak if you", memory.remedies.map(remedy)));
}
