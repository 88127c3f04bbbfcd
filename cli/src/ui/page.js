// Asks for the view in the address again and again, and says how old it is.

const REFRESH_MS = 1000;
const PATIENCE_MS = 12000;
// Past this age the page is not live, whatever it was last told.
const OLD_MS = 6000;

const token = new URLSearchParams(location.search).get("token");
const byId = (id) => document.getElementById(id);
const address = () => location.hash.replace(/^#\/?/, "");
let pages = {};
// When what is shown was read, by this machine's clock, and what is wrong with it.
let readAt;
let warning;

async function get(path, query) {
  const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, token })}`, options).catch(() => {
    throw new Error("`moorline ui` does not answer");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function showAge() {
  const age = Math.max(0, Date.now() - readAt);
  const seconds = Math.round(age / 1000);
  const words = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  const problem = warning ?? (age > OLD_MS ? "This may be out of date: the cluster is slow to answer" : null);
  document.body.classList.toggle("not-live", Boolean(problem) || !readAt);
  if (readAt) byId("age").textContent = `${problem ? "Not live" : "Live"}, read ${words} ago`;
  byId("warning").hidden = !problem;
  patch(byId("warning"), [problem ?? ""]);
}

// Returns a function that begins `step` at once, and again a while after each end. Only the latest call's step is current.
function repeating(step) {
  let turn = 0;
  let timer;
  return async function run() {
    const mine = ++turn;
    clearTimeout(timer);
    await step(() => mine === turn);
    if (mine === turn && !document.hidden) timer = setTimeout(run, REFRESH_MS);
  };
}

const shownLog = () => document.querySelector("[data-log]");
const lastLines = new WeakMap();

const followLog = repeating(async (isCurrent) => {
  const pane = shownLog();
  if (!pane) return;
  const log = await get("log", { of: pane.dataset.log }).catch((error) => ({ error: error.message }));
  if (!isCurrent()) return;
  if (log.lines) lastLines.set(pane, log.lines);
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 20;
  patch(pane, drawLog({ ...log, lines: lastLines.get(pane) }));
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
});

const refresh = repeating(async (isCurrent) => {
  try {
    const state = await get("state", { ...pages, view: address(), q: byId("filter").value });
    if (!isCurrent()) return;
    const logBefore = shownLog();
    readAt = Date.now() - state.age_ms;
    warning = state.warning;
    patch(byId("tiles"), drawFacts(state.tiles));
    patch(document.querySelector("main"), state.sections.map(drawSection));
    if (shownLog() !== logBefore) followLog();
  } catch (error) {
    if (isCurrent()) warning = `This is no longer live: ${error.message}`;
  }
  showAge();
});

function showAddress() {
  pages = {};
  document.title = address() ? `${address()} · Moorline` : "Moorline";
  // The view of one workload belongs under "workloads", and so on.
  const list = `#/${address().split("/")[0]}`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = [list, `${list}s`].includes(link.hash) ? "page" : null;
  }
  refresh();
}

window.onhashchange = () => {
  byId("filter").value = "";
  scrollTo(0, 0);
  showAddress();
};
byId("filter").oninput = showAddress;
document.querySelector("main").onclick = ({ target }) => {
  if (!target.dataset.table || target.ariaDisabled === "true") return;
  pages[target.dataset.table] = target.dataset.page;
  refresh();
};
document.onvisibilitychange = () => {
  showAge();
  refresh();
  followLog();
};
setInterval(showAge, 500);
showAddress();
