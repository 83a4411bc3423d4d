import copy
import json
import math
import sys

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from prune_kit import search
from prune_kit.dimensions import blocks
from prune_kit.planning import analysis
from prune_kit.tradeoff.page import search_page
from prune_kit.tradeoff.result import Found, Point
from tests.dimensions.test_blocks import images, residual_net
from tests.helpers import macs, parameters, same_state
from tests.latency.fakes import FakeDevice
from tests.planning.test_planner import smooth

X, DEVICE = torch.zeros(2, 3, 32, 32), FakeDevice()


def searched(model=None, **options):
    options = {"runtime": DEVICE, "recover": 0, "dimensions": ["blocks", "resolution"]} | options
    return search(model or residual_net(2, 8), images(2), [smooth(16)], **options)


def by_speed(dense, slope):
    """A metric that falls as the model gets faster."""
    return lambda model: 1 - slope * (DEVICE.exact(dense, X) / DEVICE.exact(model, X) - 1)


def test_each_point_describes_its_model_and_the_analysis_is_shared(monkeypatch):
    model, analyses, analyse = residual_net(2, 16), [], analysis.analyse
    monkeypatch.setattr(analysis, "analyse", lambda *args: analyses.append(1) or analyse(*args))
    state, found = copy.deepcopy(model.state_dict()), searched(model, speedups=[2, 1.3], dimensions=None)
    assert {point.kind for point in found.points} == {"dense", "pruned", "resize alone"}
    for point in found.points:
        assert point.speedup == pytest.approx(DEVICE.exact(model, X) / DEVICE.exact(point.model, X))
        assert (point.macs, point.params) == (macs(point.model, X[:1]), parameters(point.model))
    assert found.points[0].metric == 1 and found.metric_name == "agreement" and found.best.speedup >= 2
    assert analyses == [1] and same_state(model, state)


@pytest.mark.parametrize(("max_drop", "least", "most"), [(0.15, 2, 2.5), (0.035, 1.1, 1.35)])
def test_it_returns_the_fastest_that_it_found_within_the_drop(max_drop, least, most, capsys):
    model, seen = residual_net(2, 8), []
    found = searched(
        model, evaluate=lambda each: seen.append(by_speed(model, 0.1)(each)) or seen[-1], max_drop=max_drop
    )
    assert "at most 8 evaluations" in capsys.readouterr().err and len(seen) <= 8
    assert by_speed(model, 0.1)(found.model) == min(value for value in seen if value >= 1 - max_drop)
    assert least <= found.best.speedup <= most and f"{found.best.speedup:.2f}×" in found.verdict


def test_a_quick_search_tries_one_speed_fewer(capsys):
    model, options = residual_net(2, 8), {"max_drop": 100.0, "dimensions": "channels", "min_channels": 1}
    options |= {"evaluate": lambda _: 1.0, "round_to": 1}
    points = [len(searched(model, effort=effort, **options).points) for effort in ("normal", "quick")]
    assert points == [5, 4] and "at most 7 evaluations" in capsys.readouterr().err


def test_with_none_within_the_drop_it_says_so_and_returns_the_dense_model():
    model = residual_net(2, 8)
    with pytest.warns(UserWarning, match="No faster model was found within a drop of 0.001"):
        found = searched(model, evaluate=by_speed(model, 1), max_drop=0.001)
    assert same_state(found.model, model.state_dict()) and found.model is not model


@pytest.mark.parametrize(("fault", "points"), [(OSError("<b>gone"), 5), (math.nan, 5), (KeyboardInterrupt(), 3)])
def test_a_failed_evaluation_loses_no_finished_point(fault, points):
    answers = iter([1.0, 0.9, 0.8, fault, 0.1])

    def evaluate(_):
        if isinstance(answer := next(answers), BaseException):
            raise answer
        return answer

    with pytest.warns(UserWarning, match="could not be evaluated|interrupted"):
        found = searched(evaluate=evaluate, speedups=[1.3, 1.5, 1.7, 2], max_drop=0.15, dimensions="resolution")
    assert len(found.points) == points and found.best.metric == 0.9
    assert json.loads(json.dumps(found.as_json(), allow_nan=False))["points"][0]["metric"] == 1
    assert "<b>" not in search_page(found, "<b>")


def test_a_speed_out_of_reach_is_noted():
    with pytest.warns(UserWarning, match="1e\\+06× is out of reach"):
        assert len(searched(speedups=[1e6]).points) == 1
    with pytest.warns(UserWarning):
        assert "allowed runs at 1.00×" in str(searched(runtime=FakeDevice(floor=1), max_drop=0.1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_macs": 0.5}, "leave out keep_macs"),
        ({"max_drop": 3}, "For 3%, write 0.03"),
        ({"speedups": [0.5]}, "above 1"),
        ({"speedups": 2}, "must be a list"),
        ({"evaluate": "accuracy"}, "must be a function"),
        ({"evaluate": lambda _: [{"val_acc": 0.5}]}, "must return one number; got .*val_acc"),
        ({"evaluate": lambda _: torch.ones(2)}, "must return one number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        searched(**options)


def test_a_failure_while_the_blocks_are_ranked_costs_only_its_own_speed(monkeypatch):
    rank, faults = blocks.rank_branches, [RuntimeError("no room")]

    def flaky(*args):
        if faults:
            raise faults.pop()
        return rank(*args)

    monkeypatch.setattr(blocks, "rank_branches", flaky)
    with pytest.warns(UserWarning, match="no room"):
        found = searched(residual_net(4, 8), speedups=[1.05, 1.1], dimensions="blocks")
    assert [point.cut for point in found.points[1:]] == ["1 of 4 blocks removed"]


@pytest.mark.parametrize(("right", "accepted"), [(868, True), (867, False)])
def test_a_drop_of_exactly_max_drop_is_within_it(right, accepted):
    counts = iter([898, right, right])
    found = searched(evaluate=lambda _: torch.tensor(next(counts)) / 1000, max_drop=0.03, speedups=[1.2])
    assert found.accepts(found.points[1]) == accepted


@pytest.mark.parametrize(("dimensions", "kind"), [("resolution", "resize alone"), ("blocks", "pruned")])
def test_a_model_that_comes_up_twice_is_evaluated_once(dimensions, kind):
    seen = []
    found = searched(evaluate=lambda each: seen.append(each) or 1, speedups=[1.2, 1.25], dimensions=dimensions)
    assert [point.kind for point in found.points] == ["dense", kind] and len(seen) == 2


def test_of_two_equally_fast_models_the_better_is_chosen():
    rest = {"kind": "", "macs": 1, "params": 1, "file_bytes": 1, "cut": "", "model": None}
    points = [Point(speedup=speedup, metric=metric, **rest) for speedup, metric in ((1, 1), (2, 0.8), (2, 0.9))]
    assert Found(points=points, metric_name="", max_drop=None).best.metric == 0.9


def test_the_noise_of_a_timing_does_not_choose_between_files_of_one_shape():
    rest = {"kind": "", "params": 1, "file_bytes": 1, "model": None}
    rows = (1, 1, 4, ""), (1.6, 0.95, 2, "images of 6"), (2, 0.9, 1, "images of 4"), (2.01, 0.8, 1, "images of 4")
    points = [Point(**dict(zip(("speedup", "metric", "macs", "cut"), row)), **rest) for row in rows]
    assert Found(points=points, metric_name="", max_drop=None).best is points[2]


def test_ctrl_c_inside_a_trainer_keeps_the_finished_points():
    answers = [0.9, 1.0]

    class Interrupted(LightningModule):
        def validation_step(self, _):
            raise KeyboardInterrupt

    def evaluate(_):
        trainer = Trainer(accelerator="cpu", barebones=True)
        return answers.pop() if answers else trainer.validate(Interrupted(), [X])

    with pytest.warns(UserWarning, match="interrupted"):
        assert searched(evaluate=evaluate, speedups=[1.3, 2]).best.metric == 0.9
    scores = [1.0]
    with pytest.raises(SystemExit):
        searched(evaluate=lambda _: scores.pop() if scores else sys.exit(1))


@pytest.mark.parametrize("dimensions", [["channels"], ["blocks", "channels"]])
def test_a_candidate_does_not_depend_on_those_before_it(dimensions):
    model, data = residual_net(3, 8), [smooth(32)]
    options = {"runtime": DEVICE, "recover": 3, "dimensions": dimensions, "round_to": 1}
    alone, later = (search(model, images(2), data, speedups=tried, **options) for tried in ([1.6], [1.2, 1.6]))
    assert same_state(later.points[-1].model, alone.points[-1].model.state_dict())
