import io
import random
import struct
import zlib
from xml.etree import ElementTree

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from evolink_flows.report.export.iptc import can_tag_file, find_original_hash, tag_image

SHA256 = "ab" * 32
PACKET = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" label="kept"/></rdf:RDF></x:xmpmeta>'
)
SOURCE_TYPE = "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType"


def encode_image(image_format, mode="RGB", has_xmp=False, **options):
    if has_xmp:
        options |= {"xmp": PACKET.encode(), "pnginfo": PngInfo()}
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", PACKET, zip=True)
    image = Image.effect_noise((33, 17), 60).convert(mode)
    if mode == "RGBA":
        image.putalpha(100)
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("has_xmp", [False, True])
@pytest.mark.parametrize(
    ("image_format", "options"),
    [("PNG", {}), ("JPEG", {}), ("WEBP", {}), ("WEBP", {"mode": "RGBA", "lossless": True})],
)
def test_tag_keeps_pixels_and_metadata(image_format, options, has_xmp):
    original = encode_image(image_format, has_xmp=has_xmp, **options)
    tagged = tag_image(original, SHA256)
    image = Image.open(io.BytesIO(tagged))
    assert image.tobytes() == Image.open(io.BytesIO(original)).tobytes()
    elements = ElementTree.fromstring(image.info["xmp"]).iter()
    attributes = {name: value for element in elements for name, value in element.attrib.items()}
    assert attributes[SOURCE_TYPE].endswith("/digitalsourcetype/trainedAlgorithmicMedia")
    assert attributes.get("label") == ("kept" if has_xmp else None)
    assert find_original_hash(tagged) == SHA256
    assert tag_image(tagged, SHA256) == tagged


def test_c2pa_and_malformed_files_are_unchanged():
    png, jpeg, webp = map(encode_image, ("PNG", "JPEG", "WEBP"))
    box = b"jumdc2pa"
    webp_content = webp[8:] + b"C2PA" + struct.pack("<I", len(box)) + box
    for data in (
        png[:33]
        + struct.pack(">I", len(box))
        + b"caBX"
        + box
        + struct.pack(">I", zlib.crc32(b"caBX" + box))
        + png[33:],
        jpeg[:20] + b"\xff\xeb" + struct.pack(">H", len(box) + 2) + box + jpeg[20:],
        b"RIFF" + struct.pack("<I", len(webp_content)) + webp_content,
        png[:40],
        jpeg[:30],
        webp[:16],
        b"GIF89a",
    ):
        assert tag_image(data, SHA256) == data


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
def test_image_that_names_a_remote_c2pa_manifest_is_unchanged(image_format):
    link = 'xmlns:dcterms="http://purl.org/dc/terms/" dcterms:provenance="https://cdn.example/a.c2pa"'
    packet, metadata = PACKET.replace('label="kept"', link), PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", packet)
    original = encode_image(image_format, xmp=packet.encode(), pnginfo=metadata)
    assert tag_image(original, SHA256) == original


def test_animated_png_is_tagged():
    original = encode_image("PNG", save_all=True, append_images=[Image.new("RGB", (33, 17))])
    image = Image.open(io.BytesIO(tag_image(original, SHA256)))
    assert can_tag_file("media/a.apng")
    assert (image.n_frames, b"trainedAlgorithmicMedia" in image.info["xmp"]) == (2, True)


@pytest.mark.parametrize("has_xmp", [False, True])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
def test_mutated_image_is_tagged_or_unchanged(image_format, has_xmp):
    generator, original = random.Random(0), encode_image(image_format, has_xmp=has_xmp)
    for _ in range(100):
        mutated = bytearray(original[: generator.choice([generator.randrange(1, 200), len(original)])])
        mutated[generator.randrange(min(len(mutated), 60))] = generator.choice([0, 1, 127, 255])
        tagged = tag_image(bytes(mutated), SHA256)
        assert tagged == mutated or find_original_hash(tagged) == SHA256
