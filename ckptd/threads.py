"""A parallel map on plain threads. An executor takes no work while the interpreter exits."""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start_or_run(thread: threading.Thread) -> None:
    """Start a thread, or do its work here: Python 3.12.0 to 3.12.2 start none during exit."""
    try:
        thread.start()
    except RuntimeError:
        thread.run()


def map_in_threads(
    work: Callable[[T], R], tasks: Sequence[T], threads: int, *, join_in: bool = False
) -> list[R]:
    """Whatever is raised, here or in a thread, no task is still running afterwards.

    With `join_in`, the calling thread is one of the `threads`.
    """
    results: list[Any] = [None] * len(tasks)
    errors: list[BaseException] = []
    numbers = count()

    def take_tasks() -> None:
        try:
            while not errors and (number := next(numbers)) < len(tasks):
                results[number] = work(tasks[number])
        except BaseException as error:
            errors.append(error)

    def work_and_report() -> None:
        take_tasks()
        finished.release()

    finished = threading.Semaphore(0)
    running = 0
    try:
        for _ in range(min(threads, len(tasks)) - join_in):
            start_or_run(threading.Thread(target=work_and_report))
            running += 1
        if join_in:
            take_tasks()
        while running:
            finished.acquire()
            running -= 1
    except BaseException as error:
        errors.insert(0, error)
        for _ in range(running):
            finished.acquire()
    if errors:
        raise errors[0]
    return results
