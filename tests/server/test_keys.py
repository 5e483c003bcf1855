"""Keys, tenants, budgets and rates on a live server."""

import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from preheat.billing.prices import Prices, dollars
from tests.support.live import LiveServer, cached, user, wait_for
from tests.support.storage import Store

TEXT = "The quarterly figures are confidential. " * 12
PRICES = Prices(2_000_000, 200_000, 3_000_000, 2_500_000, 4_000_000)
SITE = "https://app.example"


class Office(LiveServer):
    def __init__(self, model, folder):
        self.store = Store(folder / "data")
        (folder / "prices.toml").write_text("input = 2\noutput = 3")
        super().__init__(model, *self.store.flags, "--prices", folder / "prices.toml", "--cors-origins", SITE)

    def using(self, name, **fields):
        """From here on, requests carry a new key."""
        self.client.api_key = self.anthropic.api_key = secret = self.store.add_key(name, **fields)
        self.http.headers["x-api-key"] = secret
        wait_for(lambda: self.http.get("/v1/models", headers={"x-api-key": ""}).status_code == 401)
        return secret


@pytest.fixture(scope="module")
def office(tiny_folder, tmp_path_factory):
    with Office(tiny_folder, tmp_path_factory.mktemp("office")) as live:
        yield live
        assert not any(secret in live.log for secret in ("Traceback", "ph-", "quarterly"))


def test_the_first_key_closes_the_server_and_revoking_it_opens_nothing(tiny_folder, tmp_path):
    with Office(tiny_folder, tmp_path) as live:
        assert live.ask("Hi").usage.cost > 0
        origins = [
            live.http.get("/v1/models", headers={"origin": origin}).status_code
            for origin in (SITE, "https://other.example")
        ]
        assert origins == [200, 403]
        secret = live.store.run("keys", "create", "app").strip()
        paths = ["/health", "/v1/models", "/v1/usage", "/v1/cache", "/metrics", "/docs", "/openapi.json"]
        assert [live.http.get(path).status_code for path in paths] == [200] + [401] * 6
        assert live.client.with_options(api_key=secret).models.list().data
        live.store.run("keys", "revoke", "app")
        for key in (secret, "unused"):
            with pytest.raises(openai.AuthenticationError):
                live.client.with_options(api_key=key).models.list()


def test_roles(office):
    statuses = {}
    for role in ("user", "admin", "metrics"):
        office.using(f"a {role}", role=role)
        statuses[role] = [
            office.http.get(path).status_code for path in ("/v1/models", "/v1/usage?tenant=other", "/metrics")
        ]
    assert statuses == {"user": [200, 403, 403], "admin": [200, 200, 200], "metrics": [403, 403, 200]}


def test_a_tenant_scopes_cache_responses_erasing_and_usage(office):
    office.using("acme 1", tenant="acme")
    first = office.ask(TEXT, user="alpha", cache_control={"type": "ephemeral"})
    response = office.client.responses.create(model="any", input="Hi", max_output_tokens=2)
    office.using("rival")
    other = office.ask("Now. " + TEXT), office.ask(TEXT)
    assert (cached(other[0]), other[0].cache_report["miss"], office.http.get("/v1/cache").json()["pins"]) == (
        0,
        None,
        [],
    )
    with pytest.raises(openai.NotFoundError):
        office.client.responses.retrieve(response.id)
    assert office.http.get("/v1/usage?key=acme 1").json()["data"] == []
    office.http.delete("/v1/cache").raise_for_status()

    office.using("acme 2", tenant="acme")
    message = office.anthropic.messages.create(
        model="any", messages=user(TEXT), max_tokens=2, metadata={"user_id": "beta"}
    )
    assert message.usage.input_tokens == 1
    assert office.client.responses.retrieve(response.id) == response
    rows = office.http.get("/v1/usage?group_by=key,user").json()["data"]
    assert [(row["key"], row["user"], row["cost"]) for row in rows] == [
        ("acme 1", "", response.usage.cost),
        ("acme 1", "alpha", first.usage.cost),
        ("acme 2", "beta", message.usage.cost),
    ]
    (row,) = office.http.get("/v1/usage?group_by=request&user=alpha").json()["data"]
    assert (row["request"], row["input_price"], row["short_pin_price"]) == (first.id, 2, 2.5)
    assert office.http.get("/v1/usage?format=csv").text.startswith("key,requests,")


@pytest.mark.parametrize(
    ("query", "param"), [("usr=a", "usr"), ("since=May", "since"), ("group_by=colour", "group_by")]
)
def test_a_wrong_usage_query_is_named(office, query, param):
    office.using(query)
    assert office.http.get(f"/v1/usage?{query}").json()["error"]["param"] == param


def test_a_reply_ends_where_the_budget_does_and_goes_on_once_it_is_raised(office):
    office.using("tight", budget=31 * PRICES.input + 300 * PRICES.output + 1)
    reply = office.ask("Hi", max_tokens=900, ignore_eos=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
        31,
        300,
        "length",
    )
    with pytest.raises(openai.APIStatusError, match=r"has \$0.000000000001 left") as spent:
        office.ask("Hi", stream=True)
    assert (spent.value.status_code, spent.value.code, spent.value.type) == (402, *["insufficient_quota"] * 2)
    with pytest.raises(anthropic.APIStatusError, match="billing_error"):
        office.anthropic.messages.create(model="any", messages=user("Hi"), max_tokens=1)
    assert office.http.get("/v1/usage").json()["budget"]["spent"] == reply.usage.cost
    office.store.run("keys", "update", "tight", "--budget", "1")
    assert office.ask("Hi", max_tokens=900, ignore_eos=True).usage.completion_tokens == 900


def test_many_requests_at_once_do_not_pass_a_nearly_spent_budget(office):
    budget = 2000 * PRICES.output
    office.using("crowded", monthly_budget=budget)
    with ThreadPoolExecutor(24) as pool:
        asked = [pool.submit(office.ask, f"Hi {n}", max_tokens=200, n=1 + n % 3, ignore_eos=True) for n in range(48)]
    assert {each.exception().status_code for each in asked if each.exception()} == {402}
    (row,) = office.store.usage(key="crowded")
    assert 0.8 * budget < row["cost"] <= budget
    assert sum(each.result().usage.cost for each in asked if not each.exception()) == pytest.approx(
        dollars(row["cost"])
    )
    assert office.store.count_reservations() == 0


def test_request_and_token_rates(office):
    def ask(text="Hi"):
        return office.http.post(
            "/v1/chat/completions", json={"messages": user(text), "max_tokens": 9, "ignore_eos": True}
        )

    office.using("two requests", requests_per_minute=2)
    first, _, third = ask(), ask(), ask()
    assert (first.headers["x-ratelimit-limit-requests"], first.headers["anthropic-ratelimit-requests-remaining"]) == (
        "2",
        "1",
    )
    assert (third.status_code, third.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 0 < int(third.headers["retry-after"]) <= 30

    office.using("few tokens", tokens_per_minute=60)
    assert [ask().status_code, ask().status_code] == [200, 429]
    hopeless = ask(TEXT).headers
    assert (hopeless["x-should-retry"], hopeless.get("retry-after")) == ("false", None)


def test_cors_is_for_the_listed_origins(office):
    def allowed(origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return office.http.options("/v1/chat/completions", headers=headers).headers.get("access-control-allow-origin")

    assert (allowed(SITE), allowed("https://other.example")) == (SITE, None)


def test_deep_schemas_are_refused(office):
    office.using("deep")
    schema = {"type": "string"}
    for _ in range(64):
        schema = {"items": schema}
    for fields in (
        {"guided_json": schema},
        {"tools": [{"type": "function", "function": {"name": "a", "parameters": schema}}]},
    ):
        with pytest.raises(openai.BadRequestError, match="more than 64 levels"):
            office.ask("Hi", **fields)


def test_someone_alone_is_served_where_nothing_can_be_written(tiny_folder, tmp_path):
    (tmp_path / "file").touch()
    with LiveServer(tiny_folder, "--data-dir", tmp_path / "file/data", "--cache-disk", 0) as live:
        first = live.ask("Hi")
        (tmp_path / "file").unlink()
        assert wait_for(lambda: Store(tmp_path / "file/data").usage("request"))[0]["request"] == first.id


@pytest.mark.slow
def test_calibration_writes_a_price_file_that_adds_up(tiny_folder, tmp_path):
    command = [
        sys.executable,
        "-m",
        "preheat",
        "calibrate",
        tiny_folder,
        "--hourly-cost",
        "360",
        "--prompt-tokens",
        "512",
    ]
    subprocess.run([*command, "--device", "cpu"], cwd=tmp_path, check=True, capture_output=True)
    text = (tmp_path / "prices.toml").read_text()
    prices = Prices.parse(tomllib.loads(text), "prices.toml")
    computed, _, output = (
        int(part.split()[0].replace(",", "")) for part in text.splitlines()[2].split(": ")[1].split(", ")
    )
    assert [dollars(prices.input) * computed, dollars(prices.output) * output] == pytest.approx(
        [360 / 3600] * 2, rel=0.02
    )


def test_output_before_a_grammar_breaks_down_is_billed(office):
    office.using("dead end")
    reply = office.http.post(
        "/v1/completions",
        json={"prompt": "Hi", "guided_regex": "[a-z]{40}!{5000}", "max_tokens": 99, "stream": True},
    )
    assert "more than 4,096 bytes" in reply.text
    wait_for(lambda: office.store.usage("request", key="dead end"))
    (row,) = office.store.usage("request", key="dead end")
    assert row["outcome"] == "cancelled"
    assert row["output_tokens"] > 1


def test_a_route_without_its_version_has_the_same_checks(office):
    body = {"messages": user("Hi"), "max_tokens": 1}
    office.using("unversioned", requests_per_minute=2)
    assert office.http.post("/chat/completions", json=body, headers={"x-api-key": "wrong"}).status_code == 401
    paths = ["/chat/completions", "/v1/chat/completions", "/chat/completions"]
    assert [office.http.post(path, json=body).status_code for path in paths] == [200, 200, 429]
