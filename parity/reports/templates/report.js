"use strict";
const form = document.getElementById("filters");
const list = document.getElementById("results");
const results = [...list.querySelectorAll(".batch > details")];
const places = new Map(results.map((result, place) => [result.id, place]));
const packs = new Map();
const plurals = {
  error: "errors", known_fault: "known faults", expected: "expected failures", emulated: "emulated passes", weak: "weak passes",
  partial: "partial passes",
};
const singulars = {
  known_fault: "known fault", expected: "expected failure", emulated: "emulated pass", weak: "weak pass",
  partial: "partial pass",
};
const MOST_REASONS = 6;
const openAtFirst = new Set(results.filter(result => result.open).map(result => result.id));
const focusable = [...form.elements, ...document.querySelectorAll("#matrix a, #changes a"), ...results.map(r => r.firstChild)];
// All that the page shows follows from this address. A sandboxed frame may not change its real one.
let address = new URL(location), index, latestDrawing = 0, drawnFilters = "", isTyping = false;
const resultAt = hash => results[places.get(hash.slice(1))];

async function unpack(element) {
  const bytes = Uint8Array.from(atob(element.textContent), c => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The packs hold HTML from the same templates as the rest of the page, escaped in the same way.
async function fill(result) {
  const place = places.get(result.id) - list.dataset.plain;
  if (!(place >= 0)) return;
  const number = Math.floor(place / list.dataset.pack);
  if (!packs.has(number)) packs.set(number, unpack(document.querySelectorAll(".pack")[number]));
  const bodies = await packs.get(number);
  if (result.children.length === 1) result.insertAdjacentHTML("beforeend", bodies[place % list.dataset.pack]);
}

// The text that a search goes through is unpacked only when someone searches.
function searchable() {
  return index ??= unpack(document.getElementById("index")).then(texts =>
    texts.map((text, place) => `${results[place].firstChild.textContent.toLowerCase()} ${text}`));
}

function show(element, shown) {
  if (element.hidden === shown) element.hidden = !shown;
  return shown;
}

const showAll = (elements, test) => [...elements].filter(element => show(element, test(element))).length;

const has = (result, outcome) => outcome in result.dataset || result.className === outcome;

function recount(element, outcome, among) {
  const count = among.filter(result => has(result, outcome)).length;
  const word = (count === 1 ? singulars : plurals)[outcome] ?? outcome;
  element.textContent = `${count.toLocaleString("en")} ${word}`;
  return count;
}

// The query holds the filters, and the results that were opened or closed. The fragment is the latest to be opened.
function openResults() {
  const query = address.searchParams;
  return [...query.getAll("open"), ...resultAt(address.hash) ? [address.hash.slice(1)] : []];
}

function go({filters = chosenFilters(), open = openResults(), closed = address.searchParams.getAll("closed"), hash}, isNew = true) {
  hash ??= open.length ? `#${open.at(-1)}` : "";
  const others = open.filter(id => `#${id}` !== hash).map(id => ["open", id]);
  address.search = new URLSearchParams([...filters, ...others, ...closed.filter(id => !open.includes(id)).map(id => ["closed", id])]);
  address.hash = hash;
  try {
    const state = {focus: focusable.indexOf(document.activeElement)};
    if (isNew) history.replaceState(state, "");
    history[isNew ? "pushState" : "replaceState"](state, "", address);
    return true;
  } catch {
    return false;
  }
}

const chosenFilters = () => [...new FormData(form)].filter(([, value]) => value);

// Returns the filters that this report does not have. A filter with only one choice has no field.
function fillForm() {
  const query = address.searchParams;
  for (const field of form.elements) {
    if (field.type === "checkbox") field.checked = query.getAll(field.name).includes(field.value);
    else if (field.name) field.value = query.get(field.name) ?? "";
    if (field.selectedIndex === -1) field.value = "";
  }
  const chosen = new FormData(form);
  return [...query].filter(([name, value]) => value && !["open", "closed"].includes(name)
    && !chosen.getAll(name).includes(value) && !(results.length && results.every(result => fits(result, name, value))));
}

const fits = (result, field, value) => [result.dataset[field], field === "backend" && result.dataset.label].includes(value);

async function filter() {
  const chosen = new FormData(form), turn = ++latestDrawing, filters = `${new URLSearchParams(chosenFilters())}`;
  const outcomes = chosen.getAll("outcome");
  const words = chosen.get("search").toLowerCase().split(/\s+/).filter(Boolean);
  const fields = ["backend", "dtype", "job"].filter(field => chosen.get(field));
  const texts = words.length ? await searchable() : [];
  if (turn !== latestDrawing || filters === drawnFilters) return turn === latestDrawing;
  drawnFilters = filters;
  const matching = results.filter((result, place) =>
    fields.every(field => fits(result, field, chosen.get(field))) && words.every(word => texts[place].includes(word)));
  const kept = matching.filter(result => !outcomes.length || outcomes.some(outcome => has(result, outcome)));
  const shown = new Set(kept), count = showAll(results, result => shown.has(result));
  // Each outcome's count says what ticking it would show.
  for (const box of form.querySelectorAll(".counts input")) recount(box.nextSibling, box.value, matching);
  showAll(document.querySelectorAll("#backends tr"), row => {
    const own = kept.filter(result => result.dataset.backend === row.dataset.backend);
    return showAll(row.querySelectorAll(".pill"), pill => recount(pill, pill.dataset.outcome, own) > 0) > 0;
  });
  showAll(document.querySelectorAll("#skips"), recountSkips);
  showAll(list.querySelectorAll(".batch"), batch => [...batch.children].some(result => !result.hidden));
  // A row keeps all its cells, since a blank one would read as not tested.
  showAll(document.querySelectorAll("#matrix > div"), table =>
    showAll(table.querySelectorAll("tbody tr"), row => [...row.querySelectorAll("a")].filter(recountCell).length > 0) > 0);
  const notice = document.getElementById("shown");
  notice.firstChild.value = `${count} of ${results.length} results match.`;
  show(notice, Boolean(filters));
  return true;
}

function recountSkips(card) {
  let reasons = 0;
  showAll(card.querySelectorAll("li"), item => {
    const own = item.dataset.results.trim().split(" ").map(id => resultAt(`#${id}`)).filter(result => !result.hidden);
    item.querySelector("strong").textContent = own.length;
    item.querySelector("b").textContent = [...new Set(own.map(result => result.dataset.backend))].sort().join(", ");
    return own.length > 0 && ++reasons <= MOST_REASONS;
  });
  show(card.querySelector(".more"), reasons > MOST_REASONS);
  return reasons > 0;
}

// A link of the matrix stands for a run of neighbouring results.
function shownBehind(link) {
  const place = places.get(link.getAttribute("href").slice(1));
  return results.slice(place, place + Number(link.dataset.count ?? 1)).filter(result => !result.hidden);
}

function recountCell(link) {
  const own = shownBehind(link);
  if (link.dataset.count) recount(link.firstChild, link.firstChild.classList[1], own);
  return !link.classList.toggle("faded", !own.length);
}

// Makes the page show what the address says. A result that the filters would hide is shown without them.
async function draw() {
  const unknown = fillForm(), notice = document.getElementById("unknown-filter"), result = resultAt(address.hash);
  notice.textContent = `The link asks for ${unknown.map(pair => pair.join("=")).join(" and ")}, which this report does not have. That filter was left out.`;
  show(notice, unknown.length > 0);
  show(document.getElementById("unknown"), address.hash.length > 1 && !document.getElementById(address.hash.slice(1)));
  if (!await filter()) return;
  if (result?.hidden) {
    go({filters: []}, false);
    return draw();
  }
  const open = new Set(openResults()), closed = new Set(address.searchParams.getAll("closed"));
  for (const each of results) {
    const isOpen = open.has(each.id) || (openAtFirst.has(each.id) && !closed.has(each.id));
    if (each.open !== isOpen) each.open = isOpen;
  }
  if (!result) return address.hash || focusable[history.state?.focus]?.focus();
  await fill(result);
  result.firstChild.focus({preventScroll: true});
  result.scrollIntoView();
  // Chromium goes to the fragment in the next frame, and takes the focus away as it does.
  await new Promise(requestAnimationFrame).then(() => new Promise(setTimeout));
  if (document.activeElement === document.body && result === resultAt(address.hash)) result.firstChild.focus({preventScroll: true});
}

// A word that is being typed is one step of the history.
async function changeFilters(isNew) {
  go({}, isNew);
  for (const notice of document.querySelectorAll("#unknown, #unknown-filter")) show(notice, false);
  if (!await filter()) return;
  const gone = openResults().filter(id => resultAt(`#${id}`)?.hidden !== false);
  for (const id of gone.filter(id => places.has(id))) resultAt(`#${id}`).open = openAtFirst.has(id);
  go({open: openResults().filter(id => !gone.includes(id))}, false);
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  button.textContent = await navigator.clipboard?.writeText(text.textContent).then(() => "Copied", () => null) ?? "Selected";
  setTimeout(() => button.textContent = "Copy", 1500);
}

// Shows the index and the error of one cell of a heat map, which may stand for a block of elements.
function point(svg, row, column) {
  const cells = svg.dataset.cells.split(";").map(line => line.split(" "));
  const [shape, [down, across]] = [svg.dataset.shape, svg.dataset.block].map(text => text.split(" ").map(Number));
  row = Math.max(0, Math.min(row, cells.length - 1));
  column = Math.max(0, Math.min(column, cells[row].length - 1));
  const indexOf = (line, last) => {
    const leading = shape.slice(0, -1).map((size, axis, sizes) =>
      Math.floor(line / sizes.slice(axis + 1).reduce((a, b) => a * b, 1)) % size);
    return `[${[...leading, last].join(", ")}]`;
  };
  const lines = shape.slice(0, -1).reduce((a, b) => a * b, 1), first = indexOf(row * down, column * across);
  const last = indexOf(Math.min((row + 1) * down, lines) - 1, Math.min((column + 1) * across, shape.at(-1)) - 1);
  const share = Number(cells[row][column]);
  const size = isNaN(share) ? "not compared" : share >= 1e29 ? "NaN or unequal"
    : share > 1 ? `${share.toLocaleString("en")}× its budget` : `${Math.round(share * 100)}% of its budget`;
  svg.closest("figure").querySelector(".readout").textContent =
    first === last ? `${first}: ${size}` : `${first} to ${last}: at worst ${size}`;
  Object.entries({x: column, y: row - .5, width: 1}).forEach(entry => svg.lastChild.setAttribute(...entry));
}

function move(svg, down, across) {
  point(svg, Math.round(svg.lastChild.y.baseVal.value + .4) + down, svg.lastChild.x.baseVal.value + across);
}

function pointAt(event) {
  const svg = event.target.closest(".heat svg");
  if (!svg) return;
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  point(svg, Math.round(at.y), Math.floor(at.x));
}

// A finger does not move before it taps.
for (const kind of ["pointermove", "pointerdown"]) list.addEventListener(kind, pointAt);
list.addEventListener("focusin", event => event.target.matches(".heat svg") && move(event.target, 0, 0));
list.addEventListener("keydown", event => {
  const step = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key];
  if (!step || !event.target.matches(".heat svg")) return;
  event.preventDefault();
  move(event.target, ...step);
});
// A click on a summary comes before the result opens or closes.
list.addEventListener("click", event => {
  const result = event.target.closest(".batch > details > summary")?.parentElement;
  if (!result) return;
  const open = openResults().filter(id => id !== result.id), closed = address.searchParams.getAll("closed");
  go(result.open ? {open, closed: openAtFirst.has(result.id) ? [...closed, result.id] : closed} : {open: [...open, result.id]});
  isTyping = false;
  show(document.getElementById("unknown"), false);
});
form.addEventListener("input", event => {
  changeFilters(!(isTyping && event.target.type === "search"));
  isTyping = event.target.type === "search";
});
form.addEventListener("reset", () => setTimeout(() => changeFilters(true)));
form.addEventListener("submit", event => event.preventDefault());
list.addEventListener("toggle", event => event.target.open && fill(event.target), true);
for (const kind of ["popstate", "pageshow"]) addEventListener(kind, () => {
  [address, isTyping] = [new URL(location), false];
  draw();
});
document.getElementById("matrix").addEventListener("focusin", event =>
  event.target.matches(":focus-visible") && event.target.scrollIntoView({block: "nearest"}));
document.addEventListener("click", event => {
  if (event.target.matches(".copy")) copy(event.target);
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const first = link.closest("#matrix") && shownBehind(link)[0], hash = first ? `#${first.id}` : link.hash;
  const open = [...openResults().filter(id => `#${id}` !== hash), ...resultAt(hash) ? [hash.slice(1)] : []];
  // Only a real navigation moves the target, and it ends in a drawing too.
  if (go({open, hash}, hash !== address.hash)) location.replace(address);
  draw();
});
document.addEventListener("keydown", event => {
  if (event.key === "/" && event.target !== form.elements.search) {
    event.preventDefault();
    form.elements.search.focus();
  }
});
document.documentElement.classList.add("scripted");
show(form.querySelector(".controls"), results.length > 0);
results.filter(result => result.open).forEach(fill);
draw();
