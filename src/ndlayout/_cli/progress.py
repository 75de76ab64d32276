"""A progress bar, where someone is watching."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(verb: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives the function that advances it. It goes to standard error, and is erased at the end."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress  # slow to load

    bar = progress.Progress(
        verb,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    with bar:
        yield partial(bar.advance, bar.add_task(verb, total=total))
