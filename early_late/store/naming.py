"""Names for folders, and finding an earlier folder again."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from early_late.base.console import short
from early_late.store.identity import (
    Identity,
    differences,
    matches,
    settings_key,
)


class EarlierFolders:
    """Finds a folder under another hash, as when it began on another machine or with other code."""

    def __init__(self, identities: dict[Path, Identity]) -> None:
        """Of two that match, the first is taken."""
        self.by_settings: dict[str, dict[Path, Identity]] = defaultdict(dict)
        for path, identity in identities.items():
            self.by_settings[settings_key(identity)][path] = identity

    def find(self, identity: Identity, ignore_code_changes: bool) -> tuple[Path | None, list[str]]:
        """The folder that matches. Without one, a note on any that has the same settings."""
        alike = self.by_settings[settings_key(identity)]
        for path, there in alike.items():
            if matches(there, identity, ignore_code_changes):
                return path, []
        for path, there in alike.items():
            note = f"Starting anew, since {short(path)} differs in {differences(there, identity)}."
            if matches(there, identity, ignore_code_changes=True):
                note += " To carry that on instead, add ignore_code_changes=true."
            return None, [note]
        return None, []


def folder_name(*words: Any) -> str:
    """Safe on any file system, whatever the user's text holds."""
    return "-".join(re.sub(r"[^\w.=]+", "_", spelled(word))[:32].strip("._") for word in words)


def spelled(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
