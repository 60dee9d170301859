"""A search that has taken over a second shows one line on a terminal's stderr."""

import shutil
import sys
import time

QUIET_S = 1.0
ERASE_LINE = "\r\x1b[K"


class Progress:
    """As a context manager, it leaves the line empty."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._start = time.perf_counter()
        self._visible = False

    def show(self, state: str) -> None:
        elapsed_s = time.perf_counter() - self._start
        # Whoever has replaced stderr (a progress bar, a notebook) is drawing there already.
        ours = sys.stderr is not None and sys.stderr is sys.__stderr__
        if elapsed_s > QUIET_S and ours and sys.stderr.isatty():
            line = f"tilewright: {state} ({elapsed_s:.0f} s): {self._subject}"
            width = shutil.get_terminal_size().columns - 1
            print(ERASE_LINE + line[:width], end="", file=sys.stderr, flush=True)
            self._visible = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self._visible:
            print(ERASE_LINE, end="", file=sys.stderr, flush=True)
            self._visible = False
