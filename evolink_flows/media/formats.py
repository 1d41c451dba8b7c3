"""The known file formats. A file's content decides its format, because names and servers mislabel it."""

import re
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from evolink_flows.core.row import Kind

HEAD_BYTES = 4096

_KINDS: frozendict[str, Kind] = frozendict(image="image", video="video", audio="audio")


class FileFormat(NamedTuple):
    extension: str
    media_type: str
    signature: bytes = b""
    """A pattern for the file's first bytes. Empty if its streams or its text decide the format."""
    demuxer: str | None = None
    """FFmpeg's name for the container of a video or audio file."""

    @property
    def kind(self) -> Kind | None:
        return _KINDS.get(self.media_type.partition("/")[0])


FORMATS = frozendict(
    (file_format.extension, file_format)
    for file_format in [
        FileFormat("png", "image/png", rb"\x89PNG"),
        FileFormat("apng", "image/apng"),
        FileFormat("jpg", "image/jpeg", rb"\xff\xd8\xff"),
        FileFormat("webp", "image/webp", rb"RIFF....WEBP"),
        FileFormat("gif", "image/gif", rb"GIF8[79]a"),
        FileFormat("avif", "image/avif", rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}avi[fs])"),
        FileFormat("heic", "image/heic", rb"....ftyp(?:he[iv][cxms]|m[is]f1)"),
        FileFormat("tif", "image/tiff", rb"II[*+]\0|MM\0[*+]"),
        FileFormat("bmp", "image/bmp", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0"),
        FileFormat("jpx", "image/jpx", rb"\0\0\0\x0cjP  "),
        FileFormat("jxl", "image/jxl", rb"\0\0\0\x0cJXL |\xff\x0a"),
        FileFormat("psd", "image/vnd.adobe.photoshop", rb"8BPS\0"),
        FileFormat("svg", "image/svg+xml"),
        FileFormat("mov", "video/quicktime", rb"....ftypqt  |\0...(?:moov|mdat|wide)", "mov"),
        FileFormat("m4v", "video/x-m4v", rb"....ftypM4V", "mov"),
        FileFormat("3gp", "video/3gpp", rb"....ftyp3g", "mov"),
        FileFormat("mp4", "video/mp4", rb"\0...ftyp", "mov"),
        FileFormat("m4a", "audio/mp4", demuxer="mov"),
        FileFormat("webm", "video/webm", rb"\x1a\x45\xdf\xa3.{,40}webm", "matroska"),
        FileFormat("weba", "audio/webm", demuxer="matroska"),
        FileFormat("mkv", "video/x-matroska", rb"\x1a\x45\xdf\xa3", "matroska"),
        FileFormat("mka", "audio/x-matroska", demuxer="matroska"),
        FileFormat("ogv", "video/ogg", rb"OggS\0.{23,200}\x80theora", "ogg"),
        FileFormat("ogg", "audio/ogg", rb"OggS\0", "ogg"),
        FileFormat("wmv", "video/x-ms-wmv", rb"\x30\x26\xb2\x75\x8e\x66", "asf"),
        FileFormat("wma", "audio/x-ms-wma", demuxer="asf"),
        FileFormat("avi", "video/x-msvideo", rb"RIFF....AVI ", "avi"),
        FileFormat("flv", "video/x-flv", rb"FLV\x01", "flv"),
        FileFormat("mpg", "video/mpeg", rb"\0\0\x01\xba", "mpeg"),
        FileFormat("ts", "video/mp2t", rb"G[\x00-\x1f\x40-\x5f].{186}(?:G.{187}){2}", "mpegts"),
        FileFormat("tsa", "audio/mp2t", demuxer="mpegts"),
        FileFormat("wav", "audio/x-wav", rb"(?:RIFF|RF64)....WAVE", "wav"),
        FileFormat("aiff", "audio/x-aiff", rb"FORM....AIF[FC]", "aiff"),
        FileFormat("flac", "audio/x-flac", rb"fLaC", "flac"),
        FileFormat("amr", "audio/amr", rb"#!AMR", "amr"),
        FileFormat("aac", "audio/aac", rb"\xff[\xf0\xf1\xf8\xf9]", "aac"),
        FileFormat("mp3", "audio/mpeg", rb"\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", "mp3"),
        FileFormat("midi", "audio/midi", rb"MThd\0"),
        FileFormat("pcm", "audio/pcm"),
        FileFormat("srt", "application/x-subrip"),
        FileFormat("vtt", "text/vtt"),
        FileFormat("lrc", "text/plain"),
        FileFormat("txt", "text/plain"),
        FileFormat("json", "application/json"),
        FileFormat("jsonl", "application/jsonl"),
        FileFormat("zip", "application/zip", rb"PK\x03\x04"),
        FileFormat("pdf", "application/pdf", rb"%PDF-"),
        FileFormat("bin", "application/octet-stream"),
    ]
)
_SYNONYMS = frozendict(jpeg="jpg", tiff="tif", opus="ogg", heif="heic", mid="midi")
MEDIA_EXTENSIONS = frozenset([*_SYNONYMS, *(name for name, item in FORMATS.items() if item.kind)]) - {
    "ts",
    "tsa",
}
"""Of images, video and audio. These turn a cell's text into a path, so an addition can change row hashes."""
TEXT_EXTENSIONS = frozenset(["srt", "vtt", "lrc", "txt", "json", "jsonl"])

_SIGNED_FORMATS = [file_format for file_format in FORMATS.values() if file_format.signature]
_SIGNATURES = re.compile(b"|".join(b"(%s)" % item.signature for item in _SIGNED_FORMATS), re.DOTALL)
_PADDED_MP3 = re.compile(rb"\0+(?:ID3[\x02-\x04]|%s)" % FORMATS["mp3"].signature)
_SHORT_SIGNATURE_EXTENSIONS = ("aac", "mp3", "jxl", "jpg", "mpg", "tif", "ts")
"""Raw samples can start with the signature of one of these."""


def get_extension(path: str) -> str:
    """Return the extension of the object key `path`, without the dot."""
    return PurePosixPath(path).suffix.removeprefix(".").lower()


def get_media_kind(extension: str) -> Kind | None:
    return _get_format(extension).kind


def get_media_type(extension: str) -> str:
    return _get_format(extension).media_type


def _get_format(extension: str) -> FileFormat:
    return FORMATS.get(_SYNONYMS.get(extension, extension), FORMATS["bin"])


def detect_binary_format(file: IO[bytes], head: bytes, *, may_be_raw: bool) -> FileFormat | None:
    """Return the format that has the signature of `file`, whose first bytes are `head`."""
    if re.match(rb"ID3[\x02-\x04]", head):
        # The tag can precede any audio format. Its size has 7 bits in each byte.
        file.seek(10 + sum(byte << 7 * index for index, byte in enumerate(reversed(head[6:10]))))
        tagged_format = _match_signature(file.read(16))
        return tagged_format if tagged_format and tagged_format.kind == "audio" else FORMATS["mp3"]
    file_format = _match_signature(head)
    if file_format is None and _PADDED_MP3.match(head):
        file_format = FORMATS["mp3"]
    if file_format is FORMATS["png"] and b"acTL" in head.partition(b"IDAT")[0]:
        return FORMATS["apng"]
    if may_be_raw and file_format and file_format.extension in _SHORT_SIGNATURE_EXTENSIONS:
        return None
    return file_format


def _match_signature(head: bytes) -> FileFormat | None:
    match = _SIGNATURES.match(head)
    return _SIGNED_FORMATS[match.lastindex - 1] if match and match.lastindex else None
