"""What `strict=` means: which findings stop a load, which earn a warning, and which pass."""

from collections.abc import Collection, Mapping
from typing import Literal

from ckptd_client.loading.report import Finding

Strict = bool | str | Mapping[str, bool | str]
Action = Literal["raise", "warn", "pass"]

_KINDS = ("missing", "unexpected", "mismatched")
_EXAMPLES = 5
# In Megatron's names, "unexpected" is what we and torch call missing.
_MODES: dict[bool | str, tuple[Action, Action, Action]] = {
    True: ("raise", "raise", "raise"),
    False: ("warn", "warn", "warn"),
    "assume_ok_unexpected": ("raise", "pass", "raise"),
    "raise_unexpected": ("raise", "pass", "raise"),
    "raise_all": ("raise", "raise", "raise"),
    "log_unexpected": ("warn", "pass", "raise"),
    "log_all": ("warn", "warn", "raise"),
    "return_unexpected": ("pass", "pass", "raise"),
    "return_all": ("pass", "pass", "raise"),
    "ignore_all": ("pass", "pass", "raise"),
}
_MEANINGS = {
    "missing": "wanted but not saved",
    "unexpected": "saved but not wanted",
    "mismatched": "saved but not loadable here",
}


def check(strict: Strict, items: Collection[str]) -> None:
    """`items` are the names in the state of any rank."""
    for mode in strict.values() if isinstance(strict, Mapping) else [strict]:
        if not isinstance(mode, bool | str) or mode not in _MODES:
            raise ValueError(f"strict={mode!r} is none of {', '.join(map(repr, _MODES))}.")
    if isinstance(strict, Mapping) and (unknown := sorted(set(strict) - set(items))):
        raise ValueError(f"strict names {unknown}, but state has no such item.")


def calling_for(action: Action, strict: Strict, findings: list[Finding]) -> list[Finding]:
    def action_for(finding: Finding) -> Action:
        mode = strict.get(finding.item, True) if isinstance(strict, Mapping) else strict
        return _MODES[mode][_KINDS.index(finding.kind)]

    return [f for f in findings if f.kind in _KINDS and action_for(f) == action]


def describe(findings: list[Finding]) -> str:
    lines = []
    for kind in _KINDS:
        if found := [finding for finding in findings if finding.kind == kind]:
            lines.append(f"  {len(found)} {kind} ({_MEANINGS[kind]}):")
            lines += [f"    {f.key!r}{f.detail and ': '}{f.detail}" for f in found[:_EXAMPLES]]
            lines += ["    ..."] * (len(found) > _EXAMPLES)
    return "\n".join(lines)
