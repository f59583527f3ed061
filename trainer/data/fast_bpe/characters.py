"""The characters on which gigatoken and `tokenizers` disagree.

Each library has its own version of Unicode, so both are asked about a character when it first
appears. Asking about all of them would take many seconds.
"""

import enum
import sys
import unicodedata

import gigatoken
from tokenizers import pre_tokenizers

from trainer.data.fast_bpe.translation import Translation


class Verdict(enum.IntEnum):
    SAME = 1
    DIGIT = 2  # a word of its own, which gigatoken does not know
    DIFFERENT = 3


class Characters:
    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self._words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._digits = pre_tokenizers.Digits(individual_digits=True)
        self._verdicts = bytearray(sys.maxunicode + 1)  # 0 until judged
        self._plain = bytes(code for code in range(128) if self._judge(chr(code)) == Verdict.SAME)
        self._odd_ascii = [chr(code) for code in range(128) if code not in self._plain]

    def cuts(self, text: str) -> str | None:
        """The characters that must be cut out of `text` as words, or None if its ids may differ."""
        if text.isascii():
            return None if any(map(text.__contains__, self._odd_ascii)) else ""
        rest = text.encode().translate(None, self._plain).decode()
        if rest.translate(self._verdicts).count(chr(Verdict.SAME)) == len(rest):
            return ""
        digits = ""
        for character in set(rest):
            verdict = self._verdicts[ord(character)] or self._judge(character)
            self._verdicts[ord(character)] = verdict
            if verdict == Verdict.DIFFERENT:
                return None
            if verdict == Verdict.DIGIT:
                digits += character
        return "".join(sorted(digits))

    def _judge(self, character: str) -> Verdict:
        translation = self._translation
        if not translation.missing_bytes.isdisjoint(character.encode()):
            return Verdict.DIFFERENT
        # Python cannot tell whether a character newer than itself is in NFC.
        if translation.normalizes and unicodedata.category(character) == "Cn":
            return Verdict.DIFFERENT
        # A letter joins the first pair, a number the second, a space none and the rest the third.
        probe = character.join(("a", "a1", "1.", "."))
        ours = [len(word) for word in gigatoken.pretokenizer(probe.encode())]
        if ours != [len(word) for word, _ in self._words.pre_tokenize_str(probe)]:
            return Verdict.DIFFERENT
        is_cut = translation.isolates_digits and not character.isascii()
        if is_cut and len(self._digits.pre_tokenize_str(f"a{character}")) > 1:
            return Verdict.DIGIT
        return Verdict.SAME
