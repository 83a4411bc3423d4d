import subprocess
import sys

# In a process of its own, since some of PyTorch's precision settings can't be put back once they are written.
SCRIPT = """
import torch
from torch import backends
from prune_kit.model.modes import full_precision

ON_GPU = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
ON_CPU = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]

def behaviour():
    seen = []
    for precision in ("none", "tf32", "ieee"):
        with backends.flags(fp32_precision=precision):
            seen.append([setting.fp32_precision for setting in ON_GPU + ON_CPU])
    return seen, backends.fp32_precision

for change in ("", "backends.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('high')"):
    exec(change)
    before = behaviour()
    for device, tf32 in (("cpu", False), ("cuda", False), ("cuda", True)):
        with full_precision(torch.device(device), tf32=tf32):
            if device == "cuda":
                with backends.cudnn.flags(enabled=False):
                    pass
                assert {setting.fp32_precision for setting in ON_GPU} == {"tf32" if tf32 else "ieee"}
            else:
                assert backends.cudnn.allow_tf32
            assert {setting.fp32_precision for setting in ON_CPU} <= {"none", "ieee"}
        assert behaviour() == before, (change, device, tf32)
"""


def test_full_precision_allows_cudnn_flags_and_leaves_the_settings_as_they_were():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
