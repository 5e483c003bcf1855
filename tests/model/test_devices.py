"""GPUs that cannot be used, or not fully. Torch's and the driver's answers are made up, since CI has no card."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from preheat_model import host
from preheat_model.backends import devices, reference
from preheat_model.backends.choose import choose_backend
from preheat_model.batch import Chunk
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from tests.support.checkpoints import TINY, load_decoder, random_model, run

MODEL = read_spec(TINY | {"model_type": "llama"})


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An H100 with a driver and a torch for CUDA 13. Tests spoil one thing."""
    facts = SimpleNamespace(driver=13000, capability=(9, 0), is_built=True, runs_kernels=True, is_integrated=False)
    (tmp_path / "nvidia0").touch()

    def load_driver(_):
        if not facts.driver:
            raise OSError
        return SimpleNamespace(cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", facts.driver))

    def ones(*_, **__):
        if not facts.runs_kernels:
            raise RuntimeError("CUDA error: it went wrong. Here is more.\nAnd more.")
        return torch.zeros(1)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(devices, "ctypes", SimpleNamespace(CDLL=load_driver, c_int=ctypes.c_int, byref=ctypes.byref))
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: facts.is_built)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    answers = {
        "is_initialized": lambda: True,
        "get_arch_list": lambda: ["sm_75", "sm_90", "sm_120"],
        "get_device_capability": lambda *_: facts.capability,
        "get_device_name": lambda _: "Card",
        "get_device_properties": lambda _: facts,
        "set_device": lambda _: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda _: (100, 100),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return facts


@pytest.mark.parametrize(
    ("flaw", "cause", "cure"),
    [
        ({"is_built": False}, "built without CUDA", "Install a build of torch for CUDA"),
        ({"driver": None}, "libcuda.so.1 was not found", "LD_LIBRARY_PATH"),
        ({"driver": 12040}, "supports CUDA 12.4", "Upgrade the driver"),
        ({"capability": (7, 0)}, "no code for the Card (sm_70)", "CUDA 12.6"),
        ({"capability": (13, 0)}, "no code for the Card (sm_130)", "a newer CUDA"),
        ({}, "it went wrong", "nvidia-smi"),
    ],
)
def test_an_unusable_gpu_gets_one_line_with_cause_and_cure(machine, monkeypatch, flaw, cause, cure):
    vars(machine).update(flaw, runs_kernels=False)
    backend = choose_backend(MODEL, plain_torch=True)
    (line,) = backend.obstacles
    assert (backend.device.type, cause in line, cure in line, "\n" in line) == ("cpu", True, True, False)
    with pytest.raises(LoadError, match=cure):
        choose_backend(MODEL, "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_backend(MODEL, plain_torch=True).obstacles == []


def assert_plain_torch_on_the_gpu(reason):
    backend = choose_backend(MODEL)
    assert (backend.path, backend.device.type) == ("torch", "cuda")
    assert reason in backend.obstacles[0]


def test_without_triton_the_gpu_runs_plain_torch(machine, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("preheat_model.backends.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_plain_torch_on_the_gpu("need Triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no driver")
def test_when_triton_finds_no_driver_the_gpu_runs_plain_torch(machine, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("triton.backends.nvidia.driver.CudaDriver.is_active", staticmethod(lambda: True))
    assert_plain_torch_on_the_gpu("TRITON_LIBCUDA_PATH")


def test_a_gpu_that_shares_main_memory_goes_by_the_hosts(machine, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 40)
    assert choose_backend(MODEL, plain_torch=True).memory.free_bytes() == 100
    machine.is_integrated = True
    backend = choose_backend(MODEL, plain_torch=True)
    assert (backend.memory.is_dedicated, backend.memory.free_bytes()) == (False, 40)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        if not op.is_view and not op._schema.is_mutable:
            self.size = max(self.size, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each)), 0)
        return result


def test_plain_attention_bounds_its_scores_even_on_the_math_kernel(tmp_path, monkeypatch):
    random_model("llama", max_position_embeddings=4096).save_pretrained(tmp_path)
    decoder = load_decoder(
        tmp_path, lambda config: choose_backend(config, "cpu", plain_torch=True), num_pages=256, max_context=4096
    )
    decoder.backend.pool.tensors[0].normal_()
    piece = (torch.ones(4096, dtype=torch.int64), Chunk(3584, 4096, range(256), 512))
    expected = run(decoder, piece)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 1 << 19)
    monkeypatch.setattr(reference, "_ATTENTION_KERNELS", [reference.SDPBackend.MATH])
    with LargestTensor() as largest:
        torch.testing.assert_close(run(decoder, piece), expected, atol=1e-4, rtol=0)
    assert largest.size <= 1 << 19
