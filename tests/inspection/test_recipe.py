import hashlib
from dataclasses import replace

import pytest

from grpedge import UsageError
from grpedge.inspection import ClassRule, Inspector, Recipe

TEXT = """name = "wheel"
mm_per_pixel = 0.1

[model]
path = "painted.grp"

[classes.scratch]
review = 0.2
fail = 0.6
max_length_mm = 3

[[inspect]]
ring = [20, 50]

[[ignore]]
polygon = [[0, 0], [10, 0], [0, 10]]

[[ignore]]
rectangle = [1, 2, 3, 4]
"""


def load(tmp_path, content):
    (tmp_path / "recipe.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Recipe.load(tmp_path / "recipe.toml")


def test_a_recipe_survives_being_written_into_another_folder(tmp_path, model):
    recipe = load(tmp_path, TEXT)
    assert recipe.classes["scratch"] == ClassRule(0.2, 0.6, max_length_mm=3)
    assert recipe.sha256 == hashlib.sha256(TEXT.encode()).hexdigest() != replace(recipe, name="other").sha256
    (tmp_path / "sub").mkdir()
    again = load(tmp_path / "sub", recipe.to_toml(tmp_path / "sub"))
    assert again.model.path == "../painted.grp"
    assert replace(again, model=recipe.model) == recipe
    assert Inspector(again).detector.path.resolve() == model


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        "\n\n" + TEXT.replace("\n", "  \n\n").rstrip(),
        TEXT.replace("[model]", "[Model]").replace("review", "REVIEW").replace("scratch", "Scratch"),
        TEXT.replace("[[inspect]]", "[inspect]"),
    ],
)
def test_ordinary_variants_mean_the_same(tmp_path, saved):
    clean, variant = load(tmp_path, TEXT), load(tmp_path, saved)
    assert variant.rule_digest() == clean.rule_digest()
    assert variant.rules_for(["scratch"]) == clean.rules_for(["scratch"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("review", "reveiw", r"\[classes.scratch\], unknown key 'reveiw': did you mean 'review'"),
        ("[[inspect]]", "[[inspekt]]", "unknown key 'inspekt'"),
        ("scratch", "scrach", "unknown class 'scrach': did you mean 'scratch'"),
        ("0.2", '"0,2"', "classes.scratch.review is '0,2': it must be a number"),
        ("0.2", "0,2", "line 8.*: 'review = 0,2'.*a number is written 0.5"),
        ('path = "painted.grp"', 'name = "painted.grp"', "unknown key 'name'"),
        ("[1, 2, 3, 4]", "[0.1, 0.1, 0.9, 1]", "write pixels, not shares"),
        ("[10, 0], [0, 10]", "[1, 0], [0, 1]", "write pixels, not shares"),
        ("0.2", "nan", "must be a number"),
        ("0.2", "true", "must be a number"),
        ("0.6", "60", "fail is 60.0: it must be from 0.0001 to 1"),
        ("0.6", "0.1", "at least review"),
        ("mm_per_pixel = 0.1", "", "set mm_per_pixel"),
        ("fail = 0.6", "mm_per_pixel = 1", "misplaced"),
        ("fail = 0.6", "Review = 0.3", "given twice"),
        ('path = "painted.grp"', "", "'path' is missing"),
        ("[20, 50]", "[50, 20]", "inner radius, outer radius"),
        ("[20, 50]", "[20]", "list of 2"),
        ("[20, 50]", "[20, 50]\nview = 2", "part.views is 1"),
        ("[0, 10]]", "[20, 0]]", "one line"),
        ("[1, 2, 3, 4]", "[3, 2, 1, 4]", "empty"),
        ('name = "wheel"', "version = 2", "version 2"),
        ('"painted.grp"', '"painted.grp"\nsha256 = "00"', "not the model that the recipe was made for"),
        ('"painted.grp"', '"painted.grp"\nprecision = "int8"', "precision int8"),
        pytest.param('"wheel"', "[" * 5000 + "]" * 5000, "nest", id="deep"),
        pytest.param('"wheel"', '"' + "x" * 300_000 + '"', "larger than", id="large"),
    ],
)
def test_a_mistake_is_named(tmp_path, model, old, new, message):
    with pytest.raises(UsageError, match=message):
        Inspector(load(tmp_path, TEXT.replace(old, new)))


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(UsageError, match="save it as UTF-8"):
        load(tmp_path, TEXT.encode("utf-16"))


def test_a_score_that_is_left_out_follows_the_other():
    assert [(rule.review, rule.fail) for rule in (ClassRule(), ClassRule(fail=0.2), ClassRule(review=0.7))] == [
        (0.25, 0.5),
        (0.2, 0.2),
        (0.7, 0.7),
    ]
