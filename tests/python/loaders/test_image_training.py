"""on_device() in a training: beside the step's GPU work, and under the frameworks."""

import gc
import json
import subprocess
import sys
import threading

import pictures
import pytest
import torch
from helpers import REQUIRE_GPU, ROOT, SLOW, need, run_python
from pictures import LEVEL, assert_same_batches, encoded, opened, ours, seeded, theirs

import bufsrv.torch

FILES = [encoded(pictures.photo(index, (90 + index, 80)), quality=92) for index in range(32)]
IMAGES = [opened(file) for file in FILES]
TOLERANCE = 4.5 * LEVEL

TRAINING = """
import json, os, sys
sys.path.insert(0, {support!r})
import pictures, torch, bufsrv.torch

device = {device!r}
files = [pictures.encoded(pictures.photo(index, (90 + index, 80))) for index in range(64)]

def new_model():
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 4)).to(device)

def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device) % 4)

def fit(model, loader, backward=torch.Tensor.backward):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(6):
        for batch in loader:
            optimizer.zero_grad()
            backward(loss := loss_of(model, batch))
            optimizer.step()
            losses.append(loss.item())
    return losses

{train}

options = dict(batch_size=8, shuffle=True, num_workers=2, multiprocessing_context="fork")
torch.manual_seed(0)
ours = train(pictures.ours(None, device, files, pictures.usual(), **options))
torch.manual_seed(0)
theirs = train(pictures.theirs([*map(pictures.opened, files)], pictures.usual(), **options))
if os.environ.get("RANK", "0") == "0":
    print(json.dumps([ours, theirs]))
"""

TRAINERS = {
    "plain": "def train(loader): return fit(new_model(), loader)",
    "compiled": """
def train(loader):
    torch._dynamo.reset()
    return fit(torch.compile(new_model(), mode="reduce-overhead"), loader)
""",
    "torchrun": """
torch.distributed.init_process_group("gloo")
def train(loader):
    return fit(torch.nn.parallel.DistributedDataParallel(new_model()), loader)
""",
    "lightning": """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = new_model(), []
    def training_step(self, batch):
        self.losses.append((loss := loss_of(self.model, batch)).item())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
def train(loader):
    accelerator, module = "cpu" if device == "cpu" else "gpu", Module()
    trainer = lightning.Trainer(accelerator=accelerator, devices=1, max_epochs=6, barebones=True)
    trainer.fit(module, loader)
    return module.losses
""",
    "accelerate": """
import accelerate
def train(loader):
    accelerator = accelerate.Accelerator(cpu=device == "cpu")
    return fit(*accelerator.prepare(new_model(), loader), accelerator.backward)
""",
}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_training_reaches_pytorchs_loss(client, device, tmp_path, monkeypatch, trainer):
    if trainer in ("lightning", "accelerate"):
        need(trainer)
    if trainer == "compiled" and device == "cpu":
        pytest.skip("its graphs are CUDA's")
    support, script = pictures.__file__.rpartition("/")[0], tmp_path / "train.py"
    script.write_text(TRAINING.format(support=support, device=device, train=TRAINERS[trainer]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable]
    if trainer == "torchrun":  # It listens on every interface.
        if subprocess.run([ROOT / "scripts/loopback-only", "true"]).returncode:
            (pytest.fail if REQUIRE_GPU else pytest.skip)("needs a network namespace")
        launcher = [ROOT / "scripts/loopback-only", *launcher, "-m", "torch.distributed.run"]
        launcher += ["--master-addr=127.0.0.1", "--nproc-per-node=2"]
    monkeypatch.setenv("BUFSRV_ADDRESS", client.address)
    output = subprocess.check_output([*launcher, script], text=True, timeout=170)
    actual, expected = json.loads(output.splitlines()[-1])
    assert sum(expected[-8:]) < 0.8 * sum(expected[:8])
    assert actual == pytest.approx(expected, abs=0.02)


def test_a_served_loader(client, device):
    def loader():
        generator = torch.Generator().manual_seed(0)
        return {"num_workers": 2, "generator": generator}

    served = ours(client, device, FILES, pictures.usual(), **loader())
    options = {"readers": 1, "epochs": 1, "client": client}
    server = threading.Thread(
        target=bufsrv.torch.serve_loader, args=(served, "photos"), kwargs=options
    )
    server.start()
    with bufsrv.torch.SharedLoader("photos", client=client) as shared:
        actual = [(images.clone(), indices.clone()) for images, indices in shared]
    server.join()
    assert_same_batches(
        actual, list(theirs(IMAGES, pictures.usual(), **loader())), device, TOLERANCE
    )


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_does_not_take_memory_that_a_queued_step_reads(client, workers):
    torch.manual_seed(0)
    actual = []
    for images, indices in ours(client, "cuda:0", FILES, pictures.usual(), num_workers=workers):
        torch.cuda._sleep(SLOW // 8)
        actual.append((images.clone(), indices))
        del images
    expected = seeded(theirs(IMAGES, pictures.usual(), num_workers=workers))
    assert_same_batches(actual, expected, "cuda:0", TOLERANCE)


@pytest.mark.gpu
def test_the_program_may_capture_graphs_meanwhile(client, spawn):
    code = f"""
    sys.path.insert(0, {pictures.__file__.rpartition("/")[0]!r})
    import pictures, torch
    # Files that grow, so that nvJPEG takes more memory during the captures.
    files = [pictures.encoded(pictures.photo(index, (64 + 9 * index,) * 2)) for index in range(96)]
    total, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    torch.manual_seed(0)
    actual = []
    for batch in pictures.ours(client, "cuda:0", files, pictures.usual(), 6, num_workers=4):
        with torch.cuda.stream(side):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            total += 1
            time.sleep(0.1)
            graph.capture_end()
        graph.replay()
        actual.append(batch)
    images = [*map(pictures.opened, files)]
    expected = pictures.seeded(pictures.theirs(images, pictures.usual(), 6, num_workers=4))
    pictures.assert_same_batches(actual, expected, "cuda:0", {TOLERANCE})
    send(total.item())
    """
    assert spawn(client.address, code).result() == 16


@pytest.mark.gpu
def test_epochs_that_end_early_leave_no_memory_or_threads(client):
    def start_an_epoch():
        with torch.inference_mode():
            for _ in zip(range(2), loader, strict=False):
                pass

    def usage():
        ours(client, "cuda", FILES, pictures.usual(), 32).__iter__().__next__()  # follows all tasks
        gc.collect()
        threads = sum(thread.name == "bufsrv-images" for thread in threading.enumerate())
        return torch.cuda.memory_allocated(), threads

    loader = ours(client, "cuda", FILES, pictures.usual(), num_workers=2)
    start_an_epoch()
    before = usage()
    for _ in range(4):
        start_an_epoch()
    assert usage() == before


@pytest.mark.gpu
def test_a_program_may_exit_in_the_middle_of_an_epoch(client):
    code = f"""if True:
    import sys, time; sys.path.insert(0, {pictures.__file__.rpartition("/")[0]!r})
    import pictures
    files = [pictures.encoded(pictures.photo(0, (2000, 1500)))] * 1000
    batches = iter(pictures.ours(None, "cuda", files, pictures.usual(), 64, num_workers=2))
    next(batches), time.sleep(0.5), print(len(next(batches)[0]))
    """
    assert run_python("-c", code, address=client.address) == "64\n"
