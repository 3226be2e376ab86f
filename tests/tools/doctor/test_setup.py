"""The set-up check: for real on this machine, and with stand-in readings for what needs a GPU."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from PIL import Image, JpegImagePlugin

from gpufeed import DataLoader, Pipeline
from gpufeed import transforms as T
from gpufeed.base.devices import CPU
from gpufeed.tools.doctor import engines
from gpufeed.tools.doctor.engines import Trial
from gpufeed.tools.doctor.nvml import Driver, Gpu, Nvml
from gpufeed.tools.doctor.setup import check_setup
from tests.support.commands import write
from tests.support.forked import forked_python
from tests.support.pipelines import array_source

DRIVER = Driver("550.54", (12, 4), (Gpu("RTX 3090", 24 * 2**30),))


@pytest.fixture
def healthy(monkeypatch):
    facts = {"driver": DRIVER, "torch_cuda": "12.8", "usable_gpus": 1, "visible_devices": None, "driver_error": None}
    trials = tuple(Trial(engine, True, 0.1) for engine in engines.ENGINES)
    monkeypatch.setattr("gpufeed.tools.doctor.setup.isolated_trials", lambda device: trials)
    return replace(check_setup(), **facts, cores=8, shared_memory_bytes=2**33, system="Linux")


def test_every_engine_here_agrees_with_the_reference_and_none_starts_in_the_doctors_process():
    code = "import atexit, sys; atexit.register(lambda: print('nvidia.dali' in sys.modules, file=sys.stderr))"
    code += "; from gpufeed.tools.cli import main; main(['doctor', '--json'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr.split()[-1]) == (0, "False")
    backend = DataLoader(Pipeline(array_source(), [T.RandomResizedCrop(4)])).explain().backend
    assert [report["engines"][place]["backend"] for place in (0, 2, 3)] == [backend, backend, None]
    assert [trial["engine"] for trial in report["engines"]] == ["resident", "dali", "torch", "workers"]
    assert all(trial["difference"] < 1 for trial in report["engines"] if trial["available"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda images, labels: (images.flip(-1), labels),
        lambda images, labels: (images * float("nan"), labels),
        lambda images, labels: (images, labels.flip(0)),
        lambda images, labels: 1 / 0,
    ],
)
def test_a_wrong_batch_fails_its_engine(spoil, monkeypatch):
    real = engines._batch
    monkeypatch.setattr(engines, "_batch", lambda *args: spoil(*real(*args)) if args[1] == "resident" else real(*args))
    trials = engines.try_engines(CPU, ["resident", "workers"])
    assert [trial.engine for trial in trials if trial.available and trial.reason] == ["resident"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals")
@pytest.mark.parametrize(
    ("code", "others", "words"),
    [("import ctypes; ctypes.string_at(0)", ["workers"], "signal 11"), ("import time; time.sleep(300)", [], "hung")],
)
def test_a_decoder_that_crashes_or_hangs_is_a_finding(code, others, words, healthy, tmp_path):
    write(tmp_path / "nvidia/__init__.py", "import pkgutil; __path__ = pkgutil.extend_path(__path__, __name__)")
    write(tmp_path / "nvidia/dali/__init__.py", code)
    done = forked_python(Path(__file__).parent / "scripts/trials.py", tmp_path, 90 if others else 1, "dali", *others)
    crashed, *later = (Trial(**trial) for trial in json.loads(done.stdout))
    assert [(trial.engine, trial.reason) for trial in later] == [(engine, None) for engine in others]
    setup = replace(healthy, device="cuda:0", region_decoding=False, engines=(crashed, Trial("torch", True, 0.1)))
    (problem,) = setup.problems()
    assert setup.failed and "CRASHES" in str(setup)
    assert problem.evidence.startswith("The dali engine") and words in problem.evidence
    assert problem.fix.startswith("Pass engine='torch'")
    assert replace(setup, region_decoding=True).problems()[0].fix.startswith("Unset GPUFEED_DALI_ROI_DECODING")


def test_the_trials_use_jpegs_and_batches_as_training_does(tmp_path):
    engines._write_images(tmp_path)
    assert {JpegImagePlugin.get_sampling(Image.open(path)) for path in tmp_path.rglob("*.jpg")} == {2}  # 4:2:0
    pipeline, _ = next(engines._cases("torch", tmp_path))
    assert len(engines._batch(pipeline, "torch", CPU)[0]) >= 16


def test_a_failure_beside_a_fused_backend_suggests_the_torch_backend(healthy):
    failed = Trial("resident", True, 9.0, "its pixels differ", "triton")
    (problem,) = replace(healthy, engines=(failed, *healthy.engines[1:])).problems()
    assert "GPUFEED_BACKEND=torch" in problem.fix and "dali, torch, workers" in problem.fix


def test_a_healthy_machine_has_no_problem(healthy):
    assert not healthy.problems()
    assert all(words in str(healthy) for words in ("RTX 3090, 24.0 GiB", "550.54", "Nothing is wrong", "Task Manager"))


NO_DALI = (Trial("dali", False, reason="DALI is not installed"),)


@pytest.mark.parametrize(
    ("change", "kind", "fails", "words"),
    [
        ({"usable_gpus": 0, "torch_cuda": None}, "cpu_only_torch", True, "pytorch.org"),
        ({"usable_gpus": 0, "torch_cuda": "13.0"}, "old_driver", True, "Update the driver"),
        ({"usable_gpus": 0, "visible_devices": ""}, "hidden_gpus", True, "CUDA_VISIBLE_DEVICES"),
        ({"usable_gpus": 0}, "gpu_fails", True, "torch.cuda.init()"),
        ({"gpu_error": "no kernel image is available"}, "gpu_fails", True, "no kernel image"),
        ({"usable_gpus": 0, "driver": None, "driver_error": "version mismatch"}, "driver_fails", True, "Reboot"),
        ({"engines": (Trial("dali", True, 9.0, "its pixels differ"),)}, "engine_fails", True, "FAILS"),
        ({"engines": NO_DALI}, "no_dali", False, "nvidia-dali-cuda120"),
        ({"shared_memory_bytes": 2**26}, "little_shared_memory", False, "--shm-size"),
        ({"cores": 1}, "few_cores", False, "--cpus"),
    ],
)
def test_each_problem_comes_with_its_fix(healthy, change, kind, fails, words):
    setup = replace(healthy, **change)
    assert [finding["kind"] for finding in setup.as_json()["findings"]] == [kind]
    assert setup.failed == fails and words in str(setup)


def test_only_a_gpu_on_linux_is_told_to_install_dali(healthy):
    assert not replace(healthy, usable_gpus=0, driver=None, engines=NO_DALI).problems()
    assert not replace(healthy, system="Windows AMD64", engines=NO_DALI, shared_memory_bytes=None).problems()


def test_nvml_is_read_as_far_as_each_gpu_answers(monkeypatch):
    def rates(handle):
        if handle:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=40)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}f",
        "nvmlDeviceGetName": lambda handle: "RTX 3090",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=24 * 2**30),
        "nvmlDeviceGetUtilizationRates": rates,
        "nvmlSystemGetDriverVersion": lambda: "550.54",
        "nvmlSystemGetCudaDriverVersion": lambda: 12040,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    with Nvml() as nvml:
        assert nvml.driver() == replace(DRIVER, gpus=DRIVER.gpus * 2)
        assert nvml.utilisation() == {"0f": 0.4}
