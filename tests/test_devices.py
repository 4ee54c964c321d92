import ast
from pathlib import Path

import ridgeline as rl

FACTORIES = {
    *("arange", "empty", "eye", "full", "linspace", "logspace", "ones", "tensor", "zeros"),
    *("rand", "randint", "randn", "randperm", "tril_indices", "triu_indices"),
}


def test_every_new_tensor_is_given_its_device():
    calls = [
        (file.name, node)
        for file in Path(rl.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {f"torch.{f}" for f in FACTORIES}
    ]
    homeless = [
        f"{name}:{call.lineno}"
        for name, call in calls
        if not {"device", None} & {keyword.arg for keyword in call.keywords}
    ]
    assert len(calls) > 100 and not homeless
