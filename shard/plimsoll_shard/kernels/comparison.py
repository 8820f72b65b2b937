"""Runs each tuned operation beside its definition, and compares all that the two write.

It knows nothing of any one operation. The definition works on the caller's tensors, and the tuned
kernel on copies of them. So every kernel gets sound inputs, whatever the kernels before it did.

Each back end has its own layout in the KV cache and in a state. So each of the two has a pool of
its own, and what it writes there is compared through the results of the steps that read it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.checking import CheckedKernels, summarize
from plimsoll_shard.kernels.operation import Kernels, NoKernelError, Operation
from plimsoll_shard.kernels.tolerance import FP8_INPUTS_TOLERANCE, WrongResultError, require_close


@dataclass
class Findings:
    """By the operations' names. One that is in neither has not been compared."""

    passed: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)  # the first reason

    def fail(self, name: str, reason: str) -> None:
        self.failures.setdefault(name, reason)


class ComparedKernels(CheckedKernels):
    """A tuned kernel's failure goes into `findings`. A definition's ends the start."""

    def __init__(
        self,
        create_kernels: Callable[[], Kernels],
        where: str,
        findings: Findings,
        tolerance: float,
    ) -> None:
        super().__init__(create_kernels(), where)
        self.findings, self.tolerance, self._create_kernels = findings, tolerance, create_kernels
        # Each kind of operation has a back end to itself, so a failure in `plan_step` is that
        # operation's, and a kernel that passes needs no other to be tuned.
        self._back_ends: dict[str, Kernels] = {}
        # An operation that is given another reads its tuned version's own layout.
        self.partners: set[tuple[str, str]] = set()

    def build(self, definition: Any, *args: Any, **kwargs: Any) -> Any:
        name, tuned = definition.name, None
        with self.check(f"The torch definition of the {name} kernel"):
            reference = definition(self._kernels, *args, **kwargs)
        if definition in self._kernels.tuned and name not in self.findings.failures:
            if name not in self._back_ends:
                self._back_ends[name] = self._create_kernels()
            with self.trial(name):
                tuned = self._kernels.tuned[definition](self._back_ends[name], *args, **kwargs)
        return _Pair(self, reference, tuned)

    def plan_step(self, batch: Batch) -> None:
        for name, kernels in self._back_ends.items():
            if name not in self.findings.failures:
                with self.trial(name):
                    kernels.plan_step(batch)

    def fail_partners(self) -> None:
        for pair in sorted(self.partners):
            for one, other in pair, pair[::-1]:
                if one in self.findings.failures:
                    self.findings.fail(other, f"it works only with the {one} kernel, which failed")

    @contextmanager
    def trial(self, name: str) -> Iterator[None]:
        try:
            with self.waiting():
                yield
        except NoKernelError:
            pass
        except (MemoryError, StartError):
            raise
        except WrongResultError as error:
            self.findings.fail(name, str(error))
        except Exception as error:
            # After an illegal address, every call of CUDA's in this process fails.
            try:
                with self.waiting():
                    pass
            except RuntimeError:
                raise self.fatal(f"The {name} kernel", error) from error
            self.findings.fail(name, summarize(error))


class _Pair:
    """A definition and its tuned version, which layers use as they would one operation."""

    def __init__(
        self, kernels: ComparedKernels, reference: Operation, tuned: Operation | None
    ) -> None:
        self._kernels, self.reference, self.tuned = kernels, reference, tuned
        # The caller's pool, which stays as it is, and then the definition's and the tuned kernel's.
        self._pools: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(self, *args: Any) -> None:
        self._run("__call__", *args)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.reference, name)
        return partial(self._run, name) if callable(value) else value

    def _run(self, method: str, *args: Any) -> None:
        kernels, name, copies = self._kernels, self.reference.name, _Copies()
        pairs = [self._for_each_side(each, copies) for each in args]
        expected, actual = zip(*pairs, strict=True)
        with kernels.check(f"The torch definition of the {name} kernel"):
            getattr(self.reference, method)(*expected)
        if not all(each.is_tuned for each in (self, *args) if isinstance(each, _Pair)):
            return
        with kernels.trial(name):
            with kernels.waiting():
                getattr(self.tuned, method)(*actual)
            is_fp8 = self.tuned is not None and self.tuned.rounds_inputs
            tolerance = FP8_INPUTS_TOLERANCE if is_fp8 else kernels.tolerance
            copies.compare(tolerance, self.reference.near_ties(*expected))
            if self._pools:
                _require_same_pages(*self._pools)
            kernels.findings.passed.add(name)

    @property
    def is_tuned(self) -> bool:
        return self.tuned is not None and self.name not in self._kernels.findings.failures

    def _for_each_side(self, argument: Any, copies: "_Copies") -> tuple[Any, Any]:
        if isinstance(argument, Tensor):
            return argument, copies.add(argument)
        if isinstance(argument, PagedCache):
            pool = argument.pool
            if not self._pools or self._pools[0] is not pool:
                self._pools = pool, pool.clone(), pool.clone()
            return argument._replace(pool=self._pools[1]), argument._replace(pool=self._pools[2])
        if isinstance(argument, _Pair):
            self._kernels.partners.add((self.name, argument.name))
            return argument.reference, argument.tuned
        # Anything else might hold a result, which would not be compared.
        assert isinstance(argument, Batch | int | float | None), type(argument)
        return argument, argument


class _Copies:
    """Copies of a call's tensors, with the same strides, alignment and overlaps."""

    def __init__(self) -> None:
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._buffers:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            self._buffers[storage.data_ptr()] = whole, whole.clone()
        buffer = self._buffers[storage.data_ptr()][1].view(tensor.dtype)
        copy = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        self._tensors.append((tensor, copy))
        return copy

    def compare(self, tolerance: float, skipped_rows: Tensor | None) -> None:
        differing = [pair for pair in self._tensors if not torch.equal(*pair)]
        for expected, actual in differing:
            if skipped_rows is not None:
                actual[skipped_rows] = expected[skipped_rows]
            require_close(actual, expected, tolerance)
        for expected, actual in differing:
            actual.copy_(expected)
        if not all(torch.equal(*pair) for pair in self._buffers.values()):
            raise WrongResultError("it writes outside its result")


def _require_same_pages(before: Tensor, expected: Tensor, actual: Tensor) -> None:
    if not torch.equal((actual != before).any(dim=1), (expected != before).any(dim=1)):
        raise WrongResultError("it writes to other pages of the cache than its definition does")
