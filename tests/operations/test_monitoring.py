"""The dashboard's queries against a real Prometheus that scrapes a live server, and the request log."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.live import LiveServer, require, wait_for
from tests.support.storage import Store

MONITORING = Path(__file__).parents[2] / "docker/monitoring"


@pytest.mark.slow
def test_every_query_of_the_dashboard_gets_a_number(tiny_folder, tmp_path):
    require(shutil.which("promtool"), "Prometheus")
    store = Store(tmp_path / "data")
    (tmp_path / "key").write_text(store.add_key("prometheus", role="metrics"))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    with LiveServer(tiny_folder, *store.flags, api_key=store.add_key("app")) as live:
        config = (MONITORING / "prometheus.yml").read_text().replace("preheat:8000", live.url.removeprefix("http://"))
        (tmp_path / "config").write_text(config.replace("/run/secrets/metrics-key", "key").replace("15s", "200ms"))
        subprocess.run(["promtool", "check", "config", "config"], cwd=tmp_path, check=True)
        command = [
            "prometheus",
            "--config.file=config",
            "--storage.tsdb.path=series",
            "--web.listen-address=127.0.0.1:0",
        ]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as prometheus:
            address = next(line for line in prometheus.stderr if "Listening on" in line).split("address=")[1].split()[0]

            def values(query):
                response = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
                return (
                    []
                    if response.status_code == 503
                    else [float(each["value"][1]) for each in response.json()["data"]["result"]]
                )

            try:
                wait_for(lambda: live.ask("Hi") and values(queries[0]) > [0.9])
                assert [
                    query for query in queries if not (values(query) and all(map(math.isfinite, values(query))))
                ] == []
            finally:
                prometheus.kill()


def test_each_request_gets_one_line_with_its_id_and_no_text(server):
    reply = server.ask("A confidential question", user="confidential user")
    with pytest.raises(openai.BadRequestError) as refused:
        server.ask("Hi", samplers=["confidential"])
    lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    (ending,), (refusal,) = (
        [line for line in lines if line["request"] == each] for each in (reply.id, refused.value.request_id)
    )
    assert (ending["outcome"], ending["cost"], ending["prompt_tokens"]) == (
        "completed",
        reply.usage.cost,
        reply.usage.prompt_tokens,
    )
    assert (refusal["outcome"], refusal["status"]) == ("refused", 400)
    assert "confidential" not in server.log
