"""Copy a local file or S3 object to a temporary file, and decode it as a stream of text."""

import codecs
import io
import re
import tempfile
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import IO

from evolink_flows.core.errors import InputError, StorageError
from evolink_flows.core.spool import build_temporary_file_error
from evolink_flows.core.text import sanitize_line, strip_url_credentials
from evolink_flows.manifest import table
from evolink_flows.manifest.table import build_file_error
from evolink_flows.storage import AwsSettings, resolve_object_url

CHUNK_BYTES = 256 * 1024

_ENCODINGS = ("utf_8", "utf_16", "utf_32", "cp1252")
"""In order of precedence. UTF-16 and UTF-32 require a byte-order mark."""
_MOJIBAKE = re.compile(r"[¡-ÿ]{4}|\b[À-ÿ]{3}\b|Ã[\xa0-¿]|â€.|[A-Za-z]{2}[³¹¿Ÿ][a-z]")
"""Matches other encodings and corrupt UTF-8 decoded as Windows-1252, which accepts nearly every byte."""
_ENCODING_ADVICE = "Save it as CSV UTF-8."


class SourceFile:
    """A seekable copy of a file, which stays constant across passes. Deleted when garbage-collected."""

    def __init__(self, path: str, aws: AwsSettings | None = None) -> None:
        self.name = sanitize_line(strip_url_credentials(path)).encode(errors="replace").decode()
        """The path without credentials, for messages."""
        if re.match(r"(?!s3:)[a-z][a-z0-9+]+://", path, re.IGNORECASE):
            raise build_file_error(
                self.name, "Only local files and s3:// objects are read. Download it first."
            )
        self.file: IO[bytes] = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.size = self.newline_count = 0
        store, key = resolve_object_url(path, aws)
        try:
            for chunk in store.stream(key):
                self.size += len(chunk)
                if self.size > table.MAX_FILE_BYTES:
                    raise table.build_size_limit_error(self.name)
                self.newline_count += chunk.count(b"\n")
                self.file.write(chunk)
            self.file.flush()
        except StorageError as error:
            raise InputError(str(error)) from error
        except OSError as error:
            raise build_temporary_file_error(error) from error

    def read_range(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)


class TextFile:
    """The text of a `SourceFile`, with newlines normalized so that row identity is platform-independent."""

    def __init__(self, source: SourceFile) -> None:
        self.name = source.name
        self._source = source
        self._encoding = _detect_encoding(source)
        self.may_exceed_row_limit = source.newline_count > table.MAX_ROWS + table.HEADER_SEARCH_ROWS
        self.head = next(self.iter_chunks(), "")
        """The first chunk, for format detection."""

    def read(self) -> str:
        return "".join(self.iter_chunks())

    def iter_lines(self) -> Iterator[str]:
        """Iterate from the start of the file. Each line includes its newline."""
        return chain.from_iterable(map(io.StringIO, self._iter_whole_lines()))

    def iter_chunks(self) -> Iterator[str]:
        """Iterate from the start of the file. A chunk ends at a newline if it contains one."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._encoding)(), translate=True)
        line, remainder, has_code_fence = 1, "", False
        for offset in range(0, self._source.size, CHUNK_BYTES):
            is_last = offset + CHUNK_BYTES >= self._source.size
            try:
                text = remainder + decoder.decode(self._source.read_range(offset, CHUNK_BYTES), is_last)
            except UnicodeError as error:
                message = f"It is corrupt or mixes text encodings. {_ENCODING_ADVICE}"
                raise build_file_error(self.name, message) from error
            if offset == 0:
                text = text.lstrip("\ufeff")
                if has_code_fence := text.startswith("```"):  # Markdown. The newline keeps line numbers.
                    text = text[text.find("\n") :]
            if is_last:
                text = text.removesuffix("\x1a")
                text = text.rstrip().removesuffix("```") if has_code_fence else text
            elif end := text.rfind("\n") + 1:
                text, remainder = text[:end], text[end:]
            else:
                remainder = ""
            self._validate_chunk(text, line)
            line += text.count("\n")
            yield text

    def _iter_whole_lines(self) -> Iterator[str]:
        line, parts, length = 1, [], 0
        for chunk in self.iter_chunks():
            parts.append(chunk)
            if chunk.endswith("\n"):
                yield "".join(parts)
                line, parts, length = line + chunk.count("\n"), [], 0
            elif (length := length + len(chunk)) > table.MAX_ROW_CHARACTERS:
                raise table.build_row_length_error(self.name, line)
        yield "".join(parts)

    def _validate_chunk(self, text: str, first_line: int) -> None:
        if (index := text.find("\0")) >= 0:
            cause = "It contains a NUL byte, so it is compressed, corrupt or not text."
        elif self._encoding == "cp1252" and (match := _MOJIBAKE.search(text)):
            index, cause = match.start(), f"The text {match[0]!r} is in an unsupported encoding."
        else:
            return
        raise build_file_error(
            self.name, f"{cause} {_ENCODING_ADVICE}", first_line + text.count("\n", 0, index)
        )


def _detect_encoding(source: SourceFile) -> str:
    from charset_normalizer import from_bytes

    sample = _read_non_ascii_sample(source)
    matches = from_bytes(
        sample, cp_isolation=list(_ENCODINGS), threshold=float("inf"), preemptive_behaviour=False
    )
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)
    if encoding is None:
        message = f"It is not a workbook, Parquet or text in a supported encoding. {_ENCODING_ADVICE}"
        raise build_file_error(source.name, message)
    return encoding


def _read_non_ascii_sample(source: SourceFile) -> bytes:
    """Return the first chunk that is not ASCII, extended so that it does not end inside a character."""
    for offset in range(0, source.size, CHUNK_BYTES):
        if not (chunk := source.read_range(offset, CHUNK_BYTES)).isascii():
            following = source.read_range(offset + CHUNK_BYTES, CHUNK_BYTES)
            # No character starts with a UTF-8 continuation byte or a low surrogate of either byte order.
            boundary = re.match(rb"(?s)(?:.{4})*?(?=[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf])", following)
            return chunk + (boundary[0] if boundary else following)
    return b""
