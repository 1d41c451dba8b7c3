"""From a DuckDB query to a photo and a clip of each product in a shop's bucket, and the cost of each campaign."""

import duckdb
from prefect import flow

from evolink_flows import bulk_generate, costs, export_task

PIPELINE = {
    "id": "{sku}",
    "steps": {
        "photo": {
            "model": "z-image-turbo",
            "input": {"prompt": "A studio photo of a {name}"},
            "candidates": 2,
            "select": "first",
        },
        "clip": {
            "model": "wan3.0-reference-video",
            "input": {"prompt": "Slowly orbit the {name}", "image_urls": "{steps.photo.file}", "duration": 5},
        },
    },
}


@flow
def publish_catalogue(
    database: str, destination: str, shop: str, auto_approve_usd: float = 5, credentials: str | None = None
):
    with duckdb.connect(database, read_only=True) as connection:
        products = connection.sql("SELECT sku, name, campaign FROM products WHERE is_listed ORDER BY sku")
        bulk_generate(
            products,
            destination,
            pipeline=PIPELINE,
            auto_approve_usd=auto_approve_usd,
            credentials=credentials,
        )

    # Each SKU gets its selected photo and its clip, such as 007.png and 007.mp4.
    export_task(destination, shop, name="{meta.sku}.{ext}", iptc=True, metadata=["prompt", "meta.sku"])
    return costs(destination, by="meta.campaign").to_records()
