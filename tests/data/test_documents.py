import os
import subprocess
import sys

import pytest

from grpedge.data import documents, load_dataset, survey
from grpedge.errors import InputError

ENTITIES = '<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
BOMBS = {
    "entities": ("a.xml", f"<!DOCTYPE a [{ENTITIES}]><annotation>&e10;</annotation>", "XML entities"),
    "external": ("a.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.png">]><annotation>&e;</annotation>', "XML entities"),
    "deep xml": ("a.xml", "<annotation>" * 50_000 + "</annotation>" * 50_000, "nested more than 64 deep"),
    "many tags": ("a.xml", "<a/>" * 4_000_001, "4,000,000 XML tags"),
    "deep json": ("a.json", "[" * 100_000, "nested too deeply"),
    "many lists": ("a.json", "[]," * 10_000_001, "10,000,000 lists"),
    "long number": (
        "a.json",
        '{"shapes": [{"label": "x", "points": [[' + "9" * 400 + ", 1]]}]}",
        "not a usable number",
    ),
    "deep yaml": ("data.yaml", "names: " + "[" * 100_000, "nested too deeply"),
    "aliased names": ("data.yaml", ALIASES + "names: *a12", "is not a class name"),
    "aliased paths": ("data.yaml", ALIASES + "names: [x]\ntrain: *a12", "must be a path"),
    "huge class": ("data.yaml", "names: {99999999: x}", "class numbers below 10000"),
    "long yaml": ("data.yaml", "#" * 300_000, "the limit for such a file is 262,144"),
    "many boxes": ("a.txt", "0 .5 .5 .1 .1\n" * 100_001, "100,000 boxes"),
    "huge class number": ("a.txt", "99999999 .5 .5 .1 .1", "not a class number"),
}
UNDER_A_CAP = """
import resource, sys
from grpedge.data import load_dataset
from grpedge.errors import InputError
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for folder in sys.argv[1:]:
    try:
        load_dataset(folder)
    except InputError as error:
        print(repr(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
def test_bombs_are_refused_under_a_cap_on_memory_and_time(sets, tmp_path):
    folders = [sets.write(tmp_path / key, {"a.png": None, name: text}) for key, (name, text, _) in BOMBS.items()]
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *folders], capture_output=True, text=True, check=True)
    for line, (name, _, cause) in zip(run.stdout.splitlines(), BOMBS.values(), strict=True):
        assert name in line and cause in line and len(line) < 2000


def test_an_oversized_file_is_refused_unread(sets, tmp_path):
    sets.write(tmp_path, {"a.png": None, "a.json": ""})
    os.truncate(tmp_path / "a.json", documents.MAX_BYTES["JSON"] + 1)
    with pytest.raises(InputError, match="the limit for such a file is 1,073,741,824"):
        load_dataset(tmp_path)


def test_yaml_tags_run_nothing(sets, tmp_path):
    config = f"names: [x]\ndownload: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']"
    assert load_dataset(sets.write(tmp_path, {"a.png": None, "a.txt": "", "data.yaml": config})).class_names == ("x",)
    assert not (tmp_path / "made").exists()


def test_too_many_files_or_folders_are_refused(sets, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="more than 32 folders deep"):
        load_dataset(sets.write(tmp_path, {"d/" * 34 + "a.png": None}))
    monkeypatch.setattr(survey, "MAX_FILES", 5)
    with pytest.raises(InputError, match="more than 5 files"):
        load_dataset(tmp_path)
