"""An object store that is a folder, with several writers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pwflow.data.object_store import open_object_store


@pytest.mark.parametrize("readers", [None, (0o644, -1)])
def test_writers_that_make_or_empty_the_same_folders_lose_no_file(tmp_path, readers):
    store = open_object_store(str(tmp_path), "cache")

    def write(name):
        store.write(name, b"text", readers)
        content = store.start_of(name)
        store.remove([name])
        return content

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, [f"{number // 8}/a/b/{number}" for number in range(2000)])) == {b"text"}
