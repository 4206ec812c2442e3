"""A native library, none of whose objects can be pickled."""

import pytest
from lxml import etree

from remoteobj import ChildProxy

PAGE = "<shelf><book year='1815'>Emma</book><book year='1901'>Kim</book></shelf>"


@pytest.mark.smoke
def test_a_tree_is_read_and_changed_where_it_is(make_proxy):
    proxy = make_proxy(lambda: etree.fromstring(PAGE))
    shelf = proxy.live
    assert [(book.text, book.get("year")) for book in shelf] == [("Emma", "1815"), ("Kim", "1901")]
    (old,) = shelf.xpath("book[@year < 1900]")
    old.text = "Persuasion"
    shelf.append(old)
    assert list(proxy.stream("itertext")) == ["Kim", "Persuasion"]
    with proxy.ref_sync("find", "book") as first:
        proxy.call_sync("remove", first)
    assert len(shelf) == 1 and shelf[0].getparent().tag == "shelf"


def test_a_syntax_error_keeps_its_position():
    with ChildProxy(list) as proxy, pytest.raises(etree.XMLSyntaxError) as caught:
        proxy.apply_sync(lambda _: etree.fromstring("<a>\n<b></a>"))
    assert caught.value.lineno == caught.value.position[0] == 2
