// Sends the pages' forms to the JSON API, and keeps what is shown from going stale.
// A page is never reloaded: its content is fetched again, and whatever the user has typed or begun is kept.
"use strict";

const POLL_MS = 2000;
const csrf = document.querySelector("meta[name=csrf-token]");
const alertBox = document.getElementById("alert");
// How to draw each element with a `data-draw`. The scripts for plots add theirs.
const drawings = {};
let shownHtml = document.querySelector("main").outerHTML, latestLook = 0, plotly;

const main = () => document.querySelector("main");
const keyOf = (form) => form.getAttribute("id") ?? form.getAttribute("action")?.split("?")[0] ?? "filter";
const formsByKey = (root) => new Map([...root.querySelectorAll("form")].map((form) => [keyOf(form), form]));
const isTick = (field) => field.type === "checkbox" || field.type === "radio";

function isEdited(field) {
  if (isTick(field)) return field.checked !== field.defaultChecked;
  if (field.options) return field.selectedIndex !== Math.max(0, [...field.options].findIndex((each) => each.defaultSelected));
  return field.defaultValue !== undefined && field.value !== field.defaultValue;
}

function entriesOf(form, submitter) {
  return [...new FormData(form, submitter)].filter(([, value]) => value !== "").map(([name, value]) => {
    const { list, ...marks } = [...form.elements].find((field) => field.name === name).dataset;
    return [name, list ? value.split(new RegExp(list)).map((each) => each.trim()).filter(Boolean) : value, marks];
  });
}

function jsonOf(entries) {
  const body = {};
  for (const [name, value, { spread, many }] of entries) {
    const path = name.split("."), key = path.pop();
    const holder = path.reduce((outer, inner) => (outer[inner] ??= {}), body);
    if (spread !== undefined) Object.assign(body, JSON.parse(value));
    else holder[key] = many === undefined ? value : [...(holder[key] ?? []), value];
  }
  return JSON.stringify(body);
}

function multipartOf(entries) {
  const body = new FormData();
  for (const [name, value] of entries) for (const each of [value].flat()) body.append(name, each);
  return body;
}

function say(form, text, isError) {
  const output = form.querySelector("output") ?? form.appendChild(document.createElement("output"));
  output.textContent = text;
  output.className = isError ? "bad" : "";
  return output;
}

function withButton(element, name, act) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: name, onclick: act });
  element.append(" ", button);
}

function receiptsText(receipts) {
  const those = (outcome) => receipts.filter((each) => each.outcome === outcome);
  const troubled = receipts.filter((each) => each.problem).map((each) => ` ${each.name}: ${each.problem}.`);
  return `${those("stored").length} stored, ${those("duplicate").length} already here, ${those("ignored").length} not used.` +
    troubled.slice(0, 3).join("") + (troubled.length > 3 ? " See Files for the others." : "");
}

function errorText(form, { error, field, problem }) {
  const input = [...form.elements].find((each) => field && each.name === field);
  const label = input?.labels?.[0]?.firstChild?.textContent?.trim();
  const group = input?.closest("fieldset")?.querySelector("legend")?.textContent;
  return label ? `${group ? `${group}, ` : ""}“${label}”: ${problem}` : error;
}

function nextPage() {
  const wanted = new URLSearchParams(location.search).get("next") ?? "";
  return /^(\/\w[\w.-]*)*\/?(\?[\w=&%+.-]*)?$/.test(wanted) && wanted.startsWith("/") ? wanted : "/";
}

const loginPage = () => `/login?next=${encodeURIComponent(location.pathname + location.search)}`;

async function send(form, submitter) {
  const isUpload = form.enctype === "multipart/form-data", entries = entriesOf(form, submitter), { then, saved } = form.dataset;
  say(form, isUpload ? "Uploading…" : "");
  const response = await fetch(form.getAttribute("action"), {
    method: "POST",
    headers: { "X-CSRF-Token": csrf.content, ...(isUpload ? {} : { "Content-Type": "application/json" }) },
    body: isUpload ? multipartOf(entries) : jsonOf(entries),
  });
  const answer = response.status === 204 ? null : await response.json();
  // A wrong password is 401 too, and only a look at a page tells the two apart.
  if (response.status === 401 && then !== "next" && (await fetch("/accounts")).redirected) return location.assign(loginPage());
  if (!response.ok) {
    const output = say(form, errorText(form, answer), true);
    if (response.status === 409) withButton(output, "Show how it stands now", () => look({ anyway: true }));
  } else if (then && then !== "receipts") {
    location.assign(then === "next" ? nextPage() : then);
  } else {
    // Until the page is fetched again, a second click must not send the emptied form.
    await look({ sent: form, message: then ? receiptsText(answer) : saved ?? "Saved.", anyway: form.getAttribute("id") === "decide" });
  }
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.dataset.busy) return;
  form.dataset.busy = "yes";
  await send(form, event.submitter).catch(() => say(form, "The service did not answer: reload to see what was done.", true));
  delete form.dataset.busy;
});

// "Saved" is no longer true of a form that is typed in again.
document.addEventListener("input", ({ target }) => target.form?.dataset.busy || target.form?.querySelector("output:not(.bad)")?.remove());

document.addEventListener("change", ({ target }) => {
  if (target.matches("form[data-filter] select")) target.form.submit();
});

// The code follows "#", which a browser never sends.
const codeField = document.querySelector("input[name=code]");
if (codeField && location.hash) {
  codeField.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
}

function warn(text, name, act) {
  if (alertBox.dataset.text === text) return;
  alertBox.dataset.text = alertBox.textContent = text;
  alertBox.hidden = !text;
  if (act) withButton(alertBox, name, act);
}

// The new form has the present values and revision. Only what the user changed is laid over them.
function carryOver(old, fresh) {
  if (old.dataset.busy || old.querySelector("input[type=file]")?.files.length) return fresh.replaceWith(old);
  for (const field of [...old.elements].filter((each) => each.name && isEdited(each))) {
    const twin = [...fresh.elements].find((each) => each.name === field.name && (!isTick(each) || each.value === field.value));
    if (twin) twin[isTick(field) ? "checked" : "value"] = isTick(field) ? field.checked : field.value;
  }
  const output = old.querySelector("output");
  if (output && !output.querySelector("button")) fresh.append(output);
}

// A form that has left the page for a while, as a plan's does while it is queued, keeps its text too.
const formsLeft = new Map();

function replaceContent(page, sent, message) {
  const old = main(), fresh = document.adoptNode(page.querySelector("main")), focused = document.activeElement;
  const place = [scrollX, scrollY], [formOfFocus, caret] = [focused.form && keyOf(focused.form), focused.selectionStart];
  const freshForms = formsByKey(fresh);
  for (const [key, form] of formsByKey(old)) formsLeft.set(key, form);
  if (sent) formsLeft.delete(keyOf(sent));
  for (const [key, form] of formsLeft) {
    if (freshForms.has(key)) formsLeft.delete(key), carryOver(form, freshForms.get(key));
  }
  for (const details of fresh.querySelectorAll("details[id]")) {
    const before = document.getElementById(details.id);
    if (before && old.contains(before)) details.open ||= before.open;
  }
  for (const [drawing, keep] of Object.entries(drawings)) keep.carryOver?.(...[old, fresh].map((each) => each.querySelector(`[data-draw=${drawing}]`)));
  old.replaceWith(fresh);
  document.querySelector("nav").replaceWith(page.querySelector("nav"));
  const again = [...(formsByKey(fresh).get(formOfFocus)?.elements ?? [])].find((each) => each.name && each.name === focused.name && !isTick(each));
  again?.focus({ preventScroll: true });
  if (again && typeof caret === "number") again.setSelectionRange(caret, caret);
  if (sent) tell(freshForms.get(keyOf(sent)), message);
  drawAll();
  scrollTo(...place);
}

// Beside the form if it is still there to be seen, or else at the top of the window.
function tell(form, message) {
  if (form?.checkVisibility()) return say(form, message);
  const toast = Object.assign(document.createElement("output"), { id: "toast", textContent: message });
  document.body.append(toast);
  setTimeout(() => toast.remove(), 4000);
}

// A version is never swapped under a reader's hand: they might approve the new one unseen.
async function look({ sent, message, anyway } = {}) {
  const turn = ++latestLook, response = await fetch(location.href);
  if (response.redirected) {
    const isInUse = [...main().querySelectorAll("input, textarea, select")].some(isEdited);
    return isInUse ? warn("Your session has ended. Copy what you typed.", "Log in", () => location.assign(loginPage())) : location.assign(loginPage());
  }
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html"), fresh = page.querySelector("main");
  // A later look has newer content, and a form that is being sent will look for itself.
  if (!sent && !anyway && (turn !== latestLook || main().querySelector("form[data-busy]:not([enctype])"))) return;
  csrf.content = page.querySelector("meta[name=csrf-token]").content;
  const guards = [main(), fresh].map((each) => each.dataset.guard);
  const isStale = !anyway && guards[0] !== undefined && guards[0] !== guards[1] && !(sent && guards[1] === undefined);
  document.body.classList.toggle("stale", isStale);
  for (const button of main().querySelectorAll("#decide button[name]")) button.disabled = isStale;
  warn(isStale ? "This plan has changed since you opened it." : "", "Show how it stands now", isStale && (() => look({ anyway: true })));
  if (isStale) return sent && (sent.reset(), say(sent, message));
  if (fresh.outerHTML === shownHtml && !sent && !anyway) return;
  shownHtml = fresh.outerHTML;
  replaceContent(page, sent, message);
}

async function poll() {
  if (main().dataset.live !== undefined) await look().catch(() => warn("The service does not answer, so this page may be out of date."));
  setTimeout(poll, POLL_MS);
}

// Plotly is large, so only a page with a plot loads it.
async function drawAll() {
  for (const element of main().querySelectorAll("[data-draw]")) {
    await (plotly ??= new Promise((onload, onerror) => {
      document.head.append(Object.assign(document.createElement("script"), { src: `/static/plotly.js${new URL(document.scripts[0].src).search}`, onload, onerror }));
    }));
    if (element.isConnected) drawings[element.dataset.draw].draw(element);
  }
}

addEventListener("DOMContentLoaded", drawAll);
setTimeout(poll, POLL_MS);
