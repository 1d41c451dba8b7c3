"""Estimate the tokens in a row's text, as EvoLink's own estimate does."""

import functools
import json
import math
import re
import string
import unicodedata
from collections import Counter
from typing import Any

from msgspec import Struct

from evolink_flows.providers.coercion import coerce_dict, coerce_list

_LETTERS_AND_WHITESPACE = (string.ascii_letters + string.whitespace).encode()
_CJK = re.compile(
    "[\u1100-\u11ff\u2e80-\u9fff\ua960-\ua97f\uac00-\ud7ff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uffef]+"
)
_ASTRAL = re.compile("[\U00010000-\U0010ffff]+")
_HAN = re.compile(
    "[\u2e80-\u2fd5\u3005\u3007\u3021-\u3029\u3038-\u303b\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U0003347f]"
)
_SPEECH_PUNCTUATION = " \n.,!?;:'\"-()，。！？；：、“”‘’（）…—"
_MAX_SPEECH_CHARACTERS = 5000
_GATEWAY_JSON_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}


class PromptWeights(Struct, frozen=True):
    """Hundredths of a token for one character of each class."""

    letter: int
    """An ASCII letter or whitespace."""
    other_ascii: int
    cjk: int
    astral: int
    other: int

    def count_tokens(self, input: dict[str, Any]) -> int:
        prompt = str(input.get("prompt") or "")
        ascii_bytes = prompt.encode("ascii", "ignore")
        symbol_count = len(ascii_bytes.translate(None, _LETTERS_AND_WHITESPACE))
        hundredths = self.letter * (len(ascii_bytes) - symbol_count) + self.other_ascii * symbol_count
        if non_ascii_count := len(prompt) - len(ascii_bytes):
            cjk, astral = (sum(map(len, script.findall(prompt))) for script in (_CJK, _ASTRAL))
            hundredths += (
                self.cjk * cjk + self.astral * astral + self.other * (non_ascii_count - cjk - astral)
            )
        return -(-hundredths // 100)


IMAGE_PROMPT = PromptWeights(letter=25, other_ascii=75, cjk=110, astral=300, other=50)
VIDEO_PROMPT = PromptWeights(letter=22, other_ascii=85, cjk=160, astral=375, other=95)


def measure_speech_text(input: dict[str, Any]) -> tuple[int, int]:
    """Return the input and output tokens of a text-to-speech request."""
    text = str(input.get("prompt") or input.get("input") or "")
    input_tokens, output_tokens = 2, 10.0
    if hot_fix := input.get("hot_fix"):
        text = _apply_replacements(text, coerce_list(coerce_dict(hot_fix).get("replace")))
        encoded = json.dumps(hot_fix, ensure_ascii=False, separators=(",", ":"))
        input_tokens += 3 * len(encoded.translate(_GATEWAY_JSON_ESCAPES))
    has_instruction = bool(input.get("instruction")) or "[" in text
    for character, count in Counter(text).items():
        input_weight, output_weight, instructed_output_weight = _get_speech_weights(character)
        input_tokens += count * input_weight
        output_tokens += count * (instructed_output_weight if has_instruction else output_weight)
    return input_tokens, math.ceil(output_tokens)


def _apply_replacements(text: str, tables: list[Any]) -> str:
    """Stop before `text` exceeds `_MAX_SPEECH_CHARACTERS`, because EvoLink rejects such a request."""
    for table in tables:
        for word, replacement in sorted(coerce_dict(table).items()):
            growth = text.count(word) * (len(str(replacement)) - len(word))
            if len(text) + growth > _MAX_SPEECH_CHARACTERS:
                return text
            text = text.replace(word, str(replacement))
    return text


@functools.lru_cache(maxsize=1 << 16)
def _get_speech_weights(character: str) -> tuple[int, float, int]:
    """Return the input tokens, the output tokens, and the output tokens under an instruction."""
    if _HAN.match(character):
        return 1, 8, 10
    if character in _SPEECH_PUNCTUATION:
        return 1, 3, 6
    category = unicodedata.category(character)
    if category == "Ll":
        return 1, 4.5, 9
    return (1, 4, 8) if category in ("Lo", "Lm", "Lt") else (3, 15, 15)
