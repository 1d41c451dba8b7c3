"""Configures libvips. Import it from here."""

import logging

import pyvips as pyvips

# The operation cache would keep the pixels of the last 100 files, none of which is read twice.
pyvips.cache_set_max(0)
# Its warnings describe defects of files, which the checks report.
logging.getLogger("pyvips").setLevel(logging.ERROR)


def encode_grey_png(pixels: bytes, width: int) -> bytes:
    """Return a PNG image of `pixels`, which holds one byte for each."""
    return bytes(
        pyvips.Image.new_from_memory(pixels, width, len(pixels) // width, 1, "uchar").pngsave_buffer()
    )
