"""Checking files against MODEL_MANIFEST.json. It is not signed: it detects damage, not tampering."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from onepass.checkpoint import files

SCHEMA = "d3-package-manifest/1"
QUICK_HASH_BYTES = 64 << 20


@dataclass(frozen=True)
class Manifest:
    model_name: str | None
    digests: dict[str, str]
    sizes: dict[str, int]

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (folder / files.MANIFEST).exists():
            return None
        with files.json_file(folder / files.MANIFEST) as fields:
            if fields["schema"] != SCHEMA:
                raise ValueError(f"its schema is {fields['schema']!r}, not {SCHEMA!r}")
            return cls(fields.get("model_name"), dict(fields["files_sha256"]), dict(fields.get("files_bytes", {})))

    def check(self, folder: Path, hash_all: bool = False) -> list[str]:
        """Check the files that onepass reads, and return their names. Large ones go by size unless `hash_all`."""
        names = [*files.ALWAYS_READ, *files.weight_files(folder)]
        if files.WEIGHT_INDEX in self.digests:
            names.insert(0, files.WEIGHT_INDEX)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: self._check_file(folder / name, hash_all), names))
        return names

    def _check_file(self, path: Path, hash_all: bool) -> None:
        with files.reading(path):
            if path.name not in self.digests:
                raise ValueError(f"{files.MANIFEST} does not list it")
            size = path.stat().st_size
            if size != self.sizes.get(path.name, size):
                raise ValueError(f"it has {size:,} bytes where {files.MANIFEST} says {self.sizes[path.name]:,}")
            if (hash_all or size <= QUICK_HASH_BYTES) and sha256(path) != self.digests[path.name]:
                raise ValueError(f"its SHA-256 differs from the one in {files.MANIFEST}")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
