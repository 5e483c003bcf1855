"""The ledger against the receipts that clients got, through hang-ups, kills and outages."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from preheat.billing.prices import dollars
from tests.support.live import LiveServer, wait_for
from tests.support.storage import Store
from tests.support.traffic import Traffic

BUDGETS = {
    "free": {},
    "roomy": {"budget": 10**13},
    "tight": {"budget": 10**10},
    "monthly": {"monthly_budget": 4 * 10**10},
}
ENDLESS = {"max_tokens": 900, "ignore_eos": True, "n": 16}


def start(model, store, secret):
    live = LiveServer(model, *store.flags, "--cache-device", "8MiB", api_key=secret)
    live.http.headers["x-api-key"] = secret
    return live


def assert_metrics_agree(live, store):
    def count_ended():
        return {
            outcome: live.metric("requests_total", outcome=outcome) for outcome in ("completed", "cancelled", "failed")
        }

    wait_for(lambda: not live.metric("requests_open") and sum(count_ended().values()) == store.usage()[0]["requests"])
    (total,), rows = store.usage(), store.usage("request")
    assert count_ended() == {outcome: sum(row["outcome"] == outcome for row in rows) for outcome in count_ended()}
    kinds = {"uncached_input": "plain", "cached_input": "cached", "cache_write": "written", "output": "output"}
    assert [live.metric("tokens_total", kind=kind) for kind in kinds] == [
        total[f"{name}_tokens"] for name in kinds.values()
    ]
    picos = [round(live.metric("cost_dollars_total", kind=kind) * 10**12) for kind in kinds]
    assert sum(picos) - round(live.metric("pin_credit_dollars_total") * 10**12) == total["cost"]
    assert live.metric("saved_dollars_total") == dollars(total["saved"])


@pytest.mark.slow
def test_every_receipt_is_in_the_ledger_once_and_no_budget_is_passed(tiny_folder, store):
    admin = store.add_key("admin", role="admin")
    traffic = Traffic([store.add_key(name, **fields) for name, fields in BUDGETS.items()])
    with contextlib.ExitStack() as servers, ThreadPoolExecutor(1) as pool:
        live = servers.enter_context(start(tiny_folder, store, admin))
        traffic.url = live.url
        asyncio.run(traffic.send(400))
        assert_metrics_agree(live, store)

        sending = pool.submit(asyncio.run, traffic.send(1600))
        wait_for(lambda: len(traffic.receipts) > 600)
        live.worker.kill()
        wait_for(lambda: len(traffic.receipts) > 900)
        live.kill()
        assert "Traceback" not in live.log
        live = servers.enter_context(start(tiny_folder, store, admin))
        traffic.url = live.url
        sending.result()
        wait_for(lambda: store.count_reservations() == 0, seconds=30)  # sooner than they would lapse
        assert "Traceback" not in live.log

    assert traffic.endings.keys() == {200, 402, 503, "hung up", "cut off"}
    rows = store.usage("request")
    assert traffic.receipts.items() <= {row["request"]: dollars(row["cost"]) for row in rows}.items()
    assert {row["outcome"] for row in rows} == {"completed", "cancelled", "failed"}
    for name, fields in BUDGETS.items():
        spent = sum(row["cost"] for row in rows if row["key"] == name)
        assert spent == store.usage(key=name)[0]["cost"] == sum(row["cost"] for row in store.usage("user", key=name))
        assert all(spent <= budget for budget in fields.values())


def has_stopped_computing(live):
    before = live.metric("computed_tokens_total")
    time.sleep(0.5)
    return live.metric("computed_tokens_total") == before


@pytest.mark.slow
def test_nothing_goes_unbilled_while_the_database_is_down(tiny_folder, postgres, tmp_path):
    store = Store(tmp_path, postgres.new_database())
    secret = store.add_key("admin", role="admin", budget=10**13)
    with start(tiny_folder, store, secret) as live, ThreadPoolExecutor(1) as pool:
        running = pool.submit(live.ask, "Hi", **ENDLESS)
        wait_for(lambda: live.metric("sequences_running"))
        postgres.stop()
        try:
            with pytest.raises(openai.InternalServerError) as refused:
                live.ask("Hi")
            assert (refused.value.status_code, "retry-after" in refused.value.response.headers) == (503, True)
            wait_for(lambda: has_stopped_computing(live))  # at its end, or at the end of what it has reserved
            assert not running.done()
        finally:
            postgres.start()
        reply = running.result()
        assert [(row["request"], row["output_tokens"]) for row in store.usage("request")] == [(reply.id, 16 * 900)]
        assert live.ask("Hi").usage.cost > 0
        assert "s3cret" not in live.log
