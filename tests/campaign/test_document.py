"""Pins how campaign text becomes values, since a shape's values reach task keys."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml.error import YAMLError

from farm.campaign import libyaml, yaml_loader
from farm.campaign.document import read_document, read_value
from farm.campaign.yaml_loader import CampaignLoader
from farm.errors import InputError

NUMBERS = {"064": 64, "-008": -8, "1_024": 1024, "0x1F": 31, "0b11": 3, "1e-5": 1e-5, "1.5e3": 1500.0, ".5": 0.5}
NUMBERS |= {"0o17": 15, "-.5": -0.5}
TEXTS = ["on", "No", "y", "1:30", "2030-01-31", "2030-13-45", "="]
BASES = "x: &x {p: 1, q: 1}\ny: &y {q: 2, r: 2}\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_bytes(text.encode())
        return read_document(tmp_path / "c.yaml").value

    return read


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n", "%YAML 1.2\n---\n", "%YAML 1.3\n---\n"])
def test_scalars_are_read_alike_under_every_yaml_directive(read, directive):
    expected = NUMBERS | {text: text for text in TEXTS} | {"True": True, "~": None}
    values = read(directive + "".join(f"- {text}\n" for text in expected))
    assert list(map(repr, values)) == list(map(repr, expected.values()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: {BLOCK:[16, 32], b:{c: 1}, d:, e:}", {"BLOCK": [16, 32], "b": {"c": 1}, "d": None, "e": None}),
        ('a: {"m":4, "f":[1,2], run: kernels.py:run}', {"m": 4, "f": [1, 2], "run": "kernels.py:run"}),
        (BASES + "z: &z {<<: *x, s: 3}\na: {<<: [*z, *x]}", {"p": 1, "q": 1, "s": 3}),
        (BASES + "a: {p: 9, <<: [*x, *y]}", {"p": 9, "q": 1, "r": 2}),
    ],
)
def test_lists_and_mappings_may_be_written_loosely(read, text, expected):
    assert read(text)["a"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &x 1\nb: &x 2", r"c.yaml:2: found duplicate anchor 'x', first on line 1"),
        (BASES + "a: {<<: *x, <<: *y}", r"c.yaml:3: '<<' is repeated"),
        ("a: 1\nb: *x", r"c.yaml:2: found undefined alias 'x'"),
        ("a: 1\nb: {{ template }}", r"c.yaml:2: a key cannot be a list or a mapping"),
        ("a: 1\nb: !!bool maybe", r"c.yaml:2: 'maybe' is not a valid bool"),
        (BASES + "a: {<<: *x, p: 2, p: 3}", r"c.yaml:3: 'p' is repeated"),
        ("a: 1\nb: " + "[" * 32 + "]" * 32, r"c.yaml:2: nested over 32 deep"),
    ],
)
def test_bad_yaml_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_aliases_may_not_multiply_a_long_text(read):
    with pytest.raises(InputError, match=r"c.yaml:2: over 16 MiB of text once aliases are expanded"):
        read(f"a: &s {'x' * 100_000}\nb: [{'*s, ' * 200}]")


@pytest.mark.parametrize("start", ["", "%YAML 1.2\n---\n"], ids=["libyaml", "ruamel"])
def test_too_many_values_are_refused_before_the_rest_is_read(read, monkeypatch, start):
    monkeypatch.setattr(yaml_loader, "MAX_VALUES", 100)
    with pytest.raises(InputError, match="over 100 values"):
        read(start + "- 1\n" * 200 + "- [")


PIECES = [
    *"[]{},:?-#'\"|>\\=~ \t\n",
    ": ",
    ", ",
    "- ",
    "\n  ",
    "\r\n",
    "a",
    "b.py:f",
    "064",
    "on",
    "1e-5",
    "&x ",
    "*x",
    "<<",
]


def outline(node, depth=4):
    if isinstance(node, tuple):
        return [outline(each, depth) for each in node]
    inner = node.value if isinstance(node.value, str) else depth and [outline(each, depth - 1) for each in node.value]
    return str(node.tag), node.anchor, inner, node.start_mark.line if node.value else None


@settings(max_examples=500)
@given(st.sampled_from(["{}", "k: {}\n", "k: [{}]\n", "- {{k: {}}}\n"]), st.lists(st.sampled_from(PIECES), max_size=6))
def test_both_parsers_give_the_same_nodes(template, pieces):
    text = template.format("".join(pieces))
    if fast := libyaml.compose(CampaignLoader(""), text):
        try:
            assert outline(fast) == outline(CampaignLoader(text).get_single_node())
        except YAMLError:
            pytest.fail(f"only libyaml accepts {text!r}")


def test_ordinary_campaigns_need_only_the_faster_parser():
    text = "# größe\t?\nx-a: &a {m: 4}\nworkloads:\n  - {triton: k.py:f, shapes: [*a, {<<: *a, n: '?'}]}\n"
    assert outline(libyaml.compose(CampaignLoader(""), text.encode()), 9) == outline(
        CampaignLoader(text).get_single_node(), 9
    )


def test_a_value_from_the_command_line_is_read_as_in_a_campaign():
    assert [read_value(text) for text in ("064", "1e-5", "on", "[1, 2]", "")] == [64, 1e-5, "on", [1, 2], None]
    with pytest.raises(ValueError):
        read_value("[1")


@pytest.mark.parametrize("text", ["{1: x, 01: y}", "{16: x, 0x10: y}", "{1: x, 1.0: y}", "{true: x, True: y}"])
def test_two_spellings_of_one_key_are_a_repeat(text):
    with pytest.raises(ValueError, match="is repeated"):
        read_value(text)
