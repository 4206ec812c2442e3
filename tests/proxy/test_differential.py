"""Lines of ordinary code, run on a library itself and on its `live`. None may differ in silence.

In each program, `lib` is the library or its live value. `local` is always the library itself, as a
user who imports it too would have it. A line that is marked as refused must raise an error that
names the remedy, and every other line must give the local answer.
"""

import importlib
import re
from functools import partial

import numpy as np
import pytest

from remoteobj import ChildProxy

pytestmark = [pytest.mark.extended, pytest.mark.timeout(180)]

PROGRAMS = {
    "z3": """
        x, y = lib.Ints("x y")
        solver = lib.Solver()
        solver.add(x > 2, y < 10, x + 2 * y == 7)
        solver.check() == lib.sat
        solver.check() != lib.unsat
        model = solver.model()
        model.evaluate(x + 2 * y).as_long()
        sorted(str(each) for each in model)
        solver.push()
        solver.add(lib.Or(x < 0, x == 1))
        str(solver.check())
        solver.pop()
        len(solver.assertions())
        lib.is_int(x), lib.is_true(lib.simplify(x == x))
        lib.simplify(sum([x, y, x]))
        isinstance(x, lib.ArithRef)
        {x: "found"}[x]
    """,
    "sympy": """
        a, b = lib.symbols("a b")
        lib.sympify("(a + 1)**2").expand()
        lib.expand((a + b) ** 2).subs({a: 1, b: 2})
        lib.solve(a**2 - 4, a)
        lib.solve([a + b - 3, a - b - 1], [a, b])[a]
        lib.simplify(lib.sin(a) ** 2 + lib.cos(a) ** 2) == 1
        lib.Rational(1, 3) + 1
        float(lib.pi), int(lib.Integer(4)), round(lib.E.evalf(), 2)
        (a - a) is lib.S.Zero
        matrix = lib.Matrix([[1, 2], [3, 4]])
        matrix[0, 0] = a
        matrix.det(), matrix.shape, (matrix * matrix)[1, 1]
        a in (a + b).free_symbols
        isinstance(a, lib.Symbol), isinstance(a, local.Symbol), isinstance(a + 1, local.Symbol)
        a == local.Symbol("a"), hash(b) == hash(local.Symbol("b"))
        own = local.Symbol("a")
        own == a, own != b, own - a, own * a, {own: "found"}[a], a in {own}, [own].index(a)
        local.diff(own**2, a), local.solve(own**2 - 4, a), local.integrate(own, (a, 0, 2))
        (own + 1).subs(a, 2), (own + 1).subs({a: b}), (own + 1).has(a), local.simplify(a / own)
        local.Eq(own, a), local.Poly(own**2, a).degree(), local.limit(1 / own, a, lib.oo)
        local.Matrix([a, own]).T.diff(own), (own + 1).xreplace({a: 3}), local.expand((a + own) ** 2)
        lib.lambdify(a, a**2)(3)
        lib.integrate(a, (a, 0, 2)) > 1
        bool(a > 0)
        f"{lib.sqrt(8)}", lib.latex(a / b)
    """,
    "openpyxl": """
        book = lib.Workbook()
        book.create_sheet("data")["A1"] = 1
        sheet = book["data"]
        sheet.append([2, "b"])
        sheet.cell(row=3, column=1).value = "=SUM(A1:A2)"
        [[cell.value for cell in row] for row in sheet.iter_rows()]
        list(sheet.values), sheet.max_row, book.sheetnames
        sheet["A1"].font = lib.styles.Font(bold=True)
        sheet.column_dimensions["A"].width = 30
        for cell in sheet["A"]: cell.number_format = "0.0"
        book.active is book.worksheets[0], sheet.parent is book
        book.remove(book.active)
        book.save(saved := io.BytesIO())
        again = lib.load_workbook(saved)["data"]
        again["A1"].font.bold, again["A2"].number_format, again.column_dimensions["A"].width
        book["absent"]
    """,
    "pandas": """
        frame = lib.DataFrame({"n": [1, 2, 3], "k": list("aab")}, index=list("xyz"))
        frame["m"] = frame["n"] * 2
        frame.loc["x", "n"] = 10
        frame[frame["n"] > 2].to_dict()
        frame.groupby("k")["n"].sum().to_dict()
        frame.sort_values("n", inplace=True)
        frame.shape, list(frame.columns), frame["n"].max(), frame.dtypes["n"] == "int64"
        [row["m"] for _, row in frame.iterrows()], [row.n for row in frame.itertuples()]
        frame.apply(lambda row: row["n"] + 1, axis=1).tolist()
        mine = local.Series([100, 200, 300], index=list("zxy"))
        (mine + frame["n"]).to_dict(), (frame["n"] - mine).to_dict()
        (mine > frame["n"].reindex(mine.index)).tolist()
        mine.add(frame["n"]).to_dict()  # refused
        mine[frame["n"] > 2].to_dict()
        np.log(frame["n"]).round(1).to_dict(), np.mean(frame["n"]), np.asarray(frame["m"])
        table = local.DataFrame({"own": mine})
        table["theirs"] = frame["n"]
        table.to_dict()
        local.DataFrame({"own": mine, "theirs": frame["m"]}).to_dict()  # refused
        local.Series(frame["n"]).to_dict()  # refused
        local.DataFrame(frame).to_dict()  # refused
        local.concat([mine, frame["n"]]).to_dict()
        lib.concat([table, frame], axis=1).shape
        frame.merge(table, left_index=True, right_index=True).shape
        lib.isna(lib.Series([None], dtype="Int64")[0]), lib.to_datetime(["2020-01-02"])[0].day
        isinstance(frame, local.DataFrame), "n" in frame
        frame.to_csv(text := io.StringIO()), text.getvalue()
        bool(frame)
    """,
    "numpy": """
        generator = lib.random.default_rng(0)
        numbers = lib.arange(6)
        generator.shuffle(numbers)
        numbers
        lib.add(numbers, 1, out=numbers) is numbers
        lib.linalg.eigh(lib.eye(2)).eigenvalues
        masked = lib.ma.masked_less([1, 5], 2)
        masked.mean(), (masked + 1).filled(0), np.sum(masked)
        lib.unique([2, 1, 2], return_counts=True)
        lib.zeros(2, dtype=lib.float32).dtype
        lib.fill_diagonal(square := np.zeros((2, 2)), 1), square
        lib.polynomial.Polynomial([1, 2])(np.arange(2))
        [part.tolist() for part in lib.split(lib.arange(4), 2)]
    """,
    "networkx": """
        graph = lib.Graph()
        graph.add_edges_from(zip("abc", "bcd"), weight=1)
        graph.nodes["a"]["colour"] = "red"
        graph["a"]["b"]["weight"] = 5
        graph.get_edge_data("b", "c")["weight"] = 2
        for _, attributes in graph.nodes(data=True): attributes["seen"] = True
        dict(graph.nodes(data=True)), dict(graph.degree)
        lib.shortest_path(graph, "a", "d"), lib.path_weight(graph, "abc", "weight")
        part = graph.subgraph("ab")
        graph.remove_edge("a", "b")
        part.number_of_edges(), ("b", "c") in graph.edges, len(graph)
        sorted(map(sorted, lib.connected_components(graph)))
        try: lib.shortest_path(graph, "a", "d")\\nexcept lib.NetworkXNoPath: outcome = "no path"
        outcome
    """,
    "matplotlib.pyplot": """
        lib.switch_backend("agg")
        figure, axes = lib.subplots(1, 2)
        (line,) = axes[0].plot([1, 2], [3, 4], label="up")
        line.set_color("red")
        axes[1].bar(["a"], [1])[0].set_height(3)
        figure.axes[0].lines[0].get_color(), lib.gcf() is figure, line.axes is axes[0]
        [patch.get_height() for patch in lib.gca().patches]
        axes[0].legend().get_texts()[0].get_text()
        for each in axes.flat: each.set_title("title")
        [each.get_title() for each in figure.axes], axes[0].get_xlim()
        figure.savefig(image := io.BytesIO(), format="png"), image.getvalue()[:4]
        lib.close(figure), lib.get_fignums()
    """,
    "scipy.optimize": """
        visited = []
        result = lib.minimize(lambda x: (x[0] - 1) ** 2, [3.0], callback=visited.append)
        result.success, result["x"].round(3), len(visited) == result.nit
        np.allclose(result.x, 1), isinstance(result, dict)
        lib.brentq(lambda x: x - 0.5, 0, 1)
        rows, columns = lib.linear_sum_assignment([[4, 1], [2, 5]])
        rows, columns
    """,
    "torch": """
        _ = lib.manual_seed(0)
        model = lib.nn.Linear(2, 1)
        optimizer = lib.optim.SGD(model.parameters(), lr=0.1)
        inputs = lib.ones(4, 2)
        loss = local.nn.functional.mse_loss(model(inputs), local.zeros(4, 1))
        loss.backward(), optimizer.step(), loss.item()
        model.weight.tolist(), model.bias.grad.tolist(), model.weight.dtype is local.float32
        _ = model.state_dict()["bias"].zero_()
        model.bias.item(), local.is_tensor(model.bias)
        lib.nn.init.constant_(inputs, 2) is inputs, inputs
        local.cat([inputs[0], model.bias.detach()])
        local.save(model.state_dict(), saved := io.BytesIO()), saved.seek(0)
        local.load(saved, weights_only=False)["weight"]
        values, indices = lib.max(inputs, dim=0)
        values.tolist(), (inputs[0] * model.weight).sum().item()
    """,
}


def run_lines(program, lib, local):
    """For each line: whether it raised, and the text of its value or the name of its error."""
    names = {"lib": lib, "local": local, "np": np, "io": importlib.import_module("io")}
    outcomes = []
    for line in program:
        try:
            try:
                code = compile(line, "<line>", "eval")
            except SyntaxError:
                code = compile(line.replace("\\n", "\n"), "<line>", "exec")
            outcomes.append((False, re.sub("0x[0-9a-f]+", "", repr(eval(code, names)))))
        except Exception as error:
            outcomes.append((True, f"{type(error).__name__}: {error}"))
    return outcomes


def lines_of(name):
    return [line.strip() for line in PROGRAMS[name].strip().splitlines()]


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_line_gives_the_local_answer_or_is_refused(name):
    program, local = lines_of(name), importlib.import_module(name)
    expected = run_lines(program, local, local)
    assert sum(has_raised for has_raised, _ in expected) <= 1  # Or the program itself is wrong.
    with ChildProxy(partial(importlib.import_module, name)) as proxy:
        outcomes = run_lines(program, proxy.live, local)
    for line, outcome, wanted in zip(program, outcomes, expected, strict=True):
        has_raised, text = outcome
        is_refused = has_raised and "copy.deepcopy" in text
        assert outcome == wanted or (is_refused and line.endswith("# refused")), line


def test_at_most_one_line_in_twenty_may_be_refused():
    lines = [line for name in PROGRAMS for line in lines_of(name)]
    assert sum(line.endswith("# refused") for line in lines) <= len(lines) / 20
