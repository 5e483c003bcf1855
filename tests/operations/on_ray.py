"""The cluster's scenario. Ray must reach nothing outside, so `test_cluster` runs this where there is only loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from preheat.billing.prices import dollars
from tests.support.live import LiveServer, cached, environment, user, wait_for
from tests.support.storage import Store

URL = "http://127.0.0.1:8000"
SYSTEM = {"role": "system", "content": "Be brief."}
ENDLESS = {"max_tokens": 900, "n": 16, "extra_body": {"ignore_eos": True}}


@contextlib.contextmanager
def cluster(model, store, home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # the compiled kernels
    command = [sys.executable, "-m", "preheat", "cluster", model, "--replicas", "2", "--threads", "1", *store.flags]
    (home / "prices.toml").write_text('preset = "anthropic"')
    command += ["--prices", str(home / "prices.toml")]
    with (home / "log").open("w") as log:
        process = subprocess.Popen([*command, "--cache-disk", "0"], stdout=log, stderr=log, env=environment(**quiet))
    try:
        # Our own line. Ray logs "2 replicas" too, while they are still starting.
        wait_for(lambda: "on 2 replicas at" in (home / "log").read_text() or process.poll() is not None, 200)
        assert process.poll() is None
        yield psutil.Process(process.pid)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
    finally:
        print((home / "log").read_text()[-6000:])
        for member in [*psutil.Process().children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


class Conversations:
    def __init__(self, client, count=12):
        self.client, self.histories = client, [[SYSTEM] for _ in range(count)]
        self.replies = []

    def take_turns(self):
        def take_turn(number):
            history = self.histories[number]
            asked = user(f"Customer {number}, turn {len(history)}: " + "please help. " * 20)
            reply = self.client.chat.completions.create(
                model="any", messages=history + asked, max_tokens=4, temperature=0
            )
            history += [*asked, {"role": "assistant", "content": "Noted."}]
            return reply

        with ThreadPoolExecutor(4) as pool:
            self.replies += pool.map(take_turn, range(len(self.histories)))

    def hit_rate(self):
        return sum(map(cached, self.replies)) / sum(reply.usage.prompt_tokens for reply in self.replies)


def by_replica(http, name, **labels):
    samples = (
        sample for family in text_string_to_metric_families(http.get("/metrics").text) for sample in family.samples
    )
    return {
        s.labels["replica"]: s.value
        for s in samples
        if s.name == f"preheat_{name}" and labels.items() <= s.labels.items()
    }


def pinned_receipt(client):
    options = {
        "max_tokens": 3,
        "temperature": 0,
        "extra_body": {"cache_salt": "pin", "cache_control": {"type": "ephemeral"}},
    }
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    whole = client.chat.completions.create(model="any", messages=user("Pin this."), **options)
    *_, last = client.chat.completions.create(model="any", messages=user("Pin this."), **options, **streamed)
    return [(reply.usage, reply.cache_report) for reply in (whole, last)]


def check_a_budget_holds(store):
    budget = 3 * 10**9
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=store.add_key("tight", budget=budget), max_retries=0)
    with ThreadPoolExecutor(12) as pool:
        options = {"model": "any", "max_tokens": 60, "extra_body": {"ignore_eos": True}}
        asked = [pool.submit(client.chat.completions.create, messages=user(f"Hi {n}"), **options) for n in range(36)]
    assert {each.exception().status_code for each in asked if each.exception()} == {402}
    assert 0.8 * budget < store.usage(key="tight")[0]["cost"] <= budget


def check_an_unread_stream_and_a_large_reply(store, client):
    budget = 10**10
    stalling = client.with_options(api_key=store.add_key("stalling", budget=budget))
    options = {"model": "any", "messages": user("Hi"), "logprobs": True, "top_logprobs": 20} | ENDLESS
    with stalling.chat.completions.create(**options, stream=True):
        (row,) = wait_for(lambda: store.usage("request", key="stalling"))
    assert row["outcome"] == "completed"
    assert 0.99 * budget < row["cost"] <= budget

    reply = client.chat.completions.create(**options | {"max_tokens": 100, "n": 2})
    assert [len(choice.logprobs.content) for choice in reply.choices] == [100, 100]


def check_a_hang_up_reloads_every_replicas_prices(driver, client, folder):
    (folder / "prices.toml").write_text("input = 2\noutput = 2\ncached = 2")
    for process in [driver, *driver.children(recursive=True)]:  # as a closing terminal does
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGHUP)

    def all_have_the_new_prices():
        conversations = Conversations(client)
        conversations.take_turns()
        return all(reply.usage.cost == 2 * reply.usage.total_tokens / 1e6 for reply in conversations.replies)

    wait_for(all_have_the_new_prices, 30)


def main(model, folder, database_url):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    with LiveServer(model, "--cache-disk", 0) as single:
        expected_receipts, alone = pinned_receipt(single.client), Conversations(single.client)
        for _ in range(4):
            alone.take_turns()

    store = Store(folder / "data", database_url)
    secret = store.add_key("admin", role="admin", budget=10**13)
    client, http = (
        openai.OpenAI(base_url=f"{URL}/v1", api_key=secret, max_retries=4),
        httpx.Client(base_url=URL, timeout=60),
    )
    with cluster(model, store, folder) as driver:
        assert [http.get(path).status_code for path in ("/", "/health", "/metrics", "/v1/models")] == [
            200,
            200,
            401,
            401,
        ]
        http.headers["x-api-key"] = secret
        assert pinned_receipt(client) == expected_receipts
        with anthropic.Anthropic(base_url=URL, api_key=secret).messages.stream(
            model="any", messages=user("Hi"), max_tokens=3
        ) as stream:
            assert stream.get_final_message().usage.output_tokens == 3

        together = Conversations(client)
        for _ in range(4):
            together.take_turns()
        print(json.dumps({"one server": alone.hit_rate(), "two replicas": together.hit_rate()}))
        assert together.hit_rate() > 0.95 * alone.hit_rate() > 0.5
        for number in range(6):
            first = client.responses.create(
                model="any", input=f"Customer {number}: " + "hello " * 30, max_output_tokens=2
            )
            second = client.responses.create(
                model="any", input="More", previous_response_id=first.id, max_output_tokens=2
            )
            assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
        check_a_budget_holds(store)
        check_an_unread_stream_and_a_large_reply(store, client)
        served = by_replica(http, "requests_total", outcome="completed")
        assert (len(served), min(served.values()) > 0, sum(served.values())) == (2, True, store.usage()[0]["requests"])

        with client.chat.completions.create(model="any", messages=user("Bye"), stream=True, **ENDLESS):
            wait_for(lambda: any(by_replica(http, "sequences_running").values()))
        wait_for(lambda: sum(by_replica(http, "requests_total", outcome="cancelled").values()) == 1)

        stream = client.chat.completions.create(model="any", messages=user("Go on"), stream=True, **ENDLESS)
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        workers = [each for each in driver.children(recursive=True) if "preheat.engine.worker" in each.cmdline()]
        before = [sum(worker.cpu_times()[:2]) for worker in workers]
        time.sleep(0.3)
        max(zip(workers, before, strict=True), key=lambda pair: sum(pair[0].cpu_times()[:2]) - pair[1])[
            0
        ].parent().kill()
        try:
            list(stream)
        except openai.APIError as error:
            failure = error
        assert "replica stopped" in str(failure)
        together.take_turns()
        assert client.responses.retrieve(second.id) == second
        wait_for(lambda: store.count_reservations() == 0, 30)
        rows = {row["request"]: dollars(row["cost"]) for row in store.usage("request")}
        assert {reply.id: reply.usage.cost for reply in together.replies}.items() <= rows.items()
        wait_for(lambda: len(by_replica(http, "ready")) == 2)
        check_a_hang_up_reloads_every_replicas_prices(driver, client, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
