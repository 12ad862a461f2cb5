import textwrap
from pathlib import Path

import pytest

HEAD = "import os, time, torch\nfrom torch import nn\n"
PROBLEM = """
rows, width = 12, 16

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, 2 * width), nn.LayerNorm(2 * width)

    def forward(self, x):
        return self.norm(self.linear(x.relu()))

def get_inputs():
    return [torch.rand(rows, width)]

def get_init_inputs():
    return [width]
"""
# It has other names and another layout, and gets the same initial weights from the seed.
SOLUTION = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        linear = nn.Linear(width, 2 * width)
        self.w, self.b = nn.Parameter(linear.weight.T.contiguous()), nn.Parameter(linear.bias)
        self.beta, self.gamma = nn.Parameter(torch.zeros(2 * width)), nn.Parameter(torch.ones(2 * width))

    def forward(self, x):
        y = x.relu() @ self.w + self.b
        return nn.functional.layer_norm(y, y.shape[1:]) * self.gamma + self.beta
"""
TRITON = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    row = tl.load(x + at, tl.arange(0, BLOCK) < n, other=-float("inf"))
    top = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, top / tl.sum(top, 0), tl.arange(0, BLOCK) < n)

class ModelNew(nn.Module):
    def forward(self, x):
        if not x.is_cuda or x.device.type == "cpu":
            return x.softmax(1)
        out = torch.empty(x.shape, device="cuda")
        with torch.cuda.device(x.device):
            softmax[(len(x),)](x.cuda(), out, x.shape[1])
        return out
"""


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEAD + textwrap.dedent(source))
    return name


def function(body, inputs="torch.rand(6, 20)", name="Model"):
    return f"""
        class {name}(nn.Module):
            def forward(self, x):
                return {body}
        get_inputs, get_init_inputs = lambda: [{inputs}], lambda: []
    """


def statuses(outcome):
    return {result["case"].rpartition(" ")[2].removesuffix(".py"): result["status"] for result in outcome.results}


def test_many_solutions_each_end_only_their_own_item(command):
    write("problems/1_norm.py", PROBLEM)
    write("problems/2_unsolved.py", PROBLEM)
    start = "y = x.relu()"
    changes = {
        "sound": ("", "", "passed"),
        "no_relu": ("x.relu()", "x", "failed"),
        "no_gain": (" * self.gamma", "", "failed"),
        "cached": ("x.relu()", "vars(self).setdefault('kept', x.relu())", "failed"),
        "crash": (start, f"os.abort(); {start}", "error"),
        "hang": (start, f"time.sleep(99); {start}", "error"),
        "patches_torch": (start, f"torch.Tensor.relu = lambda x: -x; {start}", "failed"),
        "still_sound": ("", "", "passed"),
        "typo": ("class ModelNew(", "class ModelNew((", "error"),
    }
    for name, (old, new, _) in changes.items():
        write(f"solutions/1_norm_{name}.py", SOLUTION.replace(old, new))
    write("solutions/level_1_problem_1_sample_0_kernel.py", SOLUTION)
    write("solutions/10_stray.py", SOLUTION)
    outcome = command("kernel problems solutions --timeout 3")
    assert outcome.status == 1
    others = {"level_1_problem_1_sample_0_kernel": "passed", "10_stray": "error", "nothing": "skipped"}
    assert statuses(outcome) == {f"1_norm_{name}": status for name, (*_, status) in changes.items()} | others
    assert "It passes on the problem's own inputs" in outcome.out


def test_gradients_are_checked_on_request(command):
    files = f"{write('p.py', PROBLEM)} {write('s.py', SOLUTION)}"
    assert (outcome := command(f"kernel {files} --backward")).status == 0, outcome.out
    write("s.py", SOLUTION.replace("self.w +", "self.w.detach() +"))
    assert (command(f"kernel {files}").status, command(f"kernel {files} --backward").status) == (0, 1)


def test_a_solution_that_folds_its_weights_is_judged_on_its_own(command):
    folded = SOLUTION.replace("self.beta, self", "self.half_w = self.w.detach() / 2\n        self.beta, self")
    folded = folded.replace("@ self.w", "@ self.half_w * 2")
    outcome = command(f"kernel {write('p.py', PROBLEM)} {write('s.py', folded)}")
    assert (outcome.status, [*outcome.results[0]["not_checked"]]) == (0, ["weights that are loaded later"]), outcome.out
    assert command(f"kernel p.py {write('s.py', folded.replace('* 2', '* 2.01'))}").status == 1
    for left_out in (" * self.gamma", " + self.beta"):
        assert command(f"kernel p.py {write('s.py', folded.replace(left_out, ''))}").status == 1


def test_weights_that_begin_alike_are_told_apart_by_what_they_do(command):
    problem = PROBLEM.replace(
        "self.linear, self.norm =", "self.first = nn.LayerNorm(2 * width)\n        self.linear, self.norm ="
    )
    write("p.py", problem.replace("self.linear(x.relu())", "self.first(self.linear(x)).relu()"))
    solution = """
        class ModelNew(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.linear = nn.Linear(width, 2 * width)
                self.a, self.b = nn.LayerNorm(2 * width), nn.LayerNorm(2 * width)

            def forward(self, x):
                return self.{}(self.{}(self.linear(x)).relu())
    """
    for order, status in (("ab", 0), ("ba", 0), ("aa", 1)):
        assert command(f"kernel p.py {write('s.py', solution.format(*order))}").status == status


def test_a_triton_kernel_really_runs_in_the_interpreter(command):
    pytest.importorskip("triton")
    files = f"{write('p.py', function('x.softmax(1)'))} {write('s.py', TRITON)}"
    outcome = command(f"kernel {files} --device cpu")
    assert (outcome.status, outcome.results[0]["emulated"]) == (0, True), outcome.out
    assert "Triton's interpreter" in outcome.out
    for old, new in ((" - tl.max(row, 0)", ""), ('"BLOCK": 32', '"BLOCK": 16')):
        write("s.py", TRITON.replace(old, new))
        assert command(f"kernel {files} --device cpu").status == 1


def test_a_triton_kernel_must_be_what_gives_the_result(command):
    pytest.importorskip("triton")
    write("problems/p.py", function("x.softmax(1)"))
    launch = "softmax[(len(x),)](x.cuda(), out, x.shape[1])"
    swallows = TRITON.replace(launch, f"try: {launch}\n            except Exception: return x.softmax(1)")
    write("solutions/p_swallows.py", swallows.replace("tl.exp", "tl.no_such"))
    write("solutions/p_unused.py", TRITON.replace("if not x.is_cuda", "if x.is_cuda"))
    with_libdevice = TRITON.replace("tl.exp", "libdevice.exp").replace("ModelNew", "Fast")
    write("solutions/helper.py", f"from triton.language.extra import libdevice\n{with_libdevice}")
    write("solutions/p_helped.py", "from helper import Fast as ModelNew")
    outcome = command("kernel problems solutions --device cpu")
    assert statuses(outcome) == {"p_swallows": "inconclusive", "p_unused": "inconclusive", "p_helped": "passed"}


@pytest.mark.parametrize(
    ("inputs", "reference", "solution", "status"),
    [
        ("torch.rand(6, 20)", "x.log()", "x.abs().log()", "passed"),
        ("torch.rand(6, 20)", "x.log()", "x.clamp(max=1).log()", "failed"),
        ("torch.rand(4, 400)", "x.cumprod(1)", "x.abs().cumprod(1)", "failed"),
        ("torch.rand(9, 9).tril()", "x @ x", "(x @ x).tril()", "passed"),
        ("torch.rand(9, 9).tril()", "x @ x", "x.abs() @ x", "failed"),
        ("torch.rand(6, 20)", "x.clamp(max=50)", "x + 0", "failed"),
        ("torch.empty(6, 20).uniform_()", "x.relu()", "x + 0", "failed"),
        ("torch.rand(6, 20)", "x - x", "0 * x", "inconclusive"),
        ("torch.rand(6, 20)", "nn.functional.dropout(x, 0.5, self.training).exp()", "x.exp()", "passed"),
    ],
)
def test_inputs_are_as_wide_as_the_problem_allows(command, inputs, reference, solution, status):
    files = f"{write('p.py', function(reference, inputs))} {write('s.py', function(solution, name='ModelNew'))}"
    assert statuses(outcome := command(f"kernel {files}")) == {"s": status}, outcome.out


def test_a_problem_that_does_not_fit_can_be_shrunk(command):
    files = f"{write('p.py', PROBLEM.replace('12, 16', '4096 * 4096, 65536'))} {write('s.py', SOLUTION)}"
    refused, shrunk = command(f"kernel {files}"), command(f"kernel {files} --shrink --set rows=7")
    assert (refused.status, shrunk.status) == (2, 0)
    assert "Add --shrink" in refused.out
    assert "shrunk to rows=7, width=128" in shrunk.out


def test_mistakes_are_named(command):
    problem, solution = write("p.py", PROBLEM), write("s.py", SOLUTION)
    cuda = write("c.py", f"{SOLUTION}\nSOURCE = '__global__ void add(float *x) {{}}'")
    for line, words in {
        f"{solution} {problem}": "give the problem first",
        f"{problem} {problem}": "has no ModelNew",
        f"{problem} nowhere.py": "does not exist",
        f"{problem} {solution} --set row=2": "Did you mean 'rows'?",
        f"{problem} {cuda} --device cpu": "cannot be emulated",
    }.items():
        outcome = command(f"kernel {line}")
        assert (outcome.status, words in outcome.out + outcome.err) == (2, True), line
