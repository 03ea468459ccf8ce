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
        self._start, self._total, self._shown = start, total, (start, "")
        self._began = self._due = time.monotonic()
        self._bar = None
        if on_terminal():
            self._bar = tqdm(initial=start, total=total, unit=" steps", ncols=100, mininterval=0)

    def show(self, step: int, epoch: int | None, values: dict[str, float], last: bool) -> None:
        """Bring the display up to date."""
        figures = [f"{name} {value:.4g}" for name, value in list(values.items())[:_SHOWN]]
        text, now = ", ".join([f"epoch {epoch}"] * (epoch is not None) + figures), time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        elif (now >= self._due or last) and step > self._start and (step, text) != self._shown:
            rate = (step - self._start) / (now - self._began)
            of = f" of {self._total:,}" if self._total else ""
            line = f"step {step:,}{of}, {rate:,.1f} steps/s, {text}".rstrip(", ")
            print(line, file=sys.stderr, flush=True)
            self._due, self._shown = now + _LINE_EVERY, (step, text)

    def close(self) -> None:
        """End the bar's line."""
        if self._bar is not None:
            self._bar.close()
