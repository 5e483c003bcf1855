"""Fixtures that several folders of tests share."""

import json

import jsonschema
import pytest

from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer
from tests.support.puppet import Puppet


@pytest.fixture(scope="session")
def server():
    """SmolLM2 with its real weights."""
    with LiveServer(SMOL, "--max-context", 4096, "--cache-device", "512MiB", "--no-preheat") as live:
        yield live
        assert "Traceback" not in live.log


@pytest.fixture(scope="session")
def puppet(qwen_folder):
    """Qwen3's tokenizer and template."""
    with Puppet(qwen_folder, "--no-preheat", "--max-context", 2048) as live:
        yield live
        assert "Traceback" not in live.log


@pytest.fixture(scope="session")
def check(test_data):
    """Validates a document against one of the schemas in OpenAI's specification."""

    def allow_null(node):
        if isinstance(node, dict):
            node = {key: allow_null(value) for key, value in node.items()}
            return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node
        return list(map(allow_null, node)) if isinstance(node, list) else node

    components = allow_null(json.loads((test_data / "openai-openapi.json").read_text())["components"])

    def validate(name, document):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(document)

    return validate


@pytest.fixture
def salt(request):
    """A part of the cache that no other test has touched."""
    return request.node.nodeid[-200:]


@pytest.fixture
def anyio_backend():
    return "asyncio"
