"""`index.html`, a page for comparing and reviewing results, and the server that saves its verdicts."""

from evolink_flows.report.gallery.review import ReviewBackend
from evolink_flows.report.gallery.server import serve_gallery
from evolink_flows.report.gallery.writer import GalleryWriter, write_gallery

__all__ = ["GalleryWriter", "ReviewBackend", "serve_gallery", "write_gallery"]
