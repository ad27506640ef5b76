"""What a run says while it works: bars on a terminal, and a line now and then in a log."""

import threading
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 20


class Terminal:
    def __init__(self) -> None:
        # Markup is off because paths and errors hold users' text.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left  {task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._shown: dict[str, TaskID] = {}
        self._last_line: dict[str, float] = {}
        self._lock = threading.Lock()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style)

    def status(self, stage: str, status: str, style: str = "") -> None:
        with self._lock:
            if stage in self._shown:
                self._bars.remove_task(self._shown.pop(stage))
        self.say(f"  {stage:<28}{status}", style)

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None:
        with self._lock:
            if stage not in self._shown:
                self._shown[stage] = self._bars.add_task(f"  {stage:<27}", total=total, completed=done, note=note)
                self._last_line[stage] = time.monotonic() - SECONDS_BETWEEN_LINES / 2
            self._bars.update(self._shown[stage], completed=done, total=total, note=note)
            left = next(bar for bar in self._bars.tasks if bar.id == self._shown[stage]).time_remaining
            if self._console.is_terminal:
                self._bars.start()
            elif left and time.monotonic() - self._last_line[stage] > SECONDS_BETWEEN_LINES:
                self._last_line[stage] = time.monotonic()
                self.say(f"  {stage:<28}{done / total:.0%}, {timedelta(seconds=left)} left  {note}".rstrip())

    def close(self) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def mute(self) -> None:
        self._console.quiet = True
