// What pages do with a script: confirm, copy, and stay current. They all work without one.

const REFRESH_MS = 3000;
const PATIENCE_MS = 20000;

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.question;
  if (question && !confirm(question)) event.preventDefault();
});

for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    const text = button.parentElement.querySelector("pre");
    getSelection().selectAllChildren(text);
    // A page that came over plain HTTP has no `navigator.clipboard`.
    const written = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
    button.textContent = written || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

/**
 * Changes only what differs, so that focus, scrolling and what is being typed stay as they are.
 * @param {Node} shown
 * @param {Node} wanted
 */
function morph(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  // A button must not turn into another under someone's finger.
  const isButton = shown.nodeName === "FORM" && shown.method === "post";
  if (shown.nodeName !== wanted.nodeName || !(shown instanceof Element) || isButton) return shown.replaceWith(wanted);
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const [old, fresh] = [[...shown.childNodes], [...wanted.childNodes]];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, place) => (place < old.length ? morph(old[place], node) : shown.append(node)));
}

/** @returns {Promise<string>} why the page is out of date, or nothing */
async function refresh() {
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (answer.redirected) return "your session has ended";
    if (answer.status === 404) return "what it shows is gone";
    if (!answer.ok) return `the console answers ${answer.status}`;
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (!getSelection().isCollapsed) return "it keeps still while text is selected";
    morph(document.getElementById("blocks"), page.getElementById("blocks"));
    return "";
  } catch {
    return "the console cannot be reached";
  }
}

const pause = document.getElementById("live");
if (pause) {
  const stale = document.getElementById("stale");
  pause.hidden = false;
  pause.addEventListener("click", () => (pause.ariaPressed = String(pause.ariaPressed !== "true")));
  const tick = async () => {
    if (!document.hidden && pause.ariaPressed !== "true") {
      const why = await refresh();
      const message = why && `This page is out of date: ${why}.`;
      if (stale.textContent !== message) Object.assign(stale, { textContent: message, hidden: !why });
    }
    setTimeout(tick, REFRESH_MS);
  };
  setTimeout(tick, REFRESH_MS);
}
