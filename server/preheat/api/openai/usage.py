"""The receipt and the cache report, as a reply carries them."""

from typing import Any

from preheat.billing.prices import dollars
from preheat.billing.receipt import Receipt
from preheat.chat.assessment import Assessment


def assessment_fields(assessment: Assessment) -> dict[str, Any]:
    report: dict[str, Any] = {"tiers": assessment.tiers, "miss": assessment.miss and assessment.miss._asdict()}
    if assessment.pins:
        report["pins"] = [pin._asdict() for pin in assessment.pins]
    return {"usage": _usage(assessment.receipt), "cache_report": report}


def _usage(receipt: Receipt) -> dict[str, Any]:
    """OpenAI's fields, DeepSeek's hit and miss counts, and the cost."""
    prompt, amounts = receipt.prompt, receipt.costs | {"pin_credit": receipt.pin_credit, "saved": receipt.saved}
    return {
        "prompt_tokens": prompt.total,
        "completion_tokens": receipt.output_tokens,
        "total_tokens": prompt.total + receipt.output_tokens,
        "prompt_tokens_details": {"cached_tokens": prompt.cached, "cache_write_tokens": prompt.written},
        "completion_tokens_details": {"reasoning_tokens": receipt.reasoning_tokens},
        "prompt_cache_hit_tokens": prompt.cached,
        "prompt_cache_miss_tokens": prompt.total - prompt.cached,
        "prompt_breakdown": receipt.prompt_breakdown,
        "cost": dollars(receipt.total_cost),
        "cost_details": {"currency": "USD"} | {kind: dollars(amount) for kind, amount in amounts.items()},
    }
