"""The parts of the receipt and the cache report that every dialect carries."""

from preheat.api.body import Json
from preheat.billing.prices import dollars
from preheat.billing.receipt import Receipt
from preheat.chat.assessment import Assessment


def cache_report(assessment: Assessment) -> Json:
    report: Json = {"tiers": assessment.tiers, "miss": assessment.miss and assessment.miss._asdict()}
    if assessment.pins:
        report["pins"] = [pin._asdict() for pin in assessment.pins]
    return report


def cost_fields(receipt: Receipt) -> Json:
    amounts = receipt.costs | {"pin_credit": receipt.pin_credit, "saved": receipt.saved}
    return {
        "prompt_breakdown": receipt.prompt_breakdown,
        "cost": dollars(receipt.total_cost),
        "cost_details": {"currency": "USD"} | {kind: dollars(amount) for kind, amount in amounts.items()},
    }


def completion_receipt(assessment: Assessment) -> Json:
    """OpenAI's fields, DeepSeek's hit and miss counts, the cost, and the cache report."""
    receipt = assessment.receipt
    prompt = assessment.receipt.prompt
    usage = {
        "prompt_tokens": prompt.total,
        "completion_tokens": receipt.output_tokens,
        "total_tokens": prompt.total + receipt.output_tokens,
        "prompt_tokens_details": {"cached_tokens": prompt.cached, "cache_write_tokens": prompt.written},
        "completion_tokens_details": {"reasoning_tokens": receipt.reasoning_tokens},
        "prompt_cache_hit_tokens": prompt.cached,
        "prompt_cache_miss_tokens": prompt.total - prompt.cached,
    }
    return {"usage": usage | cost_fields(receipt), "cache_report": cache_report(assessment)}
