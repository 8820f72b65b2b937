import asyncio
from array import array

import psutil

from plimsoll_proto.logs import LogConfig
from plimsoll_router.engine.scheduling.sequence import Call, Prompt, Work
from plimsoll_router.frontend.requests.constraint import from_regex
from plimsoll_router.grammar.masker import Masker
from plimsoll_router.grammar.messages import WorkerConfig
from plimsoll_router.memory import GRAMMAR_BYTES
from tests.support.checkpoints import END_TOKEN, VOCAB_SIZE, byte_level_tokenizer


def test_calls_share_a_grammar_but_not_their_place_in_it_and_outlive_a_hang(tmp_path):
    tokenizer, file = byte_level_tokenizer(), tmp_path / "tokenizer.json"
    tokenizer.save(str(file))
    x, z = map(tokenizer.token_to_id, "xz")

    def allowed(mask):
        return [token for token in range(VOCAB_SIZE) if int.from_bytes(mask, "little") >> token & 1]

    async def run():
        masker = Masker(WorkerConfig(file, VOCAB_SIZE, [END_TOKEN], GRAMMAR_BYTES), LogConfig())
        await masker.start()
        grammars = [masker.register(from_regex("regex", "xz")) for _ in range(70)]
        assert len({grammar.id for grammar in grammars}) == 1
        assert masker.register(from_regex("regex", "zx")).id != grammars[0].id
        sequences = []
        for arrival, grammar in enumerate(grammars):
            work = Work([Prompt(array("i", [5]), 9)], grammar=grammar)
            sequences.append(Call(work, arrival).next_sequence())
            sequences[-1].output.extend([x, z][: arrival % 3])
        expected = [[[x], [z], [END_TOKEN]][arrival % 3] for arrival in range(70)]
        try:
            assert list(map(allowed, await masker.masks(sequences))) == expected
            psutil.Process(masker.pid).suspend()
            assert list(map(allowed, await masker.masks(sequences))) == expected
        finally:
            psutil.Process(masker.pid).kill()

    asyncio.run(run())
