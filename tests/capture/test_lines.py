import os
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import IMPORT_FLOPS, flops_by, record_script, run, script
from torch import nn

import torchflops

PROGRAM = """
    import torch, torch.nn.functional as F
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    from layers.gate import Gate

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.deep = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(10)))
            self.conv, self.gate, self.again = nn.Conv1d(4, 4, 3, padding=1), Gate(), nn.Linear(8, 8)

        def forward(self, x):
            x = self.deep(x)  # deep
            x = self.conv(Twice.apply(x))  # conv
            x = checkpoint(self.again, x, use_reentrant=False)  # again
            return self.gate(x)

    model, x = Model(), torch.ones(4, 8, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())  # imports
    for step in range(4):
        loss = F.cross_entropy(model(x), torch.zeros(4, dtype=torch.long))  # loss
        loss.backward()
        optimizer.step()  # update
        if step == 3:
            torch.ones(3, 5) @ torch.ones(5, 7)  # rare
"""
GATE = """
    import torch

    class Gate(torch.nn.Module):
        def forward(self, x):
            scores = torch.einsum("ik,jk->ij", x, x)  # scores
            return scores.sigmoid() @ x  # mix
"""


def line_of(file, comment):
    (number,) = [number for number, text in enumerate(Path(file).read_text().splitlines(), 1) if text.endswith(comment)]
    return f"{file}:{number}"


def test_each_counted_operator_has_its_line_in_both_passes():
    Path("layers").mkdir()
    script(GATE, "layers/gate.py")
    _, report = record_script(PROGRAM)
    layer = 2 * 4 * 8 * 8
    assert flops_by(report, "line") == {
        line_of("script.py", "# deep"): 4 * 3 * 10 * layer,
        line_of("script.py", "# conv"): 4 * 3 * 2 * 4 * 4 * 3 * 8,
        line_of("script.py", "# again"): 4 * 3 * layer,
        line_of("layers/gate.py", "# scores"): 4 * 3 * 2 * 4 * 4 * 8,
        line_of("layers/gate.py", "# mix"): 4 * 3 * 2 * 4 * 4 * 8,
        line_of("script.py", "# rare"): 2 * 3 * 5 * 7,
    } | ({line_of("script.py", "# imports"): IMPORT_FLOPS} if IMPORT_FLOPS else {})
    launches, lines = report.by("launch"), report.by("line").set_index("line")
    assert set(launches.query("phase == 'optimizer' and label.notna()").line) == {line_of("script.py", "# update")}
    assert set(launches[launches.op.str.contains("nll_loss|cross_entropy")].line) == {line_of("script.py", "# loss")}
    assert set(launches[launches.op.str.contains("sigmoid")].line) == {line_of("layers/gate.py", "forward(self, x):")}
    assert lines.near_us[line_of("layers/gate.py", "# mix")] == 0 < lines.near_us[line_of("layers/gate.py", "x):")]
    assert lines.function[line_of("script.py", "# deep")] == "Model.forward"
    assert flops_by(report, "class").keys() == {"Linear", "Conv1d", "Gate", "(outside modules)"}
    assert {"(loss)", "(optimizer)", "(gradient accumulation)"} <= set(report.by("module").module)


@pytest.mark.parametrize("folder", ["/", "elsewhere"])
def test_no_path_shows_the_home_folder(folder, tmp_path):
    Path("home/someone").mkdir(parents=True)
    Path("elsewhere").mkdir()
    text = """
        import torch
        from transformers.pytorch_utils import Conv1D
        Conv1D(4, 4)(torch.ones(2, 4) @ torch.ones(4, 4))
    """
    program, trace = tmp_path / script(text, "home/someone/job.py"), tmp_path / "run.parquet"
    run("record", "-o", trace, program, cwd=folder, env=os.environ | {"HOME": str(program.parent)})
    own, library = sorted(flops_by(torchflops.analyze(trace), "line"))
    assert own == "job.py:4" and re.fullmatch(r"transformers/pytorch_utils.py:\d+", library)
    assert not pd.read_parquet(trace).attributes.dropna().str.contains("someone|site-packages").any()


def test_compiled_code_has_its_function_and_a_region_its_line():
    text = """
        import torch, torchflops
        compiled, x = torch.compile(lambda x: (x @ x).relu()), torch.ones(32, 32)  # compiled
        compiled(x)
        with torchflops.region("mine", flops=7):  # region
            pass
    """
    _, report = record_script(text)
    assert flops_by(report, "line") == {
        line_of("script.py", "# compiled"): 2 * 32**3 + IMPORT_FLOPS,
        line_of("script.py", "# region"): 7,
    }


def test_only_repeated_layers_fold_and_a_model_holds_all_its_modules(recorded):
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.Sequential(block(), block(), block()), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.blocks(x)) @ torch.ones(2, 1)

    net = Net()
    report = recorded(lambda: net(torch.ones(1, 8)))
    folded = report.by("module", fold=True).set_index("module")
    assert folded.query("flops > 0").flops.to_dict() == {"blocks.*.0": 384, "blocks.*.2": 384, "head": 32, "Net": 4}
    assert folded.total_flops["Net"] == 804


def test_a_long_list_of_tensors_keeps_its_size(recorded):
    tensors = [torch.ones(3, 5) for _ in range(40)]
    recorded(lambda: torch._foreach_mul_(tensors, 2))
    events = pd.read_parquet("run.parquet").query("name == 'aten::_foreach_mul_'")
    assert events.attributes.tolist() == ['{"list_elements":600}']


def test_a_custom_functions_backward_is_near_its_forwards_product():
    _, report = record_script("""
        import torch
        class Mine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(x)
                return x @ w  # product
            @staticmethod
            def backward(ctx, gradient):
                return None, ctx.saved_tensors[0].t() @ gradient
        y = Mine.apply(torch.ones(2, 3), torch.ones(3, 5, requires_grad=True))
        torch.nn.functional.cross_entropy(y, torch.zeros(2, dtype=torch.long)).backward()
    """)
    row = report.by(["line", "phase"]).query("flops > 0 and phase == 'backward'").squeeze()
    assert (row.line, row.near_us) == (line_of("script.py", "# product"), row.duration_us)


def test_each_of_two_models_holds_its_own_children_and_rolls_up_alike():
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(width, width, bias=False))

        def forward(self, x):
            return nn.Tanh()(self.body(x)) + 1

    models = {width: Net(width) for width in (4, 8)}
    with torchflops.record("two.parquet"):
        for width, model in models.items():
            model(torch.ones(1, width))
    report = torchflops.analyze("two.parquet")
    totals = report.by("module").set_index("module").total_flops
    assert (totals["Net"], totals["Net#2"], totals["Tanh"]) == (32, 128, 0)
    assert list(report.by("module", depth=1).query("flops > 0").module.sort_values()) == ["Net#2.body", "body"]


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_or_traced_part_runs_and_leaves_the_other_modules_named():
    x, layer = torch.ones(2, 5, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    model = nn.Sequential(nn.Linear(16, 16), torch.jit.script(nn.Linear(16, 16)))
    model.append(torch.jit.trace(layer, x, check_trace=False))
    with torchflops.record("jit.parquet"):
        result = model(x)
    assert torch.allclose(result, model(x), atol=1e-5)
    assert {"0", "1", "2"} <= flops_by(torchflops.analyze("jit.parquet"), "module").keys()
