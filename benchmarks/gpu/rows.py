"""The rows of the table: for each, what to ask of Preheat and of `transformers`, its limit, and its target."""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from benchmarks.gpu import workloads
from benchmarks.gpu.limits import Limits
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.workloads import QWEN3_SAMPLING, Request, Traffic
from preheat_model.backends.quantization import INT8_BYTES_PER_WEIGHT
from preheat_model.spec import ModelSpec
from preheat_model.weights.int4 import mean_bits

SMALL = "qwen3-0.6b"
LARGE = "qwen3-8b"
MIXTURE = "qwen3-30b-a3b"
MODELS = (SMALL, LARGE, MIXTURE)


class Setup(NamedTuple):
    """Rows with the same one share a server."""

    model: str
    flags: str = ""
    change: str = ""
    """To the worker: a function of `workers`."""
    bytes_per_weight: float = 2


class Row(NamedTuple):
    name: str
    setup: Setup
    ours: Callable[[str], Coroutine[Any, Any, float]] | None
    """Takes the server's URL. None asks how long the server took to start."""
    target: str = ""
    limit: float | None = None
    peer: Callable[[Peer], float] | None = None


def all_rows(traffic: Traffic, models: dict[str, ModelSpec], limits: Limits) -> list[Row]:
    small = models[SMALL]
    long = len(traffic.long_prompt().prompt)
    plain = Setup(SMALL)
    large_kv = models[LARGE].kv_bytes_per_token(2) * long
    cramped = Setup(LARGE, f"--cache-device {large_kv * 33 // 32} --cache-ram {8 * large_kv}")

    def as_int4(model: str) -> Setup:
        return Setup(model, "--quantize int4", "", mean_bits(models[model]) / 8)

    def one_stream(name: str, setup: Setup, target: str, **sampling: float) -> Row:
        request = traffic.one_stream()
        limit = request.max_tokens / limits.decode_seconds(models[setup.model], [request], [], setup.bytes_per_weight)
        # The mixture would not fit beside the last model.
        has_peer = not sampling and setup == Setup(setup.model) and setup.model != MIXTURE
        peer = (lambda peer: peer.stream_rate(request)) if has_peer else None
        return Row(
            f"{name}, tokens/s", setup, lambda url: workloads.stream_rate(url, traffic, sampling), target, limit, peer
        )

    def on_prefixes(name: str, setup: Setup, count: int, target: str = "") -> Row:
        requests = traffic.on_prefixes(count)
        limit = _count_output(requests) / limits.decode_seconds(small, requests, [long] * count, 2)
        cached = [request._replace(max_tokens=1) for request in requests[:count]]
        peer = None if setup.change else lambda peer: peer.output_rate(requests, cached)
        return Row(
            f"{name}, tokens/s", setup, lambda url: workloads.shared_rate(url, traffic, count), target, limit, peer
        )

    def cold(name: str, setup: Setup, target: str = "") -> Row:
        limit = 1000 * limits.prefill_seconds(models[setup.model], long)
        prompt = traffic.long_prompt().prompt
        return Row(
            f"{name}, cold first token, ms", setup, lambda url: workloads.cold_milliseconds(url, traffic),
            target, limit, lambda peer: peer.first_token_milliseconds(prompt),
        )  # fmt: skip

    batch = traffic.batch()
    chat = traffic.long_prompt()
    warm_up = traffic.one_stream()._replace(max_tokens=4)
    batch_seconds = limits.decode_seconds(small, batch, [], 2) + sum(
        limits.prefill_seconds(small, len(each.prompt)) for each in batch
    )
    return [
        one_stream("0.6B, one stream", plain, "1,500"),
        one_stream("0.6B, one stream with Qwen3's sampling", plain, "", **QWEN3_SAMPLING),
        one_stream("0.6B, one stream with a repetition penalty", plain, "", repetition_penalty=1.1, **QWEN3_SAMPLING),
        Row(
            "0.6B, 256 requests, tokens/s", plain, lambda url: workloads.output_rate(url, batch),
            "18,000", _count_output(batch) / batch_seconds, lambda peer: peer.output_rate(batch, [warm_up]),
        ),
        on_prefixes("0.6B, 64 streams on one prefix", plain, 1, "15,000"),
        on_prefixes("0.6B, 64 streams on four prefixes", plain, 4, "twice that with sharing off"),
        cold("0.6B", plain, "32"),
        Row(
            "0.6B, warm first token of a chat, ms", plain, lambda url: workloads.warm_milliseconds(url, traffic),
            "10", 1000 * limits.decode_seconds(small, [chat], [], 2),
            lambda peer: peer.first_token_milliseconds(chat.prompt, long - 30),
        ),
        # A server of its own, after the first has compiled.
        Row("0.6B, start with kernels cached, s", Setup(SMALL, "--host 127.0.0.1"), None, "15"),
        on_prefixes("0.6B, four prefixes with sharing off", Setup(SMALL, change="without_sharing"), 4),
        Row(
            "0.6B with int8 KV, 256 requests, tokens/s", Setup(SMALL, "--quantize-kv int8"),
            lambda url: workloads.output_rate(url, batch),
        ),
        one_stream("8B, one stream", Setup(LARGE), "180"),
        Row("8B, 8 streams, tokens/s", Setup(LARGE), lambda url: workloads.streams_rate(url, traffic, 8)),
        cold("8B", Setup(LARGE)),
        one_stream("8B as int8, one stream", Setup(LARGE, "--quantize int8", "", INT8_BYTES_PER_WEIGHT), "300"),
        one_stream("8B as FP8, one stream", Setup(LARGE, "", "with_float8_weights", 1), "300"),
        one_stream("8B as int4, one stream", as_int4(LARGE), "420"),
        Row("8B as int4, 8 streams, tokens/s", as_int4(LARGE), lambda url: workloads.streams_rate(url, traffic, 8)),
        cold("8B as int4", as_int4(LARGE))._replace(peer=None),
        Row(
            "8B, first token from RAM, ms", cramped, lambda url: workloads.from_ram_milliseconds(url, traffic),
            "a fifth of cold", 1000 * large_kv / limits.upload_rate,
        ),
        one_stream("30B-A3B, one stream", Setup(MIXTURE), "350"),
        one_stream("30B-A3B as int4, one stream", as_int4(MIXTURE), ""),
    ]  # fmt: skip


def _count_output(requests: list[Request]) -> int:
    return sum(request.max_tokens for request in requests)
