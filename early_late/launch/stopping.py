"""Ctrl-C and SIGTERM, as a request that the work answers at its next safe point."""

import signal
from typing import Any, Self


class StopRequest:
    """True once a signal has come."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self.signal_number != 0

    def __enter__(self) -> Self:
        # Slurm jobs get SIGUSR2 shortly before their time is up.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            self.previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = self.signal_number or number
