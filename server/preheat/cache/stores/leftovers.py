"""What earlier runs stored on disk, for a server that has its disk tier turned off."""

import asyncio
import logging
import time
from pathlib import Path

from preheat.cache.stores.base import tidy_interval
from preheat.cache.stores.folder import existing_folder
from preheat.errors import StorageError

logger = logging.getLogger(__name__)


class Leftovers:
    def __init__(self, data_dir: Path, expiry_seconds: float) -> None:
        self.data_dir = data_dir
        self.expiry_seconds = expiry_seconds
        self.exist = False

    def expire(self) -> None:
        try:
            with existing_folder(self.data_dir) as folder:
                if folder:
                    folder.expire(time.time(), self.expiry_seconds)
                self.exist = folder is not None and folder.catalog.total_bytes > 0
        except StorageError as error:
            logger.warning("%s Prompts that are stored there cannot expire.", error)
            self.exist = True

    async def keep_expiring(self) -> None:
        """Expire old entries at intervals, until none is left."""
        while self.exist:
            await asyncio.sleep(tidy_interval(self.expiry_seconds))
            await asyncio.to_thread(self.expire)
