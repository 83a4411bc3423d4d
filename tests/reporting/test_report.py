import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import prune_kit
from prune_kit.reporting import report
from prune_kit.reporting.figures import make_figures

ODD_NAME = "<b>a & $x_^$\"'"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            header, _, content = dict(attrs)["src"].partition(",")
            assert header == "data:image/png;base64"
            self.images[dict(attrs)["alt"]] = np.array(Image.open(io.BytesIO(base64.b64decode(content))))

    def handle_data(self, data):
        self.text.append(data)


def pruned(**options):
    model = nn.Sequential()
    model.add_module(ODD_NAME, nn.Conv2d(3, 16, 3))
    model.add_module("head", nn.Conv2d(16, 5, 1))
    pruner = prune_kit.Pruner(model, torch.randn(1, 3, 8, 8), sparsity=0.5, **options)
    pruner.step(1.0)
    return model, pruner


@pytest.mark.parametrize("granularity", ["channel", "kernel"])
def test_page_shows_what_was_zeroed_and_keeps_names_as_text(tmp_path, granularity):
    model, pruner = pruned(granularity=granularity)
    report(pruner, tmp_path / "page.html", title="<i>run</i> №1")
    page = Page(tmp_path / "page.html")

    assert {ODD_NAME, "<i>run</i> №1"} <= set(page.text)
    assert not page.tags & {"b", "i", "script", "link"}
    white = (page.images[ODD_NAME][..., :3] == 255).all(-1)
    assert white.any()
    assert white.tolist() == (model[0].weight == 0).all(3).all(2).tolist()
    if granularity == "channel":
        assert {"16 × 3 × 3 × 3", "8 × 3 × 3 × 3", pruner.protected["head"]} <= set(page.text)
    else:
        assert any("zeros alone" in text for text in page.text)


def test_figures_plot_the_numbers_and_draw_odd_names():
    _, pruner = pruned()
    history = [
        {"epoch": 0, "sparsity": 0.0, "metrics": {}},
        {"epoch": 1, "sparsity": 0.3, "metrics": {ODD_NAME: 0.7}},
        {"epoch": 2, "sparsity": 0.5, "metrics": {ODD_NAME: 0.9}},
    ]
    figures = make_figures(pruner.summary(), pruner.filter_sums, history)
    assert [bar.get_height() for bar in figures["widths"].axes[0].patches] == [16, 5, 8, 5]
    assert figures["ramp"].axes[1].lines[0].get_xydata().tolist() == [[1, 0.7], [2, 0.9]]
    assert [axes.get_title() for axes in figures["filter_sums"].axes] == [ODD_NAME, "head"]
    for figure in figures.values():
        figure.draw_without_rendering()  # raises if a name is taken for TeX


def test_what_is_no_run_is_refused(tmp_path):
    model, pruner = pruned()
    prune_kit.save(model, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="records no pruning run"):
        report(tmp_path / "model.pt", tmp_path / "page.html")
    with pytest.raises(TypeError, match="got Sequential"):
        report(model, tmp_path / "page.html")
    with pytest.raises(ValueError, match=r"must end in \.html"):
        report(pruner, tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
