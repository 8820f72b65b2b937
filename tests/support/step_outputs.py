"""Stands in for the front end: numbers requests, and gathers each sequence's output."""

from array import array
from dataclasses import dataclass, field

from plimsoll_router.messages import ANONYMOUS, AddRequest, FinishReason, Logprobs, Prompt


@dataclass(eq=False)
class SequenceResult:
    id: int
    request: AddRequest
    prompt: Prompt
    choice: int
    has_started: bool = False
    cached_tokens: int | None = None
    output: array = field(default_factory=lambda: array("i"))
    logprobs: Logprobs = field(default_factory=Logprobs)
    prompt_logprobs: Logprobs = field(default_factory=Logprobs)
    finish: FinishReason | None = None


class Results:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.sequences = []  # by id

    def add(self, prompts, priority=0, caller=ANONYMOUS):
        """Queue one request, and return its sequences."""
        request = AddRequest(len(self.sequences), prompts, priority, caller)
        for prompt in prompts:
            for choice in range(prompt.params.n):
                self.sequences.append(SequenceResult(len(self.sequences), request, prompt, choice))
        self._scheduler.add(request)
        return self.sequences[request.id :]

    def complete(self, result, seconds=0):
        output = self._scheduler.complete(result, seconds)
        for id_ in output.started:
            sequence = self._unfinished(id_, has_started=False)
            sequence.has_started = True
        for id_, count in output.cached_tokens.items():
            assert self._unfinished(id_).cached_tokens is None, "its prefill ended twice"
            self.sequences[id_].cached_tokens = count
        for id_, token in zip(output.sequence_ids, output.token_ids, strict=True):
            self._unfinished(id_).output.append(token)
        for id_, logprobs in output.logprobs.items():
            self._unfinished(id_).logprobs.extend(logprobs)
        for id_, logprobs in output.prompt_logprobs.items():
            self._unfinished(id_).prompt_logprobs.extend(logprobs)
        for id_, finish in output.finished.items():
            self._unfinished(id_).finish = finish
        return output

    def _unfinished(self, id_, has_started=True):
        sequence = self.sequences[id_]
        assert sequence.finish is None, "there is output for a sequence that has ended"
        assert sequence.has_started == has_started, "a sequence did not start exactly once"
        return sequence


def run_to_end(scheduler, prompts, run_plan):
    """Each prompt is a request of its own. Return all their sequences."""
    results = Results(scheduler)
    for prompt in prompts:
        results.add([prompt])
    while step := scheduler.plan():
        results.complete(run_plan(step.plan))
    assert all(sequence.finish for sequence in results.sequences)
    return results.sequences
