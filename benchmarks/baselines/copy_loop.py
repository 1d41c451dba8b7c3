"""copy_loop.py SOURCE_BUCKET TARGET_BUCKET: copy each result under its id, with one `copy_object` at a time."""

import json
import sys

import boto3


def main(source_bucket: str, target_bucket: str) -> None:
    s3 = boto3.client("s3")
    for line in s3.get_object(Bucket=source_bucket, Key="results.jsonl")["Body"].iter_lines():
        result = json.loads(line)
        source = {"Bucket": source_bucket, "Key": result["files"][0]["path"]}
        s3.copy_object(Bucket=target_bucket, Key=f"{result['id']}.png", CopySource=source)


if __name__ == "__main__":
    main(*sys.argv[1:])
