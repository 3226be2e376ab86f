"""The set-up check: for real on this machine, and with stand-in readings for what needs a GPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from gpufeed.base.devices import CPU
from gpufeed.tools.cli import main
from gpufeed.tools.doctor import engines
from gpufeed.tools.doctor.engines import Trial
from gpufeed.tools.doctor.nvml import Driver, Gpu, Nvml
from gpufeed.tools.doctor.setup import check_setup

DRIVER = Driver("550.54", (12, 4), (Gpu("RTX 3090", 24 * 2**30),))


@pytest.fixture(scope="module")
def healthy():
    facts = {"driver": DRIVER, "torch_cuda": "12.8", "usable_gpus": 1, "visible_devices": None, "driver_error": None}
    trials = tuple(Trial(engine, True, 0.1) for engine in engines.ENGINES)
    return replace(check_setup(), **facts, cores=8, shared_memory_bytes=2**33, system="Linux", engines=trials)


def test_every_engine_here_agrees_with_the_reference(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert ended.value.code == 0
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
    assert [trial.engine for trial in engines.try_engines(CPU) if trial.available and trial.reason] == ["resident"]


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


def test_windows_is_not_told_to_install_dali(healthy):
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
