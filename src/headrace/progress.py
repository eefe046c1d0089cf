"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], None]  # is told how much is done, and how much there is in all


@contextmanager
def progress_bar(description: str, shown: bool) -> Iterator[Progress]:
    """The bar goes away when the block ends."""
    if not shown:
        yield lambda done, total: None
        return
    import rich.console  # several megabytes, which a server without a terminal never needs
    import rich.progress

    bar = rich.progress.Progress(
        console=rich.console.Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,  # or what other threads print would go to the terminal
        redirect_stderr=False,
    )
    with bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
