"""Live servers whose tuned path is wrong, crashes or hangs."""

import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
import transformers

from preheat_model import host
from tests.support.live import LiveServer, cached, environment, user, wait_for

QUESTION = "Tell me about the tides, the moon, and why the sea is salty. " * 4
NUM_TOKENS = 8


@pytest.fixture(scope="module")
def right_answer(tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(user(QUESTION), add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=NUM_TOKENS, do_sample=False)
    return tokenizer.decode(output[0, -NUM_TOKENS:])


@pytest.fixture
def trigger(tmp_path):
    return tmp_path / "trigger"


@pytest.fixture
def planting(tmp_path, trigger):
    """The variables for a worker that has the fault, the usual compiled kernels, and no record of a pass."""
    (kernels := host.cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "preheat").mkdir()
    (tmp_path / "preheat" / "kernels").symlink_to(kernels)
    hook = Path(__file__).parents[1] / "support" / "fault_hook"
    common = {"PYTHONPATH": str(hook), "XDG_CACHE_HOME": str(tmp_path), "FAULT_TRIGGER": str(trigger)}
    return lambda fault, **more: common | {"FAULT": fault} | more


def ask(live):
    return live.ask(QUESTION, max_tokens=NUM_TOKENS)


def assert_on_plain_torch(live, right_answer, cause, reason):
    wait_for(lambda: live.http.get("/health").status_code == 200)
    health = live.http.get("/health").json()
    assert health["path"] == "torch"
    assert reason in health["reason"]
    assert reason in live.log
    assert live.metric("path_info", path="torch", reason=health["reason"]) == 1
    assert live.metric("paths_given_up", cause=cause) >= 1
    reply = ask(live)
    assert (reply.choices[0].message.content, cached(reply)) == (right_answer, 0)


def test_a_wrong_kernel_never_serves_and_leaves_no_page(tiny_folder, tmp_path, planting, trigger, right_answer):
    trigger.touch()
    data = tmp_path / "data"
    with LiveServer(tiny_folder, "--data-dir", data, **planting("wrong", FAULT_DEPENDENT_LAUNCH="1")) as live:
        assert list((data / "cache" / "pages").iterdir()) == []
        banner = live.log.partition("Preheat is serving")[2]
        assert "Back end  torch" in banner
        assert "the cpu+dependent-launch path failed its check" in banner
        assert_on_plain_torch(live, right_answer, "mismatch", "the cpu path failed its check (Prefill")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("crash", "crashed with SIGSEGV"), pytest.param("hang", "hung for", marks=pytest.mark.slow)],
)
def test_a_failure_while_serving(tiny_folder, tmp_path, planting, trigger, right_answer, fault, reason):
    with LiveServer(tiny_folder, "--no-preheat", **planting(fault)) as live:
        health = {"status": "ready", "path": "cpu", "reason": None, "quantization": None}
        assert live.http.get("/health").json() == health
        assert ask(live).choices[0].message.content == right_answer
        (record,) = (tmp_path / "preheat" / "checks").iterdir()
        trigger.touch()
        with pytest.raises(openai.InternalServerError) as failure:
            ask(live)
        assert failure.value.status_code == 503
        assert_on_plain_torch(live, right_answer, fault, f"the cpu path {reason}")
        assert not record.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("crash", "crashed with SIGSEGV"), ("hang", "hung for")])
def test_a_failure_at_the_start(tiny_folder, planting, trigger, right_answer, fault, reason):
    trigger.touch()
    with LiveServer(tiny_folder, **planting(fault, FAULT_DEADLINE="10")) as live:
        assert_on_plain_torch(live, right_answer, fault, f"the cpu path {reason}")


@pytest.mark.slow
def test_repeated_deaths(tiny_folder, planting, right_answer):
    with LiveServer(tiny_folder, **planting("none")) as live:
        for count in range(3):
            wait_for(lambda: live.http.get("/health").status_code == 200)
            assert live.http.get("/health").json()["path"] == "cpu"
            live.worker.kill()
            wait_for(lambda: live.metric("worker_restarts_total") > count)  # noqa: B023
        assert_on_plain_torch(live, right_answer, "deaths", "the cpu path died 3 times")


@pytest.mark.slow
def test_the_check_command_ignores_an_earlier_pass(tiny_folder, planting, trigger):
    def check():
        command = [sys.executable, "-m", "preheat", "check", tiny_folder, "--device", "cpu"]
        return subprocess.run(command, env=environment(**planting("wrong")), capture_output=True, text=True)

    passed = check()
    assert passed.returncode == 0, passed.stderr
    for wanted in (torch.__version__, "Numba", "Back end   cpu", "ok       A shared prefix", "of the memory limit"):
        assert wanted in passed.stdout
    trigger.touch()
    failed = check()
    assert failed.returncode == 1
    assert "WRONG    Prefill" in failed.stdout
    assert "would run on the torch path" in failed.stdout
