"""Keeps requests to Prefect's temporary server away from the environment's proxy."""

import os
import urllib.request

_HOST = "127.0.0.1"


def exclude_loopback_from_proxy() -> None:
    """Prefect's HTTP and WebSocket clients send loopback requests to a proxy unless `no_proxy` lists the host."""
    proxies = urllib.request.getproxies_environment()
    hosts = [host for host in proxies.pop("no", "").replace(" ", "").split(",") if host]
    if proxies and _HOST not in hosts and "*" not in hosts:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*hosts, _HOST])
