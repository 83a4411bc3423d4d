import pytest
import torch

from prune_kit.graph.tape import Tape
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import named_tensors
from prune_kit.recovery.replay import DENSE, PRUNED, Replay
from tests.helpers import Net
from tests.tasks.models import features, mlp


@pytest.mark.parametrize("writes", [False, True])
def test_the_sides_share_an_input_only_if_nothing_writes_to_it(writes):
    model = scratch_copy(Net(lambda net, x: net.a(x[:].mul_(2) if writes else x), a=mlp(3)))
    tape = Tape(model, call := Example.of(features()))
    replay = Replay(tape, call, model, [named_tensors(model)] * 2)
    assert (replay.values[DENSE][tape.inputs[0]] is replay.values[PRUNED][tape.inputs[0]]) != writes
    replay.run_to(len(tape.steps) - 1)
    for side in (DENSE, PRUNED):
        torch.testing.assert_close(replay.results(side, tape.steps[-1])[0], call.run(model))
