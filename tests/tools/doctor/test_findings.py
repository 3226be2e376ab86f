"""The rules, on a clock of our own and with stand-in readings of GPUs."""

import pytest

from gpufeed.tools.doctor.record import Call, Ending, LoaderSite, Place, Swap, Training
from gpufeed.tools.doctor.report import Report
from gpufeed.tools.doctor.supervisor import Run
from gpufeed.tools.doctor.watch.timeline import Timeline, Visit

BUILT, LOOP, BACKWARD, SYNC = (Place("train.py", line) for line in (1, 2, 3, 4))


def play(
    wait=0.0, work=0.05, *, device="cpu", size=10**7, sync=0.0, every=1, gpus=0, used=0, load=None, opening=0.0, **more
):
    """Three passes of twenty steps. `wait` may be a function of the step."""
    timeline, now = Timeline(), 0.0
    source = LoaderSite(BUILT, "Photos", loaders=1, **more.pop("source", {}))
    for epoch in range(3):
        visit, now = Visit(source, 20, opening), now + opening
        for step in range(20 * epoch, 20 * epoch + 20):
            timeline.ask(visit, (LOOP,), now)
            timeline.deliver(visit, 32, now := now + (wait(step) if callable(wait) else wait))
            timeline.train(Training(BACKWARD, device, size, True))
            if sync and step % every == 0:
                timeline.call(Call("host_sync", SYNC, ".item()", more.get("sync_on", device) != "cpu"), sync, 1)
            now += work
        timeline.ask(visit, (LOOP,), now)
        timeline.exhaust(visit, now)
        now += more.get("between", 0.0)
    recording = timeline.recording
    recording.gpus, recording.gpus_used, recording.ranks = gpus, tuple("abcd"[:used]), more.get("ranks", 1)
    recording.cores = 8
    began, ended = recording.loops[0].spans[0][0], recording.loops[0].spans[-1][1]
    # The last GPU is someone else's, and the first reading is from before the loop.
    during = [(began + (ended - began) * tenth / 10, {"a": load, "d": 1.0}) for tenth in range(10)]
    readings = [] if load is None else [(began - 1, {"a": 1.0}), *during]
    return Report(Run("train.py", recording, Ending("steps"), readings, more.get("driver_gpus", gpus))).as_json()


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


GPU = {"device": "cuda", "gpus": 1, "used": 1}


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ({}, []),
        ({**GPU, "load": 0.97}, []),
        ({"wait": lambda step: 9.0 * (step == 0)}, []),
        ({"wait": lambda step: 1.0 * (step == 30)}, []),
        ({"wait": lambda step: 0.1 * (step % 4 == 0)}, ["data_wait"]),
        ({"wait": 0.004}, ["data_wait"]),
        ({**GPU, "wait": 0.004}, []),
        ({"sync": 1e-6}, ["host_sync"]),
        ({"sync": 1e-6, "every": 10}, []),
        ({"sync": 1e-6, "wait": 0.004}, ["data_wait", "host_sync"]),
        ({**GPU, "sync": 0.03, "load": 0.5}, ["host_sync"]),
        ({**GPU, "sync": 0.045, "load": 0.98}, []),
        ({**GPU, "sync": 0.03, "load": 0.5, "sync_on": "cpu"}, []),
        ({**GPU, "work": 0.001, "size": 100, "load": 0.05}, ["small_step"]),
        ({**GPU, "work": 0.001, "size": 100, "load": 0.9}, []),
        ({**GPU, "work": 0.001, "size": 100, "gpus": 4}, ["small_step"]),
        ({"work": 0.001, "size": 100}, ["small_step"]),
        ({"work": 0.001, "size": 100, "wait": 0.01}, ["data_wait", "small_step"]),
        ({"work": 0.001, "size": 100, "gpus": 1}, []),
        ({"work": 0.001, "size": 100, "source": {"cpu_chosen": True}}, []),
        ({"size": 100}, []),
        ({"gpus": 1}, ["model_on_cpu"]),
        ({**GPU, "gpus": 4}, ["unused_gpus"]),
        ({**GPU, "gpus": 4, "wait": 0.2}, ["data_wait", "unused_gpus"]),
        ({**GPU, "gpus": 4, "used": 4}, []),
        ({**GPU, "gpus": 4, "ranks": 4}, []),
        ({"opening": 0.5, "source": {"workers": 2}}, ["loader_rebuilt"]),
        ({"opening": 0.01, "source": {"workers": 2}}, []),
    ],
)
def test_what_is_found_and_in_which_order(scene, expected):
    report = play(**scene)
    assert kinds(report) == expected
    assert ("Nothing is wrong" in report["summary"]) == (not expected)


@pytest.mark.parametrize(
    ("scene", "summary"),
    [
        ({"wait": 0.2}, "The loader is the main limit. It takes 80%"),
        ({"wait": 0.2, "between": 1.0}, "The loader is the main limit. It takes 70%"),
        ({"wait": 0.2, "between": 10.0}, "The script spends 20.0 s between its loops, and 14.8 s in them. A faster"),
        ({"wait": 0.004}, "The steps themselves take most of the time. A faster loader can save at most 7%."),
        ({**GPU, "wait": 0.03}, "The steps themselves take most of the time"),
        ({**GPU, "wait": 0.2, "load": 0.2}, "The loader is the main limit"),
        ({**GPU, "wait": 0.2, "load": 0.9}, "The GPU is busy 90% of the time, so a faster loader can save at most 10%"),
        ({"wait": 0.02, "gpus": 1}, "The loader costs time, but mend model_on_cpu first"),
        ({"opening": 0.2, "source": {"workers": 2}}, "The steps themselves take most of the time"),
        ({"opening": 1.5, "wait": 0.02, "source": {"workers": 2}}, "The loader is the main limit"),
    ],
)
def test_the_loader_is_called_the_main_limit_only_where_it_takes_most_of_the_time(scene, summary):
    assert play(**scene)["summary"].startswith(summary)


def test_compiling_is_no_wait(monkeypatch):
    compiled = [0.0]

    def wait(step):
        compiled.append(compiled[-1] + 3.0 * (step in (0, 5, 20, 21)))
        return compiled[-1] - compiled[-2] + 0.001

    assert kinds(play(wait)) == ["data_wait"]
    monkeypatch.setattr("gpufeed.tools.doctor.watch.timeline.seconds_compiling", lambda: compiled[-1])
    report = play(wait, source={"ours": True})
    assert (kinds(report), report["loops"][0]["steps"]) == ([], 60)
    assert report["loops"][0]["step_s"] == pytest.approx(0.051)
    assert "after 60 steps" in report["ending"]["message"]


def test_a_step_is_split_into_wait_syncs_and_the_rest():
    (loop,) = play(0.05, 0.05, sync=0.02, load=0.3, **GPU)["loops"]
    shares = [loop[key] for key in ("step_s", "wait_share", "sync_share", "rest_share", "gpu_utilisation")]
    assert shares == pytest.approx([0.1, 0.5, 0.2, 0.3, 0.3])


def test_estimates_say_that_they_are():
    found = {finding["kind"]: finding for finding in play(0.05, sync=1e-6)["findings"]}
    assert found["data_wait"]["measured"] and not found["host_sync"]["measured"]
    assert found["host_sync"]["calls_per_step"] == 1


def test_a_gpu_that_torch_cannot_use_leads_to_the_set_up_check():
    (finding,) = play(driver_gpus=1)["findings"]
    assert (finding["kind"], finding["line"]) == ("model_on_cpu", BACKWARD.line)
    assert "gpufeed doctor" in finding["fix"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"swap": Swap("dali", (), 0.002)}, "on the dali engine, and made a batch in 2.00 ms"),
        ({"swap": Swap("workers", ("Photos calls cv2.",))}, "no faster than torch's. Photos calls cv2."),
        ({"swap": Swap("workers"), "workers": 8}, "already match the 8 cores"),
        ({"swap": Swap("dali"), "ours": True}, "already runs on the dali engine"),
        ({}, "print its `explain()`"),
    ],
)
def test_the_fix_for_a_wait_fits_the_dataset(source, words):
    assert words in play(0.05, source=source)["findings"][0]["fix"]
