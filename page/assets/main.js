// Unpacking the page's data, and putting its panes together.

const KEYS = [
  ["Tab", "From pane to pane"],
  ["↓ ↑", "The next or previous box of the graph"],
  ["→ ←, Enter", "Open or close a module. Enter selects an op"],
  ["Home, End", "In the graph, the cause and the harm"],
  ["P, C, B", "The op's producer, its consumer, and its backward or forward op"],
  ["/", "Search. op:, module: and line: ask for one field"],
  ["F, + −", "Fit and zoom. Drag to pan, and scroll with Ctrl to zoom"],
  ["T", "Light or dark"],
];

async function unpacked() {
  const texts = JSON.parse(document.getElementById("texts").textContent);
  const bytes = Uint8Array.from(atob(document.getElementById("numbers").textContent), (letter) => letter.charCodeAt(0));
  const [data, boxes, pictures] = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const restore = (holder) => {
    for (const key of Array.isArray(holder) ? holder.keys() : Object.keys(holder)) {
      if (typeof holder[key] === "string") holder[key] = texts[holder[key]];
      else if (holder[key] && typeof holder[key] === "object") restore(holder[key]);
    }
  };
  restore([data, boxes]);
  Object.assign(data.graph, { boxes, pictures });
  return data;
}

function switchTheme() {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
}

/** @param {any} data */
function show(data) {
  const explorer = new Explorer(data.graph);
  const [memory, layers] = [memoryPane(data.memory, explorer), layersPane(data.layers)];
  const facts = (title, pairs) => html("details", {}, html("summary", {}, title), pairs.map(([name, value]) => html("div.fact", {}, html("span.dim", {}, name), html("span", {}, value))));
  const about = html("footer", {}, facts("Keys", KEYS), facts("Environment", data.environment), html("p.dim", {}, `A page by gradtape. ${data.discloses}`));
  // What shows the failure best comes first.
  const lead = { oom: memory, suspect: layers }[data.verdict];
  const timeline = timelinePane(data.timeline);
  const panes = new Set([...(lead ? [lead, timeline] : []), explorer.node, timeline, memory, layers, about]);
  const logo = svg("svg", { viewBox: "0 0 30 20", class: "logo", "aria-hidden": true }, svg("path", { d: "M7 16.5H23" }), [7, 23].map((cx) => svg("circle", { cx, cy: 10, r: 5.4 })));
  const theme = html("button.tool.end", { onclick: switchTheme }, "Light or dark");
  const header = html("header.bar", {}, logo, html("b.cut", {}, data.name), pill(data.badge), html("span.dim.cut", {}, data.about), theme);
  document.title = `${data.name} - gradtape`;
  document.getElementById("waiting").replaceWith(header, html("main", {}, answerPane(data.answer, data.badge[1], explorer), html("div.stage", {}, [...panes])), tip);
  document.addEventListener("keydown", keys({ ...explorer.shortcuts, t: switchTheme }));
  // A notebook's cell may have no size until it is scrolled to.
  const sized = new ResizeObserver(() => explorer.node.clientWidth > 0 && (sized.disconnect(), explorer.reset(false)));
  sized.observe(explorer.node);
}

show(await unpacked());
