"""Add the IPTC digital source type to an image's XMP packet. The image data is copied unchanged."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from evolink_flows.media import get_extension, read_media

_SOURCE_TYPE = b"http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
_DESCRIPTION = (
    b'<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"'
    b' Iptc4xmpExt:DigitalSourceType="%s"/>' % _SOURCE_TYPE
)
_RDF_END = b"</rdf:RDF>"
_EMPTY_PACKET = (
    b'<?xpacket begin="\xef\xbb\xbf" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
)
_ORIGINAL_HASH = re.compile(rb"<!--evolink-flows original sha256 ([0-9a-f]{64})-->")
_PROVENANCE_PROPERTY = re.compile(rb":provenance\b")
"""`dcterms:provenance`, under any prefix."""
_PNG_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
_JPEG_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"
_JPEG_APP0, _JPEG_APP1, _JPEG_APP11, _JPEG_START_OF_SCAN = 0xE0, 0xE1, 0xEB, 0xDA
_WEBP_XMP_FLAG, _WEBP_ALPHA_FLAG = 0x04, 0x10


def can_tag_file(path: str) -> bool:
    return get_extension(path) in ("png", "apng", "jpg", "jpeg", "webp")


def tag_image(data: bytes, sha256: str) -> bytes:
    """Return `data` with the tag, and with its own `sha256` in a comment for `trace`.

    An image is returned unchanged if it has or names a C2PA manifest, has a source type, or cannot be parsed.
    """
    try:
        if data.startswith(b"\x89PNG"):
            return _tag_png(data, sha256)
        if data.startswith(b"\xff\xd8"):
            return _tag_jpeg(data, sha256)
        if data[8:12] == b"WEBP":
            return _tag_webp(data, sha256)
    except struct.error, zlib.error, ValueError, OSError:
        pass
    return data


def find_original_hash(data: bytes) -> str | None:
    """Return the `sha256` that `tag_image` recorded in `data`."""
    match = _ORIGINAL_HASH.search(data)
    return match[1].decode() if match else None


def _extend_packet(packet: bytes, sha256: str) -> bytes:
    if _PROVENANCE_PROPERTY.search(packet):
        raise ValueError("The XMP packet names a C2PA manifest, whose hash any change would invalidate.")
    if b"DigitalSourceType" in packet or _RDF_END not in packet:
        raise ValueError("The XMP packet already has a source type, or cannot be extended.")
    comment = b"<!--evolink-flows original sha256 %s-->" % sha256.encode()
    return packet.replace(_RDF_END, comment + _DESCRIPTION + _RDF_END, 1)


def _tag_png(data: bytes, sha256: str) -> bytes:
    offset = 8
    start = end = offset + 25  # after IHDR
    packet, kind = _EMPTY_PACKET, b""
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, offset)
        if kind == b"caBX":
            return data
        if kind == b"iTXt" and data.startswith(_PNG_XMP_KEYWORD, offset + 8):
            start, end = offset, offset + 12 + size
            fields = data[offset + 8 + len(_PNG_XMP_KEYWORD) : end - 4]
            _, _, packet = fields[2:].split(b"\0", 2)
            packet = zlib.decompressobj().decompress(packet, 2**24) if fields[0] else packet
        offset += 12 + size
    chunk = b"iTXt" + _PNG_XMP_KEYWORD + bytes(4) + _extend_packet(packet, sha256)
    return (
        data[:start]
        + struct.pack(">I", len(chunk) - 4)
        + chunk
        + struct.pack(">I", zlib.crc32(chunk))
        + data[end:]
    )


def _tag_jpeg(data: bytes, sha256: str) -> bytes:
    start = end = 2
    packet = None
    for marker, offset, body in _iter_jpeg_segments(data):
        if marker == _JPEG_APP11 and b"c2pa" in body:
            return data
        if marker == _JPEG_APP1 and body.startswith(_JPEG_XMP_HEADER):
            start, end, packet = offset, offset + 4 + len(body), body.removeprefix(_JPEG_XMP_HEADER)
        elif marker in (_JPEG_APP0, _JPEG_APP1) and packet is None and offset == end:
            start = end = offset + 4 + len(body)  # JFIF and Exif segments must stay first
    body = _JPEG_XMP_HEADER + _extend_packet(packet or _EMPTY_PACKET, sha256)
    return data[:start] + struct.pack(">BBH", 0xFF, _JPEG_APP1, len(body) + 2) + body + data[end:]


def _iter_jpeg_segments(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the marker, offset and body of each segment before the first scan."""
    offset = 2
    while True:
        prefix, marker, size = struct.unpack_from(">BBH", data, offset)
        if prefix != 0xFF:
            raise ValueError(f"No JPEG marker at offset {offset}.")
        if marker == _JPEG_START_OF_SCAN:
            return
        if marker == 0xFF:  # a fill byte
            offset += 1
        else:
            yield marker, offset, data[offset + 4 : offset + 2 + size]
            offset += 2 + size


def _tag_webp(data: bytes, sha256: str) -> bytes:
    chunks, offset, packet = [], 12, _EMPTY_PACKET
    while offset < 8 + int.from_bytes(data[4:8], "little"):
        kind, size = struct.unpack_from("<4sI", data, offset)
        body = data[offset + 8 : offset + 8 + size]
        if kind == b"C2PA":
            return data
        if kind == b"XMP ":
            packet = body
        else:
            chunks.append((kind, body))
        offset += 8 + size + size % 2
    if chunks and chunks[0][0] == b"VP8X":
        header = chunks.pop(0)[1]
    else:
        # Only the extended format can hold metadata.
        info = read_media(io.BytesIO(data), decode=False)
        if not (info.width and info.height):
            raise ValueError("The WebP header is invalid.")
        header = struct.pack("<I", _WEBP_ALPHA_FLAG if info.has_transparency else 0)
        header += b"".join((side - 1).to_bytes(3, "little") for side in (info.width, info.height))
    header = bytes([struct.unpack_from("B", header)[0] | _WEBP_XMP_FLAG]) + header[1:]
    chunks = [(b"VP8X", header), *chunks, (b"XMP ", _extend_packet(packet, sha256))]
    content = b"".join(
        struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2) for kind, body in chunks
    )
    return b"RIFF" + struct.pack("<I", len(content) + 4) + b"WEBP" + content
