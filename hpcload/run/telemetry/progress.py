"""One progress bar for the job, or plain lines where there is no terminal."""

import sys
import time

from tqdm import tqdm

from hpcload.comm.launch import on_terminal

_LINE_EVERY = 30.0  # seconds
_SHOWN = 4  # metrics


class Progress:
    """Rank 0's display, from step `start` on."""

    def __init__(self, start: int, total: int | None) -> None:
        self._start = start
        self._total = total
        self._shown = (start, "")
        self._began = self._due = time.monotonic()
        self._bar = None
        if on_terminal():
            self._bar = tqdm(initial=start, total=total, unit=" steps", ncols=100, mininterval=0)

    def show(self, step: int, epoch: int | None, values: dict[str, float], last: bool) -> None:
        """Bring the display up to date."""
        figures = []
        if epoch is not None:
            figures.append(f"epoch {epoch}")
        for name, value in list(values.items())[:_SHOWN]:
            figures.append(f"{name} {value:.4g}")
        text = ", ".join(figures)
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
            return
        now = time.monotonic()
        is_due = last or now >= self._due
        is_new = step > self._start and (step, text) != self._shown
        if not (is_due and is_new):
            return
        position = f"step {step:,}"
        if self._total:
            position += f" of {self._total:,}"
        rate = (step - self._start) / (now - self._began)
        print(f"{position}, {rate:,.1f} steps/s, {text}".rstrip(", "), file=sys.stderr, flush=True)
        self._due = now + _LINE_EVERY
        self._shown = step, text

    def close(self) -> None:
        """End the bar's line."""
        if self._bar is not None:
            self._bar.close()
