from pathlib import Path

import pytest

from grpedge.data import PartRule
from grpedge.errors import InputError, UsageError

PATHS = [Path(name) for name in ("/set/A7_top.png", "/set/A7_side.png", "/set/B2_top.png")]


def test_a_pattern_names_the_part():
    assert PartRule(r"^([^_]+)_").assign(PATHS) == ["A7", "A7", "B2"]
    assert PartRule(r"([^/]+)/[^/]+$").assign([Path("/x/p1/a.png"), Path("/x/p2/a.png")]) == ["p1", "p2"]
    with pytest.raises(InputError, match=r"B2_top\.png: the part pattern"):
        PartRule("A7").assign(PATHS)


def test_numbers_within_a_gap_are_one_part():
    paths = [Path(f"exp{at}_num_{number}.jpg") for at, number in enumerate((1000, 100, 220, 341, 1100))]
    assert PartRule(gap=120).assign(paths) == ["1000", "100", "100", "341", "1000"]
    lines = [Path(name) for name in ("a_1.png", "b_2.png", "a_3.png")]
    assert PartRule(r"(\w)_(\d+)", gap=5).assign(lines) == ["a/1", "b/2", "a/1"]


@pytest.mark.parametrize(
    "table",
    [
        "file,part\nA7_top.png,007\nA7_side.png,007\nB2_top.png,7\n",
        "\ufeffPart;Note;Image\r\n007;a, b;C:\\x\\a7_TOP.png\r\n;;\r\n007;;A7_side\r\n7;;set/B2_top.png\r\n",
        'Parts of line 2\n\nname\t part \n"A7_top.png"\t007\nA7_side.png\t007\nB2_top.png\t7\nother.png\t8',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, table):
    (tmp_path / "parts.csv").write_bytes(table.encode())
    rule = PartRule.from_json(PartRule(csv=tmp_path / "parts.csv").to_json())
    assert rule.assign(PATHS) == ["007", "007", "7"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,serial\nA7_top.png,1", "no column called 'part'"),
        ("file,part\nA7_top.png,1", "no part for /set/A7_side.png"),
        ("file,part\nA7_top.png,1\nA7_top.png,2", "several parts for /set/A7_top.png"),
    ],
)
def test_a_table_that_leaves_a_doubt_is_refused(tmp_path, table, message):
    (tmp_path / "parts.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        PartRule(csv=tmp_path / "parts.csv").assign(PATHS)


@pytest.mark.parametrize("fields", [{}, {"pattern": "("}, {"gap": -1}, {"pattern": "a", "csv": Path("b")}])
def test_wrong_rules(fields):
    with pytest.raises(UsageError):
        PartRule(**fields)
