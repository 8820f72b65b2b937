"""The router's end of the grammar process, which it replaces if an answer does not come in time."""

import asyncio
import logging
import re
import subprocess
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

from plimsoll_proto.control import Failed, spawn_child
from plimsoll_proto.errors import StartError
from plimsoll_proto.logs import LogConfig
from plimsoll_proto.sizes import format_size
from plimsoll_router.engine.scheduling.sequence import Grammar, Sequence
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import Constraint
from plimsoll_router.grammar.messages import COMPLETE, Answer, Question, Refusal, WorkerConfig

log = logging.getLogger(__name__)

# For compiling a grammar, and for each mask. Both usually take a millisecond or two.
TIME_LIMIT_SECONDS = 2
_START_SECONDS = 60
_QUOTATION = re.compile(r"\s*\d*\s*\|")

_Asked = tuple[Grammar, tuple[int, int] | None, "array[int]"]


class Masker:
    def __init__(self, config: WorkerConfig, logs: LogConfig) -> None:
        self._config, self._logs = config, logs
        # All talk with the process is on this thread, which also has to outlive it.
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._turn_to_check = asyncio.Lock()
        self._next_check_at = 0.0

    async def start(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._start))

    @property
    def pid(self) -> int:
        return self._process.pid

    def register(self, constraint: Constraint) -> Grammar:
        """Named by its text, so that the calls that share a schema compile it once."""
        digest = blake2b(f"{constraint.syntax} {constraint.source}".encode(), digest_size=16)
        id_ = int.from_bytes(digest.digest())
        return Grammar(id_, constraint.field, constraint.syntax, constraint.source)

    async def check(self, grammar: Grammar) -> None:
        """Compile it and compute its first mask.

        Running steps wait for the same process. So checks queue here, not in front of their masks,
        and get at most half of its time.
        """
        async with self._turn_to_check:
            await asyncio.sleep(max(0, self._next_check_at - time.monotonic()))
            began = time.monotonic()
            asked: list[_Asked] = [(grammar, None, array("i"))]
            try:
                (answer,) = await asyncio.wrap_future(self._thread.submit(self._answer, asked))
            finally:
                self._next_check_at = 2 * time.monotonic() - began
        if isinstance(answer, Refusal):
            raise InvalidRequestError(grammar.field, f"cannot be used: {_brief(answer)}")

    async def masks(self, sequences: list[Sequence]) -> list[bytes | str]:
        """For each sequence, the tokens allowed next, or why its grammar cannot go on."""
        asked: list[_Asked] = [
            (s.call.work.grammar, (s.call.arrival, s.index), s.output[:])
            for s in sequences
            if s.call.work.grammar
        ]
        answers = await asyncio.wrap_future(self._thread.submit(self._answer, asked))
        return [_brief(answer) if isinstance(answer, Refusal) else answer for answer in answers]

    async def is_incomplete(self, sequence: Sequence) -> bool:
        """Whether a stop ended this sequence before its text matched its grammar."""
        return await asyncio.wrap_future(self._thread.submit(self._is_incomplete, sequence))

    def _is_incomplete(self, sequence: Sequence) -> bool:
        grammar, kept_output = sequence.call.work.grammar, sequence.call.work.kept_output
        if grammar is None or kept_output is None or (kept := kept_output(sequence)) is None:
            return False
        question = Question(grammar.id, None, kept.tokens, ending=kept.text)
        (answer,) = self._ask([question])
        if answer is None:
            (answer,) = self._ask([question._replace(grammar=(grammar.syntax, grammar.source))])
        return answer != COMPLETE  # an output that could not be checked is not called complete

    def _answer(self, asked: list[_Asked]) -> list[bytes | Refusal]:
        answers = self._ask([Question(grammar.id, index, ids) for grammar, index, ids in asked])
        settled: list[bytes | Refusal] = []
        refusals: dict[int | None, Refusal] = {}  # by call
        for (grammar, sequence, tokens), answer in zip(asked, answers, strict=True):
            call = sequence[0] if sequence else None
            answer = answer or refusals.get(call)
            if answer is None:
                source = grammar.syntax, grammar.source
                (answer,) = self._ask([Question(grammar.id, sequence, tokens, source)])
            assert answer is not None
            if isinstance(answer, Refusal):
                refusals[call] = answer
            settled.append(answer)
        return settled

    def _ask(self, questions: list[Question]) -> list[Answer]:
        if self._process.poll() is not None:
            try:
                self._start()
            except (OSError, StartError) as error:
                log.error(error)
                return [Refusal("the grammar process is down")] * len(questions)
        answers: list[Answer] = []
        try:
            self._connection.send(questions)
            while len(answers) < len(questions) and self._connection.poll(TIME_LIMIT_SECONDS):
                if isinstance(some := self._connection.recv(), Failed):
                    raise EOFError
                answers += some
        except (EOFError, OSError):
            pass
        if len(answers) < len(questions):
            log.warning("A grammar passed its limits. Replacing the grammar process.")
            self._process.kill()
            self._process.wait()
            # Of several, any could be to blame. They will be asked again one by one.
            if len(questions) - len(answers) == 1:
                limits = f"{TIME_LIMIT_SECONDS} seconds or {format_size(self._config.memory)}"
                answers.append(Refusal(f"it is too complex, and takes more than {limits}"))
        return answers + [None] * (len(questions) - len(answers))

    def _start(self) -> None:
        module = "plimsoll_router.grammar.worker"
        self._process, self._connection = spawn_child(
            "grammars", module, self._config, self._logs, stderr=subprocess.DEVNULL
        )
        try:
            is_heard = self._connection.poll(_START_SECONDS)
            failure = self._connection.recv() if is_heard else Failed("it hangs")
        except EOFError:
            failure = Failed("it died")
        if failure is not None:
            self._process.kill()
            self._process.wait()
            raise StartError(f"The grammar process does not start: {failure.reason}.")


def _brief(refusal: Refusal) -> str:
    """Without the lines that quote the grammar, which the client may not have written as such."""
    lines = [line for line in refusal.reason.splitlines() if not _QUOTATION.match(line)]
    return " ".join(" ".join(lines).split())[:500]
