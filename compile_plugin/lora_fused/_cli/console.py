"""Results go to stdout, and progress to stderr."""

import contextlib
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from .._inspection.names import printable


class CommandError(Exception):
    """Shown as one line, with no traceback."""


def one_line(text: str) -> str:
    return printable(textwrap.shorten(text, 500, placeholder=" ..."))


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """For work on a user's files, where the libraries raise errors of every class."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise CommandError(f"{what}: {cause or type(error).__name__}") from error


@contextlib.contextmanager
def working_on(what: str) -> Iterator[None]:
    console, text = Console(stderr=True), f"{printable(what)}..."
    if not console.is_terminal:
        console.print(Text(text), soft_wrap=True)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        progress.add_task(text, total=None)
        yield


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]], has_figures: bool = False) -> None:
    table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(titles))
    for i, title in enumerate(titles):
        table.add_column(title, justify="right" if i and has_figures else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)
