"""One live server on a checkpoint that is odd in every way that should not matter, with Qwen3-Coder's template."""

import json
import shutil

import pytest
import tokenizers
from safetensors.torch import load_file, save_file

from tests.model.test_checkpoints import edit_config
from tests.support.live import user
from tests.support.puppet import TOOLS, WEATHER, Puppet

pytestmark = pytest.mark.slow

UP_TO_THE_CUT = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo"
CALL = UP_TO_THE_CUT + " in Norway\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def odd(qwen_folder, test_data, tmp_path_factory):
    folder = shutil.copytree(qwen_folder, tmp_path_factory.mktemp("odd") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocab_size = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["[PAD]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")[:vocab_size].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    window = {"use_sliding_window": True, "sliding_window": 64}
    edit_config(folder, {"vocab_size": vocab_size, "hidden_act": "swish"} | window)
    (folder / "chat_template.jinja").unlink()
    template = (test_data / "templates/Qwen3-Coder.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with Puppet(folder, "--max-context", 2048) as live:
        yield live
        assert "Traceback" not in live.log


def test_it_answers_and_follows_a_grammar(odd):
    assert odd.will_say("Hello").ask("[PAD]", guided_choice=["Hello", "Bye"]).choices[0].message.content == "Hello"
    assert odd.client.completions.create(model="any", prompt="[PAD]", echo=True).choices[0].text == "[PAD]Hello"


def test_a_call_that_was_cut_short_can_be_sent_back(odd):
    odd.will_say(CALL)
    limit = odd.http.post("/tokenize", json={"prompt": UP_TO_THE_CUT}).json()["count"]
    choice = odd.ask("Hi", tools=TOOLS, max_tokens=limit).choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.function.arguments)
    history = [*user("Hi"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Try again"}]
    assert odd.ask(history, tools=TOOLS).choices[0].finish_reason == "tool_calls"

    options = {"model": "any", "tools": [{"type": "function", **WEATHER}]}
    cut = odd.client.responses.create(input="Hi", max_output_tokens=limit, **options)
    assert cut.output[0].arguments == call.function.arguments
    assert odd.client.responses.create(input="Go on", previous_response_id=cut.id, **options).status == "completed"
