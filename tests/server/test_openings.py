"""What a miss report blames when a prompt's opening changes, under real templates."""

from array import array
from types import SimpleNamespace

import pytest

from preheat.cache.diagnosis import Evidence
from preheat.chat.misses import diagnose
from preheat_model.text.prompt import Conversation
from tests.model.test_prompt import builder, tokenizers_of
from tests.model.test_templates import load_builders
from tests.server.test_misses import chat, prose, tool

SYSTEM, *HISTORY = chat("Be brief.", prose(1), "Yes, " + prose(2), "And " + prose(3))
TOOLS = [tool(4), tool(5)]
# Gemma joins the system prompt to the first message, so that its removal looks just like an edit of that message.
NO_SYSTEM_TURN = {"gemma-2", "gemma-3"}
# This one writes the tools before the latest message, so that they move with every turn.
LATE_TOOLS = {"Mistral-Small-3.2"}


@pytest.fixture(scope="module")
def builders(qwen_folder, smol_folder, test_data):
    smol_template = (smol_folder / "tokenizer_config.json").read_text()
    return load_builders(qwen_folder, test_data / "templates") | {"smollm2": builder(qwen_folder, smol_template)}


@pytest.fixture
def blamed(builders, qwen_folder):
    def blame(name, earlier, later):
        prompts = builders[name]
        old, new = prompts.build(earlier), prompts.build(later)
        num_shared = next(index for index, token_id in enumerate(new.token_ids) if token_id != old.token_ids[index])
        evidence = Evidence(num_shared, None, (array("i", old.token_ids[num_shared:]),))
        reuse = SimpleNamespace(cached_tokens=num_shared, evidence=evidence)
        model = SimpleNamespace(prompts=prompts, tokenizer=tokenizers_of(qwen_folder)[0])
        return diagnose(new, reuse, model, later)

    return blame


@pytest.mark.parametrize("messages", [HISTORY, [SYSTEM, *HISTORY]], ids=["no system", "system"])
def test_removed_and_added_tools(builders, blamed, messages):
    for name in builders.keys() - LATE_TOOLS:
        for before, after, hint in ((TOOLS, [], "removed"), ([], TOOLS, "added")):
            miss = blamed(name, Conversation(messages, before), Conversation(messages, after))
            assert miss.hint.startswith(f"Tools were {hint}"), (name, len(before), len(after), miss)
            assert (miss.reason, miss.path) == ("changed", "tools")
        # Where a template writes the tools as one list, the report points at the end of that list.
        miss = blamed(name, Conversation(messages, TOOLS), Conversation(messages, TOOLS[:1]))
        assert miss.path in ("tools", "tools[0]"), (name, miss)


@pytest.mark.parametrize("tools", [[], TOOLS], ids=len)
def test_a_removed_system_prompt(builders, blamed, tools):
    for name in builders.keys() - NO_SYSTEM_TURN:
        miss = blamed(name, Conversation([SYSTEM, *HISTORY], tools), Conversation(HISTORY, tools))
        assert (miss.reason, miss.path) == ("changed", "system"), name


@pytest.mark.parametrize("tools", [[], TOOLS], ids=len)
def test_other_changes_are_not_blamed_on_the_opening(builders, blamed, tools):
    for name in builders:
        for later in (HISTORY[2:], [SYSTEM, *HISTORY]):
            miss = blamed(name, Conversation(HISTORY, tools), Conversation(later, tools))
            assert miss.path.startswith(("messages[", "tools[")), (name, miss)
            assert "removed" not in miss.hint


def test_a_date_in_a_default_system_prompt_is_the_templates_change(blamed):
    earlier, later = (Conversation(HISTORY, variables={"knowledge_cutoff": day}) for day in ("1 May", "2 May"))
    assert blamed("Muse-Glimmer", earlier, later).reason == "template"
