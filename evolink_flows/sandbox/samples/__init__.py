"""Valid image, video and audio files, built on demand from a small specification."""

import zlib
from dataclasses import dataclass, field

from .measurement import measure_dimensions, measure_duration
from .mp4 import build_mp4
from .photo import build_photo
from .png import build_png
from .scene import Dimensions, Scene
from .wav import build_wav

__all__ = ["DEFAULT_DIMENSIONS", "Dimensions", "Sample", "measure_dimensions", "measure_duration"]

DEFAULT_DIMENSIONS = {"image": (256, 256), "video": (192, 108)}
_FORMATS = {"image": ("png", "image/png"), "video": ("mp4", "video/mp4"), "audio": ("wav", "audio/wav")}


@dataclass(frozen=True, slots=True)
class Sample:
    """The specification of one file. `prompt` and `variant` select its content; `label` makes it unique."""

    kind: str
    prompt: str
    variant: int = 0
    label: str = ""
    seconds: float = 2
    size: int = 0
    """The size in bytes to pad a smaller file to."""
    dimensions: Dimensions | None = None
    """Width and height, both even for a video. None selects `DEFAULT_DIMENSIONS`."""
    photo_format: str = ""
    """`png` or `jpeg` for an image with a photograph's detail and file size."""
    is_blank: bool = False
    is_undecodable: bool = False
    content: bytes | None = field(default=None, repr=False)
    """Served as it is, in place of a generated file."""

    @property
    def extension(self) -> str:
        return "jpg" if self.photo_format == "jpeg" else _FORMATS[self.kind][0]

    @property
    def content_type(self) -> str:
        return "image/jpeg" if self.photo_format == "jpeg" else _FORMATS[self.kind][1]

    def build_chunks(self) -> list[bytes]:
        """Return the file's bytes in order. Padding repeats one shared chunk, so it takes little memory."""
        if self.content is not None:
            return [self.content]
        seed = zlib.crc32(f"{self.prompt}{self.variant}".encode(errors="replace"))
        label = self.label.encode()
        if self.kind == "audio":
            return build_wav(
                seed,
                label,
                self.size,
                self.seconds,
                is_silent=self.is_blank,
                is_undecodable=self.is_undecodable,
            )
        dimensions = self.dimensions or DEFAULT_DIMENSIONS[self.kind]
        if self.photo_format:
            return build_photo(seed, label, self.size, dimensions, self.photo_format)
        scene = Scene.from_seed(seed, label, dimensions, is_blank=self.is_blank)
        if self.kind == "video":
            return build_mp4(scene, label, self.size, self.seconds, is_undecodable=self.is_undecodable)
        return build_png(scene, label, self.size, is_undecodable=self.is_undecodable)
