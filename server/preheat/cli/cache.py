"""`preheat cache`: what a data folder holds. It needs no server, and does not disturb one."""

import json
import time
from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from preheat.billing.database import Database
from preheat.billing.pins import PinStore
from preheat.cache.keys import Selection
from preheat.cache.stores.catalog import TenantUse
from preheat.cache.stores.folder import erase_stored, existing_folder
from preheat.sizes import format_bytes
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.spec import KV_SCALE_BYTES


def show_cache(database: Database, *, as_json: bool) -> None:
    data_dir = database.data_dir
    with existing_folder(data_dir) as folder:
        use = {row.tenant: row for row in folder.catalog.use_by_tenant(time.time())} if folder else {}
    pins = Counter(tenant for tenant, _, _ in PinStore(database).list_live())
    rows = [(use.get(tenant) or TenantUse(tenant, 0, 0, 0, 0), pins[tenant]) for tenant in sorted({*use, *pins})]
    if as_json:
        print(
            json.dumps({"data_dir": str(data_dir), "tenants": [row._asdict() | {"pins": count} for row, count in rows]})
        )
    elif not rows:
        print(f"Nothing is cached in {data_dir}.")
    else:
        print(f"Cached in {data_dir}:")
        table = Table("Tenant", "Models", "Tokens", "On disk", "Pins", "Pinned tokens", box=None)
        for row, count in rows:
            cells = (row.models, f"{row.tokens:,}", format_bytes(row.bytes), count, f"{row.pinned_tokens:,}")
            table.add_row(Text(row.tenant or "(default)"), *map(str, cells))
        Console().print(table)


def clear_cache(database: Database, selection: Selection) -> None:
    num_pages = erase_stored(database.data_dir, selection)
    PinStore(database).erase(selection)
    print(f"Erased {num_pages:,} pages and their pins from {database.data_dir}.")
    print("A running server keeps what is in its memory: DELETE /v1/cache.")


def show_size(model: str, num_tokens: int | None, *, has_int8_kv: bool, as_json: bool) -> None:
    raw = Checkpoint.fetch_any(model).read_json("config.json")
    spec = read_spec(raw)
    per_token = spec.kv_bytes_per_token(itemsize=1 if has_int8_kv else 2)
    num_tokens = num_tokens or spec.max_context
    storing = (layer.attention for layer in spec.layers if layer.attention.kv_width)
    counts = Counter((attention.num_kv_heads, attention.head_dim) for attention in storing)
    shapes = [{"layers": count, "kv_heads": heads, "head_size": size} for (heads, size), count in counts.most_common()]
    if as_json:
        sizes = {"bytes_per_token": per_token, "context": num_tokens, "bytes": per_token * num_tokens}
        print(json.dumps(shapes[0] | sizes | ({"other_layers": shapes[1:]} if shapes[1:] else {})))
        return
    head = "{head_size} x 2 bytes"
    if has_int8_kv:
        head = f"({{head_size}} + {KV_SCALE_BYTES} for the scale) bytes"
    term = "{layers} layers x 2 (keys, values) x {kv_heads} heads x " + head
    print(f"{per_token:,} bytes a token: {' + '.join(term.format(**shape) for shape in shapes)}")
    print(f"{format_bytes(per_token * num_tokens)} ({per_token * num_tokens:,} bytes) for {num_tokens:,} tokens")
