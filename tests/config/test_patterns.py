import contextlib
import random
import re

import pytest

from tevent.config import Collection, SaveConfig, _patterns
from tevent.config._patterns import Patterns, checked_patterns, split_patterns
from tevent.config._selection import Selection
from tevent.exceptions import SMDebugTypeError, SMDebugValueError


@pytest.mark.parametrize(
    ("joined", "expected"),
    [
        ("relu*, input_* ,output*", ["relu*", "input_*", "output*"]),
        ("a{1,2},b", ["a{1,2}", "b"]),
        ("[a,b],c", ["[a,b]", "c"]),
        ("[],],[^],],c", ["[],]", "[^],]", "c"]),
        (r"[\],],c", [r"[\],]", "c"]),
        ("(a,(b,c),d),e", ["(a,(b,c),d)", "e"]),
        ("[(],a", ["[(]", "a"]),
        (r"\(,a", [r"\(", "a"]),
        (r"a\,b,c", [r"a\,b", "c"]),
        (r"a\\,b", [r"a\\", "b"]),
        ("a{,b", ["a{", "b"]),
        (",a,,b,", ["a", "b"]),
        (" ", []),
    ],
)
def test_d16_commas_inside_a_regex_do_not_split_it(joined, expected):
    assert split_patterns(joined) == expected


@pytest.mark.parametrize(
    ("given", "expected"), [("a,b", ["a,b"]), (("a", "b"), ["a", "b"]), (iter("a"), ["a"])]
)
def test_one_pattern_or_several(given, expected):
    assert checked_patterns(given) == expected


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("(conv", "missing ), unterminated subpattern"),
        ("a{99999999999999999999}", "too large"),
        ("*.weight", r"not globs: did you mean '.*\\.weight'?"),
        ("features/**", "not globs: did you mean 'features/.*'?"),
    ],
)
def test_bad_regex_is_named_with_the_reason(pattern, reason):
    with pytest.raises(SMDebugValueError, match=f"{re.escape(repr(pattern))}.*{re.escape(reason)}"):
        checked_patterns(["fine", pattern])


@pytest.mark.parametrize("given", [5, None, b"a", [5], [["a"]], {"a": 1}])
def test_patterns_are_strings(given):
    with pytest.raises(SMDebugTypeError, match="a regex must be a string"):
        checked_patterns(given)


PIECES = [
    *"ab1._/ #,]}-",
    *(r"\.", r"\d", r"\\", r"\b", r"\x61", r"\141", r"\(", r"\|", r"\1", "[ab]", "[]|(]", "[^a]"),
    *("*", "+", "?", "*?", "{2}", "{0,1}", "{,2}", "{", "{a|b}", "|", "^", "$", "ab", "ba1"),
    *(
        "(",
        ")",
        "(a)",
        "(a|b)",
        "(?:ab)",
        "(?!a)",
        "(?<=b)",
        "(?i)",
        "(?x)",
        "(?i:A)",
        "(?#()",
        "A",
    ),
]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_an_index_of_patterns_finds_what_searching_for_each_does():
    rng, valid = random.Random(0), {}
    while len(valid) < 1500:
        pattern = "".join(rng.choices(PIECES, k=rng.randint(1, 5)))
        with contextlib.suppress(re.error):
            valid[pattern] = re.compile(pattern)
    patterns = Patterns(valid)
    for _ in range(300):
        name = "".join(rng.choices("aaabbb11._/ #,]{}-|(\\A", k=rng.randint(0, 8)))
        assert set(patterns.matching(name)) == {p for p in valid if valid[p].search(name)}, name


@pytest.mark.parametrize("form", [r"^blocks\.{}\.fc_output_\d+$", "blocks.{}.fc", r"s\.{}\.(fc|x)"])
def test_a_name_meets_only_a_few_of_many_patterns(form, monkeypatch):
    collection = Collection("many", [form.format(index) for index in range(600)])
    assert not collection.matches("blocks.600.fc_output_0")
    tried = []
    monkeypatch.setattr(_patterns, "compiled", lambda p: tried.append(p) or re.compile(p))
    assert collection.matches("blocks.599.fc_output_0") and len(tried) < 8
    collection.include(form.format(600))
    assert collection.matches("blocks.600.fc_output_0")
    del collection.include_regex[-1]
    assert not collection.matches("blocks.600.fc_output_0")


@pytest.mark.parametrize(
    "pattern", ["fc_output_2", r"put_2\Z", "put_2x?$", "put_2|x", "(?x) fc_output_2  # the logits"]
)
def test_a_layer_is_selected_by_a_pattern_for_one_of_its_later_outputs(pattern):
    own = Collection("own", pattern, save_config=SaveConfig())
    assert Selection({"own": own}, ["own"]).holding_any("fc_output")
