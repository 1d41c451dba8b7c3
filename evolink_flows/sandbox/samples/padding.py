"""Pad a file to a given size with blocks that readers of its format skip."""

import random
from collections.abc import Callable
from functools import cache, lru_cache

_MAX_BLOCK_BYTES = 2**20

type BlockEncoder = Callable[[bytes], bytes]


def build_padding(size: int, encode: BlockEncoder, block_size: int = _MAX_BLOCK_BYTES) -> list[bytes]:
    """Return blocks that total `size` bytes, or none if an empty block would exceed `size`."""
    overhead = len(encode(b""))
    if size < overhead:
        return []
    block_count, remainder = divmod(size - overhead, block_size)
    full_blocks = [_build_block(block_size - overhead, encode) for _ in range(block_count)]
    if remainder + overhead > block_size:
        return [*full_blocks, _build_block(remainder - overhead, encode), _build_block(0, encode)]
    return [*full_blocks, _build_block(remainder, encode)]


@lru_cache(maxsize=128)
def _build_block(length: int, encode: BlockEncoder) -> bytes:
    return encode(_generate_noise()[:length])


@cache
def _generate_noise() -> bytes:
    # Noise is incompressible like real media, so a store that compresses gains nothing.
    return random.Random(0).randbytes(_MAX_BLOCK_BYTES)
