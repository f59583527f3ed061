"""Takes secrets out of a report: those that are known, and whatever looks like one."""

import base64
import json
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "[redacted]"

# A shorter setting, such as 1 or tpu, is a word of every log. It goes only as NAME=VALUE.
_SHORTEST_SETTING = 4
_SENSITIVE = r"token|secret|passw(?:or)?d|passphrase|credential|(?:api|access|private)[_-]?key"
_SENSITIVE_KEY = re.compile(rf"(.*[_:.-])?({_SENSITIVE})|secure|encryptionsalt|encryptedkey", re.I)
_SENSITIVE_VARIABLE = re.compile(rf"(.*_)?({_SENSITIVE}|key)(_.*)?", re.I)
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.{0,8000}?-----END [A-Z ]*-----")
# Each pattern's first group stays, and the rest of the match goes.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(?m)()^[A-Za-z0-9+/]{64}$",  # a line of a private key whose first line was cut off
        r"()\b(?:hf_|gh[pousr]_|github_pat_|AKIA|AIza|sk-|xox[abprs]-|wandb_v1_)[\w-]{16,}",
        r"()\b(?:ya29\.|1//0)[\w.-]{20,}",
        r"()\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"()\bv1:[\w+/=]{8,}:[\w+/=:]{8,}",  # Pulumi's salts and encrypted values
        r"(://)[^/\s\"']+(?=@)",
        r"(?i)([?&][\w-]{0,40}(?:signature|sig|token|key|credential|policy)=)[^&\s\"']+",
        r"(?i)(\bBearer |\bauthorization[\"']?[:=] ?[\"']?(?:\w+ )?)[\w.:+/=~-]{4,}",
        rf"(?i)((?:{_SENSITIVE})(?:=|[\"']: ?)[\"']?)[^\s\"',&]+",
        r"((?:TOKEN|SECRET|[Pp]assword|PASSWORD|_KEY): )\S+",
    )
]


class Redactor:
    def __init__(self) -> None:
        self._values: set[str] = set()
        self._assignments: set[tuple[str, str]] = set()

    def add_secret(self, value: str | None) -> None:
        """Also each of its lines, and the forms that it takes in JSON, a URL or a header."""
        for piece in {(value or "").strip(), *map(str.strip, (value or "").splitlines())}:
            if re.search(r"\w", piece):
                encoded = base64.b64encode(piece.encode(errors="replace")).decode()
                quoted = urllib.parse.quote(piece, safe="", errors="replace")
                self._values |= {piece, json.dumps(piece)[1:-1], quoted, encoded}

    def add_environment(self, variables: Mapping[str, str], secret_names: Iterable[str]) -> None:
        """Of this shell's variables, those that a stack calls secret or that are named like one."""
        for name, value in variables.items():
            if name in secret_names or (_SENSITIVE_VARIABLE.fullmatch(name) and len(value) >= 8):
                self.add_secret(value)

    def learn(self, document: Any, parent: str = "") -> None:
        """Notes the values that `clean` takes out of a document, to find them in text too."""
        for key, value in _entries(document):
            if not _is_hidden(parent, key, value):
                self.learn(value, key)
            elif isinstance(value, Mapping | list):
                self.learn(value, "environment")  # where all is hidden
            else:
                text = str(value).lower() if isinstance(value, bool) else str(value)
                self._assignments.add((key, text))
                if len(text) >= _SHORTEST_SETTING and text not in ("true", "false"):
                    self.add_secret(text)

    def clean(self, document: Any, parent: str = "") -> Any:
        if isinstance(document, Mapping):
            return {
                key: MASK if _is_hidden(parent, key, value) else self.clean(value, key)
                for key, value in _entries(document)
            }
        if isinstance(document, list | tuple):
            return [self.clean(item) for item in document]
        if document is None or isinstance(document, bool | int | float):
            return document
        return self.text(str(document))

    def text(self, text: str) -> str:
        text = _PRIVATE_KEY.sub(MASK, text)
        known = sorted(self._values, key=len, reverse=True)
        if present := [re.escape(value) for value in known if value in text]:
            text = re.sub("|".join(present), MASK, text)
        for name, value in self._assignments:
            if value and name in text:
                pattern = rf"({re.escape(name)}[\"']?[=:] ?[\"']?){re.escape(value)}"
                text = re.sub(pattern, rf"\g<1>{MASK}", text)
        for regex in _PATTERNS:
            text = regex.sub(rf"\g<1>{MASK}", text)
        return text


def _entries(document: Any) -> list[tuple[str, Any]]:
    if isinstance(document, Mapping):
        return [(str(key), value) for key, value in document.items()]
    return [("", item) for item in document] if isinstance(document, list) else []


def _is_hidden(parent: str, key: str, value: Any) -> bool:
    """`secrets` maps variables to names in Secret Manager, which are no secret."""
    parent, name = parent.rpartition(":")[2], key.rpartition(":")[2]
    if parent in ("environment", "args"):
        return True
    if name in ("environment", "args") and not isinstance(value, Mapping | None):
        return True  # mistyped, or given as JSON text
    return parent != "secrets" and bool(_SENSITIVE_KEY.fullmatch(key) or name == "credentials")
