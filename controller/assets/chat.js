// The playground. Whatever a model says goes into the page as text.

const KEY_TRIES = 4;
const KEY_WAIT_MS = 500;

const form = document.getElementById("chat");
const { model, most, temperature, system, prompt, send, clear } = form.elements;
const turns = document.getElementById("turns");

/** @type {{role: string, content: string}[]} */
let history = [];
/** @type {AbortController | null} */
let running = null;

/**
 * @param {Element} parent
 * @param {string} tag
 * @param {string} className
 * @param {string} text
 * @returns {HTMLElement}
 */
function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

/**
 * @param {{role: string, content: string}[]} messages
 * @param {AbortSignal} signal
 * @returns {Promise<Response>}
 */
async function ask(messages, signal) {
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  const body = JSON.stringify({
    model: model.value,
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    max_tokens: number(most),
    temperature: number(temperature),
    stream: true,
    stream_options: { include_usage: true },
  });
  const headers = { "content-type": "application/json", "x-llmgw-csrf": form.dataset.csrf };
  for (let tries = 1; ; tries++) {
    const answer = await fetch("/v1/chat/completions", { method: "POST", headers, body, signal });
    if (answer.ok) return answer;
    const { error } = await answer.json().catch(() => ({}));
    // A key that was just made may not have reached this gateway.
    if (error?.code !== "invalid_api_key" || tries === KEY_TRIES) {
      throw new Error(error?.message ?? `The gateway answers ${answer.status}.`);
    }
    await new Promise((resume) => setTimeout(resume, KEY_WAIT_MS));
  }
}

/**
 * @param {Response} answer
 * @returns {AsyncGenerator<object>}
 */
async function* eventsOf(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The answer broke off.");
}

/** @param {string} content */
async function converse(content) {
  const own = history;
  add(add(turns, "li", "user"), "p", "text", content);
  const turn = add(turns, "li", "assistant");
  const [thought, text, footer] = [add(turn, "p", "thought"), add(turn, "p", "text"), add(turn, "small", "", "Waiting…")];
  turn.ariaBusy = "true";
  turns.scrollTop = turns.scrollHeight;
  const [began, facts] = [performance.now(), { model: model.value }];
  try {
    for await (const event of eventsOf(await ask([...own, { role: "user", content }], running.signal))) {
      if (event.error) throw new Error(event.error.message);
      const [{ delta, finish_reason: ending } = {}] = event.choices ?? [];
      const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      thought.append(delta?.reasoning ?? delta?.reasoning_content ?? "");
      text.append(delta?.content ?? "");
      facts.model = event.model ?? facts.model;
      facts.first ??= `began after ${Math.round(performance.now() - began)} ms`;
      if (event.usage) facts.usage = `${event.usage.prompt_tokens} tokens in, ${event.usage.completion_tokens} out`;
      if (ending === "length") facts.cut = "stopped at the most tokens";
      footer.textContent = Object.values(facts).join(" · ");
      if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (error.name === "AbortError") footer.textContent = "Stopped.";
    else Object.assign(footer, { className: "warning", role: "alert", textContent: error.message.replaceAll("`", "") });
  }
  turn.ariaBusy = "false";
  // Chat templates want turns that alternate, so a message that got no answer goes back to its writer.
  if (text.textContent) own.push({ role: "user", content }, { role: "assistant", content: text.textContent });
  else if (own === history) prompt.value ||= content;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return event.submitter && running.abort();
  const content = prompt.value.trim();
  if (!content) return;
  [prompt.value, send.textContent, running] = ["", "Stop", new AbortController()];
  await converse(content);
  [send.textContent, running] = ["Send", null];
});

prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

clear.addEventListener("click", () => {
  history = [];
  running?.abort();
  turns.replaceChildren();
  prompt.focus();
});
