"""Uses the clients' strict stream helpers on the simulator, and reads our errors: simulated_model.py GATEWAY_URL"""

import sys

import anthropic
import openai

gpt = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused", max_retries=0)
claude = anthropic.Anthropic(base_url=sys.argv[1], api_key="unused", max_retries=0)
TURNS = [{"role": "user", "content": "Hello"}]


def expect(error_type, text, call):
    try:
        call()
    except error_type as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {error_type.__name__}")


answer = gpt.chat.completions.create(model="sim", messages=TURNS).choices[0].message.content
with gpt.chat.completions.stream(model="sim", messages=TURNS) as chat:
    assert chat.get_final_completion().choices[0].message.content == answer
with gpt.responses.stream(model="sim", input="Hello") as response:
    assert response.get_final_response().output_text == answer
with claude.messages.stream(model="sim", messages=TURNS, max_tokens=32) as message:
    assert message.get_final_text() == answer
assert len(gpt.embeddings.create(model="sim", input=["a", "b"]).data) == 2

expect(openai.NotFoundError, "absent", lambda: gpt.models.retrieve("absent"))
expect(anthropic.NotFoundError, "absent", lambda: claude.messages.create(model="absent", messages=TURNS, max_tokens=1))

late = "not complete within"
slow = {"model": "slow", "stream": True}
expect(openai.APIError, late, lambda: list(gpt.chat.completions.create(messages=TURNS, max_tokens=999, **slow)))
expect(openai.APIError, late, lambda: list(gpt.responses.create(input="Hello", max_output_tokens=999, **slow)))
expect(anthropic.APIError, late, lambda: list(claude.messages.create(messages=TURNS, max_tokens=999, **slow)))
