// All about the selected op.

const FIGURES = ["min", "max", "rms", "mean", "zeros"];

/** @param {any[]} tensor @param {(role: string, op: ?number) => Child} link */
function tensorCard([name, type, label, bad, figures, writer], link) {
  const figure = (text, at) => html("div", {}, html("dt", {}, FIGURES[at]), html("dd", {}, text));
  return html(
    "div.tensor",
    {},
    html("div", {}, html("b", {}, name), " ", html("code", {}, type), " ", bad && html(`b.${bad.includes("NaN") ? "bad" : "warning"}`, {}, bad)),
    label && html("div.dim", {}, label),
    figures && html("dl", {}, figures.map(figure)),
    link("From", writer),
  );
}

/** The lines that the page has come first. Libraries' other frames are folded away. @param {any[]} stack */
function stackRows(stack) {
  const isListed = (frame) => !frame.library || frame.source;
  const [listed, others] = [stack.filter(isListed), stack.filter((frame) => !isListed(frame))];
  const whole = others.length > 0 && html("details", {}, html("summary", {}, `All ${stack.length} frames`), stack.map((it) => listing({ ...it, source: null })));
  return stack.length > 0 ? [listed.map(listing), whole] : [];
}

/** @param {any} graph @param {Box} box @param {Navigator & {box(op: number): Box}} navigator */
function inspected(graph, { title, phase, op }, navigator) {
  const link = (role, id) => {
    const other = navigator.has(id) && navigator.box(id);
    return other && opRow(navigator, id, html("span.dim", {}, role), html("b.name", {}, other.title), tail(other.op.module || other.op.lines[0]));
  };
  const onward = leadsOn(graph, op);
  const links = [link("Forward", op.forward), ...onward.backward.map((id) => link("Backward", id)), ...onward.readers.map((id) => link("Read by", id))];
  return [
    html("h2", {}, title, " ", html(`span.pill.${phase}`, {}, `${PHASE_MARKS[phase]} ${phase}`), " ", graph.cause?.[0] === op.id && pill([graph.cause[1], "bad"])),
    html("p.dim", {}, `${op.full}, id ${op.id}`, op.module && [html("br"), `${op.module} (${op.class})`]),
    op.error && html("pre.callout.bad", {}, op.error),
    section(op.forward == null ? "Source" : "Source of its forward op", stackRows(op.stack.map((frame) => graph.frames[frame]))),
    section("Result", op.outputs.map((tensor) => tensorCard(tensor, link))),
    section("Inputs", op.inputs.map((tensor) => tensorCard(tensor, link))),
    op.unlisted > 0 && html("p.dim", {}, `and ${op.unlisted} more tensors`),
    section("Arguments", op.arguments.map(([name, value]) => html("div.fact", {}, html("span.dim", {}, name), html("code", {}, value)))),
    section("Leads to", links.filter(Boolean).slice(0, 24)),
  ];
}

/** The ids of the ops that name this one. @param {any} graph @param {any} op */
function leadsOn(graph, op) {
  const those = (names) => graph.boxes.filter((box) => box.op && names(box.op)).map((box) => box.op.id).sort((a, b) => a - b);
  return { backward: those((it) => it.forward === op.id), readers: those((it) => it.inputs.some((tensor) => tensor[5] === op.id)) };
}
