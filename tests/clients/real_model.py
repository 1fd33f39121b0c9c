"""Asks a real model the same question through each API: real_model.py GATEWAY_URL"""

import sys

import anthropic
import openai

gpt = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused", max_retries=0)
claude = anthropic.Anthropic(base_url=sys.argv[1], api_key="unused", max_retries=0)
QUESTION = "What is the capital of France?"
TURNS = [{"role": "user", "content": QUESTION}]
GREEDY = {"model": "default", "extra_body": {"temperature": 0}}


def check(pieces, streamed):
    assert "Paris" in "".join(pieces), pieces
    assert (len(pieces) > 1) == streamed, pieces


assert [model.id for model in gpt.models.list()] == ["default", "smol"]

chat = {"messages": TURNS, "max_tokens": 10, **GREEDY}
check([gpt.chat.completions.create(**chat).choices[0].message.content], streamed=False)
# Indexing would fail on the usage event, which this client did not ask for.
check([chunk.choices[0].delta.content or "" for chunk in gpt.chat.completions.create(stream=True, **chat)], True)

completion = {"prompt": "The capital of France is", "max_tokens": 4, **GREEDY}
check([gpt.completions.create(**completion).choices[0].text], streamed=False)
check([chunk.choices[0].text for chunk in gpt.completions.create(stream=True, **completion)], streamed=True)

response = {"input": QUESTION, "max_output_tokens": 16, **GREEDY}
check([gpt.responses.create(**response).output_text], streamed=False)
events = gpt.responses.create(stream=True, **response)
check([event.delta for event in events if event.type == "response.output_text.delta"], streamed=True)

check([claude.messages.create(**chat).content[0].text], streamed=False)
with claude.messages.stream(**chat) as stream:
    check(list(stream.text_stream), streamed=True)

try:
    gpt.completions.create(model="smol", prompt="word " * 3000)
except openai.BadRequestError as error:
    assert error.code == "context_length_exceeded", error
else:
    raise AssertionError("an over-long prompt was accepted")
