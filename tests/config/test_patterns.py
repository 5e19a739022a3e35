import re

import pytest

from tevent.config._patterns import checked_patterns, split_patterns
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
