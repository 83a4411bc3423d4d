"""Small data sets on disk, in the formats that users have."""

import gzip
import struct

import numpy as np
import timm
import transformers
from PIL import Image


def write_fashion(folder, count=40):
    """Four IDX files, in which every pixel of image i is i + 1 and its label is i % 10."""
    folder.mkdir(parents=True, exist_ok=True)
    images = np.arange(1, count + 1, dtype=np.uint8).repeat(28 * 28)
    labels = np.arange(count, dtype=np.uint8) % 10
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 2051, count, 28, 28)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
        header = struct.pack(">2I", 2049, count)
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(header + labels.tobytes()))
    return folder


def write_images(folder, classes=("blue", "red"), count=4):
    """One folder of plain-coloured images for each colour name."""
    for colour in classes:
        (folder / colour).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (20, 24), colour).save(folder / colour / f"{index}.png")
    return folder


def write_timm(folder, labels=("red", "green", "blue")):
    """A tiny model as timm saves one, with preprocessing that is not ImageNet's."""
    arguments = {"channels": (16, 16, 16, 16), "layers": (1, 1, 1, 1)}
    settings = {"input_size": (3, 24, 24), "crop_pct": 0.75, "mean": (0.1, 0.2, 0.3), "interpolation": "bicubic"}
    model = timm.create_model("resnet18", num_classes=len(labels), pretrained_cfg_overlay=settings, **arguments)
    timm.models.save_for_hf(model, folder, {"label_names": list(labels)}, arguments, safe_serialization=True)
    return model.eval()


def write_transformers(folder, labels=("red", "green, lime", "blue")):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.ViTConfig(image_size=12, patch_size=4, id2label=dict(enumerate(labels)), **sizes)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained(folder)
    return model.eval()


def write_photos(folder, count=12):
    """Smooth random pictures of several sizes, with no labels."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        coarse.resize((40 + 8 * (index % 3), 48)).save(folder / f"{index:02}.png")
    return folder


def write_segmenter(folder, labels=("sky", "road", "<b>tree</b>")):
    """Its preprocessing has no normalisation."""
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [16], "patch_sizes": [3], "strides": [2]}
    sizes |= {"num_attention_heads": [2], "mlp_ratios": [4], "num_encoder_blocks": 1, "decoder_hidden_size": 32}
    config = transformers.SegformerConfig(id2label=dict(enumerate(labels)), initializer_range=0.2, **sizes)
    processor = transformers.SegformerImageProcessor(size={"height": 16, "width": 16}, do_normalize=False)
    return _saved(folder, transformers.SegformerForSemanticSegmentation(config), processor)


def write_detector(folder):
    """Its preprocessing keeps each image's proportions."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    sizes |= {"image_size": [16, 16], "patch_size": 4, "num_detection_tokens": 4, "initializer_range": 0.3}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(id2label={0: "cat", 1: "dog"}, **sizes))
    model.class_labels_classifier.layers[-1].bias.data[1:] -= 8  # it sees cats everywhere
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 32}, image_mean=[0.1] * 3)
    return _saved(folder, model, processor)


WORDS = ["one", "two", "good", "bad", "film", "größe", "<", ">", "script", "a", "the", "very"]


def write_text_model(folder, kind="BertForSequenceClassification"):
    if kind.startswith("GPT2"):  # with no token for padding
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=3, eos_token_id=3)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
        config = transformers.BertConfig(max_position_embeddings=16, **sizes)
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    config.update({"vocab_size": len(vocabulary), "initializer_range": 0.3, "id2label": {0: "sad", 1: "glad"}})
    special = {"pad_token": None} if kind.startswith("GPT2") else {}
    tokenizer = transformers.BertTokenizer(vocabulary, strip_accents=False, **special)
    return _saved(folder, getattr(transformers, kind)(config), tokenizer)


def write_lines(path, count=40):
    random = np.random.default_rng(0)
    lines = [" ".join(["<script>", *random.choice(WORDS, 1 + index % 20)]) for index in range(count)]
    path.write_text("\n".join(lines), encoding="utf-8")
    return lines


def _saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval()
