"""Share one set of hooks in JAX among all the watches that are open.

JAX reads its environment variables when it is imported, and scripts and tests set them first. So a
watch never imports JAX itself. It waits for the program to do so, and installs the hooks then.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any


@contextmanager
def once_jax_is_imported(action: Callable[[], None]) -> Iterator[None]:
    """Do `action` now, or else as soon as something in the block has imported JAX."""
    if "jax" in sys.modules:
        action()
        yield
        return
    finder = _Finder(action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.withdraw()


class _Finder:
    """An import hook that calls `action` once the module `jax` has finished loading."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._searching = action, False

    def withdraw(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "jax" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_then_act(module: Any) -> None:
            vars(spec.loader).pop("exec_module", None)
            execute(module)
            self.withdraw()
            self._action()

        spec.loader.exec_module = execute_then_act
        return spec


class _Dispatcher:
    """A `Listener` that passes each event on to the listener of every open watch."""

    def __init__(self) -> None:
        self._listeners: tuple[Any, ...] = ()
        self._patches, self._lock, self._thread = ExitStack(), threading.Lock(), threading.local()
        for event in ("rule", "primitive", "jaxpr", "step"):
            setattr(self, event, partial(self._tell, event))

    def _tell(self, event: str, *details: Any) -> Any:
        __tracebackhide__ = True
        *what, run = details
        if not getattr(self._thread, "is_paused", False):
            for listener in self._listeners:
                run = partial(getattr(listener, event), *what, run)
        return run()

    @contextmanager
    def including(self, listener: Any) -> Iterator[None]:
        """Add a listener for the block. The hooks are in place while there is any listener."""
        from jgradcheck._watch.hooks import listening

        with self._lock:
            if not self._listeners:
                self._patches.enter_context(listening(self))  # type: ignore[arg-type]
            self._listeners += (listener,)
        try:
            yield
        finally:
            with self._lock:
                self._listeners = tuple(x for x in self._listeners if x is not listener)
                if not self._listeners:
                    self._patches.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore this thread's events, so that one watch does not record the checks of another."""
        self._thread.is_paused = True
        try:
            yield
        finally:
            self._thread.is_paused = False


dispatcher = _Dispatcher()
