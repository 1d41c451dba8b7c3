"""deploy_flow.py POOL: deploy `bulk_generate` to a process work pool, and print the deployment's id."""

import sys
from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate

from evolink_flows import bulk_generate


def main(pool: str) -> None:
    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name=pool, type="process"), overwrite=True)
    deployment: Any = bulk_generate.to_deployment("benchmark", work_pool_name=pool)
    print(deployment.apply())


if __name__ == "__main__":
    main(*sys.argv[1:])
