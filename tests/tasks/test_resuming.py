import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from prune_kit.callbacks import PruningCallback
from tests.helpers import same_state
from tests.tasks.models import features, mlp


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.rows = mlp(3), features()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        x = self.rows * (1 + self.global_step)  # no two steps have the same spread
        return F.mse_loss(self.net(x), x[:, :3])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@pytest.mark.parametrize("task", [None, "embedding", {"output": F.l1_loss}])
def test_a_resumed_distillation_goes_on_with_the_same_loss(task, tmp_path):
    def fitted(checkpoint=None):
        torch.manual_seed(0)
        module, pruning = Regressor(), PruningCallback(sparsity=0.5, distill=1.0, task=task, end_step=2, verbose=False)
        callbacks = [pruning, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        trainer = pl.Trainer(max_epochs=3, callbacks=callbacks, logger=False, accelerator="cpu")
        trainer.fit(module, DataLoader([module.rows] * 2, None), ckpt_path=checkpoint)
        return module

    assert same_state(fitted(), fitted(tmp_path / "epoch=1.ckpt").state_dict())
