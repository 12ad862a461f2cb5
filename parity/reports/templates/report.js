"use strict";
const form = document.getElementById("filters");
const list = document.getElementById("results");
const results = [...list.querySelectorAll(".batch > details")];
const places = new Map(results.map((result, place) => [result.id, place]));
const packs = new Map();

async function unpack(number) {
  const bytes = Uint8Array.from(atob(document.querySelectorAll(".pack")[number].textContent), c => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The packs hold HTML from the same templates as the rest of the page, escaped in the same way.
async function fill(result) {
  const place = places.get(result.id) - list.dataset.plain;
  if (!(place >= 0)) return;
  const number = Math.floor(place / list.dataset.pack);
  if (!packs.has(number)) packs.set(number, unpack(number));
  const bodies = await packs.get(number);
  if (result.children.length === 1) result.insertAdjacentHTML("beforeend", bodies[place % list.dataset.pack]);
}

const texts = new Map();
function textOf(result) {
  if (!texts.has(result)) texts.set(result, `${result.firstChild.textContent} ${result.dataset.words}`.toLowerCase());
  return texts.get(result);
}

function show(element, shown) {
  if (element.hidden === shown) element.hidden = !shown;
  return shown;
}

const showAll = (elements, test) => [...elements].filter(element => show(element, test(element))).length;

function filter() {
  const chosen = new FormData(form);
  const outcomes = chosen.getAll("outcome");
  const words = chosen.get("search").toLowerCase().split(/\s+/).filter(Boolean);
  const fields = ["backend", "dtype", "job"].filter(field => chosen.get(field));
  const count = showAll(results, result =>
    (!outcomes.length || outcomes.includes(result.className))
    && fields.every(field => result.dataset[field] === chosen.get(field))
    && words.every(word => textOf(result).includes(word)));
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
  if (!result) return;
  if (result.hidden) {
    form.reset();
    filter();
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

form.addEventListener("input", filter);
form.addEventListener("reset", () => setTimeout(filter));
form.addEventListener("submit", event => event.preventDefault());
list.addEventListener("toggle", event => event.target.open && fill(event.target), true);
addEventListener("hashchange", reveal);
addEventListener("pageshow", () => [...new FormData(form).values()].some(Boolean) && filter());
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
reveal();
