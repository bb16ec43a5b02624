import pytest

from water_core.errors import OutputError
from water_core.files import write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "cloud").write_text("old")
    with pytest.raises(OutputError, match="No space left"), write_atomically(tmp_path / "cloud") as staged_path:
        staged_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
