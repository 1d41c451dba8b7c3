"""Arguments that several commands share."""

from typing import Annotated

from cyclopts import Parameter, validators

from evolink_flows.providers import ProviderName

Manifest = Annotated[str, Parameter(help="CSV, TSV, xlsx, JSON, JSON Lines or Parquet; local or s3://.")]
Dest = Annotated[str, Parameter(help="s3://bucket/prefix or a directory.", metavar="DEST")]
Json = Annotated[bool, Parameter(help="Print one JSON document; all else goes to standard error.")]
Provider = Annotated[ProviderName, Parameter(help="The service to use.", metavar="NAME", show_default=True)]
RowsProvider = Annotated[
    ProviderName | None, Parameter(help="By default, the one each result was bought from.", metavar="NAME")
]
Amount = Annotated[str | None, Parameter(metavar="USD")]
File = Annotated[str | None, Parameter(metavar="FILE")]
Port = Annotated[int, Parameter(metavar="PORT", validator=validators.Number(gte=0, lte=65535))]
MaxFailed = Annotated[
    str, Parameter(help="Unpaid failures that still count as success: 20, or 2%.", metavar="N")
]
