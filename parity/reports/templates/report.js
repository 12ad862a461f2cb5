"use strict";
const form = document.getElementById("filters");
const list = document.getElementById("results");
const results = [...list.querySelectorAll(".batch > details")];
const places = new Map(results.map((result, place) => [result.id, place]));
const packs = new Map();
const plurals = {
  error: "errors", known_fault: "known faults", expected: "expected failures", emulated: "emulated passes", weak: "weak passes",
};
const singulars = {known_fault: "known fault", expected: "expected failure", emulated: "emulated pass", weak: "weak pass"};
let index, latestFilter = 0;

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

const has = (result, outcome) => outcome === "weak" ? "weak" in result.dataset : result.className === outcome;

function recount(element, outcome, among) {
  const count = among.filter(result => has(result, outcome)).length;
  const word = (count === 1 ? singulars : plurals)[outcome] ?? outcome;
  element.textContent = `${count.toLocaleString("en")} ${word}`;
  return count;
}

// The address holds the filters in its query and the open result in its fragment, so that a link shows this view.
function remember(hash = location.hash) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  try {
    history.replaceState(null, "", `${location.pathname}${query.size ? `?${query}` : ""}${hash}`);
  } catch {
    // A sandboxed frame may not change its address.
  }
}

function restore() {
  const query = new URLSearchParams(location.search);
  for (const field of form.elements) {
    if (field.type === "checkbox") field.checked = query.getAll(field.name).includes(field.value);
    else if (field.name && query.has(field.name)) field.value = query.get(field.name);
  }
}

async function filter() {
  const chosen = new FormData(form), turn = ++latestFilter;
  const outcomes = chosen.getAll("outcome");
  const words = chosen.get("search").toLowerCase().split(/\s+/).filter(Boolean);
  const fields = ["backend", "dtype", "job"].filter(field => chosen.get(field));
  const texts = words.length ? await searchable() : [];
  if (turn !== latestFilter) return;
  const matching = results.filter((result, place) =>
    fields.every(field => [result.dataset[field], field === "backend" && result.dataset.label].includes(chosen.get(field)))
    && words.every(word => texts[place].includes(word)));
  const kept = matching.filter(result => !outcomes.length || outcomes.some(outcome => has(result, outcome)));
  const shown = new Set(kept), count = showAll(results, result => shown.has(result));
  // Each outcome's count says what ticking it would show.
  for (const box of form.querySelectorAll(".counts input")) recount(box.nextSibling, box.value, matching);
  showAll(document.querySelectorAll("#backends tr"), row => {
    const own = kept.filter(result => result.dataset.backend === row.dataset.backend);
    return showAll(row.querySelectorAll(".pill"), pill => recount(pill, pill.dataset.outcome, own) > 0) > 0;
  });
  showAll(document.querySelectorAll("#skips"), () => kept.some(result => has(result, "skipped")));
  remember(results[places.get(location.hash.slice(1))]?.hidden ? "" : location.hash);
  showAll(list.querySelectorAll(".batch"), batch => [...batch.children].some(result => !result.hidden));
  // A row keeps all its cells, since a blank one would read as not tested.
  showAll(document.querySelectorAll("#matrix > div"), table =>
    showAll(table.querySelectorAll("tbody tr"), row =>
      [...row.querySelectorAll("a")].filter(link => !link.classList.toggle("faded", !firstShown(link))).length > 0) > 0);
  const notice = document.getElementById("shown");
  notice.firstChild.value = `${count} of ${results.length} results match.`;
  show(notice, Boolean(outcomes.length || words.length || fields.length));
}

// A link of the matrix stands for a run of neighbouring results.
function firstShown(link) {
  const place = places.get(link.getAttribute("href").slice(1));
  return results.slice(place, place + Number(link.dataset.count ?? 1)).find(result => !result.hidden);
}

async function reveal() {
  const result = results[places.get(location.hash.slice(1))];
  show(document.getElementById("unknown"), location.hash.length > 1 && !document.getElementById(location.hash.slice(1)));
  if (!result) return;
  if (result.hidden) {
    form.reset();
    await filter();
    remember(`#${result.id}`);
  }
  result.open = true;
  await fill(result);
  result.firstChild.focus({preventScroll: true});
  result.scrollIntoView();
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

list.addEventListener("pointermove", event => {
  const svg = event.target.closest(".heat svg");
  if (!svg) return;
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  point(svg, Math.round(at.y), Math.floor(at.x));
});
list.addEventListener("focusin", event => event.target.matches(".heat svg") && move(event.target, 0, 0));
list.addEventListener("keydown", event => {
  const step = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key];
  if (!step || !event.target.matches(".heat svg")) return;
  event.preventDefault();
  move(event.target, ...step);
});
// A click on a summary comes before the result opens or closes.
list.addEventListener("click", event => {
  const result = event.target.closest(".batch > details");
  if (!result) return;
  const closes = result.open && result.firstChild.contains(event.target);
  if (!closes || location.hash === `#${result.id}`) remember(closes ? "" : `#${result.id}`);
  show(document.getElementById("unknown"), false);
});
form.addEventListener("input", filter);
form.addEventListener("reset", () => setTimeout(filter));
form.addEventListener("submit", event => event.preventDefault());
list.addEventListener("toggle", event => event.target.open && fill(event.target), true);
addEventListener("hashchange", reveal);
document.addEventListener("click", event => {
  if (event.target.matches(".copy")) copy(event.target);
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const hash = link.closest("#matrix") && firstShown(link) ? `#${firstShown(link).id}` : link.hash;
  if (!places.has(hash.slice(1))) return;
  event.preventDefault();
  if (hash === location.hash) reveal();
  else location.hash = hash;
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
restore();
if ([...new FormData(form).values()].some(Boolean)) filter().then(reveal);
else reveal();
