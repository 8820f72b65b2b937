"""Two simple admission policies to measure the real one against.

Both serve the queue strictly in order. They share the real scheduler's cache, steps and preemption.
"""

from plimsoll_router.engine.scheduling.scheduler import Scheduler


class _InOrder:
    def __init__(self, batch, fits):
        self._batch, self._fits = batch, fits

    def plan(self, budget):
        batch, queue = self._batch, self._batch.queue
        for sequence in batch.prefilling[:]:
            if budget and sequence.slot is not None:
                budget -= batch.prefill(sequence, budget)
        while budget and queue and batch.free_slots and not batch.prefilling:
            head = queue.head
            hit = batch.cache.look_up(head)
            if head.pending or not self._fits(head, hit):
                return
            batch.start(head, hit)
            budget -= batch.prefill(head, budget)


class AdmitWhatFits(Scheduler):
    """As in vLLM: a sequence starts as soon as there are pages for the tokens that it has now."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.prefills = _InOrder(self.batch, self.fits)

    def fits(self, sequence, hit):
        return hit.pages_to_take <= self.cache.pool.available


class FullReservation(AdmitWhatFits):
    """As in TGI: a sequence starts only if all can run to their token limits."""

    def fits(self, sequence, hit):
        reserved = sum(self.cache.peak_pages(s.max_computed) for s in [*self.running, sequence])
        return reserved <= self.cache.pool.size
