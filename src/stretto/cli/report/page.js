"use strict";
// Searching, sorting and opening the steps. Each is a tbody, whose candidates wait in a template.
const table = document.getElementById("table");
const search = document.getElementById("search");
const headers = [...table.tHead.rows[0].cells];
const steps = [...table.tBodies];
const texts = steps.map(step => {
  const cells = step.rows[0].querySelectorAll(".text > *");
  return [step.dataset.names, ...[...cells].map(cell => cell.textContent)].join(" ").toLowerCase();
});

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  steps.forEach((step, index) => { step.hidden = !words.every(word => texts[index].includes(word)); });
  const shown = steps.filter(step => !step.hidden);
  const share = shown.reduce((sum, step) => sum + Number(step.rows[0].cells[5].dataset.key ?? 0), 0);
  const counts = [shown, steps].map(each => each.length.toLocaleString("en"));
  document.getElementById("found").value = `${counts.join(" of ")} steps, ${(100 * share).toFixed(0)}% of the time`;
}

function sort(header) {
  const column = header.cellIndex, isFigure = header.classList.contains("n");
  const descends = header.ariaSort ? header.ariaSort === "ascending" : isFigure && column > 0;
  const keys = new Map(steps.map(step => {
    const cell = step.rows[0].cells[column];
    return [step, isFigure ? Number(cell.dataset.key) : cell.textContent];
  }));
  const compare = isFigure ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const blank = step => Number.isNaN(keys.get(step));
  const order = (a, b) => blank(a) - blank(b) || (descends ? -1 : 1) * compare(keys.get(a), keys.get(b));
  headers.forEach(each => { each.ariaSort = null; });
  header.ariaSort = descends ? "descending" : "ascending";
  table.append(...[...steps].sort(order));
  table.parentElement.scrollTop = 0;
}

function expand(step, opens) {
  step.querySelector(".details")?.remove();
  if (opens) step.append(step.querySelector("template").content.cloneNode(true));
  step.querySelector("button").ariaExpanded = opens;
}

function reveal() {
  const step = steps.find(each => `#${each.id}` === location.hash);
  if (!step) return;
  if (step.hidden) {
    search.value = "";
    filter();
  }
  expand(step, true);
  step.scrollIntoView();
}

search.addEventListener("input", filter);
headers.forEach(header => header.addEventListener("click", () => sort(header)));
steps.forEach(step => step.rows[0].addEventListener("click", () => expand(step, !step.querySelector(".details"))));
addEventListener("hashchange", reveal);
filter();
reveal();
