"""The store of compiled programs, and choosing it again and again in one process."""

import os
import shutil
from pathlib import Path

import jax
import pytest

from llmtrain.presets.paths import cache_folder
from llmtrain.trainer.runtime import compile_cache
from llmtrain.trainer.runtime.compile_cache import ProgramStore, use_compile_cache


def test_different_cpus_keep_their_programs_apart():
    store = ProgramStore(Path("cache"), "one CPU")
    store.put("a", b"program")
    assert store.get("a") == b"program"
    assert ProgramStore(Path("cache"), "another CPU").get("a") is None


def test_a_damaged_entry_is_dropped_and_written_again():
    store = ProgramStore(Path("cache"), "")
    store.put("a", b"x" * 100)
    (entry,) = Path("cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert store.get("a") is None
    store.put("a", b"y" * 100)
    assert store.get("a") == b"y" * 100


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 250), ("MAX_ENTRIES", 2)])
def test_a_full_store_drops_the_program_that_went_unused_the_longest(monkeypatch, limit, value):
    monkeypatch.setattr(compile_cache, limit, value)
    store = ProgramStore(Path("cache"), "")
    for key in "ab":
        store.put(key, b"x" * 100)
    Path("cache/notes.txt").write_text("not ours" * 100)
    for path in Path("cache").iterdir():
        os.utime(path, (0, 0))
    store.get("a")
    store.put("c", b"x" * 100)
    assert [key for key in "abc" if store.get(key)] == ["a", "c"]
    assert Path("cache/notes.txt").exists()


def test_a_folder_that_is_deleted_is_made_again():
    store = ProgramStore(Path("cache"), "")
    store.put("a", b"program")
    shutil.rmtree("cache")
    assert store.get("a") is None
    store.put("a", b"program")
    assert store.get("a") == b"program"


def test_a_folder_that_cannot_be_written_counts_as_empty():
    Path("file").touch()
    store = ProgramStore(Path("file/cache"), "")
    store.put("a", b"program")
    assert store.get("a") is None


@pytest.fixture
def no_cache(monkeypatch):
    """The test begins and ends without a cache."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    use_compile_cache(None)
    yield
    use_compile_cache(None)
    jax.config.update("jax_compilation_cache_dir", None)


def compile_a_program(number):
    jax.jit(lambda x: x + number).lower(1.0).compile()


def programs_in(folder):
    return len(list(Path(folder).glob("*.program")))


def test_each_call_decides_where_later_programs_go(no_cache):
    compile_a_program(0)
    for number, setting in enumerate(["a", "a", "b", None, "auto", "auto"], start=1):
        use_compile_cache(setting)
        compile_a_program(number)
    assert [programs_in(folder) for folder in ("a", "b", cache_folder() / "compiled")] == [2, 1, 2]


def test_auto_gives_way_to_a_cache_that_the_user_has_set_up_in_jax(no_cache):
    use_compile_cache("auto")
    jax.config.update("jax_compilation_cache_dir", "theirs")
    use_compile_cache("auto")
    compile_a_program(7)
    assert Path("theirs").is_dir() and not (cache_folder() / "compiled").exists()


def test_the_users_own_cache_comes_back_after_a_folder_of_ours(no_cache):
    jax.config.update("jax_compilation_cache_dir", "theirs")
    use_compile_cache("ours")
    compile_a_program(8)
    use_compile_cache(None)
    assert programs_in("ours") == 1 and jax.config.jax_compilation_cache_dir == "theirs"
