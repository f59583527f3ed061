"""The logs of the hosts and the controller, from their pieces in the stack's bucket."""

import concurrent.futures
from collections.abc import Iterator

from infra.runtime.records import Records

# A piece is named when its upload begins, so one can appear behind pieces that have been read.
_LATE_SECONDS = 120
_AT_ONCE = 32


class LogReader:
    def __init__(self, records: Records, source: str | None = None) -> None:
        """`source` is a rank or `controller`. Without one, each line says whose it is."""
        self._records, self._source = records, source
        self._seen: set[str] = set()

    def new_lines(self, last: int | None = None) -> list[str]:
        """The lines that no earlier call has seen, or only the `last` of them."""
        folder, start = self._records.folder, None
        if self._seen:
            start = folder.log(float(self._split(max(self._seen))[0]) - _LATE_SECONDS, "")
        listed = self._records.objects.generations(folder.logs, start)
        names = [
            name
            for name in sorted(listed, reverse=True)
            if name not in self._seen and self._source in (None, self._split(name)[1])
        ]
        self._seen = set(listed)
        newest_first: list[str] = []
        for lines in self._download(names):
            newest_first += reversed(lines)
            if last is not None and len(newest_first) >= last:
                break
        return newest_first[:last][::-1]

    def _download(self, names: list[str]) -> Iterator[list[str]]:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for start in range(0, len(names), _AT_ONCE):
                yield from pool.map(self._lines, names[start : start + _AT_ONCE])

    def _lines(self, name: str) -> list[str]:
        text = (self._records.objects.read(name)[0] or b"").decode(errors="replace")
        label = "" if self._source else f"[{self._split(name)[1]}] "
        return [label + line for line in text.splitlines()]

    def _split(self, name: str) -> tuple[str, str]:
        time, _, source = name.removeprefix(self._records.folder.logs).partition("-")
        return time, source.removesuffix(".log")
