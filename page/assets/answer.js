// The diagnosis, in words. Every place that it names leads there.

const HOPS_AT_EACH_END = 4;

/** @param {any[]} hops @param {Navigator} navigator */
function pathRows(hops, navigator) {
  const hop = ({ gap, place, holds, tone }) =>
    gap ? html("div.row.dim", {}, `and ${gap}`) : opRow(navigator, place.op, html(`i.dot.${tone}`), placeWords(place), html(`span.end.${tone}`, {}, holds));
  const rows = hops.map(hop);
  if (rows.length > 2 * HOPS_AT_EACH_END + 1) {
    const middle = rows.slice(HOPS_AT_EACH_END, -HOPS_AT_EACH_END);
    const more = html("button.row.more", { onclick: () => (more.replaceWith(...middle), middle[0].focus()) }, "Show the rest");
    rows.splice(HOPS_AT_EACH_END, middle.length, more);
  }
  return rows.length > 1 ? [html("div.path", {}, rows)] : [];
}

/** @param {any} answer @param {string} tone @param {Navigator} navigator */
function answerPane(answer, tone, navigator) {
  const placed = (role, place) =>
    place && opRow(navigator, place.op, html("span.dim", {}, role), placeWords(place), html("span.end.dim", {}, `step ${place.step}`));
  const entry = ({ role, place, text }) => [placed(role, place), text && html("p.dim", {}, text)];
  const words = html(
    "div",
    {},
    answer.unfinished && html("p", {}, answer.unfinished),
    html(`h1.${tone}`, {}, answer.headline),
    placed(answer.role, answer.place),
    answer.sources?.map(listing),
    html("p.explanation", {}, worded(answer.explanation)),
    answer.evidence.length > 0 && html("p.dim", {}, answer.evidence.join(" ")),
    answer.advice && callout("Try", "good", answer.advice),
  );
  const details = html(
    "div",
    {},
    section("Its path to the harm", pathRows(answer.path ?? [], navigator)),
    answer.lists.map(([title, rows]) => section(title, rows.map(entry))),
    answer.missing.map((text) => callout("Incomplete", "warning", text)),
    answer.notes.map((text) => html("p.dim", {}, worded(text))),
  );
  return html("section.card.answer", { "aria-label": "Diagnosis" }, words, details.hasChildNodes() && details);
}
