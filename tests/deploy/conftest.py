import numpy as np
import onnx
import onnx.parser
import pytest

from fleetmark import cli


@pytest.fixture(scope="session")
def write_graph():
    """Save a graph given in ONNX's text syntax. Keyword arguments are its weights."""

    def write(path, text, opset=18, ir_version=9, external=False, **weights):
        header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
        model = onnx.parser.parse_model(f"{header} graph {text}")
        if "ai.onnx.ml" not in text:
            del model.opset_import[1]
        for name, array in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
        return path

    return write


@pytest.fixture(scope="session")
def scorer(write_graph):
    """Write a small recommender: an item and a dense input give a vector and a scalar a sample."""

    def write(path, batch="N", **options):
        rng = np.random.default_rng(0)
        text = f"""(int64[{batch}] item, float[{batch}, 6] x) => (float[{batch}, 4] y, float[{batch}] best) {{
            row = Gather(table, item)
            mixed = MatMul(x, weight)
            sum = Add(row, mixed)
            y = Tanh(sum)
            last = Constant <value = int64[1] {{1}}> ()
            best = ReduceMax <keepdims = 0> (y, last)
        }}"""
        table, weight = (rng.normal(size=shape).astype(np.float32) for shape in ((50, 4), (6, 4)))
        return write_graph(path, text, table=table, weight=weight, **options)

    return write


@pytest.fixture
def export(tmp_path, capsys):
    """Run `fleetmark export` into `export.repo`. Returns the served names, or with `refused` the message."""

    def run(*words, refused=False):
        capsys.readouterr()
        status = cli.main(["export", *map(str, words), "--repo", str(run.repo)])
        out, run.progress = capsys.readouterr()
        assert status == (2 if refused else 0), run.progress
        return run.progress.rpartition("fleetmark: ")[2] if refused else out.split()

    run.repo = tmp_path / "repo"
    return run
