"""Makes an image that no service has seen before."""

import secrets

lazy from evolink_flows.media.vips import pyvips


def create_noise_png(edge_pixels: int) -> bytes:
    pixels = secrets.token_bytes(edge_pixels**2)
    content: bytes = pyvips.Image.new_from_memory(
        pixels, edge_pixels, edge_pixels, 1, "uchar"
    ).pngsave_buffer()
    return content
