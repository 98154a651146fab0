"""Training frameworks rebuild and wrap a loader. With ours they train to the same weights."""

import pytest
from helpers import need

TRAINING = """
    import torch, bufsrv.torch
    from torch.utils.data import DataLoader, TensorDataset

    class Spy(TensorDataset):
        def __getitem__(self, index):
            # What a worker collates lies in the daemon's memory, or in PyTorch's own.
            probe = torch.utils.data.default_collate([torch.zeros(10_000)])
            return *super().__getitem__(index), probe.is_shared()

    def run(kind, **own):
        torch.manual_seed(0)
        dataset = Spy(torch.rand(24, 4096), torch.rand(24, 1))
        return train(kind(dataset, 4, shuffle=True, num_workers=2, **own))

    routes = []
    def loss_of(model, batch):
        x, y, through_dev_shm = batch
        routes.append(bool(through_dev_shm.any()))
        return torch.nn.functional.mse_loss(model(x), y)
    {train}
    ours = run(bufsrv.torch.DataLoader, client=client, device="{device}")
    send((ours.tolist() == run(DataLoader).tolist(), routes))
"""

LIGHTNING = """
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4096, 1)
        def training_step(self, batch):
            return loss_of(self.model, batch)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    def train(loader):
        from lightning.pytorch.utilities.data import _update_dataloader
        module = Module()
        trainer = lightning.Trainer(
            accelerator="cpu" if device == "cpu" else "gpu", devices=1, max_epochs=2, barebones=True
        )
        # As its distributed strategies do.
        sampler = torch.utils.data.DistributedSampler(loader.dataset, 1, 0)
        trainer.fit(module, _update_dataloader(loader, sampler))
        return module.model.weight
"""

ACCELERATE = """
    import accelerate

    def train(loader):
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        model = torch.nn.Linear(4096, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for _ in range(2):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
        return model.weight
"""


@pytest.mark.parametrize(
    ("name", "train"),
    [("lightning", LIGHTNING), ("accelerate", ACCELERATE)],
    ids=["lightning", "accelerate"],
)
def test_a_framework_keeps_the_transport_and_the_results(client, spawn, device, name, train):
    need(name)
    code = f'\n    device = "{device}"' + TRAINING.format(train=train, device=device)
    assert spawn(client.address, code).result() == (True, [False] * 12 + [True] * 12)
