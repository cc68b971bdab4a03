import os

import pytest

from grpedge import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPEDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [lambda kept: kept[:-1], lambda kept: bytes(4), lambda kept: b""])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.keep("kind", ("key", 1), b"content")
    assert (cache.recall("kind", ("key", 1)), cache.recall("kind", ("key", 2))) == (b"content", None)
    (entry,) = (folder / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.recall("kind", ("key", 1)) is None


def test_an_unwritable_cache_only_forgets(folder):
    folder.touch()
    cache.keep("kind", 1, b"content")
    assert cache.recall("kind", 1) is None


def test_the_oldest_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES_A_KIND", 150)
    cache.keep("kind", "old", bytes(100))
    os.utime(next((folder / "kind").iterdir()), (0, 0))
    cache.keep("kind", "new", bytes(100))
    assert (cache.recall("kind", "old"), cache.recall("kind", "new")) == (None, bytes(100))
