"""Replace the credentials and endpoints in the environment, so that no test reaches a real account."""

import atexit
import shutil
import tempfile

UNREACHABLE_URL = "http://127.0.0.1:9"


def isolate_environment(environment):
    for name in list(environment):
        if name.startswith(("AWS_", "EVOLINK_", "MORPHIC_", "PREFECT_")):
            del environment[name]
    home = tempfile.mkdtemp(prefix="evolink-flows-tests-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    environment.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=UNREACHABLE_URL,
        EVOLINK_BASE_URL=UNREACHABLE_URL,
        EVOLINK_FILES_BASE_URL=UNREACHABLE_URL,
        EVOLINK_MCP_URL=f"{UNREACHABLE_URL}/mcp",
        EVOLINK_MCP_TOKEN_FILE=f"{home}/tokens.json",
        MORPHIC_BASE_URL=UNREACHABLE_URL,
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
        DO_NOT_TRACK="1",
    )
