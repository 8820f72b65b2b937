"""A template's learnt format, its parser and its grammar, and random messages to try on them."""

import json
import re
from itertools import pairwise

from plimsoll_router.config import TemplateTraits
from plimsoll_router.frontend.requests.chat import reply_rules, reply_start
from plimsoll_router.frontend.requests.request import GenerationRequest
from plimsoll_router.frontend.requests.tools import Tool, Toolbox
from plimsoll_router.frontend.text.conversation import Chat
from plimsoll_router.frontend.text.probing import probe
from plimsoll_router.frontend.text.replies.learning import learn
from plimsoll_router.frontend.text.replies.options import Start
from plimsoll_router.frontend.text.replies.parser import Kind, ReplyParser
from plimsoll_router.frontend.text.replies.tokens import ReplyTokens
from plimsoll_router.frontend.text.template import RenderError, Template
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.grammar.matching import Vocabulary
from tests.support.checkpoints import END_TOKEN, byte_level_tokenizer

# Added tokens that no format uses, and that text may have.
_OTHER_TOKENS = ["<em>"]
_WORDS = [
    *(
        "tide",
        "Oslo",
        "é",
        "船",
        "🚢",
        "12",
        "null",
        "True",
        "<em>",
        "</",
        "<",
        ">",
        "<tool",
        "name",
    ),
    *('"', "'", "\\", "\\n", "{", "}", "[", "]", ",", ":", "=", "$key", "&amp;", "(", ")"),
    *(" ", " ", "  ", "\n", "\n\n", "\t", "\r\n"),
]
_KEYS = ["port", "ports", "when", "x", "größe", "max-depth", "two words", "name", "type"]
_NAMES = ["tide", "tide_table", "sea.level", "get-ship", "größe"]


class Replies:
    """`marks_are` special, added or text: what the marks are to the tokenizer."""

    def __init__(self, folder, source, marks=(), marks_are="special", end_tokens=()):
        plain = byte_level_tokenizer()
        plain.add_tokens([*_OTHER_TOKENS, *(marks if marks_are == "added" else ())])
        plain.add_special_tokens([*end_tokens, *(marks if marks_are == "special" else ())])
        plain.save(str(file := folder / "tokenizer.json"))
        self.tokenizer, self._ends = Tokenizer(file), ["</s>", *end_tokens]
        self.end_ids = [plain.token_to_id(token) for token in self._ends]
        self.vocabulary = Vocabulary(file.read_text(), plain.get_vocab_size(), self.end_ids)
        self._added = [token.content for token in plain.get_added_tokens_decoder().values()]
        special = {"bos_token": "<s>", "eos_token": "</s>"}
        self._template = Template(source, special, TemplateTraits())
        traits = probe({"default": source}, special, self._added, self._ends).traits
        self.format, self.problem = learn(source, special, traits, self._added, self._ends)
        self.tokens = ReplyTokens(self.format, self.tokenizer, self.end_ids)

    def rules(self, schemas, start=Start.BEGINNING, constraint=None, is_strict=False, **choice):
        """The parser's options, and a matcher."""
        toolbox = Toolbox([Tool(tool, is_strict) for tool in as_tools(schemas)], **choice)
        request = GenerationRequest((), constraint=constraint)
        options, grammar = reply_rules(self.tokens, start, toolbox, request, has_budget=True)
        matcher = self.vocabulary.compile(grammar.syntax, grammar.source, grammar.outer)
        return options, matcher

    def accepts(self, matcher, text, random=None):
        """With `random`, the text is cut into other tokens than the tokenizer would choose."""
        assert not matcher.is_error(), matcher.get_error()
        parts = re.split(f"({'|'.join(map(re.escape, self._added))})", text)
        pieces = [
            piece
            for part in parts
            for piece in (cut(part, random) if random and part not in self._added else [part])
        ]
        tokens = [token for piece in pieces for token in self.tokenizer.encode(piece)]
        matcher = matcher.deep_copy()
        for token in [*tokens, END_TOKEN]:
            mask = self.vocabulary.mask(matcher)
            assert isinstance(mask, bytes), mask
            if not mask[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    def walk(self, matcher, random, hints=""):
        """A random text that the grammar allows, or None if it gets too long.

        It often takes the next token of `hints` if it may, to get further than chance would.
        """
        matcher, tokens, size = matcher.deep_copy(), [], len(self.tokenizer.plain_texts)
        hinted, at = self.tokenizer.encode(hints) or [END_TOKEN], 0
        while len(tokens) < 400:
            mask = self.vocabulary.mask(matcher)
            assert isinstance(mask, bytes), (mask, self.tokenizer.decode(tokens))
            bits = int.from_bytes(mask, "little")
            ahead = ((at + step) % len(hinted) for step in range(len(hinted)))
            place = next((each for each in ahead if bits >> hinted[each] & 1), None)
            if bits >> END_TOKEN & 1 and random.random() < (0.5 if at >= len(hinted) else 0.01):
                return self.tokenizer.decode(tokens)
            if place is not None and random.random() < 0.9:
                token, at = hinted[place], place + 1
            else:
                token = random.choice([each for each in range(size) if bits >> each & 1])
            if token in self.end_ids:
                return self.tokenizer.decode(tokens)
            tokens.append(token)
            matcher.consume_token(token)
        return None

    def written(self, message, schemas):
        """The reply as the template renders it, and where its prompt leaves it. Or None."""
        user = {"role": "user", "content": "Go"}
        variables = {"tools": as_tools(schemas), "enable_thinking": bool(message["reasoning"])}
        prompt = self._render(variables | {"messages": [user], "add_generation_prompt": True})
        marked = message | {"reasoning": message["reasoning"] and "@reasoning"}
        for assistant, trial in zip(_shapes(message), _shapes(marked), strict=True):
            text = self._render(variables | {"messages": [user, trial]})
            if text is not None and "'thinking':" not in text and marked["reasoning"] in text:
                text = self._render(variables | {"messages": [user, assistant]})
                break
        else:
            return None
        if not text.startswith(prompt):  # only the prompt has the marks of reasoning
            prompt = prompt[: prompt.rfind("<think>")] if "<think>" in prompt[-30:] else prompt
            while not text.startswith(prompt):
                prompt = prompt[:-1]
        reply = re.split("|".join(map(re.escape, self._ends)), text[len(prompt) :])[0]
        return reply, reply_start(self.tokens.syntax, Chat([]), prompt)

    def _render(self, variables):
        try:
            return self._template.render(variables, 10**6).text
        except RenderError:
            return None

    def rendered_parts(self, message):
        """The message without what the template would drop or refuse."""
        marked = {
            "reasoning": message["reasoning"] and "@reasoning",
            "content": message["content"] and "@content",
            "calls": [(f"call{index}", {}) for index in range(len(message["calls"]))],
        }

        def kept(of, count, parts):
            return {key: of[key] * (key in parts) for key in ("reasoning", "content")} | {
                "calls": of["calls"][:count]
            }

        for count in len(message["calls"]), 1, 0:
            for parts in ("reasoning", "content"), ("reasoning",), ("content",), ():
                trial = kept(marked, count, parts)
                reply = self.written(trial, {"unused": {"properties": {}}})
                expected = [trial["reasoning"], trial["content"], *dict(trial["calls"])]
                # gpt-oss's template writes content beside calls as reasoning.
                swapped = trial | {"reasoning": trial["content"], "content": trial["reasoning"]}
                if trial["content"] and reply == self.written(swapped, {"unused": {}}):
                    continue
                if reply and any(expected) and all(each in reply[0] for each in expected):
                    return kept(message, count, parts)
        return None

    def check_round_trip(self, random):
        """Returns the message that it tried, or None if the template has no part of it."""
        message, schemas = random_message(random)
        message = self.rendered_parts(message)
        if message is None:
            return None
        text, start = self.written(message, schemas)
        is_forced = message["calls"] and not message["content"] and random.randrange(2)
        options, matcher = self.rules(schemas, start, mode="required" if is_forced else "auto")
        for pieces in [text], list(text), cut(text, random):
            assert parse(options, pieces) == message, (text, parse(options, pieces), message)
        assert self.accepts(matcher, text), (text, schemas)
        assert self.accepts(matcher, text, random), (text, schemas)
        return message


def random_message(random):
    """And the schemas of the tools."""
    schemas = {name: _object_schema(random, 2) for name in random.sample(_NAMES, 3)}
    names = random.choices(list(schemas), k=random.choice([0, 1, 1, 2, 3]))
    message = {
        "reasoning": _prose(random) * random.randrange(2),
        "content": _prose(random) * (not names or random.randrange(2)),
        "calls": [(name, _value(random, schemas[name])) for name in names],
    }
    return message, schemas


def as_tools(schemas):
    return [
        {"type": "function", "function": {"name": name, "description": "A", "parameters": schema}}
        for name, schema in schemas.items()
    ]


def cut(text, random):
    places = sorted(random.choices(range(len(text) + 1), k=len(text) // 3))
    return [text[start:stop] for start, stop in pairwise([0, *places, len(text)])]


def parse(options, pieces):
    parser = ReplyParser(options)
    parts = [part for piece in pieces for part in parser.feed(piece)]
    texts, calls = {Kind.REASONING: "", Kind.CONTENT: ""}, []
    for kind, text in [*parts, *parser.feed("", is_last=True)]:
        if kind is Kind.CALL:
            name, arguments = text, ""
        elif kind is Kind.ARGUMENTS:
            arguments += text
        elif kind is Kind.CALL_END:
            calls.append((name, json.loads(arguments)))
        else:
            texts[kind] += text
    assert not parser.is_in_call, "".join(pieces)
    return {"reasoning": texts[Kind.REASONING], "content": texts[Kind.CONTENT], "calls": calls}


def _shapes(message):
    """Templates take reasoning and arguments in several shapes."""
    reasoning, content = message["reasoning"], message["content"]
    fields = dict.fromkeys(["reasoning_content", "thinking"] * bool(reasoning), reasoning)
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
    for write in dict, lambda arguments: json.dumps(arguments, ensure_ascii=False):
        calls = [
            {
                "id": f"abcdefgh{at}",
                "type": "function",
                "function": {"name": n, "arguments": write(a)},
            }
            for at, (n, a) in enumerate(message["calls"])
        ]
        shared = {"role": "assistant"} | ({"tool_calls": calls} if calls else {})
        yield shared | {"content": content} | fields
        if reasoning:
            yield shared | {"content": parts}


def _text(random):
    return "".join(random.choices(_WORDS, k=random.randrange(8)))


def _prose(random):
    """Templates trim it, so white space at its ends would be ambiguous."""
    return _text(random).strip() or "Aye"


def _object_schema(random, depth):
    properties = {
        key: _schema(random, depth - 1) for key in random.sample(_KEYS, random.randrange(5))
    }
    required = [key for key in properties if random.randrange(2)]
    return {"type": "object", "properties": properties, "required": required}


def _schema(random, depth):
    kinds = ["string", "string", "integer", "number", "boolean", "enum", "short", "optional"]
    match kind := random.choice(kinds + ["object", "array", "map"] * (depth >= 0)):
        case "enum":
            return {"type": "string", "enum": ["high", "high water", "12", "true"]}
        case "short":
            return {"type": "string", "maxLength": 40}
        case "optional":
            return {"anyOf": [_schema(random, depth - 1), {"type": "null"}]}
        case "object":
            return _object_schema(random, depth)
        case "array":
            return {"type": "array", "items": _schema(random, depth - 1)}
        case "map":
            return {"type": "object", "additionalProperties": _schema(random, depth - 1)}
    return {"type": kind}


def _value(random, schema, may_be_null=False):
    if "anyOf" in schema:
        return _value(random, random.choice(schema["anyOf"]), may_be_null=True)
    if "enum" in schema:
        return random.choice(schema["enum"])
    match schema["type"]:
        case "string":
            # A grammar has no added tokens inside JSON, where a model spells them out.
            text = _text(random).replace("<em>", "")
            return "none" if may_be_null and text == "null" else text
        case "array":
            return [_value(random, schema["items"]) for _ in range(random.randrange(3))]
        case "object" if "properties" in schema:
            keys = [
                k for k in schema["properties"] if k in schema["required"] or random.randrange(2)
            ]
            random.shuffle(keys)
            return {key: _value(random, schema["properties"][key]) for key in keys}
        case "object":
            keys = random.sample(_KEYS, random.randrange(3))
            return {key: _value(random, schema["additionalProperties"]) for key in keys}
    choices = {"integer": [0, -7, 4711], "number": [2, -0.5, 1e-07], "boolean": [True, False]}
    return random.choice(choices.get(schema["type"], [None]))
