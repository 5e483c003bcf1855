from typing import Any

from preheat.billing.prices import dollars
from preheat.billing.receipt import Receipt


def usage_body(receipt: Receipt) -> dict[str, Any]:
    """OpenAI's fields, DeepSeek's hit and miss counts, and the cost. Caching is automatic and free to write."""
    costs = {kind: dollars(amount) for kind, amount in receipt.costs.items()}
    return {
        "prompt_tokens": receipt.prompt_tokens,
        "completion_tokens": receipt.output_tokens,
        "total_tokens": receipt.prompt_tokens + receipt.output_tokens,
        "prompt_tokens_details": {"cached_tokens": receipt.cached_tokens, "cache_write_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": receipt.reasoning_tokens},
        "prompt_cache_hit_tokens": receipt.cached_tokens,
        "prompt_cache_miss_tokens": receipt.uncached_tokens,
        "prompt_breakdown": receipt.prompt_breakdown,
        "cost": dollars(receipt.total_cost),
        "cost_details": {
            "currency": "USD",
            **costs,
            "cache_write": 0,
            "pin_credit": 0,
            "saved": dollars(receipt.saved),
        },
    }
