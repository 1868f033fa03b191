"""Reading the samples of one shard, and detecting a truncated or damaged tar."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from webdataset.tariterators import group_by_keys

from ddp_tutorial.data.shards.fetching import open_location
from ddp_tutorial.data.shards.locations import Location
from ddp_tutorial.errors import UsageError

RawSample = dict[str, Any]
MAX_MEMBER_BYTES = 1 << 30
MAX_TRACKED_KEYS = 100_000  # Limits the memory used for a very long shard.
TAR_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, tarfile.TarError)


class StrictTarInfo(tarfile.TarInfo):
    """Raises on a missing or corrupt header, which tarfile would treat as the end of the tar."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:  # type: ignore[override]
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # A block of zeros: the real end.
                raise
            raise tarfile.ReadError(f"truncated or damaged: {error}") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """Check the size in tarfile's subclass hook, before it reads a long name into memory."""
        check_member_size(self)
        return super()._proc_member(archive)  # type: ignore[misc]


def check_member_size(member: tarfile.TarInfo) -> None:
    if not 0 <= member.size <= MAX_MEMBER_BYTES:
        raise ValueError(f"{member.name} has {member.size} bytes, and the limit is 1 GiB per file")


def decompressed(file: io.BufferedReader) -> Any:
    """Wrap the file in a decompressor if it is compressed.

    tarfile can do this too, but on a stream it ignores gzip's checksum, and reads only the first
    member of a multi-member gzip file.
    """
    magic = file.peek()
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if re.match(rb"BZh\d1AY&SY", magic):
        return bz2.open(file)
    if magic.startswith((b"\xfd7zXZ", b"\x5d\x00\x00\x80")):
        return lzma.open(file)
    return file


def check_end(archive: Any) -> None:
    """Check that only padding follows the first block of zeros, where tarfile stops reading."""
    rest = archive.fileobj.read(tarfile.RECORDSIZE + 1)
    if rest.strip(b"\0"):
        raise ValueError(
            f"data follows the zeros at byte {archive.offset}: "
            "it is damaged there, or several tars were concatenated"
        )
    if len(rest) > tarfile.RECORDSIZE:
        raise ValueError(
            f"it has more zeros from byte {archive.offset} than the "
            f"{tarfile.BLOCKSIZE + tarfile.RECORDSIZE} that may end a tar, "
            "so it may be an unfinished download"
        )


def tar_members(file: io.BufferedReader, location: Location) -> Iterator[dict[str, Any]]:
    mode: Any = "r|" if location.is_remote else "r:"
    url = str(location)
    with tarfile.open(fileobj=decompressed(file), mode=mode, tarinfo=StrictTarInfo) as archive:
        for member in archive:
            # tarfile would otherwise keep every header in memory.
            archive.members.clear()  # type: ignore[attr-defined]
            if member.islnk() or member.issym():
                raise ValueError(f"{member.name} is a link; pack it with tar -h --hard-dereference")
            # Skip hidden files, which macOS adds, and webdataset's __name__ metadata.
            if member.isfile() and not re.search(r"(^|/)\.[^/]*$|^__[^/]*__($|/)", member.name):
                check_member_size(member)  # An extended header may have given another size.
                contents = archive.extractfile(member)
                assert contents
                yield {"fname": member.name, "data": contents.read(), "__url__": url}
        check_end(archive)


def tar_samples(file: io.BufferedReader, location: Location) -> Iterator[RawSample]:
    extensions_by_key: dict[str, tuple[str, ...]] = {}
    for sample in group_by_keys(tar_members(file, location)):
        key = sample["__key__"]
        extensions = sample.keys() - {"__key__", "__url__"}
        # A repeated key with the same extensions is a separate, complete sample.
        if key in extensions_by_key and extensions.isdisjoint(extensions_by_key[key]):
            raise UsageError(
                f"In the shard {location}, the files of sample {key} are not next to each other. "
                "Pack it again with tar --sort=name."
            )
        if len(extensions_by_key) < MAX_TRACKED_KEYS:
            extensions_by_key[key] = tuple(extensions)
        yield sample


@contextmanager
def open_shard(location: Location, size: int | None = None) -> Iterator[io.BufferedReader]:
    """Open a shard, and turn any error in reading it into a UsageError that names it."""
    try:
        with open_location(location, size) as file:
            yield file
    except UsageError:
        raise
    except TAR_ERRORS as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UsageError(
            f"Cannot read the shard {location} ({reason}). "
            "If it is truncated or damaged, download it again; otherwise, pack it again."
        ) from None


def read_shard(location: Location, size: int | None = None) -> Generator[RawSample, None, None]:
    """Yield each sample as a dict from extension to bytes. Nothing is decoded or unpickled."""
    with open_shard(location, size) as file:
        yield from tar_samples(file, location)
