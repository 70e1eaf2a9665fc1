// Finding ops among those that the page holds.

const MOST_FOUND = 100;

/** As in the viewer, `41` is line 41 of any file, and `train.py:41` is not line 410. @param {string} line @param {string} word */
function isLine(line, word) {
  const number = word.match(/(?:^|:)(\d+)$/)?.[1];
  return line.toLowerCase().includes(word) && (!number || line.endsWith(`:${number}`));
}

/** @param {Box} box @param {string} typed One word, in lower case. */
function matches({ op, badge }, typed) {
  const [, field, word] = typed.match(/^(?:(op|module|line):)?(.*)$/);
  const has = (...texts) => texts.some((text) => text?.toLowerCase().includes(word));
  const fields = { op: has(op.full), module: has(op.module, op.class), line: op.lines.some((line) => isLine(line, word)) };
  const labels = [...op.outputs, ...op.inputs].map((tensor) => tensor[2]);
  return field ? fields[field] : Object.values(fields).includes(true) || has(op.shape, badge?.[0], ...labels);
}

/** @param {Box[]} boxes @param {Navigator} navigator */
function searchBox(boxes, navigator) {
  const ops = boxes.filter((box) => box.op).sort((a, b) => a.op.id - b.op.id);
  const list = html("div.found", { hidden: "", onclick: () => (list.hidden = true) });
  const row = (box) =>
    opRow(navigator, box.op.id, html(`i.mark.${box.phase}`, {}, PHASE_MARKS[box.phase]), html("b", {}, box.title), tail(box.op.module || box.op.lines[0]), html("span.end.dim", {}, box.op.shape), pill(box.badge));
  const search = () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = ops.filter((box) => words.every((word) => matches(box, word)));
    const count = `${found.length || "No"} ${found.length === 1 ? "op" : "ops"}${found.length > MOST_FOUND ? `, of which these are the first ${MOST_FOUND}` : ""}`;
    refill(list, html("p.dim", { role: "status" }, count), found.slice(0, MOST_FOUND).map(row));
    list.hidden = words.length === 0;
  };
  const first = () => !list.hidden && list.querySelector("button");
  const hint = "Search ops: a name, module, line or NaN";
  const input = html("input", { type: "search", placeholder: hint, "aria-label": hint, oninput: search, onfocus: search, onkeydown: keys({ Enter: () => first() && first().click() }) });
  const move = (by) => {
    const stops = [input, ...list.querySelectorAll("button")];
    stops[stops.indexOf(document.activeElement) + by]?.focus();
  };
  const onkeydown = keys({ ArrowDown: () => move(1), ArrowUp: () => move(-1), Escape: () => (input.focus(), (list.hidden = true)) });
  // Safari gives a button no focus when it is clicked, which would close the list before the click arrives.
  list.addEventListener("mousedown", (event) => event.preventDefault());
  const node = html("div.search", { onkeydown, onfocusout: (event) => (list.hidden ||= !node.contains(event.relatedTarget)) }, input, list);
  return { node, input };
}
