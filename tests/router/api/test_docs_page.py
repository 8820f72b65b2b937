"""`/docs`, and the descriptions and examples that it shows."""

import re
from html.parser import HTMLParser

import orjson
import pytest

from plimsoll_router.frontend.api.openapi import describe_api

API = describe_api("1")
SCHEMAS = API["components"]["schemas"]
BODIES = {
    path: operation["requestBody"]["content"]["application/json"]
    for path, operations in API["paths"].items()
    for operation in operations.values()
    if "requestBody" in operation
}


def request_fields():
    """Of every object that any body can hold, at any depth."""
    found, unvisited = {}, [BODIES]
    while unvisited:
        for name in re.findall(
            r'"#/components/schemas/(.+?)"', orjson.dumps(unvisited.pop()).decode()
        ):
            if name not in found:
                found[name] = SCHEMAS[name]["properties"]
                unvisited.append(SCHEMAS[name])
    return {f"{name}.{key}": field for name in found for key, field in found[name].items()}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.attributes, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


def test_every_request_field_has_a_description():
    fields = request_fields()
    assert {"Parameters.top_p", "ChatBody.messages", "TextSource.data"} <= fields.keys()
    assert [name for name, field in fields.items() if not field.get("description")] == []


def test_the_page_has_every_route_and_field_and_loads_nothing(tiny_server):
    response = tiny_server.http.get("/docs")
    assert response.headers["content-security-policy"].startswith("default-src 'none';")
    page = Page(response.text)
    assert set(page.values("data-path")) == API["paths"].keys()
    for name, field in request_fields().items():
        assert name.split(".")[1] in page.text
        assert field["description"].replace("`", "") in page.text
    ids = page.values("id")
    assert len(ids) == len(set(ids))
    assert set(page.values("href", "src")) - {f"#{id_}" for id_ in ids} == {"api-doc/openapi.json"}


@pytest.mark.parametrize("path", BODIES)
def test_each_example_is_served(tiny_server, path):
    assert tiny_server.http.post(path, json=BODIES[path]["example"]).status_code == 200
