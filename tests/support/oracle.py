"""What transformers makes of the same checkpoint."""

import random
from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

from tests.support.checkpoints import auto_class

TOLERANCE = 1e-3


def random_prompt(length, vocab_size, seed=0):
    generator = random.Random(f"{seed} {length}")
    return [generator.randrange(3, vocab_size) for _ in range(length)]


def spare_rows(folder, vocab_size):
    """The ids that the model has a row for, and its tokenizer no token."""
    file = Path(folder, "tokenizer.json")
    count = Tokenizer.from_file(str(file)).get_vocab_size() if file.exists() else vocab_size
    return list(range(count, vocab_size))


class Oracle:
    def __init__(self, model, dtype=torch.float32, **options):
        options |= {"dtype": dtype, "experts_implementation": "eager"}  # which takes odd sizes
        self.model = auto_class(AutoConfig.from_pretrained(model).model_type).from_pretrained(
            model, **options
        )
        self.model.generation_config.eos_token_id = None
        # AutoTokenizer would rebuild it from the name of its class, and not run the file.
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        self.vocab_size = self.model.config.get_text_config().vocab_size
        self.spare_rows = list(range(len(self.tokenizer), self.vocab_size))
        self._generate = cache(self._generate)

    @torch.inference_mode()
    def logprobs(self, tokens):
        """Row i is the distribution of token i + 1."""
        return self.model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

    def logprobs_of(self, tokens):
        return self.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]].tolist()

    def generate(self, prompt, count, **options):
        """Greedy tokens, and the model's own logprobs at each."""
        return self._generate(tuple(prompt), count, **options)

    def check_greedy(self, prompt, tokens, logprobs, is_processed=False):
        """Processed logprobs, such as TGI's, are among the tokens that could be sampled."""
        expected, distributions = self.generate(prompt, len(tokens))
        if is_processed:
            spare = torch.tensor(self.spare_rows, dtype=torch.long)
            distributions = distributions.index_fill(1, spare, -torch.inf).log_softmax(-1)
        for token, logprob, wanted, row in zip(
            tokens, logprobs, expected, distributions, strict=True
        ):
            assert logprob == pytest.approx(float(row[token]), abs=TOLERANCE)
            if token != wanted:
                assert row[wanted] - row[token] < TOLERANCE, "not a tie, so the wrong token"
                return

    @torch.inference_mode()
    def _generate(self, prompt, count, **options):
        output = self.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
            suppress_tokens=self.spare_rows or None,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        distributions = torch.cat(output.logits).log_softmax(-1)
        return output.sequences[0, len(prompt) :].tolist(), distributions
