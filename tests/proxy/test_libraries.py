"""Each library's first steps, run on the module itself and on `live`, with the same results."""

import copy
import importlib
import io
from functools import partial

import numpy as np
import pytest

from remoteobj import ChildProxy, ClosedError, lend

pytestmark = pytest.mark.extended


def use_sqlite(sqlite3, folder):
    connection = sqlite3.connect(folder / "films.db")
    cursor = connection.cursor()
    cursor.execute("create table film(title, year, score)")
    yield cursor.execute("select name from sqlite_master").fetchone()
    cursor.executemany("insert into film values(?, ?, ?)", [("Up", 2009, 8.3), ("Jaws", 1975, 8.1)])
    connection.commit()
    yield [*cursor.execute("select year, title from film order by year")]
    with pytest.raises(sqlite3.OperationalError), connection:
        connection.execute("delete from film")
        connection.execute("select * from absent")
    connection.row_factory = sqlite3.Row
    row = connection.execute("select * from film").fetchone()
    yield row["title"], row.keys(), tuple(row), cursor.description[0][0]
    connection.close()


def use_lxml(etree, folder):
    root = etree.Element("root", interesting="totally")
    root.append(etree.Element("first"))
    second = etree.SubElement(root, "second")
    second.text, root.attrib["hello"] = "TEXT", "Huhu"
    root.insert(0, etree.Element("zeroth"))
    yield root.tag, len(root), [child.tag for child in root], root[-1].text, sorted(root.keys())
    yield root.index(root[1]), root == root[0].getparent(), etree.iselement(root), dict(root.attrib)
    root[0] = root[-1]
    yield etree.tostring(root, pretty_print=True), [each.tag for each in root.iter()]
    yield root.xpath("string()"), [each.tag for each in root[:2]], root.find("second").text
    tree = etree.parse(io.BytesIO(b"<a><b x='1'/></a>"))
    tree.write(output := io.BytesIO())
    yield output.getvalue(), [each.get("x") for each in tree.findall("b")]
    with pytest.raises(etree.XMLSyntaxError):
        etree.fromstring("<a>")


def use_pypdfium2(pdfium, folder):
    new = pdfium.PdfDocument.new()
    new.new_page(200, 100)
    new.save(output := io.BytesIO())
    document = pdfium.PdfDocument(output.getvalue())
    page = document[0]
    yield len(document), document.get_version(), page.get_size(), [*document.get_toc()]
    image = page.render(scale=1, rotation=90).to_pil()
    yield image.size, np.asarray(image).sum(), page.get_textpage().get_text_bounded()
    document.close()


def use_pillow(image_module, folder):
    image_module.new("RGB", (60, 40), "red").save(folder / "red.png")
    with image_module.open(folder / "red.png") as image:
        yield image.format, image.size, image.mode
        region = image.crop((0, 0, 20, 10)).transpose(image_module.Transpose.ROTATE_90)
        image.paste(region.point(lambda value: value // 2), (5, 5))
        red, green, blue = image.split()
        image.thumbnail((30, 30))
    merged = image_module.merge("RGB", (blue, green, red))
    merged.load()[0, 0] = 1, 2, 3
    with open(folder / "out.jpg", "wb") as file:
        merged.save(file, "JPEG")
    yield image.size, np.asarray(merged).tolist(), (folder / "out.jpg").read_bytes()


def use_torch(torch, folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.rand(8, 2)
    yield str(model.to("cpu").eval()), model.training, model[0].weight.shape, model(inputs).tolist()
    with torch.no_grad():
        model[0].weight *= 2
        yield model(inputs).requires_grad
    optimizer.param_groups[0]["lr"] = 0.5
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    torch.save(model.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    yield {name: each.tolist() for name, each in torch.load(saved).items()}
    yield copy.deepcopy(model)(inputs).tolist()


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("sqlite3", use_sqlite),
        ("lxml.etree", use_lxml),
        ("pypdfium2", use_pypdfium2),
        ("PIL.Image", use_pillow),
        ("torch", use_torch),
    ],
)
def test_live_gives_the_local_results(name, use, tmp_path_factory):
    expected = [*use(importlib.import_module(name), tmp_path_factory.mktemp("here"))]
    with ChildProxy(partial(importlib.import_module, name)) as proxy:
        assert [*use(proxy.live, tmp_path_factory.mktemp("there"))] == expected


def test_a_file_that_is_read_after_its_command_says_what_to_do(tmp_path):
    with ChildProxy(partial(importlib.import_module, "PIL.Image")) as proxy:
        proxy.live.new("L", (900, 900)).save(output := io.BytesIO(), "PNG")
        image = proxy.live.open(output)
        with pytest.raises(ClosedError, match="its bytes or its path"):
            image.load()


def test_gradients_reach_the_workers_model_and_never_stop_in_silence():
    local_torch = importlib.import_module("torch")
    with ChildProxy(partial(importlib.import_module, "torch")) as proxy:
        torch, seen = proxy.live, []
        model = torch.nn.Linear(2, 1)
        local_torch.relu(model(torch.ones(2)).exp()).log().sum().backward()
        assert local_torch.allclose(model.weight.grad, local_torch.ones(1, 2))
        own = local_torch.ones(2, requires_grad=True)
        for argument in own, 2 * own, local_torch.nn.Parameter(own):
            with pytest.raises(RuntimeError, match="cannot flow from the worker"):
                model(argument).sum().backward()
            model(argument.detach()).sum().backward()
        model.apply(lend(lambda _: seen.append(1)))
        assert seen == [1]


def test_a_tensor_is_copied_only_if_nothing_else_uses_its_memory():
    torch = importlib.import_module("torch")

    class Store:
        def __init__(self):
            self.tensor, self.array = torch.zeros(4), np.zeros(4)

        def evaluate(self, source):
            return eval(source, {"self": self, "torch": torch})

    fresh = "torch.ones(4)", "torch.ones(4).view(2, 2)", "self.tensor + 1"
    shared = "self.tensor[1:]", "self.tensor.detach()", "torch.from_numpy(self.array)"
    others = "torch.ones(1, requires_grad=True)", "torch.ones(1, device='meta')"
    with ChildProxy(Store) as store:
        for source in *fresh, *shared, *others:
            result = store.live.evaluate(source)
            assert (type(result) is torch.Tensor) == (source in fresh), source
            assert isinstance(result, torch.Tensor)
        # Compiled code must not take the stand-in for a real tensor, whose memory it would read.
        assert torch.as_tensor(store.live.tensor).tolist() == [0] * 4
