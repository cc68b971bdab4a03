import errno

import pytest

from grpedge import UsageError
from grpedge.files import refuse_existing, sha256_of, staged, write_whole


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.txt"
    write_whole(path, "old")
    with pytest.raises(KeyboardInterrupt), staged(path) as stage:
        stage.write_text("half of the n")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_nothing_is_replaced_unasked(tmp_path):
    refuse_existing(tmp_path / "new", overwrite=False)
    refuse_existing(tmp_path, overwrite=True)
    with pytest.raises(UsageError, match="--overwrite"):
        refuse_existing(tmp_path, overwrite=False)


def test_an_openvino_models_hash_covers_its_weights(tmp_path):
    (tmp_path / "m.xml").write_text("layers")
    hashes = set()
    for weights in ("one", "two"):
        (tmp_path / "m.bin").write_text(weights)
        hashes |= {sha256_of(tmp_path), sha256_of(tmp_path / "m.xml")}
    assert len(hashes) == 2


def test_a_full_disk_is_reported_with_the_outputs_name(tmp_path):
    with pytest.raises(OSError, match=r"result\.txt"), staged(tmp_path / "result.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")
