"""A decoder whose first attention release 0.2.0 removed, though its key-value cache needs that block.

`earlier/decoder-2.pt` and `earlier/decoder-2.ckpt` come from running this file with that release.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

import prune_kit
from prune_kit.callbacks import PruningCallback

EARLIER = Path(__file__).with_name("earlier")
IDS = (torch.arange(128) ** 2 // 3 % 13 + 3).view(16, 8)
OPTIONS = {"keep_macs": 0.85, "dimensions": ["blocks"], "recover": 0}


class Decoder(LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False, initializer_range=0.3)
        self.network = transformers.LlamaForCausalLM(config)
        self.network.model.layers[0].self_attn.o_proj.weight.data *= 1e-3

    def forward(self, ids):
        return self.network(ids).logits

    def training_step(self, ids):
        return F.cross_entropy(self(ids).mT, ids)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4, 0.9)


def fit(epochs, ckpt_path=None, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    pruning = PruningCallback(**OPTIONS, **options, start_epoch=0, shrink_at_target=True, verbose=False)
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", callbacks=[pruning], **quiet)
    trainer.fit(Decoder(), DataLoader(IDS, 8), ckpt_path=ckpt_path, weights_only=True)
    return trainer


if __name__ == "__main__":
    torch.manual_seed(0)
    pruner = prune_kit.Pruner(model := Decoder().eval(), IDS[:2], **OPTIONS)
    pruner.step(1.0, calibration=[IDS])
    torch.save((pruner.state_dict(), model.state_dict(), pruner.shrink()(IDS).detach()), EARLIER / "decoder-2.pt")
    fit(2).save_checkpoint(EARLIER / "decoder-2.ckpt")
