"""The `ndlayout` command."""

from typing import Any

import click

from .. import __version__
from .convert import convert
from .export import export
from .formats import formats
from .terminal import printable


class _Failure(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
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


main.add_command(convert)
main.add_command(export)
main.add_command(formats)
