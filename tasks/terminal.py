"""What a run says while it works: bars on a terminal, and a line now and then in a log."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

SECONDS_BETWEEN_LINES = 20


@dataclass
class _Bar:
    id: TaskID
    started: float
    done_at_start: float
    last_line: float


class Terminal:
    def __init__(self) -> None:
        # Markup is off because paths and errors hold users' text.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._display = Progress(
            TextColumn("  {task.description:<27}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[text]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._bars: dict[str, _Bar] = {}
        self._lock = threading.Lock()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style)

    def list(self, lines: Iterable[str]) -> None:
        self.say("\n".join(f"      {line}" for line in lines))

    def status(self, stage: str, status: str, style: str = "") -> None:
        with self._lock:
            if stage in self._bars:
                self._display.remove_task(self._bars.pop(stage).id)
        self.remark(stage, status, style)

    def remark(self, stage: str, text: str, style: str = "") -> None:
        """Unlike a status, it leaves the stage's bar running."""
        self.say(f"  {stage:<26}  {text}", style)

    def progress(self, stage: str, done: float, total: int, note: str = "") -> None:
        now = time.monotonic()
        with self._lock:
            if stage not in self._bars:
                self._bars[stage] = _Bar(
                    self._display.add_task(stage, text=""), now, done, now - SECONDS_BETWEEN_LINES / 2
                )
            bar, text = self._bars[stage], f"{done / total:.0%}"
            if done > bar.done_at_start:
                left = (total - done) * (now - bar.started) / (done - bar.done_at_start)
                text += f", {timedelta(seconds=round(left))} left"
            text = f"{text}  {note}".rstrip()
            self._display.update(bar.id, completed=done, total=total, text=text)
            if self._console.is_terminal:
                self._display.start()
            elif done > bar.done_at_start and now - bar.last_line > SECONDS_BETWEEN_LINES:
                bar.last_line = now
                self.remark(stage, text)

    def close(self) -> None:
        if self._console.is_terminal:
            self._display.stop()

    def mute(self) -> None:
        self._console.quiet = True
