"""The list of commands, and how any of them fails."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stretto import PlanWarning, StrettoError
from stretto.cli.attach import attach
from stretto.cli.bench import BenchCommand, bench
from stretto.cli.compare import compare
from stretto.cli.convert import convert
from stretto.cli.demo import demo
from stretto.cli.display import notify
from stretto.cli.export import export
from stretto.cli.inspect import inspect
from stretto.cli.profile import profile
from stretto.cli.report import report
from stretto.cli.routines import routines
from stretto.cli.run import run
from stretto.cli.tune import tune

FAILED, INTERRUPTED = 1, 130


class _Commands(TyperGroup):
    """Reports each warning, and each failure that is not a fault of Stretto's, in one line."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", PlanWarning)
                warnings.showwarning = lambda message, *_, **__: notify("warning", message)
                return super().invoke(ctx)
        except StrettoError as error:
            problem, status = str(error), FAILED
        except MemoryError as error:
            problem, status = f"out of memory: {error}".removesuffix(": "), FAILED
        except KeyboardInterrupt:
            problem, status = "interrupted", INTERRUPTED
        notify("error", problem)
        raise typer.Exit(status)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"stretto {version('stretto')}")
        raise typer.Exit


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(tune)
app.command()(run)
app.command(cls=BenchCommand)(bench)
app.command()(profile)
app.command()(compare)
app.command()(routines)
app.command()(report)
app.command()(inspect)
app.command()(attach)
app.command()(export)
app.command()(convert)
app.command()(demo)


@app.callback()
def _stretto(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Make a neural network run as fast as this machine allows."""


def main(arguments: Sequence[str] | None = None) -> None:
    app(arguments, prog_name="stretto")
