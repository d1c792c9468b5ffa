"""Running one function per group on the driver, so that all of them share each pass over the data.

Each function runs on its own thread and sees an ordinary `BlockDataset` of its group. The threads
are coroutines: one runs at a time, until it needs a pass. When all of them wait, the calling thread
runs one pass that serves them all. So the pass count is that of the slowest group.
"""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from centroidal.data.dataset import (
    Aggregator,
    BlockDataset,
    KeyedTask,
    PartitionTransform,
    chain_transforms,
    merge_partials,
)

type _Transforms = tuple[PartitionTransform, ...]
type _Executor = Callable[[BlockDataset, dict[int, Any], ExitStack], Mapping[int, Any]]


def run_with_shared_passes[T](
    source: BlockDataset, group_indices: Sequence[int], function: Callable[[int, BlockDataset], T]
) -> dict[int, T]:
    """Return `function(index, dataset)` by group. `source` holds (index, block) pairs."""
    coroutines = {index: _Coroutine(partial(function, index), source) for index in group_indices}
    results = {}
    with ExitStack() as resources:
        for coroutine in coroutines.values():
            resources.callback(coroutine.cancel)
        responses: dict[int, Any] = dict.fromkeys(coroutines)
        while responses:
            # Requests are combined if they have the same executor and the same source.
            batches: dict[tuple[_Executor, int], dict[int, _Request]] = defaultdict(dict)
            for index, response in responses.items():
                message = coroutines[index].resume(response)
                if isinstance(message, Future):
                    results[index] = message.result()
                else:
                    batches[message.execute, id(message.source)][index] = message
            responses = {}
            for requests in batches.values():
                first = next(iter(requests.values()))
                arguments = {index: request.argument for index, request in requests.items()}
                responses |= first.execute(first.source, arguments, resources)
    return results


@dataclass(frozen=True)
class _Request:
    execute: _Executor
    source: BlockDataset
    argument: Any


class _Coroutine:
    """A function on a thread that runs only during `resume`."""

    def __init__(self, function: Callable[[BlockDataset], Any], source: BlockDataset) -> None:
        self._messages: SimpleQueue[_Request | Future[Any]] = SimpleQueue()
        self._responses: SimpleQueue[Any] = SimpleQueue()
        dataset = _GroupDataset(self._send_request, source)
        threading.Thread(target=self._run, args=(function, dataset), daemon=True).start()

    def resume(self, response: Any) -> _Request | Future[Any]:
        """Answer the pending request. Return the next request, or the function's outcome."""
        self._responses.put(response)
        return self._messages.get()

    def cancel(self) -> None:
        """Make the pending or next request raise, which ends the thread."""
        self._responses.put(CancelledError())

    def _run(self, function: Callable[[BlockDataset], Any], dataset: BlockDataset) -> None:
        outcome: Future[Any] = Future()
        try:
            self._receive_response()
            outcome.set_result(function(dataset))
        except BaseException as error:
            outcome.set_exception(error)
        self._messages.put(outcome)

    def _send_request(self, request: _Request) -> Any:
        self._messages.put(request)
        return self._receive_response()

    def _receive_response(self) -> Any:
        response = self._responses.get()
        if isinstance(response, CancelledError):
            raise response
        return response


@dataclass(frozen=True)
class _GroupDataset:
    """The `BlockDataset` of one group. Each operation is a request to the calling thread."""

    send_request: Callable[[_Request], Any]
    source: BlockDataset
    transforms: _Transforms = ()

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        argument = (self.transforms, aggregators)
        return list(self.send_request(_Request(_aggregate_groups, self.source, argument)))

    def map_partitions(self, transform: PartitionTransform) -> BlockDataset:
        return replace(self, transforms=(*self.transforms, transform))

    def persist_blocks(self) -> AbstractContextManager[BlockDataset]:
        source = self.send_request(_Request(_persist_groups, self.source, self.transforms))
        return nullcontext(_GroupDataset(self.send_request, source))

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        calls = [partial(task, item) for item in items]
        return list(self.send_request(_Request(_call_for_groups, self.source, calls)))

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        raise TypeError("The fit of a group cannot shuffle its rows.")


@dataclass
class _GroupPartials:
    by_group: dict[int, list[Any]]

    def merge(self, other: _GroupPartials) -> None:
        for index, partials in other.by_group.items():
            merge_partials(self.by_group[index], partials)


@dataclass(frozen=True)
class _GroupAggregator:
    """Passes each (index, block) pair to the aggregators of its group."""

    aggregators: Mapping[int, Sequence[Aggregator[Any]]]

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for items in self.aggregators.values() for item in items)

    def start(self) -> _GroupPartials:
        return _GroupPartials(
            {index: [item.start() for item in items] for index, items in self.aggregators.items()}
        )

    def add(self, partials: _GroupPartials, pair: tuple[int, Any]) -> None:
        index, block = pair
        for aggregator, result in zip(
            self.aggregators[index], partials.by_group[index], strict=True
        ):
            aggregator.add(result, block)


def _transform_groups(
    transforms: Mapping[int, _Transforms], pairs: Iterable[tuple[int, Any]]
) -> Iterator[tuple[int, Any]]:
    """Apply each group's transforms to its blocks, and drop the blocks of other groups."""
    for index, block in pairs:
        if index in transforms:
            yield from ((index, result) for result in chain_transforms(transforms[index], [block]))


def _aggregate_groups(
    source: BlockDataset, arguments: dict[int, Any], resources: ExitStack
) -> Mapping[int, Any]:
    transforms = {index: argument[0] for index, argument in arguments.items()}
    aggregator = _GroupAggregator({index: argument[1] for index, argument in arguments.items()})
    blocks = source.map_partitions(partial(_transform_groups, transforms))
    return blocks.aggregate_blocks([aggregator], "pass over the large groups")[0].by_group


def _persist_groups(
    source: BlockDataset, transforms: dict[int, Any], resources: ExitStack
) -> Mapping[int, Any]:
    blocks = source.map_partitions(partial(_transform_groups, transforms))
    return dict.fromkeys(transforms, resources.enter_context(blocks.persist_blocks()))


def _call_for_groups(
    source: BlockDataset, calls: dict[int, Any], resources: ExitStack
) -> Mapping[int, Any]:
    all_calls = [call for group_calls in calls.values() for call in group_calls]
    results = iter(source.map_items(operator.call, all_calls, "tasks of the large groups"))
    return {index: [next(results) for _ in group_calls] for index, group_calls in calls.items()}
