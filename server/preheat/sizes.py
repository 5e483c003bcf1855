UNIT_HINT = "A number with no unit counts bytes, so add one, as in 20GiB."


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            if unit == "bytes":
                return f"{count:.4g} {unit}"
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
