"""/v1/completions."""

import openai
import pytest
import torch
import transformers

from tests.support.live import cached, events_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK deprecates the route

TEXT = "The quick brown 🦩 jumps over the lazy dog, and the dog does not mind. " * 6


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return transformers.AutoTokenizer.from_pretrained(smol_folder)


def complete(server, prompt, salt="", **options):
    return server.client.completions.create(
        model="any", prompt=prompt, extra_body={"cache_salt": salt}, **{"temperature": 0} | options
    )


def test_prompt_logprobs_are_those_of_transformers_cached_or_not(server, smol_folder, tokenizer, salt):
    token_ids = tokenizer.encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    expected = model(torch.tensor([token_ids])).logits[0, :-1].log_softmax(1)
    first, second = (complete(server, token_ids, salt, echo=True, logprobs=2, max_tokens=1) for _ in range(2))
    scores = first.choices[0].logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(token_ids) + 1)
    assert scores.token_logprobs[1:-1] == pytest.approx(
        expected[range(len(expected)), token_ids[1:]].tolist(), abs=0.03
    )
    assert [max(top.values()) for top in scores.top_logprobs[1:-1]] == pytest.approx(
        expected.amax(1).tolist(), abs=0.03
    )
    assert (first.choices, cached(second)) == (second.choices, 0)
    assert cached(complete(server, TEXT, salt)) == len(token_ids) - 1


def test_echo_gives_each_token_its_place_in_the_text(server):
    (choice,) = complete(server, "One 🦩, two", echo=True, logprobs=0, max_tokens=4).choices
    assert choice.text.startswith("One 🦩, two")
    placed = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert all(choice.text.startswith(token, offset) for token, offset in placed if not token.startswith("bytes:"))
    assert complete(server, "One, two", echo=True, max_tokens=0).choices[0].text == "One, two"


def test_a_stop_token_is_scored_too(server):
    """Harnesses drop the last score, taking it to be the generated token's."""
    reply = complete(server, [100, 101], echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100})
    assert reply.choices[0].logprobs.tokens == ["t", "u", "<|im_end|>"]


def test_several_prompts_with_several_choices(server, salt):
    prompts, options = ["One, two,", "a b c d e", "One, two,"], {"n": 2, "echo": True, "logprobs": 1, "max_tokens": 3}
    reply, singles = complete(server, prompts, salt, **options), [complete(server, each, **options) for each in prompts]
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert [(c.text, c.logprobs) for c in reply.choices] == [(c.text, c.logprobs) for s in singles for c in s.choices]
    assert reply.usage.total_tokens == sum(single.usage.total_tokens for single in singles)
    texts = [""] * 6
    for chunk in complete(server, prompts, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in reply.choices]


def test_it_is_the_raw_way_in_and_shares_the_cache_with_chat(server, tokenizer, salt):
    chat = server.ask("Name a colour.", cache_salt=salt, max_tokens=16)
    messages = [{"role": "user", "content": "Name a colour."}]
    raw = complete(server, tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False), salt)
    assert (raw.choices[0].text, cached(raw)) == (chat.choices[0].message.content, chat.usage.prompt_tokens - 1)


def test_reasoning_and_calls_stay_text(puppet):
    assert (
        complete(puppet.will_say("<think>a</think><tool_call>"), "Hi").choices[0].text == "<think>a</think><tool_call>"
    )


def test_replies_follow_openais_schema(server, check):
    body = {"prompt": "One, two", "logprobs": 2, "max_tokens": 2}
    check("CreateCompletionResponse", server.http.post("/v1/completions", json=body).json())
    *_, last, usage = events_of(
        server.http.post("/v1/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}})
    )
    assert (last["choices"][0]["finish_reason"], usage["choices"]) == ("length", [])
    check("CreateCompletionResponse", usage)


def test_prompt_logprobs_in_vllms_shape(server):
    (choice,) = server.http.post("/v1/completions", json={"prompt": [100, 101], "prompt_logprobs": 1}).json()["choices"]
    nothing, scored = choice["prompt_logprobs"]
    assert (nothing, scored["101"]["decoded_token"]) == (None, "u")
    assert max(scored.values(), key=lambda entry: entry["logprob"])["rank"] == 1


def test_all_that_sillytavern_sends_at_once(server):
    body = {
        "prompt": "Once upon a time",
        "max_new_tokens": 9,
        "max_tokens": 9,
        "n_predict": 9,
        "temperature": 3,
        "min_p": 0.1,
    }
    body |= {
        "typical": 1,
        "typical_p": 1,
        "rep_pen": 1.1,
        "repeat_penalty": 1.1,
        "rep_pen_range": 0,
        "repeat_last_n": 0,
    }
    body |= {"dry_multiplier": 0.8, "dry_penalty_last_n": 0, "dry_sequence_breakers": '["\\n", ":", "Ada Lovelace:"]'}
    body |= {
        "samplers": [
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "typ_p",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
            "adaptive_p",
        ]
    }
    body |= {"grammar": "", "custom_token_bans": "", "logit_bias": [[2, False]], "mirostat": 0, "nsigma": 0, "top_k": 0}
    body |= {"stop": [], "stopping_strings": [], "banned_strings": [], "smoothing_curve": 1, "cache_prompt": True}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 9


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [[1], []]}, "prompt"),
        ({"prompt": [[1], [49152]]}, "prompt[1]"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1] * 4096}, "prompt"),
        ({"prompt": ["a"] * 300, "n": 2}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_named(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(server, **fields)
    assert caught.value.param == param
