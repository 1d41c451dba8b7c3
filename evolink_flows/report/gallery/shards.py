"""The files that hold the results after the page's own.

A shard is a script, because a page that is opened as a file can load scripts but cannot fetch data.
"""

import base64
import gzip
import hashlib
import re

SHARD_PREFIX = "gallery/"
SHARD_KEY_PATTERN = re.compile(r"gallery/\d{5}\.js")
SHARD_MEDIA_TYPE = "text/javascript"


def build_shard_key(shard_number: int) -> str:
    """Shard 0 is embedded in the page, so `shard_number` starts at 1."""
    return f"{SHARD_PREFIX}{shard_number:05}.js"


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def encode_shard(records_json: bytes, digest: str) -> bytes:
    payload = base64.b64encode(gzip.compress(records_json, compresslevel=3, mtime=0))
    return b'receiveGalleryShard("%b","%b");\n' % (digest.encode(), payload)


def decode_shard(shard: bytes) -> bytes:
    """Return the JSON array of records in `shard`."""
    return gzip.decompress(base64.b64decode(shard.split(b'"')[3]))
