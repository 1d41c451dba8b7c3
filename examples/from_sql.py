"""A deployed flow that makes one photo for each product in a database, however many there are.

Deploy it with: prefect deploy examples/from_sql.py:product_photos --name catalogue --pool evolink
"""

import sqlite3
from contextlib import closing

from prefect import flow

from evolink_flows import bulk_generate


@flow
def product_photos(database: str, destination: str, credentials: str | None = None):
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        rows = connection.execute("SELECT sku AS id, name, colour FROM products ORDER BY sku").fetchall()

    # The rows are passed in memory, so Prefect's 512 KiB limit on parameters does not apply.
    # A subflow cannot be suspended: this process keeps running until the quote is approved or rejected.
    return bulk_generate(
        rows,
        destination,
        model="z-image-turbo",
        prompt="A studio photo of a {colour} {name}",
        max_failed="2%",
        credentials=credentials,
        return_state=True,  # this run then ends as that one does: Completed, Cancelled or Failed
    )
