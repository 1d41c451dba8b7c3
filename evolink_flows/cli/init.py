"""`init`: writes the deployments into a user's own project."""

import json
from importlib import resources
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from evolink_flows.cli.output import print_message
from evolink_flows.core.errors import InputError

FILES = ("prefect.yaml", "deployments/flows.py", "deployments/rows.csv")
_EXAMPLE_DESTINATION = '"s3://your-bucket/evolink"'
_EXAMPLE_MANIFEST = '"deployments/rows.csv"'


def init_project(
    directory: Annotated[
        Path, Parameter(name="FOLDER", help="Your project; by default the current directory.")
    ] = Path(),
    /,
    *,
    manifest: Annotated[
        str | None, Parameter(help="The manifest for the nightly run.", metavar="FILE")
    ] = None,
    to: Annotated[str | None, Parameter(help="The destination.", metavar="DEST")] = None,
) -> None:
    """Write prefect.yaml and deployments/: on demand, nightly, and an hourly collector."""
    contents = {name: (resources.files(__package__) / "project" / name).read_text("utf-8") for name in FILES}
    for example, value in ((_EXAMPLE_DESTINATION, to), (_EXAMPLE_MANIFEST, manifest)):
        if value:
            contents["prefect.yaml"] = contents["prefect.yaml"].replace(
                example, json.dumps(value, ensure_ascii=False)
            )
    try:
        conflicting_names = [
            name
            for name, text in contents.items()
            if (directory / name).exists() and (directory / name).read_bytes() != text.encode()
        ]
        if conflicting_names:
            raise InputError(
                f"{directory / conflicting_names[0]} already exists, so nothing was written. "
                "Run `evolink-flows init` in an empty directory, and copy over what you need."
            )
        for name, text in contents.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from error
    print_message(f"Wrote {', '.join(FILES)}.", "bold")
    print_message(
        f"{'' if to else 'Put your destination in prefect.yaml. '}Then, with EVOLINK_API_KEY set for the worker:\n"
        "  prefect work-pool create evolink --type process\n"
        "  prefect deploy --all\n"
        "  prefect worker start --pool evolink"
    )
