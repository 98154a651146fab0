"""What users are told on hosts whose driver or GPUs are out of the ordinary, all simulated."""

import json
import os
import re
import subprocess
import sys

import pytest

MIG = "MIG-02020202-0202-0202-0202-020202020202"
ATTEMPT = """
        def attempt(call, *arguments, **options):
            try:
                return call(*arguments, **options).device
            except bufsrv.Error as error:
                return f"{type(error).__name__}: {error}"
"""


def doctor(address):
    words = [sys.executable, "-m", "bufsrv", "doctor", "--json", "--address", address]
    result = subprocess.run(words, capture_output=True, timeout=60)
    return {each["check"]: each for each in json.loads(result.stdout)}


@pytest.mark.parametrize(("host", "why"), [("ancient", "too old"), ("broken", "does not start")])
def test_a_driver_that_cannot_be_used_is_never_silent(simulate, spawn, folder, host, why):
    simulate(host)
    code = """
        import warnings
        with bufsrv.Server() as server, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            client = bufsrv.connect(server.address)
            client.put([1], device="cpu")
            refusals = [attempt(client.put, [1], device=each) for each in ("cuda", "cuda:0")]
            assert not caught
            devices = [attempt(client.put, [1]) for _ in range(3)]
        send((refusals, devices, [(each.category, str(each.message)) for each in caught]))
    """
    refusals, devices, ((category, warning),) = spawn(None, ATTEMPT + code).result()
    finding = doctor(f"{folder}/none")["driver"]
    assert (devices, category, finding["result"]) == (["cpu"] * 3, RuntimeWarning, "failed")
    assert all(each.startswith("Unavailable") for each in refusals)
    for message in (*refusals, warning, finding["detail"]):
        assert re.search(
            rf"{why}.* for CUDA \d+\.\d, .* needs CUDA 1[23]\.0 .* driver 5\d\d", message
        )


def test_an_array_on_a_gpu_whose_driver_is_too_old_is_refused_for_that(simulate, spawn):
    simulate("ancient")
    code = """
        class Foreign:
            __cuda_array_interface__ = {"data": (1 << 40, False), "shape": (1,), "typestr": "|u1"}
        send(attempt(bufsrv.view, Foreign()))
    """
    assert "too old: it is for CUDA 11.4" in spawn(None, ATTEMPT + code).result()


def test_the_warning_can_be_made_an_error(simulate, spawn):
    simulate("ancient")
    code = """
        import warnings
        warnings.simplefilter("error")
        with bufsrv.Server() as server:
            try:
                bufsrv.connect(server.address).put([1])
                time.sleep(0.1)
            except RuntimeWarning as error:
                send(str(error))
    """
    assert "default device is host memory" in spawn(None, code).result()


def test_hiding_every_gpu_gives_no_warning(simulate, spawn):
    simulate()
    code = """
        import warnings
        warnings.simplefilter("error")
        with bufsrv.Server() as server:
            send(bufsrv.connect(server.address).put([1]).device)
    """
    assert spawn(None, code, env={"CUDA_VISIBLE_DEVICES": ""}).result() == "cpu"


def test_doctor_notes_a_driver_without_cheap_fences(simulate, folder):
    simulate("old")
    findings = doctor(f"{folder}/none")
    assert [name for name, each in findings.items() if each["result"] == "failed"] == []
    assert "driver 555" in findings["driver"]["remedy"]


def test_doctor_says_when_ipc_memory_cannot_be_mapped_for_a_peer(simulate, folder):
    simulate("peers", "moving")
    finding = doctor(f"{folder}/none")["copy from cuda:0 to cuda:1"]
    assert (finding["result"], "--gpu-memory=vmm" in finding["remedy"]) == ("note", True)


def test_a_process_that_uses_one_gpu_makes_no_context_on_its_peer(simulate, spawn):
    simulate("peers")
    code = """
        import ctypes
        with bufsrv.Server() as server:
            client = bufsrv.connect(server.address)
            for durable in (False, True):
                assert client.put([1], device="cuda:1", durable=durable, stream=0).ptr
        flags, active = ctypes.c_uint(), ctypes.c_int()
        get_state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
        get_state(0, ctypes.byref(flags), ctypes.byref(active))
        send(active.value)
    """
    assert spawn(None, code).result() == 0


def test_a_daemon_serves_the_mig_instance_that_it_is_given(simulate, spawn):
    simulate()
    code = f"""
        send(attempt(bufsrv.Server, devices="MIG-nonsense"))
        with bufsrv.Server(devices="{MIG}") as server:
            os.environ["CUDA_VISIBLE_DEVICES"] = "{MIG}"
            buffer = bufsrv.connect(server.address).put([1, 2])
            send((buffer.device, buffer.numpy().tolist()))
    """
    child = spawn(None, ATTEMPT + code)
    assert "'MIG-nonsense'; check `nvidia-smi -L`" in child.receive()
    assert child.result() == ("cuda:0", [1, 2])


def test_a_daemon_that_starts_by_itself_sees_the_callers_mig_instance(simulate, spawn, folder):
    simulate()

    def put_with(visible, address=None):
        variables = {
            "BUFSRV_TMPDIR": folder,
            "SLURM_JOB_ID": None,
            "BUFSRV_ADDRESS": address,
            "CUDA_VISIBLE_DEVICES": visible,
        }
        return spawn(
            None, ATTEMPT + "        send(attempt(bufsrv.connect().put, [1]))", env=variables
        ).result()

    def run(*words, address):
        subprocess.run([sys.executable, "-m", "bufsrv", *words, "--address", address], check=True)

    first, second = f"{folder}/bufsrv-{os.geteuid()}", f"{folder}/second"
    try:
        assert put_with(MIG) == "cuda:0"
        # As a second Slurm job is, this one is given a GPU that the daemon cannot see.
        refusal = put_with("1")
    finally:
        run("stop", address=first)
    assert "Slurm job" in refusal
    assert "stopped" not in refusal
    run(*re.search("`bufsrv (serve .*)`", refusal)[1].split(), address=second)
    try:
        assert put_with("1", second) == "cuda:0"
    finally:
        run("stop", address=second)


@pytest.mark.parametrize(
    ("variables", "flags", "result", "why"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, {}, "failed", "Slurm job"),
        ({"SIMULATED_GPUS": "fresh,broken"}, {}, "failed", "restart it"),
        ({}, {"devices": "0"}, "note", "--devices"),
    ],
)
def test_doctor_reports_a_gpu_that_the_daemon_does_not_serve(
    simulate, spawn, variables, flags, result, why
):
    simulate()
    code = f"with bufsrv.Server(**{flags}) as server: send(server.address), receive()"
    daemon = spawn(None, code, env=variables)
    finding = doctor(daemon.receive())["round trip on cuda:1"]
    daemon.send()
    daemon.finish()
    assert (finding["result"], why in finding["detail"]) == (result, True)
