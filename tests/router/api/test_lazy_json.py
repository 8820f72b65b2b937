import json

from hypothesis import example, given
from hypothesis import strategies as st

from plimsoll_router.frontend.api.lazy_json import dumps, fill_in

AWKWARD = st.text(st.sampled_from('a,\n "\\[]\u2028\u0085é'))


@given(st.lists(st.text() | AWKWARD, min_size=1))
@example([",\n  ", '","', "", "\n]"])
def test_texts_filled_in_together_are_what_each_would_be_alone(texts):
    filled = fill_in(b'{"text":', texts, b"}\n")
    assert filled == b"".join(dumps({"text": text}) + b"\n" for text in texts)
    assert [json.loads(line)["text"] for line in filled.decode().splitlines()] == texts
