"""Prune a ViT's heads and channels while the Hugging Face Trainer trains it, through a callback over Pruner."""

import torch
from sklearn.datasets import load_digits
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

import prune_kit


class Pruning(TrainerCallback):
    """Cuts a little after each epoch, from 30% of the run to 60%. The rest of the run makes up for it."""

    def __init__(self, pruner):
        self.pruner = pruner

    def on_train_begin(self, args, state, control, optimizer, **_):
        self.pruner.attach(optimizer)

    def on_epoch_end(self, args, state, control, **_):
        done = state.global_step / state.max_steps
        self.pruner.step(min(max((done - 0.3) / 0.3, 0.0), 1.0))


def build():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 256}
    return ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes))


set_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
samples = [{"pixel_values": image, "labels": int(label)} for image, label in zip(images, digits.target)]
held_out = len(samples) // 5

model = build()
pruner = prune_kit.Pruner(model, {"pixel_values": images[:2]}, keep_macs=0.5)
arguments = TrainingArguments(
    "run", num_train_epochs=10, per_device_train_batch_size=32, learning_rate=2e-3, save_strategy="no"
)
Trainer(model, arguments, train_dataset=samples[held_out:], callbacks=[Pruning(pruner)]).train()

small = pruner.shrink().cpu().eval()
hits = small(images[:held_out]).logits.argmax(1) == torch.tensor(digits.target[:held_out])
print(f"{small.num_parameters():,} of {model.num_parameters():,} parameters, accuracy {hits.float().mean():.3f}")

# A config has one width for all layers, so plain transformers refuses this folder.
small.save_pretrained("small")
reloaded = prune_kit.from_pretrained("small")
