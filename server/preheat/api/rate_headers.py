from datetime import UTC, datetime, timedelta

from preheat.billing.rates import Rate, Unit


def rate_headers(rates: dict[Unit, Rate]) -> dict[str, str]:
    """The rate-limit headers of both OpenAI and Anthropic."""
    headers: dict[str, object] = {}
    for unit, (limit, remaining, seconds) in rates.items():
        full_at = datetime.now(UTC) + timedelta(seconds=seconds)
        headers |= {
            f"x-ratelimit-limit-{unit}": limit,
            f"x-ratelimit-remaining-{unit}": remaining,
            f"x-ratelimit-reset-{unit}": f"{seconds:.3f}s",
            f"anthropic-ratelimit-{unit}-limit": limit,
            f"anthropic-ratelimit-{unit}-remaining": remaining,
            f"anthropic-ratelimit-{unit}-reset": f"{full_at:%Y-%m-%dT%H:%M:%SZ}",
        }
    return {name: str(value) for name, value in headers.items()}
