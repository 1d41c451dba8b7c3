"""Write every report of a destination in one pass over its results."""

from collections.abc import Iterable

from evolink_flows.core.result import Result
from evolink_flows.report.gallery import GalleryWriter
from evolink_flows.report.results import open_result_files
from evolink_flows.storage import Store


def write_reports(store: Store, results: Iterable[Result]) -> None:
    """Replace `results.jsonl`, `results.csv`, `failed.csv` and the gallery. Blocks.

    `results` is iterated once. It must be in table order, with a row's generations adjacent.
    """
    gallery = GalleryWriter(store)
    with open_result_files(store) as result_files:
        for result in results:
            result_files.add_result(result)
            gallery.add_result(result)
        result_files.write_files()
    gallery.write_page()
