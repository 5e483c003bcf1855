import logging


def configure_logging() -> None:
    """Both processes write our own notes, and their libraries' warnings, to standard error."""
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    for package in ("preheat", "preheat_model"):
        logging.getLogger(package).setLevel(logging.INFO)
