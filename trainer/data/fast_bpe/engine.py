"""gigatoken within a bound on memory."""

import ctypes
import itertools
import sys
import threading

import gigatoken
import numpy as np
import psutil

CACHE_BYTES = 64 << 20


class Engine:
    """gigatoken caches every distinct word, and can neither report nor empty its cache.

    So it is loaded afresh whenever the process has grown by CACHE_BYTES. All threads share one
    copy, which keeps the bound the same on any number of cores.
    """

    def __init__(self, tokenizer_json: bytes) -> None:
        self._json, self._lock = tokenizer_json, threading.Lock()
        self._loaded: gigatoken.Tokenizer | None = None
        self._ceiling = 0

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if not texts:
            return []
        with self._lock:
            if self._loaded is None or _memory() > self._ceiling:
                self._loaded = None  # so that two copies never exist at once
                self._loaded = self._load()
                self._ceiling = _memory() + CACHE_BYTES
            # Its pool of threads would keep a cache for each core, and hang after a fork.
            rows = self._loaded.encode_batch(texts, parallel=False).layout
        ids = rows.content.data.view(np.int32)
        return [ids[start:end] for start, end in itertools.pairwise(rows.offsets.data.tolist())]

    def _load(self) -> gigatoken.Tokenizer:
        _release_free_memory()
        loaded = gigatoken.Tokenizer.from_json(self._json)
        loaded.encode_batch(["a"], parallel=False)  # the first call builds the rest of its tables
        _release_free_memory()
        return loaded


def _memory() -> int:
    """Resident bytes, without mapped files such as a Hugging Face data set."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def _release_free_memory() -> None:
    """glibc keeps what is freed, which would raise the ceiling with every load."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
