// Sends the pages' forms to the JSON API, and keeps what is shown from going stale.
"use strict";

const POLL_MS = 2000;
const csrfToken = document.querySelector("meta[name=csrf-token]").content;

function jsonOf(form, submitter) {
  const body = {};
  for (const [name, value] of new FormData(form, submitter)) {
    if (value === "") continue;
    const { list, spread } = form.elements[name].dataset ?? {};
    const path = name.split(".");
    const holder = path.slice(0, -1).reduce((outer, key) => (outer[key] ??= {}), body);
    if (spread !== undefined) Object.assign(body, JSON.parse(value));
    else holder[path.at(-1)] = list ? value.split(new RegExp(list)).map((each) => each.trim()).filter(Boolean) : value;
  }
  return JSON.stringify(body);
}

function say(form, text, isError) {
  const output = form.querySelector("output") ?? form.appendChild(document.createElement("output"));
  output.textContent = text;
  output.className = isError ? "bad" : "";
}

function receiptsText(receipts) {
  const names = (outcome) => receipts.filter((each) => each.outcome === outcome).map((each) => each.name);
  const ignored = names("ignored");
  return `${names("stored").length} stored, ${names("duplicate").length} already here.` +
    (ignored.length ? ` Neither plans nor images: ${ignored.slice(0, 10).join(", ")}${ignored.length > 10 ? "…" : "."}` : "");
}

function nextPage() {
  const wanted = new URLSearchParams(location.search).get("next") ?? "";
  return /^(\/\w[\w-]*)+$/.test(wanted) ? wanted : "/";
}

async function send(form, submitter) {
  const isUpload = form.enctype === "multipart/form-data";
  const response = await fetch(form.getAttribute("action"), {
    method: "POST",
    headers: { "X-CSRF-Token": csrfToken, ...(isUpload ? {} : { "Content-Type": "application/json" }) },
    body: isUpload ? new FormData(form) : jsonOf(form, submitter),
  });
  const then = form.dataset.then;
  if (!response.ok) say(form, (await response.json()).error, true);
  else if (then === "receipts") say(form, receiptsText(await response.json()));
  else if (then) location.assign(then === "next" ? nextPage() : then);
  else location.reload();
}

for (const form of document.querySelectorAll("form[method=post]")) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.dataset.busy) return;
    form.dataset.busy = "yes";
    if (form.enctype === "multipart/form-data") say(form, "Uploading…");
    await send(form, event.submitter).catch(() => say(form, "The service did not answer: reload to see what was done.", true));
    delete form.dataset.busy;
  });
}

for (const select of document.querySelectorAll("form[data-filter] select")) {
  select.addEventListener("change", () => select.form.submit());
}

// The code follows "#", which a browser never sends.
const codeField = document.querySelector("input[name=code]");
if (codeField && location.hash) {
  codeField.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
}

function notify(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  notice.hidden = !text;
}

async function get(address) {
  const response = await fetch(address);
  if (response.status === 401 || response.redirected) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

async function refreshList() {
  const fresh = new DOMParser().parseFromString(await (await get(location.href)).text(), "text/html");
  for (const selector of ["[data-live]", "nav", "#troubles"]) {
    const [old, now] = [document, fresh].map((page) => page.querySelector(selector));
    if (now && old.innerHTML !== now.innerHTML) old.replaceWith(now);
  }
}

// A version is never swapped under a reader's hand: they might approve the new one unseen.
async function checkPlan({ plan, state, reload }) {
  const now = await (await get(`/api/plans/${plan}`)).json();
  const changed = `${now.status} ${now.versions.length} ${now.decision ?? ""} ${now.summary}` !== state;
  if (changed && reload !== undefined) location.reload();
  document.body.classList.toggle("stale", changed);
  for (const button of document.querySelectorAll("#decision button")) button.disabled = changed;
  return changed ? "This plan has changed since the page was loaded. Reload it." : "";
}

async function poll() {
  const [plan, job] = ["[data-plan]", "[data-job]"].map((selector) => document.querySelector(selector));
  try {
    if (document.querySelector("[data-live]")) await refreshList();
    if (job && (await (await get(`/api/jobs/${job.dataset.job}`)).json()).status !== "queued") location.reload();
    notify(plan ? await checkPlan(plan.dataset) : "");
  } catch {
    notify("The service does not answer, so this page may be out of date.");
  }
  setTimeout(poll, POLL_MS);
}

if (document.querySelector("[data-live], [data-plan], [data-job]")) setTimeout(poll, POLL_MS);
