"""One line of JSON for each request to generate. It holds nothing that the caller wrote."""

import json
import logging
import time
from datetime import UTC, datetime

from preheat.billing.keys import Key
from preheat.billing.ledger import Outcome
from preheat.billing.prices import dollars
from preheat.chat.assessment import Assessment
from preheat.errors import RequestError

logger = logging.getLogger(__name__)


def log_ending(
    request_id: str, key: Key, outcome: Outcome, total: Assessment, arrived_at: float, first_token_at: float | None
) -> None:
    receipt = total.receipt
    _log(
        request_id,
        key,
        outcome=outcome,
        prompt_tokens=receipt.prompt.total,
        cached_tokens=receipt.prompt.cached,
        output_tokens=receipt.output_tokens,
        cost=dollars(receipt.total_cost),
        miss=total.miss and total.miss.reason,
        first_token_seconds=first_token_at and round(first_token_at - arrived_at, 4),
        seconds=round(time.time() - arrived_at, 4),
    )


def log_refusal(request_id: str, key: Key, error: RequestError) -> None:
    _log(request_id, key, outcome="refused", status=error.status, code=error.code)


def _log(request_id: str, key: Key, **fields: object) -> None:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    logger.info("%s", json.dumps({"time": now, "request": request_id, "key": key.name, "tenant": key.tenant, **fields}))
