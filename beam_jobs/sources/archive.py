"""Extracts zip and tar archives. Extraction fails unless every member ends up intact inside the output directory."""

import filecmp
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import IO, Any, NamedTuple

from beam_jobs import name_patterns
from beam_jobs.settings import Settings
from beam_jobs.sources.directory_tree import DirectoryTree
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError
from schemas.storage import files

# What the standard library raises for a damaged, truncated or encrypted file.
CORRUPTION_ERRORS = (
    EOFError,
    RuntimeError,
    ValueError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
)
COPY_BUFFER_BYTES = 1 << 20
GZIP_SIGNATURE = b"\x1f\x8b"

_MAX_EXPANSION_RATIO = 200
_ALWAYS_ALLOWED_BYTES = 2 << 30  # up to this extracted size, any ratio is accepted
_MEMBER_OVERHEAD_BYTES = 512  # makes millions of empty members count toward the limit
_MAX_LINK_HOPS = 40  # as on Linux
_MAX_LINK_TARGET_BYTES = 4096
_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")
_ZIP_TAIL_BYTES = 1 << 17  # enough for the end-of-central-directory records and the archive comment
_TAR_BLOCKING_FACTORS = (20, 100, 126, 200, 1000, *(2**power for power in range(17)))  # usual values of `tar -b`
_ZERO_SUFFIX = bytes(8)  # no compressed image ends in this many zeros
_COMMON_CODE_PAGES = {"Japanese": "cp932", "Chinese": "gbk", "Russian": "cp866", "Western European": "cp850"}


def has_archive_signature(head: bytes) -> bool:
    """Returns whether `head` is the start of a zip, tar, gzip, bzip2 or xz file."""
    return head.startswith((*_ZIP_SIGNATURES, GZIP_SIGNATURE, b"BZh", b"\xfd7zXZ")) or head[257:262] == b"ustar"


def check_expansion(path: str, compressed_size: int, extracted_size: int) -> None:
    """Raises `TfshardError` if the sizes, in bytes, suggest that `path` is a decompression bomb."""
    if extracted_size > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION_RATIO * compressed_size):
        raise TfshardError(
            f"{path} has {compressed_size:,} bytes and would expand to at least {extracted_size:,}, above the limit "
            f"of {_MAX_EXPANSION_RATIO} times its size. If you trust it, extract it yourself and convert the result.",
            "expansion_limit_exceeded",
        )


def extract_archive(path: str, output_directory: str, settings: Settings) -> None:
    """Extracts the local or remote archive at `path` into the local `output_directory`.

    If the archive contains archives and no images, as ImageNet's does, each nested archive is extracted into a
    directory named after it.
    """
    is_remote = files.is_remote(path)
    local_path = f"{output_directory}.packed" if is_remote else path
    if is_remote:
        files.copy_file(path, local_path)
    budget = _ExpansionBudget(path, os.path.getsize(local_path))
    _Extractor(path, output_directory, budget, settings.text_encoding).extract_members(local_path)
    if is_remote:
        os.remove(local_path)

    top_levels = DirectoryTree(output_directory, settings.exclude, settings.output).scan_top_levels()
    if top_levels.image_count:
        return
    for name in top_levels.other_files:
        if stem := name_patterns.get_archive_stem(name):
            nested_path = os.path.join(output_directory, name)
            nested_directory = os.path.join(output_directory, stem)
            extractor = _Extractor(f"{name} in {path}", nested_directory, budget, settings.text_encoding)
            extractor.extract_members(nested_path)
            os.remove(nested_path)


def open_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Opens `member`. A negative offset raises `BadZipFile`, where `zipfile` would fail as if the disk did."""
    if member.header_offset < 0:
        raise zipfile.BadZipFile("its central directory has a negative offset")
    return archive.open(member)


@dataclass
class _ExpansionBudget:
    """Counts the bytes that an archive and its nested archives expand to, and enforces `check_expansion`."""

    archive_path: str
    compressed_size: int
    extracted_size: int = 0

    def reserve_bytes(self, member_size: int) -> None:
        self.extracted_size += member_size + _MEMBER_OVERHEAD_BYTES
        check_expansion(self.archive_path, self.compressed_size, self.extracted_size)


class _Extractor:
    """Extracts one archive into one directory."""

    def __init__(self, display_name: str, directory: str, budget: _ExpansionBudget, encoding: str | None) -> None:
        os.makedirs(directory, exist_ok=True)
        self._display_name = display_name
        self._directory = os.path.realpath(directory)
        self._budget = budget
        self._encoding = encoding or "utf-8"
        self._created_directories = {self._directory}
        self._links: list[_Link] = []

    def extract_members(self, archive_path: str) -> None:
        try:
            if files.read_bytes(archive_path, 0, 4) in _ZIP_SIGNATURES:
                self._extract_zip(archive_path)
            else:
                self._extract_tar(archive_path)
        except UnicodeDecodeError as error:
            raise self._make_encoding_error(bytes(error.object)) from None
        except (*CORRUPTION_ERRORS, tarfile.TarError) as error:
            detail = str(error).partition("\n")[0].rstrip(":")
            raise TfshardError(
                f"{self._display_name} is damaged, truncated or encrypted ({detail}). Download or create it again. "
                "If it is valid, extract it yourself and convert the directory.",
                "damaged_archive",
            ) from None
        self._copy_link_targets()

    def _extract_zip(self, archive_path: str) -> None:
        with zipfile.ZipFile(archive_path, metadata_encoding=self._encoding) as archive:
            _check_central_directory(archive_path, archive.infolist())
            members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
            for member in members:
                self._budget.reserve_bytes(member.file_size)
            for member in members:
                content = open_zip_member(archive, member)
                if stat.S_ISLNK(member.external_attr >> 16):
                    target = os.fsdecode(content.read(_MAX_LINK_TARGET_BYTES))
                    self._links.append(_Link(member.filename, target))
                else:
                    self._write_member(member.filename, content)

    def _extract_tar(self, archive_path: str) -> None:
        # An owner's name may be in any code page, so only member names are decoded strictly.
        with tarfile.open(
            archive_path, tarinfo=_StrictTarInfo, encoding=self._encoding, errors="surrogateescape"
        ) as archive:
            last_file = None
            for member in archive:
                self._budget.reserve_bytes(member.size)
                if not member.name.isascii():
                    member.name.encode(errors="surrogateescape").decode()  # raises for undecodable bytes
                if member.issym():
                    self._links.append(_Link(member.name, member.linkname))
                elif member.islnk():
                    target_path = self._get_output_path(member.linkname)
                    self._budget.reserve_bytes(os.path.getsize(target_path))
                    self._write_member(member.name, open(target_path, "rb"))  # noqa: SIM115
                elif content := archive.extractfile(member):
                    self._write_member(member.name, content)
                    last_file = member
            self._check_tar_end(archive, last_file)

    def _check_tar_end(self, archive: tarfile.TarFile, last_file: tarfile.TarInfo | None) -> None:
        """Raises `ReadError` unless the end-of-archive marker is complete and only padding follows it.

        The marker consists of zero blocks, so a block that damage has zeroed hides all the members after it.
        """
        assert archive.fileobj
        while trailing_data := archive.fileobj.read(COPY_BUFFER_BYTES):  # also reaches gzip's final checksum
            self._budget.reserve_bytes(len(trailing_data))
            if trailing_data.strip(b"\0"):
                raise tarfile.ReadError(
                    "data follows its end-of-archive marker: a header is zeroed, or several archives were concatenated"
                )
        archive_size = archive.fileobj.tell()
        marker_end = archive.offset + 2 * tarfile.BLOCKSIZE
        if archive_size < marker_end:
            raise tarfile.ReadError("its end-of-archive marker is truncated")

        # Further zeros are either padding to a multiple of the record size, or members that were never written.
        record_sizes = (factor * tarfile.BLOCKSIZE for factor in _TAR_BLOCKING_FACTORS)
        if any(archive_size == marker_end + -marker_end % record_size for record_size in record_sizes):
            return
        # Damage preserves the size that tar gave the file, and nearly always starts inside a member.
        if archive_size % tarfile.RECORDSIZE == 0 or (last_file and self._ends_in_zeros(last_file)):
            raise tarfile.ReadError("it ends in more zeros than tar writes as padding")

    def _ends_in_zeros(self, member: tarfile.TarInfo) -> bool:
        suffix_offset = max(0, member.size - len(_ZERO_SUFFIX))
        return files.read_bytes(self._get_output_path(member.name), suffix_offset) == _ZERO_SUFFIX

    def _get_output_path(self, member_name: str) -> str:
        """Returns the path of a member in the output directory. Raises for a name that would escape it."""
        components = [component for component in re.split(r"[/\\]", member_name) if component not in ("", ".")]
        if ".." in components or any(os.path.splitdrive(component)[0] for component in components):
            raise self._make_escape_error(member_name)
        return os.path.join(self._directory, *components)

    def _write_member(self, member_name: str, content: IO[bytes]) -> None:
        """Writes and closes `content`. A name may occur twice only with identical content."""
        path = self._get_output_path(member_name)
        directory, basename = os.path.split(path)
        self._create_directories(directory, member_name)
        is_repeated = os.path.lexists(path)
        written_path = f"{path}.{os.urandom(6).hex()}" if is_repeated else path
        with content, open(written_path, "wb") as file:
            shutil.copyfileobj(content, file, COPY_BUFFER_BYTES)
        if is_repeated:
            has_same_case = basename in os.listdir(directory)
            if not (has_same_case and filecmp.cmp(path, written_path, shallow=False)):
                raise self._make_collision_error(member_name)
            os.remove(written_path)

    def _create_directories(self, directory: str, member_name: str) -> None:
        missing_directories = []
        while directory not in self._created_directories:
            missing_directories.append(directory)
            directory = os.path.dirname(directory)
        for path in reversed(missing_directories):
            try:
                os.mkdir(path)
            except FileExistsError:  # a file, or a directory whose name differs only in case
                raise self._make_collision_error(member_name) from None
            self._created_directories.add(path)

    def _copy_link_targets(self) -> None:
        """Replaces each symbolic link with a copy of its target, because Windows lets few users create links.

        A dangling or circular link becomes an empty file.
        """
        for link in self._links:
            if os.path.lexists(self._get_output_path(link.name)):
                raise self._make_collision_error(link.name)
            self._write_member(link.name, io.BytesIO())

        # All links are resolved before the first copy is written, so that no copy is mistaken for a member.
        targets = {self._get_output_path(link.name): link.target for link in self._links}
        resolver = _LinkResolver(self._directory, targets)
        real_paths: dict[str, str | None] = {}
        for link in self._links:
            try:
                for relative_path, real_path in resolver.walk_files(self._get_output_path(link.name)):
                    self._budget.reserve_bytes(os.path.getsize(real_path) if real_path else 0)
                    real_paths[f"{link.name}/{relative_path}"] = real_path
            except _LinkEscapeError:
                raise self._make_escape_error(link.name) from None

        for link in self._links:
            os.remove(self._get_output_path(link.name))
        for member_name, real_path in real_paths.items():
            self._write_member(member_name, open(real_path, "rb") if real_path else io.BytesIO())  # noqa: SIM115

    def _make_encoding_error(self, encoded_name: bytes) -> AmbiguousInputError:
        return AmbiguousInputError(
            f"{self._display_name} has a member name that is not valid {self._encoding}: {encoded_name!r}. "
            "Specify the code page that the archive was created with.",
            [
                Interpretation(language, ["--text-encoding", code_page])
                for language, code_page in _COMMON_CODE_PAGES.items()
            ],
            "unknown_text_encoding",
        )

    def _make_escape_error(self, member_name: str) -> TfshardError:
        return TfshardError(
            f"{self._display_name} contains {member_name!r}, which points outside the archive. "
            "Create the archive again without that member.",
            "member_outside_archive",
        )

    def _make_collision_error(self, member_name: str) -> TfshardError:
        return TfshardError(
            f"{self._display_name} contains {member_name!r} twice, or with another name that this file system treats "
            "as equal, so one member would be lost. Create the archive again with names that differ in more than case.",
            "member_name_collision",
        )


def _check_central_directory(path: str, members: list[zipfile.ZipInfo]) -> None:
    """Raises `BadZipFile` unless `members` are all the members of the zip file at `path`.

    `zipfile` accepts an incomplete central directory, and reads only the last of several concatenated archives.
    """
    tail = files.read_bytes(path, max(0, os.path.getsize(path) - _ZIP_TAIL_BYTES))
    end_offset = tail.rfind(b"PK\5\6")
    declared_count = int.from_bytes(tail[end_offset + 10 : end_offset + 12], "little")
    if declared_count == 0xFFFF:
        zip64_end_offset = tail.rfind(b"PK\6\6", 0, end_offset)
        if zip64_end_offset >= 0:
            declared_count = int.from_bytes(tail[zip64_end_offset + 32 : zip64_end_offset + 40], "little")
    # Some tools let the 16-bit count wrap around.
    if len(members) < declared_count or (len(members) - declared_count) % 0x10000:
        raise zipfile.BadZipFile(f"its central directory lists {len(members):,} of {declared_count:,} members")
    if min((member.header_offset for member in members), default=0) > 0:
        raise zipfile.BadZipFile("it has members that its central directory does not list")


class _StrictTarInfo(tarfile.TarInfo):
    """Raises `ReadError` for a damaged or missing header, which `tarfile` would treat as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the class is not public
                raise
            raise tarfile.ReadError(str(error)) from None


class _Link(NamedTuple):
    """A member that is a symbolic link."""

    name: str
    target: str


class _LinkedFile(NamedTuple):
    """A file that is reachable through a symbolic link."""

    relative_path: str  # below the link; empty if the link points to a file
    real_path: str | None  # None for a dangling or circular link


class _LinkEscapeError(Exception):
    """The target of a link is outside the archive."""


@dataclass(frozen=True)
class _LinkResolver:
    """Resolves the symbolic links of an extracted archive without creating them."""

    root: str  # the output directory, in which each link has an empty file as a placeholder
    targets: Mapping[str, str]  # by the path of the placeholder

    def walk_files(self, link_path: str) -> Iterator[_LinkedFile]:
        """Yields the file that the link points to, or every file below the directory that it points to."""
        stack: list[tuple[str, str, tuple[str, ...]]] = [("", link_path, ())]
        while stack:
            relative_path, path, followed_links = stack.pop()
            if path in self.targets:
                followed_links += (path,)
            real_path = self._resolve_path(path)
            if real_path is None or os.path.isfile(real_path):
                yield _LinkedFile(relative_path, real_path)
            elif os.path.isdir(real_path) and not any(files.is_within(link, real_path) for link in followed_links):
                for name in os.listdir(real_path):
                    stack.append((f"{relative_path}/{name}", os.path.join(real_path, name), followed_links))
            else:
                yield _LinkedFile(relative_path, None)

    def _resolve_path(self, path: str) -> str | None:
        """Returns `path` with all links resolved, or None after `_MAX_LINK_HOPS` links."""
        remaining_components: list[str] = []  # a stack: the next component is last
        hop_count = 0
        while path in self.targets or remaining_components:
            if path in self.targets:
                target = PureWindowsPath(self.targets[path])  # accepts both slashes and backslashes
                if target.anchor:
                    raise _LinkEscapeError
                hop_count += 1
                if hop_count > _MAX_LINK_HOPS:
                    return None
                path = os.path.dirname(path)
                remaining_components += reversed(target.parts)
            else:
                path = os.path.normpath(os.path.join(path, remaining_components.pop()))
                if not files.is_within(path, self.root):
                    raise _LinkEscapeError
        return path
