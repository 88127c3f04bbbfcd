// Describes the elements for each kind of section.

// A longer text may wrap.
const SHORT_CHARS = 32;
// With more seconds than this between two samples, a plot shows a gap.
const GAP_SECONDS = 12;

function drawCell(tag, { text, tone, detail, meter, link }, attributes = {}) {
  const isLong = Math.max(text.length, detail?.length ?? 0) > SHORT_CHARS;
  return el(
    tag,
    { ...attributes, class: `${tone}${isLong ? " long" : ""}${text ? "" : " empty"}` },
    el("div", {},
      link ? el("a", { href: `#/${link}` }, text) : el("span", {}, text),
      detail && el("small", {}, detail),
      meter !== undefined && el("progress", { value: meter }),
    ),
  );
}

function drawFacts(facts) {
  return facts.map(([name, cell]) => el("div", { key: name }, el("dt", {}, name), drawCell("dd", cell)));
}

function drawPager({ id, page, pages }) {
  const button = (label, to) =>
    el("button", { "data-table": id, "data-page": to, "aria-disabled": String(to < 0 || to >= pages) }, label);
  return el("span", { class: "pager" }, button("Previous", page - 1), ` ${page + 1} of ${pages} `, button("Next", page + 1));
}

function drawTable({ columns, rows, note }) {
  const header = el("tr", {}, columns.map((name) => el("th", { scope: "col" }, name)));
  const drawRow = ({ key, cells }) => el("tr", { key }, cells.map((cell, at) => drawCell("td", cell, { "data-label": columns[at] })));
  return [
    rows.length > 0 && el("table", {}, el("thead", {}, header), el("tbody", {}, rows.map(drawRow))),
    note && el("p", { class: "quiet" }, note),
  ];
}

function drawPlot({ title, latest, peak, points }) {
  const seconds = Math.max(60, points[0][0]);
  const top = Math.max(...points.map(([, value]) => value)) || 1;
  const steps = points.map(([age, value], at) => {
    const place = `${(100 - (100 * age) / seconds).toFixed(1)},${(29 - (27 * value) / top).toFixed(1)}`;
    return at > 0 && points[at - 1][0] - age <= GAP_SECONDS ? `L${place}` : `M${place}h0`;
  });
  return el("figure", { key: title },
    el("figcaption", {}, el("span", { class: "quiet" }, title), el("strong", {}, latest)),
    el("svg", { viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": "true" }, el("path", { d: steps.join("") })),
    el("small", {}, `peak ${peak} in the last ${Math.round(seconds / 60)} min`),
  );
}

function drawLog({ lines, error }) {
  const drawLine = ({ key, source, text }) =>
    el("div", { key, class: source === null ? "mark" : "line" }, source && el("span", { class: "quiet" }, `${source} `), text);
  return [
    ...(lines?.length === 0 ? [el("div", { class: "mark" }, "nothing has been written")] : (lines ?? []).map(drawLine)),
    ...(error ? [el("div", { key: "error", class: "mark bad" }, `the log is not being followed: ${error}`)] : []),
  ];
}

const BODIES = {
  table: drawTable,
  facts: ({ facts }) => el("dl", {}, drawFacts(facts)),
  plots: ({ plots }) => plots.length ? el("div", { class: "plots" }, plots.map(drawPlot)) : el("p", { class: "quiet" }, "Nothing has been measured."),
  text: ({ text }) => el("pre", {}, text),
  log: ({ of }) => el("pre", { key: of, tabindex: 0, "data-log": of, "data-own-content": true }),
};

function drawSection(section) {
  const { id, kind, title, total, pages } = section;
  const heading = el("h2", {}, kind === "table" ? `${title} (${total})` : title);
  return el("section", { key: id, id }, el("div", { class: "head" }, heading, pages > 1 && drawPager(section)), BODIES[kind](section));
}
