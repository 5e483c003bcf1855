"""What the server prints once it can answer."""

import json
import shlex
from pathlib import Path

from preheat.billing.prices import describe_prices
from preheat.cache.stores.leftovers import Leftovers
from preheat.chat.service import ChatService
from preheat.engine.client import Engine
from preheat.sizes import format_bytes


def banner(
    service: ChatService, leftovers: Leftovers, url: str, *, wanted_context: int, needs_key: bool, random_weights: bool
) -> str:
    info = service.engine.require_info()
    context = f"{info.max_context:,} tokens"
    kv_format = ""
    cures = "--cache-device and --quantize-kv"
    if quantize_kv := service.engine.config.quantize_kv:
        kv_format = f" as {quantize_kv}"
        cures = "--cache-device"
    if info.max_context < wanted_context:
        context += f" (lowered from {wanted_context:,} to fit the cache; see {cures})"
    rooms = [
        f"{name}: {tokens:,} tokens ({format_bytes(tokens * info.total_bytes_per_token)})"
        for name, tokens in info.capacity_tokens.items()
        if tokens
    ]
    question = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 60})
    key = ' -H "Authorization: Bearer $PREHEAT_API_KEY"' if needs_key else ""
    return f"""
Preheat is serving {service.model.name}{" with RANDOM weights" if random_weights else ""} at {url}/v1

  Console   {url}/
  Back end  {describe_path(service.engine)}
  Weights   {describe_weights(service.engine)}
  Context   {context}{_describe_draft_model(service.engine)}
  Cache     {info.total_bytes_per_token:,} bytes per token{kv_format}; {", ".join(rooms)}
  Prompts   {_describe_storage(info.disk_folder, leftovers)}
  Ledger    {service.accounts.database}
  Prices    {describe_prices(service.accounts.prices)}

Send this twice, and compare the `usage` of the replies:

  curl {shlex.quote(f"{url}/v1/chat/completions")}{key} -H 'Content-Type: application/json' -d {shlex.quote(question)}
"""


def describe_path(engine: Engine) -> str:
    info = engine.require_info()
    lines = [f"{info.path}, on {info.device}; checked against float32"]
    lines += (f"Slower than it could be, since {reason}." for reason in engine.reasons_for_path)
    return "\n            ".join(lines)


def describe_weights(engine: Engine) -> str:
    info = engine.require_info()
    text = f"{format_bytes(info.weight_bytes)}, as {info.quantization or 'floats'}"
    quantize = engine.config.quantize
    if quantize and quantize not in (info.quantization or ""):
        text += f"; --quantize {quantize} leaves these formats as they are"
    return text


def _describe_draft_model(engine: Engine) -> str:
    info = engine.require_info()
    if not (info.draft_model and engine.config.draft_model):
        return ""
    draft = info.draft_model
    millions = engine.config.draft_model.model.num_parameters / 1e6
    line = f"\n  Drafts    from a model of {millions:,.0f} million parameters, on the {draft.path} path"
    line += f"; its KV is {draft.bytes_per_token:,} of each token's bytes"
    if draft.max_context < info.max_context:
        line += f"\n            Its context is shorter, so it drafts only for the first {draft.max_context:,} tokens."
    return line


def _describe_storage(disk_folder: Path | None, leftovers: Leftovers) -> str:
    if disk_folder:
        return f"stored in {disk_folder}; --cache-disk 0 stops that"
    if not leftovers.exist:
        return "kept in memory only"
    return (
        f"new ones are kept in memory, but earlier ones stay in {leftovers.data_dir / 'cache'} until they expire\n"
        f"            To erase them now: preheat cache clear --data-dir {shlex.quote(str(leftovers.data_dir))}"
    )
