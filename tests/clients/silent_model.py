"""Uses the clients' strict stream helpers on streams that begin with keep-alives: silent_model.py GATEWAY_URL"""

import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

gpt = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused", max_retries=0)
claude = anthropic.Anthropic(base_url=sys.argv[1], api_key="unused", max_retries=0)
TURNS = [{"role": "user", "content": "Hello"}]


def chat(model):
    with gpt.chat.completions.stream(model=model, messages=TURNS) as stream:
        return stream.get_final_completion().choices[0].message.content


def respond(model):
    with gpt.responses.stream(model=model, input="Hello") as stream:
        return stream.get_final_response().output_text


def message(model):
    with claude.messages.stream(model=model, messages=TURNS, max_tokens=32) as stream:
        return stream.get_final_text()


with ThreadPoolExecutor(6) as pool:
    calls = [pool.submit(call, model) for call in (chat, respond, message) for model in ("direct", "relay")]
    answers = {call.result() for call in calls}
assert answers == {gpt.chat.completions.create(model="direct", messages=TURNS).choices[0].message.content}, answers
