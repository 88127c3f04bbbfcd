// Whatever the cluster says goes into text nodes. Nothing here parses markup.
"use strict";

const REFRESH_MS = 1500;
const HIDDEN_WHEN_EMPTY = ["troubles", "waiting"];

const token = new URLSearchParams(location.search).get("token");
const byId = (id) => document.getElementById(id);
const dialog = document.querySelector("dialog");
const drawn = new Map();
let pages = {};
let turn = 0;
let timer;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function get(path, query) {
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, token })}`).catch(() => {
    throw new Error("`moorline ui` has stopped");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function showLog(title, query) {
  byId("log-title").textContent = title;
  byId("log").textContent = "Reading…";
  dialog.showModal();
  const text = await get("log", query).then((response) => response.text(), (error) => error.message);
  if (byId("log-title").textContent !== title) return;
  byId("log").textContent = text || "It has written nothing.";
  byId("log").scrollTop = byId("log").scrollHeight;
}

function cell({ text, tone, detail, meter, log }) {
  const content = log ? element("button", { title: "Show its log", onclick: () => showLog(text, log) }, text) : text;
  const long = Math.max(text.length, detail?.length ?? 0) > 48;
  const made = element("td", { className: long ? `${tone} long` : tone }, content);
  if (detail) made.append(element("small", {}, detail));
  if (meter !== undefined) {
    const bar = element("div");
    bar.style.width = `${meter * 100}%`;
    made.append(element("div", { className: "meter" }, bar));
  }
  return made;
}

function newSection(id) {
  const turner = (label, step) => {
    const onclick = () => {
      pages[id] = Math.max(0, (pages[id] ?? 0) + step);
      refresh();
    };
    return element("button", { onclick }, label);
  };
  const pager = element("span", {}, turner("Previous", -1), element("span", { className: "quiet" }), turner("Next", 1));
  const head = element("div", { className: "head" }, element("h2"), pager);
  return document.querySelector("main").appendChild(element("section", { id }, head, element("table")));
}

function drawTable({ id, title, columns, rows, total, page, pages: count }) {
  const section = byId(id) ?? newSection(id);
  const pager = section.querySelector(".head > span");
  const [previous, position, next] = pager.children;
  pages[id] = page;
  section.hidden = total === 0 && HIDDEN_WHEN_EMPTY.includes(id);
  section.querySelector("h2").textContent = `${title} (${total})`;
  [pager.hidden, previous.disabled, next.disabled] = [count === 1, page === 0, page === count - 1];
  position.textContent = ` ${page + 1} of ${count} `;
  // Rows that have not changed are left alone, so that a selection or the focus in them survives.
  const content = JSON.stringify(rows);
  if (drawn.get(id) === content) return;
  drawn.set(id, content);
  const header = element("tr", {}, ...columns.map((name) => element("th", { scope: "col" }, name)));
  const body = rows.map((row) => element("tr", {}, ...row.map(cell)));
  const parts = [element("thead", {}, header), element("tbody", {}, ...body)];
  section.querySelector("table").replaceChildren(...(total ? parts : []));
}

function warn(text) {
  Object.assign(byId("warning"), { hidden: !text, textContent: text });
}

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  try {
    const state = await (await get("state", { ...pages, q: byId("filter").value })).json();
    if (mine !== turn) return;
    const tile = ([name, { text, tone }]) => element("div", {}, element("dt", {}, name), element("dd", { className: tone }, text));
    byId("tiles").replaceChildren(...state.tiles.map(tile));
    state.tables.forEach(drawTable);
    warn(state.warning);
  } catch (error) {
    if (mine !== turn) return;
    warn(`This is no longer live: ${error.message}`);
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

byId("filter").oninput = () => {
  pages = {};
  refresh();
};
byId("close").onclick = () => dialog.close();
document.onvisibilitychange = refresh;
refresh();
