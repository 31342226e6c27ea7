import pytest

from jgradcheck._evaluate import leafwise, streamed


@pytest.fixture
def all_large(monkeypatch):
    """The smallest input is treated as the largest is, with every leaf in a piece of its own."""
    monkeypatch.setattr(leafwise, "LARGE", 0)
    monkeypatch.setattr(leafwise, "HUGE", 0)
    monkeypatch.setattr(streamed, "ENTRIES_PER_PIECE", 1)
