import io
import wave

import openpyxl
from openpyxl.cell import Cell
from PIL import Image

from evolink_flows.manifest import ManifestOptions, load_manifest
from evolink_flows.providers import get_vendor
from tests.support.media import encode_video


def load_source(source, vendor="evolink", **options):
    return load_manifest(source, ManifestOptions(**options), vendor=get_vendor(vendor))


def load_rows(source, vendor="evolink", **options):
    manifest = load_source(source, vendor, **options)
    assert list(manifest.issues) == []
    return list(manifest.rows)


def list_issue_messages(source, **options):
    return [str(issue) for issue in load_source(source, **options).issues]


def write_file(directory, content, name="rows.csv"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def make_png(color="red"):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), color).save(file, "PNG")
    return file.getvalue()


def make_wav(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(int(8000 * seconds)))
    return file.getvalue()


def make_mp4(seconds):
    return encode_video(duration_seconds=seconds)


def make_workbook(*sheets, merge=None):
    """Return an xlsx file. A cell given as `(value, format_code)` has that number format."""
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Tab {number + 1}")
        for cells in rows:
            sheet.append(cells if isinstance(cells, dict) else [make_cell(sheet, cell) for cell in cells])
    if merge:
        sheet.merge_cells(merge)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def make_cell(sheet, content):
    if not isinstance(content, tuple):
        return content
    cell = Cell(sheet, value=content[0])
    cell.number_format = content[1]
    return cell
