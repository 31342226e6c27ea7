"""Plant a bug inside the package, to see who is blamed for it."""

import inspect


def plant_own_bug(monkeypatch, owner, name, *, calls=None):
    """Make `owner.name` raise a `NameError` from a line of the file that defines `owner`.

    With `calls`, only that many calls fail, and the later ones work.
    """
    source = "lambda *a, **k: planted if next(failing, False) else original(*a, **k)"
    failing = iter(lambda: True, False) if calls is None else iter([True] * calls)
    scope = {"failing": failing, "original": getattr(owner, name)}
    monkeypatch.setattr(owner, name, eval(compile(source, inspect.getfile(owner), "eval"), scope))
