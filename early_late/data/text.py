"""Text files as bytes, in windows. The end of each file is held out."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from early_late.base.errors import UserError
from early_late.base.tensors import send
from early_late.config.schema import AugmentConfig, DatasetConfig
from early_late.data.datasets import LABELLED_TEXT, holds_our_results, path_of
from early_late.data.holding_out import source_from
from early_late.data.splits import Batches, Request, Source, Split

MAP_FROM_BYTES = 16 << 20  # a larger file is memory-mapped, and the smaller ones share one array
MAX_WINDOWS = 200_000_000
TARGET_SAMPLE_BYTES = 4_000_000  # for the unigram's score
NOT_TEXT = {".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".pdf", ".docx", ".epub", ".parquet"}
NOT_TEXT |= {".png", ".jpg", ".jpeg", ".npy", ".npz", ".pt", ".pyc"}
RECORDS = {".bin", ".json", ".jsonl", ".csv", ".tsv"}  # their bytes are not the text that they hold
PASSAGE = 64  # bytes; shorter ones recur in any text
WEIGHTS = np.full(PASSAGE // 8, 0x9E3779B97F4A7C15, np.uint64).cumprod()  # for a polynomial hash


@dataclass(kw_only=True)
class TextSplit(Split):
    """A window has `context` inputs, and as targets the bytes one further on."""

    per_example = ("starts",)

    arrays: list[np.ndarray]
    starts: np.ndarray  # of the windows, counted through all arrays one after the other
    content_hash: str

    def fingerprint(self) -> str:
        return hashlib.sha256(self.content_hash.encode() + self.starts.tobytes()).hexdigest()

    def known_targets(self) -> np.ndarray:
        stride = 1 + len(self) * self.shape[0] // TARGET_SAMPLE_BYTES
        return self._windows(self.starts[::stride])[:, 1:]

    def batches(
        self, requests: Iterable[Request], augment: AugmentConfig, device: torch.device
    ) -> Batches:
        for request in requests:
            windows = send(torch.from_numpy(self._windows(self.starts[request.indices])), device)
            yield windows[:, :-1].contiguous(), windows[:, 1:].contiguous()

    def repeats(self, train: Split) -> np.ndarray:
        """Look for the training text's blocks of PASSAGE bytes. A passage twice as long has one."""
        context, matches = self.shape[0], []
        starts = cast(TextSplit, train).starts[:, None]
        blocks = (starts + PASSAGE - 1) // PASSAGE * PASSAGE + np.arange(0, context, PASSAGE)
        known = np.sort(np.append(self._hashes(blocks[blocks < starts + context]), np.uint64(0)))
        for rows in np.array_split(np.arange(len(self)), 1 + len(self) * context // (1 << 22)):
            places = (self.starts[rows, None] + np.arange(context)).ravel()
            hashes = self._hashes(places)
            order = hashes.argsort()  # which makes the search several times as quick
            places, hashes = places[order], hashes[order]
            nearest = known.take(known.searchsorted(hashes), mode="clip")
            matches.append(places[(hashes == nearest) & (hashes != 0)])
        begins = np.sort(np.concatenate(matches))
        # A passage may reach up to a block further on both sides than the block that matched.
        first = begins.searchsorted(self.starts - 2 * PASSAGE, "right")
        return first < begins.searchsorted(self.starts + context + PASSAGE)

    def _hashes(self, starts: np.ndarray) -> np.ndarray:
        """Of the PASSAGE bytes from each of these places on; 0 where an array ends before."""
        parts = np.array_split(starts, 1 + len(starts) // 100_000)  # to bound the memory
        return np.concatenate([self._bytes(p, PASSAGE).view(np.uint64) @ WEIGHTS for p in parts])

    def _windows(self, starts: np.ndarray) -> np.ndarray:
        return self._bytes(starts, self.shape[0] + 1).astype(np.int64)

    def _bytes(self, starts: np.ndarray, length: int) -> np.ndarray:
        rows, begin = np.zeros((len(starts), length), np.uint8), 0
        for array in self.arrays:
            inside = (starts >= begin) & (starts <= begin + len(array) - length)
            if inside.any():
                rows[inside] = sliding_window_view(array, length)[starts[inside] - begin]
            begin += len(array)
        return rows


def load(config: DatasetConfig, task: str) -> Source:
    if task not in ("", "language"):
        raise UserError(f"dataset=text has targets for task=language only.\n{LABELLED_TEXT}")
    context, test_fraction = cast(int, config.context), config.test_fraction
    files, notes = _text_files(path_of(config.path))
    sizes = {file: file.stat().st_size for file in files}
    if sum(sizes.values()) // context > MAX_WINDOWS:
        raise UserError(f"The text has over {MAX_WINDOWS:,} windows. Raise dataset.context.")
    small = [file for file in files if sizes[file] < MAP_FROM_BYTES]
    large = [file for file in files if sizes[file] >= MAP_FROM_BYTES]
    arrays: list[np.ndarray] = [np.frombuffer(b"".join(map(Path.read_bytes, small)), np.uint8)]
    arrays += [np.memmap(file, np.uint8, mode="r") for file in large]
    content = hashlib.sha256()
    for array in arrays:
        content.update(array.data)

    starts: dict[str, list[np.ndarray]] = {"train": [], "validation": [], "test": []}
    begin = 0
    for file in (*small, *large):
        end, held_out = begin + sizes[file], int(sizes[file] * test_fraction)
        test_from = end - held_out
        validation_from = test_from - held_out if config.evaluate_on == "validation" else test_from
        bounds = (begin, max(begin, validation_from), test_from, end)
        for part, first, last in zip(starts.values(), bounds, bounds[1:], strict=False):
            part.append(np.arange(first, last - context, context))  # no window passes `last`
        begin = end
    windows = partial(TextSplit, arrays=arrays, content_hash=content.hexdigest(), shape=(context,))
    splits = {name: windows(starts=np.concatenate(part)) for name, part in starts.items()}
    # Files that are too short for a held-out window only train, which must stay the exception.
    too_short = sum(size for size in sizes.values() if int(size * test_fraction) <= context)
    if too_short > begin / 5 or not (len(splits["train"]) and len(splits[config.evaluate_on])):
        raise UserError(
            f"The files are too short to hold out windows of {context} bytes from their ends. "
            "Lower dataset.context, raise dataset.test_fraction, or join small files into one."
        )
    source = source_from(splits, config, notes=notes, task="language", vocab_size=256)
    source.encoding = {"kind": "text"}
    records = [file for file in files if file.suffix.lower() in RECORDS]
    if sum(sizes[file] for file in records) > begin / 2:
        source.objections.append(
            f"{records[0]} holds records or token ids, and dataset=text would learn their bytes. "
            f"Read it in a Dataset of your own (docs/data.md).\n{LABELLED_TEXT}"
        )
    return source


def _text_files(path: Path) -> tuple[list[Path], list[str]]:
    found = [path] if path.is_file() else []
    for parent, children, names in os.walk(path):
        if holds_our_results(names):
            children.clear()
            continue
        children[:] = [name for name in children if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    files = sorted(file for file in found if file.suffix.lower() not in NOT_TEXT)
    if path.is_dir():  # a single file is taken at the user's word
        files = [file for file in files if not _is_binary(file)]
    if not files:
        raise UserError(f"{path} holds no plain text. Unpack it, or save it as UTF-8.")
    skipped = sorted(set(found) - set(files))
    return files, [f"Skipped {len(skipped):,} files, such as {skipped[0]}."] if skipped else []


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" in file.read(4096)
