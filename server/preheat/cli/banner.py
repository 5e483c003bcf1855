"""What the server prints once it can answer."""

import json
import shlex

from preheat.billing.prices import dollars
from preheat.chat.service import ChatService
from preheat.sizes import format_bytes


def banner(service: ChatService, url: str, *, wanted_context: int, needs_key: bool, random_weights: bool) -> str:
    info, prices = service.engine.require_info(), service.prices
    context = f"{info.max_context:,} tokens"
    if info.max_context < wanted_context:
        context += f" (lowered from {wanted_context:,} to fit the cache; see --cache-device)"
    pool = format_bytes(info.pool_tokens * info.bytes_per_token)
    uncached, cached, output = (
        f"${dollars(10**6 * price):.2f}" for price in (prices.input, prices.cached, prices.output)
    )
    question = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 60})
    key = ' -H "Authorization: Bearer $PREHEAT_API_KEY"' if needs_key else ""
    return f"""
Preheat is serving {service.model.name}{" with RANDOM weights" if random_weights else ""} at {url}/v1

  Back end  {info.backend}, on {info.device}
  Context   {context}
  Cache     {info.pool_tokens:,} tokens fit, at {info.bytes_per_token:,} bytes per token ({pool}, in memory only)
  Prices    per million tokens: input {uncached}, cached {cached}, output {output}

Send this twice, and compare the `usage` of the replies:

  curl {shlex.quote(f"{url}/v1/chat/completions")}{key} -H 'Content-Type: application/json' -d {shlex.quote(question)}
"""
