import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this as its kernels are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

from preheat_model.checkpoint import Checkpoint
from tests.support import checkpoints
from tests.support.live import require
from tests.support.storage import Postgres, Store, find_programs

pytest_plugins = ["tests.support.servers"]

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("PREHEAT_TEST_DATA"):
        pytest.skip("PREHEAT_TEST_DATA does not name the folder of tokenizers, templates and prompts")
    return Path(os.environ["PREHEAT_TEST_DATA"])


@pytest.fixture(scope="session")
def smol_folder():
    """Real weights, from the hub."""
    return Checkpoint.fetch(checkpoints.SMOL).folder


@pytest.fixture(scope="session")
def qwen_folder(test_data, tmp_path_factory):
    """Qwen3's real tokenizer, template and sampling defaults, around a tiny random model."""
    return checkpoints.save_tiny_qwen3(test_data / "qwen3-0.6b", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def tiny_folder(smol_folder, tmp_path_factory):
    """SmolLM2's tokenizer and template, around a random model that answers in no time."""
    return checkpoints.save_tiny_smol(smol_folder, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def postgres():
    require(find_programs(), "PostgreSQL's initdb")
    with Postgres() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """An empty data folder and database."""
    is_remote = request.param == "postgresql"
    return Store(tmp_path / "data", request.getfixturevalue("postgres").new_database() if is_remote else None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
