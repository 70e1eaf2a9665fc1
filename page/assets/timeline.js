// Loss, gradient norm and memory over the run.

/** A line in a box of one unit for each bucket, and 1000 high. @param {any[]} points */
function plot(points) {
  const spans = points.flatMap((point, at) => (point?.span ? [[at + 0.5, 1000 - point.span[0], 1000 - point.span[1]]] : []));
  const line = spans.map(([x, , high]) => `${x},${high}`).join(" ");
  const marks = spans.map(([x, low, high]) => `M${x} ${low}V${high}`).join("");
  const shapes = spans.length > 0 && [
    svg("polygon", { points: `${spans[0][0]},1100 ${line} ${spans.at(-1)[0]},1100` }),
    svg("polyline", { points: line }),
    svg("path", { d: marks, class: spans.length < 60 ? "dots" : null }),
  ];
  return svg("svg", { viewBox: `0 -100 ${points.length} 1200`, preserveAspectRatio: "none", "aria-hidden": true }, shapes);
}

/** @param {any} timeline */
function timelinePane({ labels, tracks, current, failures, skips, marks }) {
  if (tracks.length === 0) return null;
  const left = (at) => `${((at + 0.5) / labels.length) * 100}%`;
  const sign = (kind, at, text) => html(`i.sign.${kind}`, { style: { left: left(at) } }, text);
  const cursor = sign("cursor", current);
  const values = tracks.map(() => html("code"));
  let shown = current;
  const point = (at) => {
    shown = clamp(at, 0, labels.length - 1);
    cursor.style.left = left(shown);
    tracks.forEach(({ points }, track) => {
      values[track].textContent = points[shown]?.text ?? "–";
      values[track].className = points[shown]?.bad ? "bad" : "";
    });
  };
  const tell = (at, y) => {
    point(at);
    const { left: x, top } = cursor.getBoundingClientRect();
    const figures = tracks.map(({ name, points }) => points[shown] && `${name} ${points[shown].text}`);
    const own = marks.filter(([bucket]) => bucket === shown).slice(0, 5).reverse().map(([, text]) => html("span.dim", {}, text));
    showTip(x, y ?? top, [html("b", {}, labels[shown]), ...figures, skips.includes(shown) && "A skipped update", ...own]);
  };
  const leave = () => (point(current), hideTip());
  const crosses = (points) => points.map((it, at) => it?.bad && (labels.length < 100 || at % 4 === 0 || !points[at - 1]?.bad) && sign("bad", at, "×"));
  const plots = html(
    "div.plots",
    {
      tabindex: 0,
      role: "application",
      "aria-label": "Timeline. The arrow keys go through the steps",
      onpointermove: (event) => tell(Math.floor(((event.clientX - plots.getBoundingClientRect().left) / plots.clientWidth) * labels.length), event.clientY),
      onpointerleave: leave,
      onblur: leave,
      onkeydown: keys({ ArrowLeft: () => tell(shown - 1), ArrowRight: () => tell(shown + 1), Home: () => tell(0), End: () => tell(labels.length) }),
    },
    tracks.map(({ points, measure }) => html(`div.track.measure-${measure}`, {}, plot(points), crosses(points))),
    failures.map((at) => sign("failure", at)),
    skips.map((at) => sign("skip", at)),
    marks.map(([at]) => sign("note", at)),
    cursor,
  );
  point(current);
  const names = tracks.map(({ name, measure }, at) => html(`div.measure-${measure}`, {}, html("b", {}, name), values[at]));
  const ends = tracks.map((it) => html("div", {}, html("span", {}, it.ends?.[1]), html("span", {}, it.ends?.[0], it.log && " log")));
  const legend = [[failures, "failure", "failure"], [skips, "skip", "skipped update"], [marks, "note", "mark"]].map(
    ([those, kind, word]) => those.length > 0 && html("span", {}, html(`i.key.${kind}`), word),
  );
  const chart = html("div.chart", {}, html("div.names", {}, names), plots, html("div.ends", {}, ends), ruler(labels));
  return card("timeline", "Over the run", html("div.legend", {}, legend), chart);
}

/** A few of the labels, each under its own column. @param {string[]} labels */
function ruler(labels) {
  const stride = Math.ceil(labels.length / 4);
  const label = (text, at) => at % stride === 0 && html("span", { style: { left: `${((at + 0.5) / labels.length) * 100}%` } }, text.replace(/^steps (\S+).*/, "step $1"));
  return html("div.ruler", {}, labels.map(label));
}
