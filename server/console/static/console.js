// Every page works without this. It keeps a form's input when there is an error, and keeps
// live parts fresh. All HTML that it inserts was escaped by the server.
"use strict";

const REFRESH_MS = 3000;

function note(text, tone) {
  const element = document.createElement("p");
  element.className = `note ${tone}`;
  element.setAttribute("role", tone === "bad" ? "alert" : "status");
  element.textContent = text.charAt(0).toUpperCase() + text.slice(1);
  return element;
}

async function send(form, button) {
  const result = form.querySelector("[data-result]");
  const body = new FormData(form, button);
  const slow = setTimeout(() => result.replaceChildren(note("Working…", "busy")), 400);
  form.setAttribute("aria-busy", "true");
  let answer;
  try {
    const action = button?.getAttribute("formaction") ?? form.getAttribute("action");
    const reply = await fetch(action, { method: "POST", body, headers: { "X-Covey-Form": "1" } });
    answer = await reply.json();
  } catch {
    answer = { error: "The server did not answer, or a chosen file has changed. Try again." };
  }
  clearTimeout(slow);
  if (answer.go) return location.assign(answer.go);
  form.removeAttribute("aria-busy");
  if (answer.error) result.replaceChildren(note(answer.error, "bad"));
  else result.innerHTML = answer.html;
  result.scrollIntoView({ block: "nearest" });
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  const button = event.submitter;
  if (form.getAttribute("method") !== "post") return;
  const question = button?.dataset.confirm ?? form.dataset.confirm;
  if (form.hasAttribute("aria-busy") || (question && !confirm(question))) {
    event.preventDefault();
  } else if (!form.hasAttribute("data-plain")) {
    event.preventDefault();
    send(form, button);
  }
});

document.addEventListener("click", async ({ target }) => {
  if (target.matches(".menu-toggle")) {
    target.setAttribute("aria-expanded", target.getAttribute("aria-expanded") !== "true");
  } else if (target.matches("[data-copy]")) {
    await navigator.clipboard.writeText(target.previousElementSibling.textContent);
    target.textContent = "Copied";
  }
});

// An element with an id and data-live is replaced, for as long as the server still marks it so.
async function refresh() {
  const live = [...document.querySelectorAll("[data-live]")];
  if (!live.length) return;
  const reply = document.hidden ? null : await fetch(location.href).catch(() => null);
  if (reply?.ok) {
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const old of live) {
      const fresh = page.getElementById(old.id);
      const changed = fresh && fresh.outerHTML !== old.outerHTML;
      if (changed && !old.contains(document.activeElement)) old.replaceWith(fresh);
    }
  }
  setTimeout(refresh, REFRESH_MS);
}

document.documentElement.classList.add("scripted");
addEventListener("pageshow", () => document.querySelector("[aria-busy]")?.removeAttribute("aria-busy"));
setTimeout(refresh, REFRESH_MS);
