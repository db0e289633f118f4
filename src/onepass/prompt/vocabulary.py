"""The checkpoint's tokenizer, set up as its own runtime has it, except that text never becomes a control token."""

import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers

from onepass.checkpoint import files
from onepass.checkpoint.config import Config

Ids = NDArray[np.int32]

IM_START, IM_END = "<|im_start|>", "<|im_end|>"
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
IMAGE_PAD, VIDEO_PAD = "<|image_pad|>", "<|video_pad|>"
CONTROL_TOKENS = (IM_START, IM_END, VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD)

# transformers' Qwen2Tokenizer overrides the file's pattern with this older one, which does not join combining marks.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Places where that pattern always splits, whatever surrounds them, and that no added token spans.
SAFE_CUT = re.compile(r"(?<=[A-Za-z0-9])(?=[ 0-9])|(?<=\n)(?=[^\W\d_])")
PIECE_CHARACTERS = 4096  # long texts are tokenized in pieces of about this size, in parallel
PIECES_AT_ONCE = 64
ASCII_WORDS = re.compile(
    SPLIT_PATTERN.replace(r"\p{L}+", "[A-Za-z]+")
    .replace(r"\p{L}", "A-Za-z")
    .replace(r"|\p{N}|", "|[0-9]|")
    .replace(r"\p{N}", "0-9"),
    re.ASCII,
)
REMEMBERED_WORDS = 100_000
LONGEST_REMEMBERED_WORD = 32


class _WordIds(dict[str, bytes]):
    """The int32 ids of each word. The tokenizer has such a table too, but spends microseconds a word to reach it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._model, self._byte_level = (
            tokenizer.model,
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        )

    def __missing__(self, word: str) -> bytes:
        [(spelling, _)] = self._byte_level.pre_tokenize_str(word)
        ids = array("i", [token.id for token in self._model.tokenize(spelling)]).tobytes()
        if len(self) >= REMEMBERED_WORDS:
            self.clear()
        if len(word) <= LONGEST_REMEMBERED_WORD:
            self[word] = ids
        return ids


class Vocabulary:
    def __init__(self, folder: Path, config: Config) -> None:
        with files.reading(folder / files.TOKENIZER):
            self._tokenizer = tokenizer = Tokenizer.from_file(str(folder / files.TOKENIZER))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ])  # fmt: skip
        tokenizer.no_truncation()
        tokenizer.no_padding()
        with files.json_file(folder / files.TOKENIZER_CONFIG) as settings:
            listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
            lacking = [token for _, token in listed if tokenizer.token_to_id(token["content"]) is None]
            tokenizer.add_tokens([AddedToken(**token) for token in lacking])
        tokenizer.encode_special_tokens = True  # that is, as ordinary text

        with files.reading(folder / files.TOKENIZER):
            added = tokenizer.get_added_tokens_decoder()
            self.control: dict[str, int] = {token.content: id for id, token in added.items() if token.special}
            if not self.control.keys() >= set(CONTROL_TOKENS):
                raise ValueError(f"it must have the special tokens {' '.join(CONTROL_TOKENS)}")
            if max(added) >= config.text.vocab_size or tokenizer.get_vocab_size(False) > config.text.vocab_size:
                raise ValueError(f"it has more tokens than the `vocab_size` of {files.CONFIG}")
            if list(map(tokenizer.token_to_id, config.decision.codes)) != config.decision.token_ids:
                raise ValueError(f"it disagrees with the `codes` and `token_ids` of {files.DECISION_CONFIG}")
        # Counting stops here, far past any length limit, so that a huge text is refused quickly.
        self.enough = 2 * config.text.max_position_embeddings
        self._word_ids = _WordIds(tokenizer)
        self._added_token = re.compile("|".join(re.escape(token.content) for token in added.values()))

    def encode(self, texts: list[str]) -> list[Ids]:
        """Short ASCII texts go word by word through a table. The tokenizer takes the rest, in batches."""
        ids: dict[str, Ids] = {}
        pieces: dict[str, list[str]] = {}
        for text in texts:
            if len(text) <= PIECE_CHARACTERS and text.isascii() and not self._added_token.search(text):
                ids[text] = np.frombuffer(
                    b"".join(map(self._word_ids.__getitem__, ASCII_WORDS.findall(text))), np.int32
                )
            else:
                pieces[text] = list(_cut(text))
        if pieces:
            ids |= self._encode_pieces(pieces)
        return [ids[text] for text in texts]

    def _encode_pieces(self, pieces: dict[str, list[str]]) -> dict[str, Ids]:
        found = {text: array("i") for text in pieces}
        wanted = ((ids, piece) for text, ids in found.items() for piece in pieces[text] if len(ids) < self.enough)
        while batch := list(islice(wanted, PIECES_AT_ONCE)):
            encodings = self._tokenizer.encode_batch_fast([piece for _, piece in batch], add_special_tokens=False)
            for (ids, _), encoding in zip(batch, encodings, strict=True):
                ids.extend(encoding.ids)
        return {text: np.frombuffer(ids, np.int32) for text, ids in found.items()}

    def literal(self, *parts: str) -> Ids:
        """Our own wording, in which a part may be a control token. Each part is tokenized alone."""
        ids = [[self.control[part]] if part in self.control else self.encode([part])[0] for part in parts]
        return np.concatenate(ids, dtype=np.int32)

    def byte_length(self, id: int) -> int:
        return len(self._tokenizer.id_to_token(id) or "")  # byte-level BPE spells a byte as one character


def _cut(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > PIECE_CHARACTERS and (cut := SAFE_CUT.search(text, start + PIECE_CHARACTERS)):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]
