"""Two jobs in a row: make an image for each row, then a video from each image. Each has its own approval.

Usage: python examples/images_to_videos.py rows.csv s3://bucket/prefix
"""

import sys

from prefect import flow

from evolink_flows import bulk_generate


@flow
def images_to_videos(manifest: str, destination: str, auto_approve_usd: float | None = None):
    bulk_generate(manifest, f"{destination}/images", model="z-image-turbo", auto_approve_usd=auto_approve_usd)
    # Each stored row of results.csv becomes a row with the same id, and its file as the reference.
    return bulk_generate(
        f"{destination}/images/results.csv",
        f"{destination}/videos",
        model="wan3.0-reference-video",
        prompt="Slowly orbit: {prompt}",
        defaults={"duration": 4, "quality": "480p"},
        auto_approve_usd=auto_approve_usd,
    )


if __name__ == "__main__":
    images_to_videos(*sys.argv[1:3])
