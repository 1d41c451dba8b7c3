import dataclasses
import functools
import importlib.util
import itertools
import re
import threading
from pathlib import Path

import pytest
from ruamel.yaml.reader import Reader

from evolink_flows.pipeline.code.identity import compute_identity

MODULE = '''
import functools
from math import ceil, floor

LIMIT = 8
WORDS = ["mug"]
WORDS.append("cup")
UNRELATED = 1
CACHE = {}

class Rule:
    FACTOR = 2

def measure(file):
    return ceil(len(file) * Rule.FACTOR)

@functools.cache
def check(file, generation=None):
    """Docstring."""
    UNRELATED = CACHE[file] = measure(file)
    return UNRELATED < LIMIT and file in WORDS

if __name__ == "__main__":
    print("start")
'''


@pytest.fixture
def import_text(tmp_path):
    numbers = itertools.count()

    def import_module(text):
        path = tmp_path / f"module_{next(numbers)}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return import_module


def get_digest(function):
    identity = compute_identity("shop:check", function)
    assert identity.has_source
    return identity.digest


def test_digest_is_frozen(import_text):
    assert get_digest(import_text(MODULE).check) == "38de63ea1563bd95bcde9d7d1cc2d936"


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ('"""Docstring."""', "# A comment.\n\n", True),
        ('["mug"]', "[\n    'mug',\n]", True),
        ("UNRELATED = 1", "UNRELATED = 2", True),
        ("ceil, floor", "sqrt, ceil", True),
        ('"start"', '"begin"', True),
        ("< LIMIT", "<= LIMIT", False),
        ("LIMIT = 8", "LIMIT = 8.0", False),
        ('"cup"', '"jug"', False),
        ("FACTOR = 2", "FACTOR = 3", False),
        ("len(file)", "len(file) + 1", False),
        ("ceil, floor", "floor as ceil", False),
    ],
)
def test_only_named_source_counts(import_text, old, new, is_equal):
    first, second = import_text(MODULE), import_text(MODULE.replace(old, new))
    second.check("mug")
    assert (get_digest(first.check) == get_digest(second.check)) == is_equal


def compare_size(file, generation, limit=None):
    return limit


@dataclasses.dataclass
class SizeCheck:
    limit: object
    call_count: int = 0
    seen: dict = dataclasses.field(default_factory=dict)
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __call__(self, file, generation):
        self.count_call()
        remember_file(self.seen, file)
        return self.limit

    def count_call(self):
        self.call_count += 1

    def set_limit(self, limit):
        self.limit = limit


def remember_file(cache, file):
    cache.setdefault(file, []).append(1)


def build_closure(limit):
    call_count, calls, state = 0, [], {"count": 0, "limit": limit}

    def check(file, generation, cache={}):  # noqa: B006
        nonlocal call_count
        call_count += 1
        state["count"] += 1
        calls.append(file)
        cache[file] = True
        return state["limit"]

    return check


@pytest.mark.parametrize(
    "bind",
    [
        lambda limit: functools.partial(compare_size, limit=limit),
        lambda limit: lambda file, generation, limit=limit: limit,
        lambda limit: SizeCheck(limit).__call__,
        SizeCheck,
        build_closure,
    ],
)
def test_bound_arguments_count_and_state_that_the_code_modifies_does_not(bind):
    limits = [
        1,
        1.0,
        True,
        "1",
        [1],
        [2],
        {"a": [1]},
        {"a": [2]},
        {1},
        re.compile("a"),
        re.compile("b"),
        min,
        max,
    ]
    limits += [re.compile("a").match, re.compile("b").match, SizeCheck(1), SizeCheck(2), lambda: 1, lambda: 2]
    digests = [get_digest(bind(limit)) for limit in limits]
    assert len(set(digests)) == len(limits)
    for limit, digest in zip(limits, digests, strict=True):
        (check := bind(limit))("file", None)
        assert get_digest(check) == digest


def test_lambdas_on_one_line_differ(import_text):
    checks = import_text("A = [lambda: 1, lambda: 2, lambda: lambda: 1, (lambda: lambda: 2)()]").A
    digests = list(map(get_digest, checks))
    assert (len(set(digests)), digests[1]) == (3, digests[3])


def test_file_that_is_edited_after_its_import_does_not_identify_the_old_code(import_text):
    seen, unseen = import_text(MODULE), import_text(MODULE)
    digest = get_digest(seen.check)
    for module in (seen, unseen):
        Path(module.__file__).write_text(MODULE.replace("< LIMIT", "> LIMIT"))
    assert get_digest(seen.check) == digest
    assert not compute_identity("shop:check", unseen.check).has_source


def test_code_without_source_never_equals_other_code():
    first, second = (eval(f"lambda file, generation: file {operator} 1", {}) for operator in "<>")
    identity = compute_identity("check", first)
    assert not identity.has_source
    assert identity == compute_identity("check", first) != compute_identity("check", second)


def test_private_state_of_a_library_base_class_does_not_count():
    class LimitCheck(Reader):
        def __init__(self, limit):
            self._limit = limit

        def __call__(self, file, generation):
            return self._limit

    check = LimitCheck(1)
    vars(check)["_added_by_a_later_version"] = 1
    assert get_digest(check) == get_digest(LimitCheck(1)) != get_digest(LimitCheck(2))
