"""The `ndlayout` command."""

import importlib
from typing import Any

import click

from .. import __version__
from .terminal import printable

# Each is the function of that name in the module of that name.
_COMMANDS = "convert", "inspect", "compare", "guess", "show", "formats", "export"


class _Failure(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f".{cmd_name}", __name__), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        """Bad input gets one line, not a traceback."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OSError as error:
            named = f"{error.filename!r}: {error.strerror}" if error.filename else str(error)
            raise _Failure(printable(named)) from None
        except (ValueError, TypeError, MemoryError) as error:
            raise _Failure(printable(str(error) or "out of memory")) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ndlayout")
def main() -> None:
    """Converts tensors between memory layouts and dtypes."""
