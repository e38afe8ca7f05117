"""Extraction of a zip archive into the cache, once per distinct content."""

import hashlib
import lzma
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from rcnn.data import limits
from rcnn.data.directories import create_directory_atomically, is_system_file
from rcnn.errors import RcnnError
from rcnn.storage.files import get_cache_directory

_UTF8_NAME_FLAG = 0x800
_ENCRYPTED_FLAG = 0x1
_ARCHIVE_ERRORS = (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def extract_archive(path: Path) -> Path:
    """Return the directory that holds the archive's files. Symbolic links and nested archives become plain files."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            _validate_members(path, members)
            listing = repr([(member.filename, member.CRC, member.file_size) for member in members])
            directory = get_cache_directory("zips") / hashlib.sha256(listing.encode()).hexdigest()[:16] / path.name
            if not directory.is_dir():
                _extract_members(path, archive, directory)
            # A single top-level directory is the root, so that its name, such as "test shots", is not read as a split.
            children = list(directory.iterdir())
            return children[0] if len(children) == 1 and children[0].is_dir() else directory
    except _ARCHIVE_ERRORS as error:
        raise RcnnError(f"{path}: cannot be extracted: {error}") from error


def _validate_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    # zipfile never returns more bytes than a member declares, so the declared sizes can be trusted.
    total_bytes = sum(member.file_size for member in members)
    if len(members) > limits.MAX_ZIP_ENTRIES:
        raise RcnnError(f"{path}: has {len(members):,} entries; the limit is {limits.MAX_ZIP_ENTRIES:,}")
    if total_bytes > max(limits.ZIP_EXPANSION_EXEMPT_BYTES, limits.MAX_ZIP_EXPANSION_RATIO * path.stat().st_size):
        raise RcnnError(
            f"{path}: would expand to {total_bytes / 2**20:,.0f} MiB, over the limit of "
            f"{limits.MAX_ZIP_EXPANSION_RATIO} times its size. If you trust it, extract it yourself."
        )
    if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
        raise RcnnError(f"{path}: needs a password. Extract it yourself.")


def _extract_members(path: Path, archive: zipfile.ZipFile, directory: Path) -> None:
    members = [(member, _split_member_path(path, member)) for member in archive.infolist()]
    with create_directory_atomically(directory) as temporary_directory:
        if sum(member.file_size for member, _ in members) > shutil.disk_usage(temporary_directory).free:
            raise RcnnError(f"{path}: not enough disk space to extract it in {directory.parent}. Set RCNN_CACHE.")
        for member, components in members:
            if member.filename.endswith(("/", "\\")) or not components or any(map(is_system_file, components)):
                continue
            output_path = temporary_directory.joinpath(*components)
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as input_file, output_path.open("wb") as output_file:
                shutil.copyfileobj(input_file, output_file)


def _split_member_path(path: Path, member: zipfile.ZipInfo) -> tuple[str, ...]:
    name = member.filename
    if not member.flag_bits & _UTF8_NAME_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag, and names must match the labels
            name = name.encode("cp437").decode()
    member_path = PureWindowsPath(name)  # accepts both separators
    is_absolute_file = member_path.anchor and not name.endswith("/")
    if ".." in member_path.parts or is_absolute_file:
        raise RcnnError(f"{path}: the entry {name!r} points outside the zip")
    if len(member_path.parts) > limits.MAX_NESTING_DEPTH:
        raise RcnnError(f"{path}: its directories nest more than {limits.MAX_NESTING_DEPTH} deep")
    return member_path.parts
