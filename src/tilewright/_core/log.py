"""Warns of something that may happen in every call."""

import logging
from functools import lru_cache

logger = logging.getLogger("tilewright")


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
