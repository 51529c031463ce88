"""A parallel map on plain threads. An executor takes no work while the interpreter exits."""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(work: Callable[[T], R], tasks: Sequence[T], threads: int) -> list[R]:
    """Whatever is raised, here or in a thread, no task is still running afterwards."""
    results: list[Any] = [None] * len(tasks)
    errors: list[BaseException] = []
    numbers = count()

    def take_tasks() -> None:
        try:
            while not errors and (number := next(numbers)) < len(tasks):
                results[number] = work(tasks[number])
        except BaseException as error:
            errors.append(error)
        finally:
            finished.release()

    finished = threading.Semaphore(0)
    running = 0
    try:
        for _ in range(min(threads, len(tasks))):
            threading.Thread(target=take_tasks).start()
            running += 1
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
