"""The `ndlayout` command."""

import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from .. import __version__
from .._platform import ending_signals, write_unicode
from .._text import printable
from .terminal import ARGUMENTS, BAD_INPUT, explained

# Each is the function of that name in the module of that name.
_COMMANDS = "convert", "inspect", "compare", "guess", "show", "formats", "export"
_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


class _Failure(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f".{cmd_name}", __name__), cmd_name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        """As a process, which then ends. Collecting at exit would take a tenth of a short run."""
        try:
            return self.main(*args, **options)
        finally:
            gc.freeze()

    def main(self, *args: Any, **options: Any) -> Any:
        """On Windows click would match `--only '*'` against the names of files."""
        # A closed stream is None, and the next file to be opened would get its descriptor.
        sys.stdout, sys.stderr = (
            stream or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
            for stream in (sys.stdout, sys.stderr)
        )
        write_unicode()
        return super().main(*args, windows_expand_args=False, **options)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Bad input gets one line, not a traceback."""
        try:
            with _unwinding_on(*ending_signals()):
                return super().invoke(ctx)
        except (KeyboardInterrupt, SystemExit) as interruption:
            for note in getattr(interruption, "__notes__", ()):
                click.echo(note, err=True)
            if isinstance(interruption, SystemExit):
                raise
            # click would exit with 1, which says that arrays differ.
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it once more
            ctx.exit(_BROKEN_PIPE)
        except BAD_INPUT as error:
            raise _Failure(printable(explained(error))) from None


@contextmanager
def _unwinding_on(*numbers: int) -> Iterator[None]:
    """These signals would end the process with unfinished files in place. `nohup` is respected."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    handled = [n for n in numbers if is_main and signal.getsignal(n) is signal.SIG_DFL]
    for number in handled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ndlayout")
def main() -> None:
    """Converts, inspects, compares and draws tensors in any memory layout.

    \b
    Examples:
      ndlayout inspect model.safetensors
      ndlayout convert --help
    """
