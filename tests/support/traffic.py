"""Mixed requests in all four dialects, some of which hang up."""

import asyncio
import json
import random
from collections import Counter

import httpx

from tests.support.live import user


def mixed_request(rng):
    text = rng.choice(["", "Rules. " * 40]) + f"Question {rng.randrange(50)}"
    body = {"max_tokens": rng.choice([0, 1, 5, 20, 150 if rng.random() < 0.2 else 9]), "stream": rng.random() < 0.5}
    body |= {
        "user": f"user-{rng.randrange(3)}",
        "stream_options": {"include_usage": True},
        "temperature": rng.choice([0, 1]),
    }
    pin = {"cache_control": {"type": "ephemeral"}} if rng.random() < 0.05 else {}
    return rng.choice(
        [
            ("/v1/chat/completions", body | pin | {"messages": user(text), "n": rng.choice([1, 1, 3])}),
            ("/v1/completions", body | {"prompt": rng.choice([text, [text, "Another"]]), "stop": ["e "]}),
            ("/v1/messages", body | pin | {"messages": user(text)}),
            ("/v1/responses", body | {"input": text, "max_output_tokens": body["max_tokens"]}),
        ]
    )


def usage_in(document):
    usage = document.get("response", document).get("usage")
    return usage if usage and "cost" in usage else None


class Traffic:
    def __init__(self, secrets):
        self.url, self._secrets, self._rng = None, secrets, random.Random(0)
        self.receipts, self.endings = {}, Counter()

    async def send(self, count, streams=16):
        """A request that finds no server is not counted."""
        self._num_left = count
        async with httpx.AsyncClient(timeout=60) as http:
            await asyncio.gather(*(self._keep_sending(http) for _ in range(streams)))

    async def _keep_sending(self, http):
        while self._num_left > 0:
            patience = self._rng.uniform(0, 0.05) if self._rng.random() < 0.15 else None
            try:
                ending = await asyncio.wait_for(self._send_one(http), patience)
            except TimeoutError:
                ending = "hung up"
            except httpx.ConnectError:
                ending = 503
            except httpx.TransportError:
                ending = "cut off"
            self.endings[ending] += 1
            self._num_left -= ending != 503 and patience is None
            await asyncio.sleep(0.3 if ending == 503 or (patience and self.endings[503]) else 0)

    async def _send_one(self, http):
        path, body = mixed_request(self._rng)
        headers = {"x-api-key": self._rng.choice(self._secrets)}
        async with http.stream("POST", self.url + path, json=body, headers=headers) as response:
            async for line in response.aiter_lines():
                if (text := line.removeprefix("data: ")).startswith("{") and (usage := usage_in(json.loads(text))):
                    self.receipts[response.headers["request-id"]] = usage["cost"]
            return response.status_code
